"""Programs as text. The text holds everything that decides the generated code, so it can key a cache."""

from collections import Counter
from collections.abc import Iterable

from emmy.ir.access import Access, Index
from emmy.ir.core import Op, Region, Value
from emmy.ir.ops import ArrayOp, AtomicCas, Const, Write
from emmy.ir.program import Program
from emmy.ir.schedule import Schedule


def format_program(program: Program, *, locations: bool = False) -> str:
    printer = _Printer(locations)
    head = f"kernel {program.name}({printer.declare(program.parameters)})"
    printer.lines += [head, *_decisions(program.schedule)]
    printer.region(program.body, "  ")
    legend = [f"{name} = {layout}" for layout, name in printer.layouts.items()]
    return "\n".join(legend + printer.lines) + "\n"


def _decisions(schedule: Schedule) -> list[str]:
    undecided = vars(Schedule())
    return [f"  # {name} = {value}" for name, value in vars(schedule).items() if str(value) != str(undecided[name])]


class _Printer:
    def __init__(self, locations: bool) -> None:
        self.locations = locations
        self.lines: list[str] = []
        self.names: dict[Value, str] = {}
        self.taken: Counter[str] = Counter()
        self.layouts: dict[object, str] = {}

    def declare(self, values: Iterable[Value]) -> str:
        texts = []
        for value in values:
            stem = value.name or ""
            self.names[value] = f"%{stem}" + (f"{'.' * bool(stem)}{self.taken[stem]}" if stem in self.taken else "")
            if not stem:
                self.names[value] = f"%{self.taken[stem]}"
            self.taken[stem] += 1
            texts.append(f"{self.names[value]}: {value.type}{self.layout(getattr(value.type, 'layout', None))}")
        return ", ".join(texts)

    def layout(self, layout: object) -> str:
        return "" if layout is None else " " + self.layouts.setdefault(layout, f"#layout{len(self.layouts)}")

    def use(self, *values: Value) -> str:
        return ", ".join(
            self.names.get(value, "%undefined") if value.constant is None else f"{value.constant!r}:{value.dtype}"
            for value in values
        )

    def region(self, region: Region, indent: str) -> None:
        for op in region.ops:
            if not isinstance(op, Const):  # constants are written where they are used
                self.op(op, indent)
        if region.results:
            self.lines.append(f"{indent}yield {self.use(*region.results)}")

    def op(self, op: Op, indent: str) -> None:
        defaults, unprinted = type(op), op.unprinted
        attrs = {k: x for k, x in op.attributes.items() if k not in unprinted and x != getattr(defaults, k, ...)}
        if isinstance(op, ArrayOp):
            operands = self.access(op.access, "value" if isinstance(op, Write) else "fill")
            operands += f" expected {self.use(op.expected)}" if isinstance(op, AtomicCas) else ""
        else:
            operands = self.use(*op.operands)
        if attrs.get("renaming"):
            attrs["renaming"] = "free"
        if "layout" in attrs:
            attrs["layout"] = self.layout(attrs["layout"]).strip()
        text = f"{op.kind} {operands}".rstrip()
        if attrs:
            pairs = (f"{key}={value!r}" if isinstance(value, str) else f"{key}={value}" for key, value in attrs.items())
            text += " {" + ", ".join(pairs) + "}"
        if op.results:
            text = f"{self.declare(op.results)} = {text}"
        if self.locations and op.location:
            text += f"  # {op.location}"
        self.lines.append(indent + text)
        for number, region in enumerate(op.regions):
            if region.arguments:
                self.lines.append(f"{indent}with ({self.declare(region.arguments)}):")
            elif number and (region.ops or region.results):
                self.lines.append(f"{indent}else:")
            self.region(region, indent + "  ")

    def access(self, access: Access, role: str) -> str:
        def position(index: Index) -> str:
            if index.limit is None or index.tile_axis is None:
                return self.use(index.start)
            size = access.shape[index.tile_axis]
            return f"{self.use(index.start)} +{size}@{index.tile_axis} <{self.use(index.limit)}"

        text = f"{self.use(access.array)}[{', '.join(map(position, access.indices))}] {role} {self.use(access.value)}"
        return text if access.mask.constant is True else f"{text} where {self.use(access.mask)}"
