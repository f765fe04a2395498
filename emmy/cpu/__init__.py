"""Runs kernels without a GPU: the tensor core's arithmetic, the tile interpreter and the thread simulator."""
