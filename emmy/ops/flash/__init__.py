"""Flash attention: the operator, its kernels, and the choice of their tiles."""
