"""The kernel library. It is written in the public language alone, so any of it can be copied and changed."""

from emmy.ops.flash.operator import attention, mask_blocks
from emmy.ops.norms import rms_norm
from emmy.ops.products import linear, matmul, scaled_matmul
from emmy.ops.quantizing import quantize
from emmy.ops.weights import QuantizedWeight

__all__ = ["QuantizedWeight", "attention", "linear", "mask_blocks", "matmul", "quantize", "rms_norm", "scaled_matmul"]
