"""The libraries that Confluir knows by name."""
