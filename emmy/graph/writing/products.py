"""Writes a kernel of products with their epilogues. The compiler chooses its tile."""

from __future__ import annotations

import emmy
from emmy.graph.fusion.groups import Panel, Products
from emmy.graph.fusion.schedule import Schedule
from emmy.graph.ir import index as ix
from emmy.graph.ir.access import operand_address
from emmy.graph.ir.index import Index, Size, Variable, nominal
from emmy.graph.ir.nodes import Node, QuantizedProduct, home
from emmy.graph.writing import terms
from emmy.graph.writing.body import Array, Body, Parameters, short_name
from emmy.graph.writing.kernel import Kernel, title_of
from emmy.graph.writing.terms import Axis, Names, Term, indented
from emmy.ops.codes import ARRAYS, Codes, fixed_step, sums_in_integers

_OWN_NAMES = "batch rows cols ks span starts tile quantized slot plan group start stop BM BN BK"


def write_products(group: Products, schedule: Schedule) -> Kernel:
    parameters = Parameters(Names(_OWN_NAMES.split()))
    bodies = [_PanelBody(parameters, panel, schedule) for panel in group.panels]
    first, widths = bodies[0], [panel.shape[2] for panel in group.panels]
    count, m, _ = first.panel.shape
    batch, rows, columns = (parameters.extent(variable) for variable in list(first.axes)[:3])
    lines, span = [], "cols"
    if len(bodies) > 1:
        lines, columns, span = [f"starts = side_by_side(BN, {', '.join(map(str, widths))})"], "starts[-1]", "span"
        work: list[str] = []
        for number, body in reversed(list(enumerate(bodies))):
            own = [f"cols = emmy.span(emmy.maximum(span.start - starts[{number}], 0), BN)", *body.lines]
            if work:  # as arms of one branch they exclude each other, and so their loops can be split
                condition = f"with emmy.when(span.start < starts[{number + 1}]):"
                own = [condition, *indented(own), "with emmy.otherwise():", *indented(work)]
            work = own
    else:
        work = first.lines
    if first.ends is not None:
        lines.append(f"for slot, {span} in emmy.grid((plan.shape[0] * BM, {columns}), tile=(BM, BN)):")
        lines.append("    group, start, stop = (plan[slot.start // BM, field] for field in range(3))")
        lines += indented(["with emmy.when(start < stop):", *indented(["rows = emmy.span(start, BM, stop)", *work])])
    elif count == 1:
        lines += [f"for rows, {span} in emmy.grid(({rows}, {columns}), tile=(BM, BN)):", *indented(work)]
    else:
        extents = f"({batch}, {rows}, {columns})"
        lines += [f"for batch, rows, {span} in emmy.grid({extents}, tile=(None, BM, BN)):", *indented(work)]

    products = [product for panel in group.panels for product in panel.products]
    step = fixed_step(*products[0].attributes) if isinstance(products[0], QuantizedProduct) else None
    constants = ["BM=emmy.auto", "BN=emmy.auto", f"BK={step or 'emmy.auto'}"]
    kernel = Kernel.of(title_of(products), parameters, constants, lines)
    if first.ends is None:
        return kernel
    launch = f"by_groups({{kernel}}, {m})"
    return Kernel(kernel.title, ("plan", *kernel.parameters), kernel.lines, (first.ends, *kernel.arguments), launch)


