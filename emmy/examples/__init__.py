"""Kernels that the library does not have, written in the public language. Each file stands alone: copy it and edit."""
