"""The kernels of a schedule. Groups that are alike, as those of a model's layers are, are written once."""

from __future__ import annotations

from typing import Any

from emmy.graph.fusion.groups import Products, Rows
from emmy.graph.fusion.schedule import Schedule
from emmy.graph.ir.access import strides_of
from emmy.graph.ir.nodes import Node, home
from emmy.graph.writing.body import Array
from emmy.graph.writing.kernel import Kernel
from emmy.graph.writing.products import write_products
from emmy.graph.writing.rows import write_rows
from emmy.graph.writing.terms import Names


class Kernels:
    def __init__(self, schedule: Schedule, names: Names, named: dict[Any, str]) -> None:
        self._schedule, self._names, self.named = schedule, names, named
        self._written: dict[Any, tuple[Kernel, dict[Node, int]]] = {}

    def of(self, group: Rows | Products) -> tuple[str, list[Array | str]]:
        """What to call, and its arguments."""
        key, numbers = self._structure(group)
        if key not in self._written:
            write: Any = write_rows if isinstance(group, Rows) else write_products
            self._written[key] = write(group, self._schedule), numbers
        (kernel, old_numbers), nodes = self._written[key], list(numbers)
        if (text := (kernel.parameters, kernel.lines)) not in self.named:
            self.named[text] = self._names.new(f"{kernel.title}_kernel")
        arguments = [
            one if isinstance(one, str) else one._replace(buffer=nodes[old_numbers[one.buffer]])
            for one in kernel.arguments
        ]
        return kernel.launch.format(kernel=self.named[text]), arguments

    def _structure(self, group: Rows | Products) -> tuple[Any, dict[Node, int]]:
        """All that decides the text but for names, and the nodes in the order in which that meets them."""
        members, numbers, facts = set(group.members), dict[Node, int](), []
        statements, stored = self._schedule.statements, self._schedule.stored

        def number(node: Node) -> int:
            if node not in numbers:
                is_loaded = node in statements and node not in members
                work = () if is_loaded else (type(node), node.attributes, *map(number, node.operands))
                memory = (
                    (strides_of(node), home(node) is node or number(home(node))) if is_loaded or node in stored else ()
                )
                facts.append((node.shape, node.dtype, work, memory, node in self._schedule.rounded))
                numbers[node] = len(numbers)
            return numbers[node]

        if isinstance(group, Rows):
            layout: Any = group.count, *((number(node), placement) for node, placement in group.placements.items())
        else:
            layout = tuple((*map(number, panel.products), None, *map(number, panel.epilogue)) for panel in group.panels)
        return (layout, *facts), numbers
