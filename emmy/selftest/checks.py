"""The table of checks. A test holds it to every instruction that a target can emit."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import emmy
from emmy import Target, View, bf16, e4m3, e5m2, e8m0, f16, f32, i8, u8
from emmy.selftest import narrow, products, tiles
from emmy.selftest.arrays import Arrays
from emmy.selftest.products import product
from emmy.selftest.verdicts import Bounded


class Check(NamedTuple):
    name: str
    run: Callable[[Arrays], list[View] | Bounded]  # returns the arrays that must have the CPU's bits, or a bound
    options: Mapping[str, Any] = {}
    needs: str | None = None  # a capability of the target

    def suits(self, target: Target) -> bool:
        return self.needs is None or target.has(self.needs)


_HYBRID, _CP_ASYNC = {"accumulate": "hybrid"}, {"transport": "cp_async"}
_TF32 = {"f32_products": "tf32"}
_LARGE = (128, 128, 64)

CHECKS = [
    Check("product, f16", product),
    Check("product, bf16", partial(product, dtype=bf16, out_dtype=bf16)),
    Check("product, f32 by FMAs", partial(product, dtype=f32, tile=(64, 64, 16))),
    Check("product, TF32", partial(product, dtype=f32, transposed="b", tile=(64, 64, 32)), _TF32),
    Check("product, TF32 across K", partial(product, dtype=f32, transposed="a", tile=(64, 64, 32)), _TF32),
    Check("product, both transposed", partial(product, transposed="ab")),
    Check("product, large tile", partial(product, out_dtype=f16, tile=_LARGE)),
    Check("product, one warp", partial(product, dtype=bf16, tile=(16, 24, 32)), {"warps": 1}),
    Check("product, f16 sums", product, {"accumulate": "fp16"}),
    Check("product, special f16 values", products.special_values),
    Check("product, special bf16 values", partial(products.special_values, dtype=bf16)),
    Check("product, from registers", products.from_registers),
    Check("product, operands swapped", partial(product, out_dtype=f16, tile=(40, 64, 64))),
    Check("product, dequantised bytes", products.dequantised),
    Check("product, shared by a cluster", product, {"split": 3}, "clusters"),
    Check("product, i8", partial(narrow.product, left=i8, right=i8)),
    Check("product, u8 by i8", partial(narrow.product, left=u8, right=i8, tile=(24, 40, 64))),
    Check("product, e4m3", partial(narrow.product, left=e4m3, right=e4m3)),
    Check("product, e5m2 by e4m3", partial(narrow.product, left=e5m2, right=e4m3, tile=(16, 64, 64))),
    Check("product, FP8 with f32 scales", partial(narrow.scaled_product, values=e4m3, scales=f32, group=128)),
    Check("product, MXFP8", partial(narrow.scaled_product, values=e4m3, scales=e8m0, group=32)),
    Check("product, MXFP4", partial(narrow.scaled_product, values=u8, scales=e8m0, group=32)),
    Check("product, NVFP4", partial(narrow.scaled_product, values=u8, scales=e4m3, group=16)),
    Check("product, int4 unpacked to f16", partial(narrow.unpacked_product, dtype=f16)),
    Check("product, int4 unpacked to bf16", partial(narrow.unpacked_product, dtype=bf16)),
    Check("hybrid, FP8", partial(narrow.product, left=e4m3, right=e4m3), _HYBRID, "fp8_mma"),
    Check("hybrid", partial(product, out_dtype=f16, transposed="b", tile=_LARGE), _HYBRID),
    Check("hybrid, chunks across steps", product, {**_HYBRID, "promote_every": 128}),
    Check("hybrid, overflow rescued", products.overflow, _HYBRID),
    Check("hybrid, special values", products.special_values, _HYBRID),
    Check("loads, cp.async in place of TMA", product, _CP_ASYNC, "tma"),
    Check("loads, cp.async of 8 bytes", partial(product, offset=4)),
    Check("loads, cp.async of 4 bytes", partial(product, offset=2)),
    Check("loads, through registers", partial(product, offset=1)),
    Check("loads, up to a loaded end", products.loaded_end),
    Check("loads, multicast in a cluster", partial(product, tile=_LARGE), {"cluster": (2, 2)}, "multicast"),
    Check("loads, gathered rows", products.gathered_rows),
    Check("loads, boxes", products.boxes),
    Check("loads, shifted spans", tiles.shifted_spans),
    Check("loads, prefetched long rows", tiles.long_rows),
    Check("stores, ragged rows", partial(product, out_dtype=f16, short=3)),
    Check("launches, split-K", products.split_k),
    Check("launches, each on the last", products.chain),
    Check("attention, prefill", partial(products.attention, dtype=bf16)),
    Check("attention, hybrid prefill", products.attention, _HYBRID),
    Check("attention, split decode", partial(products.attention, is_decode=True)),
    Check("reductions and scans", tiles.reductions),
    Check("reductions, shared by a cluster", tiles.shared_loops, {"split": 2}, "clusters"),
    Check("sort, look-up, bincount", tiles.rearrangements),
    Check("transpose, gather, scatter", tiles.movement),
    Check("atomic sums", partial(tiles.atomics, atomic=emmy.atomic_add)),
    Check("atomic maxima", partial(tiles.atomics, atomic=emmy.atomic_max)),
    Check("atomic sums in vectors", tiles.vector_atomics),
    Check("atomics, with their old values", tiles.old_values),
    Check("loops and branches", tiles.control_flow),
    Check("float arithmetic", tiles.float_arithmetic),
    Check("integer arithmetic", tiles.integer_arithmetic),
    Check("conversions", tiles.conversions),
    Check("conversions of 8 and 4 bits", narrow.conversions),
    Check("logarithms, expm1, trigonometry", tiles.exact_math),
    Check("float remainder", tiles.remainder),
    # The bounds are the GPU's, from docs/language.md.
    Check("exp2", partial(tiles.approximate, function=emmy.exp2, exact=math.exp2, low=-125, high=127, ulps=2.5)),
    Check("exp", partial(tiles.approximate, function=emmy.exp, exact=math.exp, low=-100, high=88, ulps=7)),
    Check("tanh", partial(tiles.approximate, function=emmy.tanh, exact=math.tanh, low=-6, high=6, ulps=4)),
    Check("erf", partial(tiles.approximate, function=emmy.erf, exact=math.erf, low=-4, high=4, ulps=2)),
    Check(
        "rsqrt",
        partial(tiles.approximate, function=emmy.rsqrt, exact=tiles.reciprocal_root, low=0.01, high=99, ulps=2.5),
    ),
    Check("sigmoid", partial(tiles.approximate, function=emmy.sigmoid, exact=tiles.logistic, low=-20, high=9, ulps=13)),
    Check(
        "softplus", partial(tiles.approximate, function=emmy.softplus, exact=tiles.softplus, low=-20, high=9, ulps=11)
    ),
    Check("random numbers", tiles.random_numbers),
    Check("print", tiles.printing),
]
