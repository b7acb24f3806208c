"""The example call: how torch's tensors sit in it, and which of their sizes are dynamic."""
