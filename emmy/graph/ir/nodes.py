"""A program on whole tensors. Nodes are values: only `Write`, and a `Scatter` into an input, change memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from emmy import DType
from emmy.graph.ir.index import Index, Shape, Size, product
from emmy.ops.codes import Codes

_serials = itertools.count()


@dataclass(eq=False, repr=False)
class Node:
    shape: Shape
    dtype: Any  # a DType, or None for a value that only foreign calls understand
    operands: tuple[Node, ...]
    name: str = field(default="", init=False)  # dotted, as the module that made it is named
    serial: int = field(default_factory=_serials.__next__, init=False)
    strides: Shape | None = field(default=None, init=False)  # of its buffer, once those are fixed
    is_claimed: bool = field(default=False, init=False)  # its buffer leaves the program
    range: tuple[Size, Size] | None = field(default=None, init=False)  # of an integer's values, where that is known

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def source(self) -> Node:
        return self.operands[0]

    @property
    def attributes(self) -> tuple[Any, ...]:
        """With its class, shape, dtype and operands, all that decides its value."""
        return ()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name}: {self.dtype}{list(self.shape)}, {self.attributes})"


class Input(Node):
    pass


class Inlined(Node):
    """Any of its elements can be worked out alone, wherever it is needed."""


@dataclass(eq=False, repr=False)
class Constant(Inlined):
    """One number everywhere. As a `str` it is Python for the host, such as the square root of a length."""

    value: bool | int | float | str

    @property
    def attributes(self) -> tuple[Any, ...]:
        return (repr(self.value),)


@dataclass(eq=False, repr=False)
class Iota(Inlined):
    """Each element is a function of its position."""

    formula: Size

    @property
    def attributes(self) -> tuple[Any, ...]:
        return (self.formula,)


@dataclass(eq=False, repr=False)
class View(Inlined):
    """view[position] is source[index(position)]. The source is never a view."""

    index: Index

    @property
    def attributes(self) -> tuple[Any, ...]:
        return self.index


@dataclass(eq=False, repr=False)
class Pointwise(Inlined):
    """Its operands have its shape. Floats are worked on in f32, and only a cast, or a store, rounds them."""

    operation: str
    follows_source: bool = False  # it must be worked out before its first operand is rounded, as a bias is added

    @property
    def attributes(self) -> tuple[Any, ...]:
        return self.operation, self.follows_source


@dataclass(eq=False, repr=False)
class Concat(Inlined):
    axis: int

    @property
    def attributes(self) -> tuple[Any, ...]:
        return (self.axis,)


@dataclass(eq=False, repr=False)
class Indexing(Node):
    """Reaches into its first operand. Where `index` has None, the next of its last operands gives the position."""

    index: tuple[Size | None, ...]

    @property
    def attributes(self) -> tuple[Any, ...]:
        return self.index

    @property
    def positions(self) -> tuple[Node, ...]:
        return self.operands[len(self.operands) - self.index.count(None) :]


class Gather(Indexing, Inlined):
    pass


@dataclass(eq=False, repr=False)
class Scatter(Indexing):
    """Its first operand's buffer, once the second has been stored or added there. A position outside it is dropped."""

    adds: bool

    @property
    def attributes(self) -> tuple[Any, ...]:
        return *self.index, self.adds


class Copy(Node):
    """Its source, in a buffer of its own."""


class Write(Node):
    """Overwrites its first operand, an input, with the second. It comes after all else."""


@dataclass(eq=False, repr=False)
class Reduce(Node):
    """Over its source's axes beyond its own."""

    combine: str  # a method of tiles
    is_partial: bool = False  # the first half of a split one, which is there to spread the work

    @property
    def attributes(self) -> tuple[Any, ...]:
        return self.combine, self.is_partial


class Scan(Node):
    """Running sums along the last axis."""


class Product(Node):
    """[batch, M, K] @ [batch, K, N]. With a third operand, `ends`, the rows up to each end meet their own matrix."""

    @property
    def is_grouped(self) -> bool:
        return len(self.operands) > 2

    def operands_along(self, axis: int) -> list[int]:
        """The numbers of those that differ between its rows, which are axis 1, or its columns."""
        return [axis - 1]


@dataclass(eq=False, repr=False)
class QuantizedProduct(Product):
    """Of one matrix. The left operand's arrays are [1, M, K] in blocks, and the weight's are [1, K, N] in blocks.

    The forms hold the numbers of their operands in the place of arrays. `x_form` is None for a plain left operand.
    """

    x_form: Codes | None
    form: Codes

    @property
    def attributes(self) -> tuple[Any, ...]:
        return self.x_form, self.form

    @property
    def is_grouped(self) -> bool:
        return False

    def operands_along(self, axis: int) -> list[int]:
        form = self.x_form if axis == 1 else self.form
        numbers = [0] if form is None else [number for number in form.arrays if number is not None]
        return [number for number in numbers if self.operands[number].shape[axis] != 1]


@dataclass(eq=False, repr=False)
class Call(Node):
    """A line of the host's Python. `text` is a format for the operands, and then for the results that it is handed.

    The library's calls take strided views. A foreign call takes whole buffers, and cannot be replayed.
    """

    text: str
    is_foreign: bool = False
    results: list[Result] = field(default_factory=list)

    @property
    def attributes(self) -> tuple[Any, ...]:
        return (self.text,)


@dataclass(eq=False, repr=False)
class Result(Node):
    is_handed: bool  # its buffer is allocated for the call, which otherwise returns it
    then: tuple[str, ...] = ()  # lines that follow the call, with {0} for this result


class Graph(NamedTuple):
    inputs: list[Node]
    symbols: dict[str, str]  # each one's value, as a format for the inputs
    effects: list[Node]  # writes, and calls that must run although nothing uses them
    outputs: list[Node]
    returned: str  # a format for the outputs
    imports: dict[str, list[str]]  # the modules that its calls may need, each with the names to take from it
    device: str  # Python for an array on the device


def home(node: Node) -> Node:
    """The node whose buffer holds this one."""
    while isinstance(node, Scatter | Write):
        node = node.source
    return node


def beneath(node: Node) -> Node:
    return node.source if isinstance(node, View) else node


def is_float(dtype: DType | None) -> bool:
    return dtype is not None and dtype.is_float


def in_order(roots: Iterable[Node]) -> list[Node]:
    """All that the roots need, operands first, and otherwise in the order of the program."""
    live = sorted(_operands_first(roots), key=lambda node: node.serial)
    return list(_operands_first(live))


def _operands_first(roots: Iterable[Node]) -> Iterator[Node]:
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
    while stack:
        for operand in stack[-1][1]:
            if operand not in seen:
                seen.add(operand)
                stack.append((operand, iter(operand.operands)))
                break
        else:
            if (node := stack.pop()[0]) is not None:
                yield node
