"""The kernel library. It is written in the public language alone, so any of it can be copied and changed."""

from emmy.ops.flash.operator import attention
from emmy.ops.norms import rms_norm
from emmy.ops.products import linear, matmul

__all__ = ["attention", "linear", "matmul", "rms_norm"]
