"""Emits kernels in `scf`, `vector` and `arith` over raw pointers, and the code that runs them."""
