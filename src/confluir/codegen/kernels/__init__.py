"""The families of kernels, one in each folder, and what they share."""
