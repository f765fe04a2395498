"""Writes the module: the kernels, the functions that launch them, and `run`.

The launches are cut into parts at foreign calls and between a model's layers. Parts with the same text are one
function, and its launches are replayed.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from emmy.graph.fusion.groups import Group
from emmy.graph.fusion.schedule import Schedule, members_of, schedule
from emmy.graph.ir import index as ix
from emmy.graph.ir.access import address, extent_of, strides_of, through_view
from emmy.graph.ir.nodes import Call, Graph, Input, Node, Result, home
from emmy.graph.writing.body import Array, short_name
from emmy.graph.writing.kernels import Kernels
from emmy.graph.writing.terms import Names, dtype_text, indented, tuple_text
from emmy.graph.writing.wrapping import wrapped

_HELPERS: dict[str, list[str]] = {
    "math": [],
    "emmy": [],
    "emmy.graph.library": ["functions"],
    "emmy.graph.library.buffers": ["replayed", "strided", "takes"],
    "emmy.graph.library.convolution": ["convolve"],
    "emmy.graph.library.paging": ["attend_to_pages"],
    "emmy.graph.library.sorting": ["argsort", "largest"],
    "emmy.graph.library.tiles": ["side_by_side", "by_groups"],
    "emmy.ops.codes": ["Codes", "Sum"],
}
_RESERVED = [name for names in _HELPERS.values() for name in names]


class Step(NamedTuple):
    text: str  # a format for the arguments
    arguments: Sequence[Array | Node | str]  # a node is passed as it is
    made: list[Node]  # the buffers that are allocated for it
    returned: Sequence[Node]
    layer: str
    is_foreign: bool = False

    @property
    def buffers(self) -> list[Node]:
        return [one.buffer if isinstance(one, Array) else one for one in self.arguments if not isinstance(one, str)]


class Module:
    """Python source for one graph, or for the several of a program that has breaks."""

    def __init__(self) -> None:
        self.names = Names(_RESERVED)
        self.kernels: dict[tuple[tuple[str, ...], tuple[str, ...]], str] = {}  # names, by their parameters and lines
        self.parts: dict[tuple[str, ...], str] = {}  # names, by their lines
        self.devices: dict[str, str] = {}
        self._imports = dict(_HELPERS)
        self._runs: list[list[str]] = []

    def add(self, graph: Graph) -> str:
        """The name of the function that takes its inputs, and returns its outputs."""
        name = self.names.new("run")
        if graph.device not in self.devices:
            self.devices[graph.device] = self.names.new("DEVICE")
        self._imports |= graph.imports
        self._runs.append(_Writer(self, graph, schedule(graph)).run(name))
        return name

    @property
    def text(self) -> str:
        functions = [
            ["@emmy.kernel", f"def {name}({', '.join(parameters)}):", *indented(lines)]
            for (parameters, lines), name in self.kernels.items()
        ]
        functions += [
            ["@replayed", f"def {name}{head}", *indented(lines)] for (head, *lines), name in self.parts.items()
        ]
        body = "\n\n\n".join("\n".join(map(wrapped, lines)) for lines in (*functions, *self._runs))
        devices = [f"{name} = {text}" for text, name in self.devices.items()]
        return "\n".join([*_imports("\n".join([*devices, body]), self._imports), "", *devices, "", "", body, ""])


class _Writer:
    def __init__(self, module: Module, graph: Graph, plan: Schedule) -> None:
        self.module, self.graph, self.plan = module, graph, plan
        self.symbols = {*graph.symbols, *(line.split()[0] for node in plan.statements for line in _sequel(node))} - {
            "{0}"
        }
        module.names.reserve([*self.symbols, *graph.imports, *itertools.chain(*graph.imports.values())])
        self.names, self.kernels = module.names, Kernels(plan, module.names, module.kernels)
        self.shapes: dict[Node, ix.Shape] = {}  # as each buffer was allocated

    def _step(self, group: Group) -> Step:
        members = members_of(group)
        layer = "".join(re.findall(r"^.*?\b\d+\b", members[0].name))
        if not isinstance(group, Call):
            callee, arguments = self.kernels.of(group)
            made = [node for node in members if node in self.plan.stored and home(node) is node]
            return Step(f"{callee}({', '.join(['{}'] * len(arguments))})", arguments, made, (), layer)
        made = [result for result in group.results if result.is_handed]
        returned = [result for result in group.results if not result.is_handed]
        if group.is_foreign:
            return Step(group.text, [*map(home, group.operands)], [], returned, layer, is_foreign=True)
        return Step(group.text, [*map(_array_of, [*group.operands, *made])], made, returned, layer)

    def run(self, name: str) -> list[str]:
        empty = [node for node in self.plan.statements if 0 in node.shape and not isinstance(node, Input | Result)]
        steps = [Step("", (), empty, (), "")] * bool(empty) + [*map(self._step, self.plan.groups)]
        graph, names = self.graph, self.names.inner()
        parts = list(_parts(steps, {*map(home, graph.outputs)}))
        known = {node: names.new(node.name) for node in graph.inputs}
        inputs = list(known.values())
        lines = [f"{symbol} = {value.format(*inputs)}" for symbol, value in graph.symbols.items()]
        last_uses = {node: number for number, part in enumerate(parts) for step in part for node in step.buffers}
        last_uses |= dict.fromkeys(map(home, graph.outputs), len(parts))
        for number, part in enumerate(parts):
            made = [node for step in part for node in (*step.made, *step.returned)]
            taken = [node for node in dict.fromkeys(node for step in part for node in step.buffers) if node not in made]
            if part[0].is_foreign:
                known |= {node: names.new(short_name(node)) for node in made}
                lines += self._lines(part[0], known)
                taken += made
            else:
                kept = [node for node in made if last_uses.get(node, number) > number]
                call = self._part(part, taken, kept, known)
                known |= {node: names.new(short_name(node)) for node in kept}
                lines.append(f"{_targets([known[node] for node in kept])}{call}")
            dead = [known[it] for it in taken if last_uses.get(it, number) == number and not isinstance(it, Input)]
            lines += [f"del {', '.join(dead)}"] * (bool(dead) and number + 1 < len(parts))
        returned = graph.returned.format(*(known[home(node)] for node in graph.outputs))
        layouts = [f"{known[node]}={_layout_text(node)}" for node in graph.inputs if node.dtype is not None]
        return [
            f"@takes({', '.join(layouts)})",
            f"def {name}({', '.join(inputs)}):",
            *indented([*lines, f"return {returned}"]),
        ]

    def _part(self, steps: list[Step], taken: list[Node], kept: list[Node], outer: dict[Node, str]) -> str:
        """The call of its function."""
        names = self.names.inner()
        known = {node: names.new(short_name(node)) for node in taken}
        lines = []
        for step in steps:
            known |= {node: names.new(short_name(node)) for node in (*step.made, *step.returned)}
            lines += self._lines(step, known)
        lines += [f"return {', '.join(known[node] for node in kept)}"] * bool(kept)
        symbols = sorted(self.symbols.intersection(re.findall(r"\w+", " ".join(lines))))
        text = f"({', '.join([*(known[node] for node in taken), *symbols])}):", *lines
        if text not in self.module.parts:
            self.module.parts[text] = self.names.new(
                f"launch_{max(step.layer for step in steps).removeprefix('model.') or 'kernels'}"
            )
        return f"{self.module.parts[text]}({', '.join([*(outer[node] for node in taken), *symbols])})"

    def _lines(self, step: Step, known: dict[Node, str]) -> list[str]:
        lines, device = [], self.module.devices[self.graph.device]
        for node in step.made:
            self.shapes[node] = shape = _allocated_shape(node, step)
            lines.append(f"{known[node]} = emmy.empty({tuple_text(shape)}, {dtype_text(node.dtype)}, like={device})")
        arguments = [self._argument(one, known) for one in step.arguments]
        lines += [_targets([known[node] for node in step.returned]) + step.text.format(*arguments)] * bool(step.text)
        return lines + [line.format(known[node]) for node in step.returned for line in _sequel(node)]

    def _argument(self, one: Array | Node | str, known: dict[Node, str]) -> str:
        if not isinstance(one, Array):
            return one if isinstance(one, str) else known[one]
        shape = self.shapes.get(one.buffer, one.buffer.shape)
        strides = ix.dense_strides(shape) if one.buffer in self.shapes else strides_of(one.buffer)
        if one.shape == shape and one.offset == 0 and _are_alike(shape, strides, one.strides):
            return known[one.buffer]
        facts = [tuple_text(one.shape)]
        facts += [tuple_text(one.strides)] * (not _are_alike(one.shape, one.strides, ix.dense_strides(one.shape)))
        return f"strided({', '.join([known[one.buffer], *facts, *[f'offset={one.offset}'] * (one.offset != 0)])})"


def _parts(steps: list[Step], outputs: set[Node]) -> Iterator[list[Step]]:
    """A part holds its scratch memory to its end, so the last layer's has gone before the results take theirs."""
    part, layer = list[Step](), ""
    for step in steps:
        is_after_layers = bool(layer and not step.layer and outputs.intersection(step.made))
        if part and (step.is_foreign or part[-1].is_foreign or step.layer not in ("", layer) or is_after_layers):
            yield part
            part = []
        part.append(step)
        layer = "" if is_after_layers else step.layer or layer
    if part:
        yield part


