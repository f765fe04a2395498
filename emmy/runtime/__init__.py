"""From a call of a kernel to its launch: arguments, options, signature, caches and the CUDA driver."""
