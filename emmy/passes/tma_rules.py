"""When an access can be an asynchronous copy. Each rule returns its reason for refusing, for `.explain()`."""

from emmy.ir.access import Access, Index
from emmy.ir.core import Value
from emmy.ir.facts import Facts
from emmy.ir.scheduled import box_rows
from emmy.targets import Target


def block_refusal(access: Access) -> str | None:
    """Any copy moves a plain 2-D block."""
    if any(index.is_gather for index in access.indices):
        return "it is indexed by a tile"
    if len(access.shape) != 2 or sum(index.tile_axis is not None for index in access.indices) != 2:
        return "it is not indexed by exactly two spans (a span of size 1 counts) and otherwise by scalars"
    if access.mask.constant is not True:
        return "it has a mask"
    return None


def load_refusal(access: Access, written_groups: set[int]) -> str | None:
    if access.array.type.alias_group in written_groups:
        return "the kernel writes this memory"
    if repr(access.value.constant) not in ("0", "0.0", "False"):
        return "its fill is not zero"
    return block_refusal(access)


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


def copy_refusal(access: Access, facts: Facts, least_bytes: int) -> str | None:
    index, array = inner_span(access), access.array
    if index is None or index.tile_axis is None:
        return f"neither span runs along an axis of `{array.name}` whose stride is one element"
    if array.type.alignment < least_bytes:
        return (
            f"the address and row pitch of `{array.name}` must be multiples of {least_bytes} bytes, "
            f"and are only multiples of {array.type.alignment}"
        )
    if access.shape[index.tile_axis] * array.dtype.bytes % 16:
        return "a row of the tile is no multiple of 16 bytes"
    if vector_bytes(access, facts) < least_bytes:
        return f"the start of the contiguous span cannot be proved a multiple of {least_bytes} bytes"
    return None


def tma_refusal(access: Access, facts: Facts, target: Target) -> str | None:
    array: Value = access.array
    if not target.has("tma"):
        return f"{target.name} has no TMA"
    if reason := copy_refusal(access, facts, 16):
        return reason
    if not array.type.forward_strides:
        return f"`{array.name}` has a stride that is zero, negative or too large"
    if array.type.long_axes or len(array.shape) > 5:
        return f"`{array.name}` has more than 5 axes, or one longer than 2**29"
    index = inner_span(access)
    assert index is not None and index.tile_axis is not None
    if box_rows(access.shape[1 - index.tile_axis]) is None:
        return "the tile has more than 256 rows, and they are no multiple of 8"
    return None
