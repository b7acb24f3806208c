"""A family of kernels."""
