"""The asynchronous copy instructions."""

from emmy.ir.machine import CopyInstruction
from emmy.ir.types import Memory

_GLOBAL, _SHARED = Memory.GLOBAL, Memory.SHARED

# TMA is slow to fill rows outside its map. From this height a box is trimmed, unless it lacks no more rows than this.
FEWEST_TRIMMED_ROWS, MOST_FILLED_ROWS = 32, 3

CP_ASYNC = CopyInstruction("cp.async", _GLOBAL, _SHARED, alignment=4, completion="groups")
CP_ASYNC_BY_PRODUCER = CopyInstruction("cp.async", _GLOBAL, _SHARED, 4, "mbarrier", needs="warp_roles")
TMA_LOAD = CopyInstruction(
    "TMA", _GLOBAL, _SHARED, 16, "mbarrier", has_tensor_map=True, most_axes=5, most_rows=256, rounding="rn", needs="tma"
)
TMA_STORE = CopyInstruction(
    "TMA", _SHARED, _GLOBAL, 16, "groups", has_tensor_map=True, most_axes=5, most_rows=256, needs="tma"
)
