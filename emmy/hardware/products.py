"""The product instructions of each target."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

from emmy.hardware.copies import TMA_LOAD
from emmy.hardware.targets import Target
from emmy.ir.machine import BlockScales, ProductInstruction, TensorCore
from emmy.ir.types import FP8, DType, Memory, bf16, e4m3, e8m0, f16, f32, i8, i32, u8

_ANYWHERE = frozenset(Memory)  # the lowering brings an operand's fragments into registers
_IN_MEMORY = frozenset({Memory.SHARED, Memory.GLOBAL})

FMA = ProductInstruction("fma", "f32", f32, f32, 1, range(1, 2), 1, 1, _IN_MEMORY, _IN_MEMORY, None)
_MMA = ProductInstruction("mma.sync", "f16", f16, f32, 16, range(8, 9), 16, 1, _ANYWHERE, _IN_MEMORY, None)
CHUNK_MULTIPLE = _MMA.k  # a hybrid sum is promoted only between instructions
MX_SCALES, NV_SCALES = BlockScales(e8m0, 32), BlockScales(e4m3, 16)
FP4_FORMAT = "e2m1.e2m1"

# From MMA-Sim's model of these cards (arXiv 2511.10909).
_ADA_FP8 = TensorCore(products=16, fraction_bits=13, lowest_exponent_f32=-132, lowest_exponent_f16=-28, kept_bits=13)
_HOPPER_FP8 = replace(_ADA_FP8, products=32)
_BLACKWELL_FP8 = TensorCore(products=32, fraction_bits=25, lowest_exponent_f32=-133, lowest_exponent_f16=-28)
_BLACKWELL_FP4 = replace(_BLACKWELL_FP8, products=64, fraction_bits=35)
_EXACT = replace(_BLACKWELL_FP8, fraction_bits=31)


@functools.lru_cache(maxsize=64)
def product_instructions(target: Target) -> tuple[ProductInstruction, ...]:
    half = replace(_MMA, arithmetic=target.tensor_core)
    by_warps = [half, replace(half, sums=f16), replace(half, format="bf16", operands=bf16), _tf32(half, target)]
    by_warps += [row for row in _narrow_rows() if row.needs and target.has(row.needs)]
    by_warpgroups = [_by_warpgroup(row) for row in by_warps if row.sums is not f16 and target.has("wgmma")]
    return FMA, *by_warps, *by_warpgroups


def format_of(left: DType, right: DType) -> str:
    """PTX names both operands' types where they may differ."""
    return ".".join("s8" if it is i8 else it.name for it in (left, right)) if left.bits == 8 else left.name


def _narrow_rows() -> Iterator[ProductInstruction]:
    def row(left: DType, right: DType, core: TensorCore, needs: str) -> ProductInstruction:
        wide = replace(_MMA, format=format_of(left, right), k=32, arithmetic=core, transposes=False, needs=needs)
        return replace(wide, operands=left, other_operands=right)

    for left, right in itertools.product((i8, u8), repeat=2):
        yield replace(row(left, right, _EXACT, "int8_products"), sums=i32)
    for left, right in itertools.product(FP8, repeat=2):
        yield from (replace(row(left, right, _ADA_FP8, "fp8_mma"), sums=sums) for sums in (f32, f16))
        yield replace(row(left, right, _HOPPER_FP8, "fp8_wgmma"), stands_in=True)
        # With scales of one it has the bits of the plain form, at twice the rate.
        yield replace(row(left, right, _BLACKWELL_FP8, "block_scales"), scales=MX_SCALES)
    for scales in (MX_SCALES, NV_SCALES):
        yield replace(row(u8, u8, _BLACKWELL_FP4, "block_scales"), format=FP4_FORMAT, scales=scales)


def _tf32(half: ProductInstruction, target: Target) -> ProductInstruction:
    """Half as many products a step. The tensor core would truncate, so operands are rounded first, as TMA does."""
    core = replace(target.tensor_core, products=target.tensor_core.products // 2)
    rounding = TMA_LOAD.rounding if target.has("tma") else "rna"  # the only one before sm_90
    return replace(half, format="tf32", operands=f32, k=8, arithmetic=core, transposes=False, rounding=rounding)


def _by_warpgroup(row: ProductInstruction) -> ProductInstruction:
    shared, step = frozenset({Memory.SHARED}), 16 if row.sums is i32 else 8
    wide = replace(row, name="wgmma", m=64, n=range(step, 257, step), warps=4, is_asynchronous=True, stands_in=False)
    return replace(wide, left=shared | {Memory.REGISTERS}, right=shared, needs=row.needs or "wgmma")


@functools.lru_cache(maxsize=1024)
def find_product(target: Target, format: str, sums: DType, scales: DType | None = None) -> ProductInstruction | None:
    """The one that a single warp issues. It takes any tile, and fixes the product's arithmetic."""
    rows = (row for row in product_instructions(target) if (row.format, row.sums, row.warps) == (format, sums, 1))
    return next((row for row in rows if scales is None or (row.scales and row.scales.dtype is scales)), None)


def warp_product(target: Target, format: str, sums: DType, scales: DType | None = None) -> ProductInstruction:
    """For a product that the target is known to have."""
    row = find_product(target, format, sums, scales)
    assert row is not None, format
    return row


def mirrored(row: ProductInstruction) -> ProductInstruction:
    """For the operands the other way round."""
    left, right = row.factors
    return row if left is right else replace(row, format=format_of(right, left), operands=right, other_operands=left)


def warpgroup_product(target: Target, like: ProductInstruction) -> ProductInstruction | None:
    """A faster one with the same bits, if the target has it."""
    same = like.format, like.sums, like.arithmetic
    rows = (row for row in product_instructions(target) if row.warps > 1)
    return next((row for row in rows if (row.format, row.sums, row.arithmetic) == same), None)
