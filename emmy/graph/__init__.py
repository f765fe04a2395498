"""Whole programs: a graph of tensors becomes a module in the public language. Nothing here knows PyTorch.

`ir` has the graph, `fusion` gathers its nodes into kernels, and `writing` prints those, which call `library`.
"""
