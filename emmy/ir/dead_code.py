"""Removes what no effect depends on, down to single results of loops and branches."""

from emmy.ir.core import Op, Region, Value
from emmy.ir.kinds import REMOVABLE


def remove_dead_code(body: Region) -> None:
    keep_only(body, [op for op in body.walk() if op.kind not in REMOVABLE and op.kind not in ("for", "if")])


def keep_only(body: Region, roots: list[Op]) -> None:
    _sweep(body, *needed_by(body, roots))


def needed_by(body: Region, roots: list[Op]) -> tuple[set[Op], set[Value]]:
    """The operations and values that `roots` need in order to run: their data, and the control around them."""
    owners: dict[Op, Op] = {}
    sources: dict[Value, list[Value]] = {}  # where a result or a carried argument gets its value
    for op in body.walk():
        for region in op.regions:
            owners.update(dict.fromkeys(region.ops, op))
        if op.kind == "for":
            (region,) = op.regions
            for initial, argument, last, result in carried(op):
                sources[argument] = [initial, last, result]
                sources[result] = [argument]
        elif op.kind == "if":
            for number, result in enumerate(op.results):
                sources[result] = [region.results[number] for region in op.regions]

    ops: set[Op] = set()
    values: set[Value] = set()
    pending: list[Op | Value] = list(roots)
    while pending:
        item = pending.pop()
        if isinstance(item, Value) and item not in values:
            values.add(item)
            pending += sources.get(item, ())
            if item.op is not None:
                pending.append(item.op)
        elif isinstance(item, Op) and item not in ops:
            ops.add(item)
            pending += item.operands[:3] if item.kind == "for" else item.operands
            if item in owners:
                pending.append(owners[item])
    return ops, values


def slice_of(region: Region, values: list[Value]) -> list[Op]:
    """The region's own operations that these values come from, in order."""
    wanted = {value.op for value in values}
    for op in reversed(region.ops):
        if op in wanted:
            wanted.update(value.op for value in op.inputs())
    return [op for op in region.ops if op in wanted]


def carried(loop: Op) -> list[tuple[Value, Value, Value, Value]]:
    """For each carried value: what it starts as, its name in the body, what the body hands on, and the result."""
    (body,) = loop.regions
    return list(zip(loop.operands[3:], body.arguments[1:], body.results, loop.results, strict=True))


def _sweep(region: Region, ops: set[Op], values: set[Value]) -> None:
    region.ops = [op for op in region.ops if op in ops]
    for op in region.ops:
        if op.kind in ("for", "if"):
            kept = [number for number, result in enumerate(op.results) if result in values]
            op.results = [op.results[number] for number in kept]
            for inner in op.regions:
                inner.results = [inner.results[number] for number in kept]
            if op.kind == "for":
                op.operands[3:] = [op.operands[3 + number] for number in kept]
                op.regions[0].arguments[1:] = [op.regions[0].arguments[1 + number] for number in kept]
        for inner in op.regions:
            _sweep(inner, ops, values)
