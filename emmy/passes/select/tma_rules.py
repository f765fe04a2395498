"""When an access can be an asynchronous copy. Each rule returns its reason for refusing, for `.explain()`."""

import math

from emmy.hardware.copies import TMA_LOAD
from emmy.hardware.targets import Target
from emmy.ir.access import Access, Index
from emmy.ir.facts import Facts
from emmy.ir.machine import CopyInstruction
from emmy.ir.scalar import to_bits


def block_refusal(access: Access) -> str | None:
    """A plain 2-D block, which any copy can move."""
    if any(index.is_gather for index in access.indices):
        return "it is indexed by a tile"
    if len(access.shape) != 2 or sum(index.tile_axis is not None for index in access.indices) != 2:
        return "it is not indexed by exactly two spans (a span of size 1 counts) and otherwise by scalars"
    if access.mask.constant is not True:
        return "it has a mask"
    return None


def box_refusal(access: Access) -> str | None:
    """TMA moves a box of spans."""
    if any(index.is_gather for index in access.indices):
        return "it is indexed by a tile"
    if access.mask.constant is not True:
        return "it has a mask"
    if len(access.shape) > 2 and max(_outer_lengths(access)) > (TMA_LOAD.most_rows or math.inf):
        return f"one of its outer spans is longer than {TMA_LOAD.most_rows}"
    return None


def _outer_lengths(access: Access) -> list[int]:
    inner = inner_span(access)
    return [length for axis, length in enumerate(access.shape) if inner is None or axis != inner.tile_axis]


def load_refusal(access: Access, written_groups: set[int]) -> str | None:
    if access.array.type.alias_group in written_groups:
        return "the kernel writes this memory"
    if access.value.constant is None or to_bits(access.value.dtype, access.value.constant):
        return "its fill is not zero"
    if not access.shape:
        return "it has no span"
    if inner_span(access) and as_matrix(access) is None:
        return "the span along the array's contiguous axis is neither the tile's first nor its last"
    return None


def as_matrix(access: Access) -> tuple[tuple[int, int], int] | None:
    """The tile's shape with all axes but the contiguous one merged, and which of the two that one is."""
    inner = inner_span(access)
    if inner is None or inner.tile_axis is None:
        return None
    rows, columns = math.prod(_outer_lengths(access)), access.shape[inner.tile_axis]
    if inner.tile_axis == len(access.shape) - 1:
        return (rows, columns), 1
    return ((columns, rows), 0) if math.prod(access.shape[: inner.tile_axis]) == 1 else None


def inner_span(access: Access) -> Index | None:
    """The span that runs along the array's contiguous axis."""
    index = access.contiguous_index
    return index if index is not None and index.tile_axis is not None else None


def vector_bytes(access: Access, facts: Facts) -> int:
    """The widest aligned piece, up to 16 bytes, that the rows of a block are made of."""
    index, size = inner_span(access), access.array.dtype.bytes
    if index is None or index.tile_axis is None:
        return 0
    width = access.array.type.alignment
    while width > size and (
        access.shape[index.tile_axis] * size % width or not facts.divides(width // size, index.start)
    ):
        width //= 2
    return width


def copy_refusal(access: Access, facts: Facts, row: CopyInstruction, target: Target) -> str | None:
    index, array = inner_span(access), access.array
    if row.needs is not None and not target.has(row.needs):
        return f"{target.name} has no {row.name}"
    if index is None or index.tile_axis is None:
        return f"no span runs along an axis of `{array.name}` whose stride is one element"
    if array.type.alignment < row.alignment:
        return (
            f"the address and row pitch of `{array.name}` must be multiples of {row.alignment} bytes, "
            f"and are only multiples of {array.type.alignment}"
        )
    if array.dtype.bytes_for(access.shape[index.tile_axis]) % 16:
        return "a row of the tile is no multiple of 16 bytes"
    if vector_bytes(access, facts) < row.alignment:
        return f"the start of the contiguous span cannot be proved a multiple of {row.alignment} bytes"
    if row.has_tensor_map and not array.type.forward_strides:
        return f"`{array.name}` has a stride that is zero, negative or too large"
    if row.most_axes is not None and (array.type.long_axes or len(array.shape) > row.most_axes):
        return f"`{array.name}` has more than {row.most_axes} axes, or one longer than 2**29"
    if len(access.shape) == 2 and row.box_rows(access.shape[1 - index.tile_axis]) is None:
        return f"the tile has more than {row.most_rows} rows, and they are no multiple of 8"
    return None
