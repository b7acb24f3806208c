"""Tensors, and what happens when an op is applied to them: it is recorded as IR, or else computed at once."""
