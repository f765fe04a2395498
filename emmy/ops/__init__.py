"""The kernel library. It is written in the public language alone, so any of it can be copied and changed."""

from emmy.ops.flash.operator import attention, attention_backward, mask_blocks
from emmy.ops.losses import linear_cross_entropy, linear_cross_entropy_backward
from emmy.ops.norms import rms_norm, rms_norm_backward
from emmy.ops.products import linear, matmul, scaled_matmul
from emmy.ops.quantizing import quantize
from emmy.ops.weights import QuantizedWeight

__all__ = [
    "QuantizedWeight",
    "attention",
    "attention_backward",
    "linear",
    "linear_cross_entropy",
    "linear_cross_entropy_backward",
    "mask_blocks",
    "matmul",
    "quantize",
    "rms_norm",
    "rms_norm_backward",
    "scaled_matmul",
]
