"""Values, operations and regions, with the few traversals that every pass needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from emmy.errors import Location
from emmy.ir.types import ArrayType, DType, Type


class Value:
    """Defined once: by `op`, or as a region's argument, where `op` is None."""

    __slots__ = ("name", "op", "type")

    def __init__(self, type: Type, name: str | None = None, op: Op | None = None) -> None:
        self.type: Any = type
        self.name = name  # a hint for the printer and for messages
        self.op = op

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def constant(self) -> Any:
        """The Python number of a `const`, else None."""
        return self.op.attrs["value"] if self.op is not None and self.op.kind == "const" else None

    def made_by(self, *kinds: str) -> Op | None:
        return self.op if self.op is not None and self.op.kind in kinds else None

    def __repr__(self) -> str:
        return f"<{self.name or (self.op.kind if self.op else 'argument')}: {self.type}>"


class Region:
    """A list of operations. It sees the values of the regions around it, and hands `results` to its owner."""

    __slots__ = ("arguments", "ops", "results")

    def __init__(self, arguments: Iterable[Value] = (), ops: Iterable[Op] = (), results: Iterable[Value] = ()) -> None:
        self.arguments = list(arguments)
        self.ops = list(ops)
        self.results = list(results)

    def walk(self) -> Iterator[Op]:
        """Every operation at any depth, each before those inside it."""
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()

    def regions(self) -> Iterator[Region]:
        """This region, then all those inside it."""
        yield self
        for op in self.ops:
            for region in op.regions:
                yield from region.regions()

    def substitute(self, mapping: dict[Value, Value]) -> None:
        for region in self.regions():
            region.results = [mapping.get(value, value) for value in region.results]
            for op in region.ops:
                op.operands = [mapping.get(value, value) for value in op.operands]

    def clone(self, mapping: dict[Value, Value]) -> Region:
        """A copy with new values, which are added to `mapping`."""
        arguments = [Value(old.type, old.name) for old in self.arguments]
        mapping.update(zip(self.arguments, arguments, strict=True))
        ops = [op.clone(mapping) for op in self.ops]
        return Region(arguments, ops, [mapping.get(value, value) for value in self.results])


class Op:
    __slots__ = ("attrs", "kind", "location", "operands", "regions", "results")

    def __init__(
        self,
        kind: str,
        operands: Iterable[Value] = (),
        attrs: dict[str, Any] | None = None,
        types: Iterable[Type] = (),
        regions: Sequence[Region] = (),
        location: Location | None = None,
    ) -> None:
        self.kind = kind
        self.operands = list(operands)
        self.attrs = attrs if attrs is not None else {}
        self.results = [Value(type, None, self) for type in types]
        self.regions = regions
        self.location = location

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    def add_result(self, type: Type, name: str | None = None) -> Value:
        self.results.append(Value(type, name, self))
        return self.results[-1]

    def walk(self) -> Iterator[Op]:
        yield self
        for region in self.regions:
            yield from region.walk()

    def inputs(self) -> list[Value]:
        """The operands, and what the regions read from outside."""
        if not self.regions:
            return self.operands
        regions = [inner for region in self.regions for inner in region.regions()]
        inside = {value for region in regions for value in region.arguments}
        inside.update(value for op in self.walk() for value in op.results)
        read = [value for op in self.walk() for value in op.operands]
        read += [value for region in regions for value in region.results]
        return [value for value in dict.fromkeys(read) if value not in inside]

    def clone(self, mapping: dict[Value, Value]) -> Op:
        operands = [mapping.get(value, value) for value in self.operands]
        regions = [region.clone(mapping) for region in self.regions]
        copy = Op(self.kind, operands, dict(self.attrs), (), regions, self.location)
        for old in self.results:
            mapping[old] = copy.add_result(old.type, old.name)
        return copy

    def __repr__(self) -> str:
        return f"<{self.kind} at {self.location}>"


@dataclass
class Program:
    """A kernel. Above thread level its parameters are the caller's arrays and scalars, in order, less any None."""

    name: str
    body: Region
    attrs: dict[str, Any] = field(default_factory=dict)  # what the passes decided for the whole kernel

    @property
    def parameters(self) -> list[Value]:
        return self.body.arguments

    @property
    def arrays(self) -> list[Value]:
        return [value for value in self.parameters if isinstance(value.type, ArrayType)]

    @property
    def grid(self) -> Op | None:
        """The kernel's one grid. Once it is split into roles, each has a copy, and this is the first."""
        return next((op for op in self.body.walk() if op.kind == "grid"), None)

    def ops(self, *kinds: str) -> list[Op]:
        return [op for op in self.body.walk() if op.kind in kinds]

    def written_arrays(self) -> set[Value]:
        return {op.operands[0] for op in self.ops("store", "atomic_add")}

    def written_groups(self) -> set[int]:
        return {array.type.alias_group for array in self.written_arrays()}

    def users(self) -> dict[Value, list[Op]]:
        """For each value, one entry for each use. A region's result counts as a use by the region's owner."""
        users: dict[Value, list[Op]] = defaultdict(list)
        for op in self.body.walk():
            for value in (*op.operands, *(value for region in op.regions for value in region.results)):
                users[value].append(op)
        return users

    def clone(self) -> Program:
        return Program(self.name, self.body.clone({}), dict(self.attrs))
