"""A page that shows each step of a compile, the kernels, their memory and their time."""
