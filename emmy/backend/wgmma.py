"""Lowers products that warpgroups make asynchronously, straight from shared memory."""

from emmy.backend.products import left_from_registers
from emmy.backend.shared_memory import SharedTile
from emmy.backend.state import Lowering
from emmy.ir.core import Value
from emmy.ir.layout import WarpTiling
from emmy.ir.ops import Dot, DotWait
from emmy.ir.ops.thread import MbarrierWait, Wgmma, WgmmaCommit, WgmmaFence, WgmmaWait
from emmy.ir.types import i64, u32

_SWIZZLE_CODES = {16: 0, 128: 1, 64: 2, 32: 3}  # not the tensor map's numbering


class _Descriptors:
    """For one operand, from the row of x or the column of y at which this warpgroup starts."""

    def __init__(self, b: Lowering, tile: SharedTile, k_axis: int, first: Value) -> None:
        self.b, self.type, self.k_major = b, tile.type, tile.type.inner_axis == k_axis
        type = self.type
        if self.k_major:
            skipped, leading, stride = b.mul(first, type.width), 16, 8 * type.width
        else:
            skipped = b.mul(b.apply("udiv", first, type.panel_columns), type.panel_bytes)
            leading, stride = type.panel_bytes, 8 * type.width
            if type.width == 16:  # with no swizzle the two fields change places
                leading, stride = stride, leading
        address = b.apply("shr", b.apply("and", b.add(tile.base, skipped), 0x3FFFF), 4)
        fields = _SWIZZLE_CODES[type.width] << 62 | stride // 16 << 32 | leading // 16 << 16 | tile.offset // 16
        self.first = b.add(b.cast(b.cast(address, u32), i64), fields)

    def at(self, row: int, k: int) -> Value:
        line, within = (row, k) if self.k_major else (k, row)
        panel, column = divmod(within, self.type.panel_columns)
        offset = panel * self.type.panel_bytes + line * self.type.width + self.type.dtype.bytes_for(column)
        return self.b.add(self.first, offset // 16)


def start_product(b: Lowering, op: Dot) -> list[Value]:
    (x, y, initial), instruction = op.operands, op.instruction
    layout, (begin, end) = op.result.type.layout, op.k_range
    tiling = WarpTiling.of(layout)
    assert tiling is not None
    row, column = (b.position(layout, axis, ("warp",)).dynamic for axis in (0, 1))
    right = _Descriptors(b, b.lowered[y], 0, column)
    left = (
        _Descriptors(b, b.lowered[x], 1, b.apply("and", row, -instruction.m))
        if isinstance(b.lowered[x], SharedTile)
        else None
    )
    steps = [(m, k) for k in range(begin, end, instruction.k) for m in range(tiling.fragments_m)]
    words = [] if left else [word for m, k in steps for word in left_from_registers(b, x, m, k)]

    acc = list(b.lowered[initial])
    from_zero = all(value.constant == 0 for value in acc)
    # The fence must follow every ordinary write to these registers, so they all pass through it.
    fenced = [*words, *([] if from_zero else acc)]
    fenced = b.emit(WgmmaFence(), fenced, [value.dtype for value in fenced])
    words, acc = fenced[: len(words)], acc if from_zero else fenced[len(words) :]
    count = 4 * tiling.fragments_n
    form = Wgmma(dtype=instruction.format, k=instruction.k, scale_d=True)
    if instruction.transposes:
        form.trans_a, form.trans_b = bool(left and not left.k_major), not right.k_major
    for number, (m, k) in enumerate(steps):
        a = [left.at(16 * tiling.warps_m * m, k)] if left else words[4 * number : 4 * number + 4]
        rows = slice(m * count, (m + 1) * count)
        wgmma = form.unbound()
        wgmma.scale_d = not from_zero or k != begin
        acc[rows] = b.emit(wgmma, [*acc[rows], *a, right.at(0, k)], [instruction.sums] * count)
    b.emit(WgmmaCommit())
    return acc


def wait_for_products(b: Lowering, op: DotWait) -> list[list[Value]]:
    held = [memory for memory in op.reads if memory in b.last_waits]
    if held and op.after_work and op.pending == 0:
        # ptxas lifts a wait to the top of its basic block, above the work that was to run under the product. Asking
        # again for a slot that is already here costs next to nothing, and starts a new block.
        b.emit(MbarrierWait(), b.last_waits[held[-1]])
    registers = [register for value in op.operands for register in b.lowered[value]]
    landed = iter(b.emit(WgmmaWait(pending=op.pending), registers, [register.dtype for register in registers]))
    return [[next(landed) for _ in b.lowered[value]] for value in op.operands]
