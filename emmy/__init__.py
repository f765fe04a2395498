"""Emmy: a Python language and compiler for GPU tile kernels."""
