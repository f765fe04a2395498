"""Derives a kernel's backward kernels, finds them their memory, and launches them."""