class _PanelBody(Body):
    def __init__(self, parameters: Parameters, panel: Panel, schedule: Schedule) -> None:
        super().__init__(parameters, [*panel.products, *panel.epilogue], schedule)
        self.panel, self.ends = panel, None
        is_quantized = isinstance(panel.products[0], QuantizedProduct)
        a, b, *ends = panel.products[0].operands[: 2 if is_quantized else 3]
        batch, rows, cols, ks = (
            self._axis(name, extent, size)
            for name, extent, size in zip(
                ("batch", "rows", "cols", "ks"), (*panel.shape, a.shape[2]), ("", "BM", "BN", "BK"), strict=True
            )
        )
        matrix = batch = 0 if panel.shape[0] == 1 else batch
        if ends:
            matrix = self._axis("group", b.shape[0], "")
            node, place = operand_address(ends[0], ix.axes(ends[0].shape), self.statements)
            steps, offset = ix.linear(place)
            self.ends = Array(home(node), ends[0].shape, (*steps.values(),) or (1,), offset)
        sums = [
            parameters.names.new("acc" if len(panel.products) == 1 else f"{short_name(it)}_sum")
            for it in panel.products
        ]
        index = batch, rows, cols
        if is_quantized:
            start, steps_taken = self._quantized_sums(sums)
        else:
            start, steps_taken = self._plain_sums(sums, (batch, rows, ks), (matrix, ks, cols))
        for name, product in zip(sums, panel.products, strict=True):
            own = frozenset(self.axes[it] for it in ix.variables_of(*index))
            self.define(product, index, Term(f"{name}.total()" if is_quantized else name, (), emmy.f32, own))
        stores = [
            self.store(node, panel.index_of(node, index))
            for node in panel.products + panel.epilogue
            if node in self.stored
        ]
        self.lines = [
            *start,
            f"for ks in emmy.tiles({parameters.extent(list(self.axes)[3])}, BK):",
            *indented(terms.Printer(parameters.names, steps_taken).lines),
            *terms.Printer(parameters.names, stores).lines,
        ]

    def _plain_sums(self, sums: list[str], in_a: Index, in_b: Index) -> tuple[list[str], list[Term]]:
        """The lines that start them, and what each step does."""
        span = "rows" if self.ends is None else "emmy.span(start, BM)"
        left = self._operand(self.panel.products[0].source, in_a, span)
        steps = [] if len(sums) == 1 else [Term("tile = {}", [left], left.dtype, frozenset())]
        for name, product in zip(sums, self.panel.products, strict=True):
            operands = [left] * (len(sums) == 1) + [self._operand(product.operands[1], in_b, "cols")]
            steps.append(
                Term(f"{name} += {'{}' if len(sums) == 1 else 'tile'} @ {{}}", operands, emmy.f32, frozenset())
            )
        return [f"{', '.join(sums)} = {', '.join(['emmy.zeros((BM, BN))'] * len(sums))}"], steps

    def _quantized_sums(self, sums: list[str]) -> tuple[list[str], list[Term]]:
        lines: list[str] = []
        for name, product in zip(sums, self.panel.products, strict=True):
            assert isinstance(product, QuantizedProduct)
            x, weight = (
                form and form.holding(*(None if it is None else product.operands[it] for it in form.arrays))
                for form in product.attributes
            )
            if x is not None and not lines:
                lines.append(f"quantized = {self._codes(x, is_weight=False)}")
            left = self._matrix(product.source, is_weight=False) if x is None else "quantized"
            right = self.parameters.names.new(f"{short_name(product)}_weight")
            is_exact = sums_in_integers(x, weight, nominal(product.source.shape[2]))
            lines.append(f"{right} = {self._codes(weight, is_weight=True)}")
            keywords = ", in_integers=True" * is_exact + f", sums={len(sums)}" * (x is None and len(sums) > 1)
            lines.append(f"{name} = Sum({left}, {right}, rows, cols{keywords})")
        return lines, [Term(f"{name}.add(ks)", (), emmy.f32, frozenset()) for name in sums]

    def _codes(self, held: Codes, is_weight: bool) -> str:
        """Python for it, where it holds nodes."""
        texts = {
            name: self._matrix(value, is_weight) if name in ARRAYS else repr(value)
            for name, value in held._asdict().items()
            if name != "kind" and value != Codes._field_defaults.get(name)
        }
        items = [text if name in ("codes", "scales") else f"{name}={text}" for name, text in texts.items()]
        return f'Codes("{held.kind}", {", ".join(items)})'

    def _matrix(self, operand: Node, is_weight: bool) -> str:
        """The name of an array that is all of it, with K last."""
        index = ix.axes(operand.shape)
        node, place = operand_address(operand, index, self.statements)
        order = (2, 1) if is_weight else (1, 2)
        shape, steps = (tuple(items[axis] for axis in order) for items in (operand.shape, ix.steps_along(place, index)))
        strides = tuple(
            dense if n == 1 else step for n, step, dense in zip(shape, steps, ix.dense_strides(shape), strict=True)
        )
        _, rows, cols, ks = list(self.axes)[:4]
        array = Array(home(node), shape, strides, ix.linear(place)[1])
        return self.parameters.array(array, [cols if is_weight else rows, ks])

    def _axis(self, name: str, extent: Size, size: str) -> Size:
        variable = Variable(name, extent)
        self.axes[variable] = Axis(variable, name, "grid", 1 if size else None, len(self.axes), size)
        return variable.value

    def work_out(self, node: Node, index: Index) -> Term:
        if node in self.panel.products:  # an axis of length 1 has lost its variable on the way
            return next(term for (product, _), term in self.values.items() if product is node)
        return super().work_out(node, index)

    def _operand(self, operand: Node, index: Index, span: str) -> Term:
        """The array has its axes as memory does, so a weight is loaded as it lies, and then transposed."""
        node, place = operand_address(operand, index, self.statements)
        steps, offset = ix.linear(place)
        sides = [next(iter(ix.variables_of(position))) for position in index[1:]]
        picks = [position for position in steps if position not in sides]
        strides = {variable: steps.get(variable, 0) for variable in sides}
        is_transposed = strides[sides[0]] == 1 and strides[sides[1]] != 1
        sides = sides[::-1] if is_transposed else sides
        if sides[0].extent == 1:
            strides[sides[0]] = sides[1].extent * max(strides[sides[1]], 1, key=nominal)
        shape = tuple(position.extent for position in (*picks, *sides))
        array = Array(home(node), shape, (*(steps[it] for it in picks), *(strides[it] or 1 for it in sides)), offset)
        items = ["{}"] * len(picks) + ["ks" if variable.name == "ks" else span for variable in sides]
        text = f"{self.parameters.array(array, [*picks, *sides])}[{', '.join(items)}]{'.T' * is_transposed}"
        return Term(text, [self.formula(position.value) for position in picks], operand.dtype, frozenset(), hint="tile")
