"""Turns the graph into steps: which family computes each tensor, and where it lies."""
