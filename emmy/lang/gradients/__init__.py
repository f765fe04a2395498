"""Reverse mode on the tile IR. `activity` and `ownership` study a kernel, `plan` decides, and `kernels` writes."""
