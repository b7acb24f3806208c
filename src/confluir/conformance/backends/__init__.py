"""The backends that come with Confluir. Each is a file such as a vendor would write."""
