"""`mma.sync.m16n8`, and the fragments that `wgmma` shares with it.

Lane 4g + t of a warp holds row g (or, of B, column g) of each quarter of a fragment, and the t-th word along k.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from emmy.cpu.sim.machine import Issue
from emmy.cpu.sim.meanings.table import meaning
from emmy.cpu.sim.threads import WARP, Register
from emmy.cpu.tensor_core import multiply
from emmy.hardware.products import find_product, warp_product
from emmy.ir.machine import ProductInstruction
from emmy.ir.ops.thread import Mma, ScaledMma, Wgmma
from emmy.ir.scalar import from_bits, to_tf32
from emmy.ir.types import DTYPES, DType, f16, f32, i8, i32, u8

_FORMATS = DTYPES | {"tf32": f32, "s8": i8, "e2m1": u8}
STEP_BYTES = 32  # of one row, along k


def _dtype(format: str, side: int) -> DType:
    return _FORMATS[format.split(".")[-side]]


def sums_of(format: str) -> DType:
    return f32 if _dtype(format, 0).is_float else i32


def elements(data: np.ndarray, format: str, side: int = 0) -> np.ndarray:
    """The values in contiguous words or bytes. A tensor core ignores the low bits of a TF32."""
    dtype = _dtype(format, side)
    values = from_bits(dtype, np.ascontiguousarray(data).view(f"u{dtype.bytes}"))
    return to_tf32(values, None) if format == "tf32" else values


def product_for(event: Issue, op: Mma | Wgmma, sums: DType) -> ProductInstruction:
    """Its arithmetic. The operands come as they are, so nothing rounds them."""
    row = find_product(event.block.machine.target, op.dtype, sums)
    if row is None or (row.stands_in and isinstance(op, Mma)):
        raise event.finding("illegal instruction", f"{op.kind} has no {sums} accumulator for {op.dtype} operands")
    if row.operands.bytes_for(op.k) != STEP_BYTES:
        raise event.finding("illegal instruction", f"{op.kind} has no k of {op.k} for {op.dtype} operands")
    return replace(row, rounding=None)


def a_matrices(words: np.ndarray, format: str) -> np.ndarray:
    """[product, register, thread] -> [product and warp, 16, k]"""
    quarters = words.reshape(len(words), 2, 2, -1, 8, 4)  # product, half of k, row / 8, warp, row, word
    return elements(quarters.transpose(0, 3, 2, 4, 1, 5).reshape(-1, 16, 8), format)


def _b_matrices(words: np.ndarray, format: str) -> np.ndarray:
    halves = words.reshape(len(words), 2, -1, 8, 4)  # product, half of k, warp, column, word
    return elements(halves.transpose(0, 2, 3, 1, 4).reshape(-1, 8, 8), format, 1).swapaxes(1, 2)


def batched(ops: Sequence[Mma | ScaledMma]) -> Callable[..., list[Register]]:
    """The meaning of several independent products of one form, with all their operands and results in a row."""
    form, count, outputs, format = ops[0], len(ops), len(ops[0].results), ops[0].dtype
    lines, inputs = Counter(op.location for op in ops), len(form.operands)

    def run(event: Issue, *operands: Register) -> list[Register]:
        event.require_whole_warps()
        threads, machine = event.threads, event.block.machine

        def gather(first: int, last: int, carrier: DTypeLike) -> np.ndarray:
            registers = [
                register for at in range(0, len(operands), inputs) for register in operands[at + first : at + last]
            ]
            return threads.stack(registers, carrier).reshape(count, last - first, -1)

        if isinstance(form, ScaledMma):
            instruction = warp_product(machine.target, format, f32, DTYPES[form.scales])
            scales = _scales(gather(10, 12, np.int32), instruction)
        else:
            instruction, scales = product_for(event, form, sums_of(format) if outputs == 4 else f16), []
        a, b = a_matrices(gather(0, 4, np.int32), format), _b_matrices(gather(4, 6, np.int32), format)
        if outputs == 4:
            c = gather(6, 10, instruction.sums.carrier)
            c = c.reshape(count, 2, 2, -1, 8, 4)  # product, row / 8, column % 2, warp, g, t
            c = c.transpose(0, 3, 1, 4, 5, 2).reshape(-1, 16, 8)
            d = multiply(a, b, c, instruction, scales=scales)
            d = d.reshape(count, -1, 2, 8, 4, 2).transpose(0, 2, 5, 1, 3, 4)
        else:
            c = np.ascontiguousarray(gather(6, 8, np.int32)).view(np.float16).reshape(count, 2, -1, 8, 8)
            d = multiply(a, b, c.swapaxes(1, 2).reshape(-1, 16, 8), instruction)
            d = np.ascontiguousarray(d.reshape(count, -1, 2, 8, 8).swapaxes(1, 2)).view(np.int32)
        for location, products in lines.items():
            machine.report.lines[location].tensor_core_instructions += products * threads.count // WARP
        return threads.spread(d.reshape(count * outputs, -1))

    return run


def _scales(words: np.ndarray, row: ProductInstruction) -> list[np.ndarray]:
    """[product, operand, thread] -> [product and warp, 16, group] and [product and warp, group, 8]"""
    assert row.scales is not None
    groups = (row.k << row.is_packed) // row.scales.group
    left, right = (np.ascontiguousarray(words[:, side]).view(np.uint8).reshape(-1, 8, 4, 4) for side in (0, 1))
    rows, columns = left[:, :, :2, :groups].swapaxes(1, 2).reshape(-1, 16, groups), right[:, :, 0, :groups].mT
    return [from_bits(row.scales.dtype, codes) for codes in (rows, columns)]


@meaning(Mma)
@meaning(ScaledMma)
def _mma(event: Issue[Mma | ScaledMma], *operands: Register) -> list[Register]:
    return batched([event.op])(event, *operands)
