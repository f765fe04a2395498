"""`mma.sync.m16n8k16`, and the fragments that `wgmma` shares with it.

Lane 4g + t of a warp holds row g (or, of B, column g) of each 8 × 8 quarter, and along the other axis 2t and 2t + 1.
"""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from emmy.cpu.sim.events import Event
from emmy.cpu.sim.meanings.table import meaning
from emmy.cpu.sim.threads import WARP, Register
from emmy.cpu.tensor_core import multiply
from emmy.ir.core import Op
from emmy.ir.scalar import from_bits
from emmy.ir.types import DTYPES, DType, f16


def _halves(words: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(words).view(np.uint16)


def a_matrices(words: np.ndarray, dtype: DType) -> np.ndarray:
    """[product, register, thread] -> [product and warp, 16, 16]"""
    halves = _halves(words).reshape(len(words), 2, 2, -1, 8, 8)  # product, k / 8, row / 8, warp, row, k
    return from_bits(dtype, halves.transpose(0, 3, 2, 4, 1, 5).reshape(-1, 16, 16))


def _b_matrices(words: np.ndarray, dtype: DType) -> np.ndarray:
    halves = _halves(words).reshape(len(words), 2, -1, 8, 8)  # product, k / 8, warp, column, k
    return from_bits(dtype, halves.transpose(0, 2, 1, 4, 3).reshape(-1, 16, 8))


def batched(ops: Sequence[Op]) -> Callable[..., list[Register]]:
    """The meaning of several independent products of one form, with all their operands and results in a row."""
    count, outputs, dtype = len(ops), len(ops[0].results), DTYPES[str(ops[0].attrs["dtype"])]
    lines, inputs = Counter(op.location for op in ops), 6 + outputs

    def run(event: Event, *operands: Register) -> list[Register]:
        event.require_whole_warps()
        threads, machine = event.threads, event.block.machine
        if outputs == 2 and dtype is not f16:
            raise event.finding("illegal instruction", f"mma has no f16 accumulator for {dtype} operands")

        def gather(first: int, last: int, carrier: type) -> np.ndarray:
            registers = [
                register for at in range(0, len(operands), inputs) for register in operands[at + first : at + last]
            ]
            return threads.stack(registers, carrier).reshape(count, last - first, -1)

        a, b = a_matrices(gather(0, 4, np.int32), dtype), _b_matrices(gather(4, 6, np.int32), dtype)
        core = machine.target.tensor_core
        if outputs == 4:
            c = gather(6, 10, np.float32).reshape(count, 2, 2, -1, 8, 4)  # product, row / 8, column % 2, warp, g, t
            c = c.transpose(0, 3, 1, 4, 5, 2).reshape(-1, 16, 8)
            d = multiply(a, b, c, dtype=dtype, core=core, accumulate="fp32")
            d = d.reshape(count, -1, 2, 8, 4, 2).transpose(0, 2, 5, 1, 3, 4)
        else:
            c = _halves(gather(6, 8, np.int32)).view(np.float16).reshape(count, 2, -1, 8, 8)
            d = multiply(a, b, c.swapaxes(1, 2).reshape(-1, 16, 8), dtype=dtype, core=core, accumulate="fp16")
            d = np.ascontiguousarray(d.reshape(count, -1, 2, 8, 8).swapaxes(1, 2)).view(np.int32)
        for location, products in lines.items():
            machine.report.lines[location].tensor_core_instructions += products * threads.count // WARP
        return threads.spread(d.reshape(count * outputs, -1))

    return run


@meaning("mma")
def _mma(event: Event, *operands: Register) -> list[Register]:
    return batched([event.op])(event, *operands)
