"""How many warps compute, and how they share each accumulator."""

import math

from emmy.errors import EmmyError
from emmy.hardware.products import warpgroup_product
from emmy.hardware.registers import REGISTER_FILE, SPARE_REGISTERS, fits_instruction, launch_registers
from emmy.hardware.targets import Target
from emmy.ir.layout import LANES, WarpTiling, power_of_two_above
from emmy.ir.machine import ProductInstruction
from emmy.ir.ops import Concat, ControlFlow, Dot, Elementwise, FromShared, Load, Move, Rearrange, Reduce, Write
from emmy.ir.program import Program
from emmy.ir.schedule import Role, Schedule
from emmy.ir.types import Memory, bf16, f16, f32
from emmy.passes.context import Context
from emmy.passes.layout.registers import peak_pressure, spare_registers
from emmy.passes.select.tma_rules import inner_span

_ROOMY_ACCUMULATOR = 128  # registers of each thread, which leaves as many for operands and addresses
_LARGEST_ACCUMULATOR = 208
_MANY_VECTORS, _ROWS_TO_A_VECTOR = 3, 32
LARGEST_TILE = 256  # elements for each thread
FULL_WARPS = 8  # so many can use all of an SM's registers


def choose_warps(program: Program, context: Context) -> None:
    dots, schedule, wanted = program.ops(Dot), program.schedule, context.settings.warps
    schedule.has_products, schedule.sums_in_f16 = bool(dots), any(dot.instruction.sums is f16 for dot in dots)
    if not schedule.sums_in_f16:
        schedule.tiled_for = next((row for dot in dots if (row := _by_warpgroups(dot, context.target))), None)
    schedule.prefers_whole_rows = _reads_along_rows(program, dots) or any(map(left_comes_from_shared, dots))
    tiles = [value for op in program.body.walk() for value in op.results if value.type.memory is Memory.REGISTERS]
    largest = max(tiles, key=lambda value: value.type.size, default=None)
    size = largest.type.size if largest else 1
    stored = max((math.prod(op.shape) for op in program.ops(Write)), default=1)  # a scalar may fill a whole span
    warps = wanted or (_for_products(program, dots) if dots else warps_for_elements(max(size, stored)))
    if not (wanted or dots) and warps <= FULL_WARPS and _has_strided_vectors(program, size):
        warps = max(1, warps // 4)
    while not wanted and size > LARGEST_TILE * LANES * warps and warps <= FULL_WARPS:
        warps *= 2
    while not wanted and warps < FULL_WARPS and _spills(program, warps):
        warps *= 2
    schedule.roles = [Role("consumer", warps)]

    for dot in dots:
        needed = tile_accumulator(schedule, dot.result.shape).layout.registers
        available = min(_LARGEST_ACCUMULATOR, REGISTER_FILE // (LANES * warps) - SPARE_REGISTERS)
        if needed > available:
            raise EmmyError(
                f"this product's {dot.result.shape} accumulator is too large for the card: with {warps} warps it needs "
                f"{needed} registers in each thread, and {available} are available. Use a smaller tile"
                + (", or leave `warps` to the compiler." if wanted else "."),
                dot.location,
            )
    if largest is not None and largest.op is not None and size > LARGEST_TILE * LANES * warps:
        raise EmmyError(
            f"a {largest.shape} tile is too large for the card: {warps} warps can hold "
            f"{LARGEST_TILE * LANES * warps} elements. Use a smaller tile, and loop with emmy.tiles.",
            largest.op.location,
        )


def _has_strided_vectors(program: Program, size: int) -> bool:
    """Each costs every thread a round through shared memory, so a thread should have many rows to use it on."""
    vectors = (op for op in program.ops(Load) if op.shape and _ROWS_TO_A_VECTOR * op.result.type.size <= size)
    strided = [op for op in vectors if inner_span(op.access) is None and not any(it.shape for it in op.operands[1:])]
    return len(strided) >= _MANY_VECTORS


def _spills(program: Program, warps: int) -> bool:
    peak = peak_pressure(program, warps)
    spare = max(map(spare_registers, program.body.regions())) if program.schedule.tiled_for else SPARE_REGISTERS
    return peak is not None and peak.registers + spare > launch_registers(warps)


def _by_warpgroups(dot: Dot, target: Target) -> ProductInstruction | None:
    """The warpgroup's instruction, if the product's shape and operands suit it."""
    row, (rows, columns) = warpgroup_product(target, dot.instruction), dot.result.shape
    return row if row and rows % row.m == 0 and columns % row.n.step == 0 and reads_operands(row, dot) else None


def reads_operands(row: ProductInstruction, dot: Dot) -> bool:
    """One that cannot transpose needs K to be the contiguous axis of its shared operands."""
    shared = [(value, k_axis) for value, k_axis in ((dot.x, 1), (dot.y, 0)) if value.type.memory is Memory.SHARED]
    return row.transposes or all(value.type.inner_axis == k_axis for value, k_axis in shared)


def warps_for_elements(size: int) -> int:
    """Two 16-byte loads of f16 in flight in each thread, and more warps only once registers run short."""
    steps = (8, 16), (16, 32), (32, 128)  # the most warps, and the elements that a thread takes before there are more
    return max(min(most, power_of_two_above(-(-size // (each * LANES)))) for most, each in steps)


def _for_products(program: Program, dots: list[Dot]) -> int:
    rows, columns = max((dot.result.shape for dot in dots), key=lambda shape: shape[0] * shape[1])
    if row := program.schedule.tiled_for:
        count = _warpgroups(row, rows, columns)
        return row.warps * (1 if any(_loses_by_sharing(dot, row, count) for dot in dots) else count)
    needed = power_of_two_above(-(-rows * columns // (_ROOMY_ACCUMULATOR * LANES)))
    if program.schedule.prefers_whole_rows:
        return min(FULL_WARPS, max(needed, 4, rows // 16))
    fragments = -(-rows // 16) * -(-columns // 8)
    return FULL_WARPS if rows * columns >= 128 * 128 or needed > 4 else min(4, power_of_two_above(fragments))


def _loses_by_sharing(dot: Dot, row: ProductInstruction, warpgroups: int) -> bool:
    """Whether they would have to share its columns, and each take less than a whole cache line of the right operand."""
    (rows, columns), y = dot.result.shape, dot.y.type
    is_k_major = y.memory is Memory.SHARED and y.inner_axis == 0
    is_shared_out = rows % row.m == 0 and rows % (warpgroups * row.m) != 0
    return is_shared_out and not is_k_major and y.dtype.bytes_for(columns) % (128 * warpgroups) != 0


def _warpgroups(row: ProductInstruction, rows: int, columns: int) -> int:
    """As many as share the rows evenly, since to share the columns has each read all of the left operand."""
    for count in (2, 3):
        fits = count * row.warps <= FULL_WARPS or fits_instruction(columns, True, (count + 1) * row.warps)
        if rows % (count * row.m) == 0 and fits:
            return count
    return 1 if rows * columns <= _ROOMY_ACCUMULATOR * LANES * row.warps else 2


def _reads_along_rows(program: Program, dots: list[Dot]) -> bool:
    """Whether a product's result is reduced along its rows or multiplied again, which is free within one warp."""
    users = program.users()
    seen = {dot.result for dot in dots}
    pending = list(seen)
    while pending:
        value = pending.pop()
        for user in users[value]:
            if (isinstance(user, Dot) and user.x is value) or (isinstance(user, Reduce) and user.axis == 1):
                return True
            if isinstance(user, Elementwise | Move | ControlFlow):
                reached = [result for result in user.results if result.shape and result not in seen]
                seen.update(reached)
                pending += reached
    return False


def left_comes_from_shared(dot: Dot) -> bool:
    """Whether the left operand is worked out from a shared tile, and could then stay in registers."""
    seen, pending = set(), [(dot.x, False)] if dot.instruction.chains else []
    while pending:
        value, is_moved = item = pending.pop()
        if item in seen:
            continue
        seen.add(item)
        if value.made_by(FromShared) and not (
            is_moved and value.dtype in (f16, bf16, f32)
        ):  # codes move as they unpack
            return True
        if isinstance(op := value.op, Elementwise | Concat | Rearrange):
            pending += [(operand, is_moved or isinstance(op, Rearrange)) for operand in op.operands]
    return False


def tile_accumulator(schedule: Schedule, shape: tuple[int, ...]) -> WarpTiling:
    def cost(tiling: WarpTiling) -> tuple[int, ...]:
        by_warpgroups = schedule.tiled_for is not None and suits(schedule.tiled_for, tiling, shape)
        prefers_rows = by_warpgroups or schedule.prefers_whole_rows
        fragments_loaded = 2 * tiling.fragments_m + tiling.fragments_n
        return not by_warpgroups, tiling.layout.registers, prefers_rows * tiling.warps_n, fragments_loaded

    splits = [(along, schedule.warps // along) for along in range(schedule.warps, 0, -1) if schedule.warps % along == 0]
    return min((WarpTiling.covering(shape, *split) for split in splits), key=cost)


def suits(row: ProductInstruction, tiling: WarpTiling, shape: tuple[int, ...]) -> bool:
    return tiling.warps_m % row.warps == 0 and tiling.layout.extents == shape and tiling.columns in row.n
