"""Equivalents of the functions that torch.export cannot trace faithfully."""
