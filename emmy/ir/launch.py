"""What the host must know to launch a lowered program. An `argument` indexes the traced program's parameters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from emmy.errors import EmmyError
from emmy.ir.formula import Formula, evaluate_formula
from emmy.ir.types import DTYPES

MAX_BLOCKS_X = 1 << 30
MAX_PARAMETER_BYTES = 32_764
MAP_BYTES, MAP_ALIGNMENT = 128, 64  # of a tensor map


def count_tiles(extents: Sequence[Formula], steps: Sequence[int], arguments: Sequence[Any]) -> int:
    axes = zip(extents, steps, strict=True)
    return math.prod([max(0, -(-evaluate_formula(extent, arguments) // step)) for extent, step in axes])


@dataclass(frozen=True)
class TensorMap:
    """A tiled tensor map with element strides of 1, no interleave and zero fill. Lists run innermost first.

    Its length along `axes[i]` is max(1, extents[i]): a span's end is folded into the map, and where an extent is not
    positive the kernel only asks for boxes outside it. An empty array's address, or the stride of an axis of length 1,
    is therefore never used, and the host puts anything legal in its place.
    """

    axes: list[int]
    extents: list[Formula]
    box: list[int]
    swizzle: int  # 0, 32, 64 or 128 bytes
    to_tf32: bool = False  # it rounds f32 elements as it loads them
    is_trimmed: bool = False  # its box has only the rows that whole boxes leave over

    def box_for(self, lengths: Sequence[int]) -> list[int]:
        left_over = self.is_trimmed and max(lengths[1], 0) % self.box[1]
        return [self.box[0], left_over, *self.box[2:]] if left_over else self.box


@dataclass(frozen=True)
class Parameter:
    """One parameter of the PTX entry.

    "pointer": the address of the array's first element, i64. "length", "stride": along `axis`, in elements, i32 or
    i64; the stride of an axis of length 0 or 1 is passed as 0. "scalar": its bits in `dtype`, a bool as one byte.
    "tensor_map": 128 bytes by value; the thread program sees an i64, their address.
    """

    kind: str
    argument: int
    dtype: str
    axis: int | None = None
    tensor_map: TensorMap | None = None


@dataclass(frozen=True)
class Launch:
    entry: str  # the PTX entry's name
    parameters: list[Parameter]
    threads: int
    shared_bytes: int  # dynamic, aligned to 1024
    extents: list[Formula]  # of the grid
    steps: list[int]  # how much of each extent one cluster covers
    cluster: int = 1  # blocks in a cluster, along x; the PTX declares it
    persistent: bool = False  # blocks loop over the tiles, so any number of whole clusters will do
    dependent: bool = False  # launch with programmatic stream serialization
    registers: int | None = None  # for each thread at entry, where the program uses setmaxnreg
    wave: int | None = None  # with stream-K, the blocks that a persistent grid has, whatever the card holds

    @property
    def parameter_bytes(self) -> int:
        end = 0
        for parameter in self.parameters:
            size = MAP_BYTES if parameter.kind == "tensor_map" else DTYPES[parameter.dtype].bytes
            end += -end % min(size, MAP_ALIGNMENT) + size
        return end

    def blocks(self, arguments: Sequence[Any], resident_blocks: int) -> tuple[int, int]:
        """The hardware grid (x, y). With x = 0 there is nothing to launch."""
        clusters = count_tiles(self.extents, self.steps, arguments)
        if self.persistent:
            if clusters * self.cluster > MAX_BLOCKS_X:
                raise EmmyError(f"this grid has over {MAX_BLOCKS_X:,} tiles, the limit with TMA. Use larger tiles.")
            return min(clusters, max(1, (self.wave or resident_blocks) // self.cluster)) * self.cluster, 1
        widest = MAX_BLOCKS_X // self.cluster
        return min(clusters, widest) * self.cluster, max(1, -(-clusters // widest))

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "wave" or value}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Launch:
        parameters = [
            Parameter(**{**entry, "tensor_map": entry["tensor_map"] and TensorMap(**entry["tensor_map"])})
            for entry in data["parameters"]
        ]
        return cls(**{**data, "parameters": parameters})
