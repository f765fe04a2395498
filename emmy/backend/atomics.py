"""Lowers atomics on arrays. Where nothing reads the old values, none is fetched, and sums of floats go in vectors."""

from emmy.backend.cluster import owns_warp
from emmy.backend.global_memory import prepare
from emmy.backend.state import Lowering, Rules
from emmy.ir.core import Value
from emmy.ir.ops import Atomic, AtomicCas
from emmy.ir.ops.thread import Atom, Red
from emmy.ir.types import DType, bf16, f16, f32


def _is_native(b: Lowering, combine: str, dtype: DType) -> bool:
    if combine in ("exch", "cas") or not dtype.is_float:
        return dtype.bits >= (16 if combine == "cas" else 32)
    return combine == "add" and (dtype is not bf16 or b.target.has("atomic_bf16"))


def _atomic(b: Lowering, op: Atomic) -> list[list[Value]]:
    tile, layout, values, positions = prepare(b, op)
    dtype, old = op.result.dtype, []
    native, writer = _is_native(b, op.combine, dtype), b.all(b.is_first_copy(layout), *[owns_warp(b)] * op.by_owner)

    def reduce(width: int) -> list[Value]:
        for n in range(0, layout.registers, width):
            address, offset = tile.address(positions[n], n)
            red = Red(offset=offset, bytes=dtype.bytes_for(width), combine=op.combine, dtype=dtype.name)
            operands = b.pack(values[n : n + width]) if width > 1 else [values[n]]
            b.emit(red, [address, *operands], guard=b.all(writer, tile.takes_part(positions[n], n)))
        return []

    if native and op.combine not in ("exch", "cas") and not b.users[op.result]:
        widest = 16 if b.target.has("vector_atomics") else 4
        tile.in_vectors(layout, reduce, dtype.count_in(widest) if dtype in (f16, bf16, f32) else 1)
        return [[]]
    expected = b.registers(op.expected, layout) if isinstance(op, AtomicCas) else []
    for n, value in enumerate(values):
        address, guard = b.add(*tile.address(positions[n], n)), b.all(writer, tile.takes_part(positions[n], n))
        atom = Atom(combine=op.combine, dtype=dtype.name, native=native)
        operands = [address, value, *(b.cast(it, dtype) for it in expected[n : n + 1])]
        old += b.emit(atom, operands, [dtype], guard=guard, otherwise=[b.const(0, dtype)])
    return [old]


RULES: Rules = {Atomic: _atomic}
