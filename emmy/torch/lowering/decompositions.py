"""How PyTorch brings its other operators down to those that have rules."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from emmy.torch.lowering import core  # noqa: F401  (it fills the table)
from emmy.torch.lowering.rules import RULES

# Core ATen keeps these whole, or does not know them.
_MORE = """
    native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _batch_norm_no_update elu leaky_relu linalg_vector_norm addmv
    signbit threshold_backward upsample_nearest2d upsample_bilinear2d _adaptive_avg_pool2d
"""


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = {**core_aten_decompositions(), **get_decompositions([getattr(torch.ops.aten, it) for it in _MORE.split()])}
    # This one is for inference alone: it gives the backward pass the weights, in the place of their log-sum-exp.
    table.pop(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default, None)
    return {operator: function for operator, function in table.items() if str(operator) not in RULES}
