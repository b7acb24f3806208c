"""Tensors as typed expressions, and the rewrites on them that are the same for every CPU."""
