"""Gemma 4 on fused kernels: `forward` decides when, `decoder` runs the layers, `cache` and `replay` serve decode."""

from emmy.torch.gemma.forward import MODELS, fuse, unfuse

__all__ = ["MODELS", "fuse", "unfuse"]