def _sequel(node: Node) -> tuple[str, ...]:
    return node.then if isinstance(node, Result) else ()


def _array_of(operand: Node) -> Array | Node:
    if operand.dtype is None:
        return operand
    index = ix.axes(operand.shape)
    node, position = through_view(operand, index)
    place = address(node, position)
    return Array(home(node), operand.shape, ix.steps_along(place, index), ix.linear(place)[1])


def _are_alike(shape: ix.Shape, strides: ix.Shape, others: ix.Shape) -> bool:
    return ix.offset_of(ix.axes(shape), strides) == ix.offset_of(ix.axes(shape), others)


def is_dense(node: Node) -> bool:
    """A claimed buffer has its node's shape if so, and otherwise one axis."""
    return 0 in node.shape or _are_alike(node.shape, strides_of(node), ix.dense_strides(node.shape))


def _allocated_shape(node: Node, step: Step) -> ix.Shape:
    """That in which it is first written, where that serves: most who read it will want the same."""
    arrays = [one for one in step.arguments if isinstance(one, Array) and one.buffer is node and not node.is_claimed]
    for one in arrays:
        if ix.product(one.shape) == extent_of(node) and _are_alike(one.shape, one.strides, ix.dense_strides(one.shape)):
            return one.shape
    return node.shape if is_dense(node) else (extent_of(node),)


def _layout_text(node: Node) -> str:
    facts = [dtype_text(node.dtype), _sizes_text(node.shape), *[_sizes_text(strides_of(node))] * (not is_dense(node))]
    return f"({', '.join(facts)})"


def _sizes_text(sizes: Iterable[ix.Size]) -> str:
    return tuple_text([size if isinstance(size, int) else f'"{size}"' for size in sizes])


def _targets(names: list[str]) -> str:
    return f"{', '.join(names)} = " * bool(names)


def _imports(body: str, modules: dict[str, list[str]]) -> list[str]:
    words = set(re.findall(r"(?<![\w.])\w+(?=[.(\n])", body))
    lines = [f"import {module}" for module, names in modules.items() if not names and module in words]
    for module, names in modules.items():
        lines += [f"from {module} import {', '.join(used)}"] if (used := [it for it in names if it in words]) else []
    return lines
