"""Deletes or weakens each wait, fence and barrier of the lowered GEMM in turn. The simulator must notice."""

from collections import Counter

import numpy as np
import pytest

import emmy
import emmy.cpu.sim
from emmy.cpu.sim import simulate
from emmy.ir.builder import Builder
from emmy.ir.ops.thread import BarrierSync, WarpBarrier
from emmy.ops.gemm import product

SYNCHRONISING = ("bar.", "cluster.", "fence.", "mbarrier.", "griddepcontrol.wait")
GROUPING = (".commit", ".wait", ".wait_read", ".fence")

# Options and a tile. The wide tiles go out in enough pieces to reuse the buffers of the TMA store.
SCHEDULES = {
    "sm_80": ({"target": "sm_80"}, (64, 64, 32)),
    "sm_86-hybrid": ({"target": "sm_86", "accumulate": "hybrid"}, (64, 64, 32)),
    "sm_89": ({"target": "sm_89"}, (128, 64, 32)),
    "sm_90a": ({"target": "sm_90a", "cluster": 1}, (128, 192, 32)),
    "sm_90a-cluster": ({"target": "sm_90a", "cluster": (2, 1)}, (128, 64, 32)),
    "sm_90a-cp_async": ({"target": "sm_90a", "transport": "cp_async"}, (64, 64, 32)),
    "sm_120": ({"target": "sm_120"}, (128, 128, 32)),
    "sm_120-hybrid": ({"target": "sm_120", "accumulate": "hybrid"}, (64, 64, 32)),
}


def deleted(op, threads):
    """Whatever the instruction handed on goes straight through."""
    return [], dict(zip(op.results, op.operands, strict=False))


def changed(attribute, by):
    def change(op, threads):
        setattr(op, attribute, getattr(op, attribute) + by)
        return [op], {}

    return change


def warp_wide(op, threads):
    return [WarpBarrier().bind(location=op.location)], {}


def block_wide(op, threads):
    return [BarrierSync(id=0, threads=threads).bind(location=op.location)], {}


def other_parity(op, threads):
    build = Builder(location=op.location)
    op.operands[1] = build.apply("xor", op.operands[1], 1)
    return [*build.region.ops, op], {}


def mutations(op):
    if op.kind.startswith(SYNCHRONISING) or op.kind.endswith(GROUPING):
        yield "deleted", deleted
    if "pending" in op.attributes:
        yield "one more group pending", changed("pending", 1)
    if op.kind == "bar.sync":
        yield "only within the warp", warp_wide
    if op.kind == "cluster.sync":
        yield "only within the block", block_wide
    if op.kind == "mbarrier.wait":
        yield "the other parity", other_parity
    if op.kind == "mbarrier.init" and op.count > 1:
        yield "one arrival fewer", changed("count", -1)
    if op.kind == "mbarrier.arrive.expect_tx":
        yield "fewer bytes", changed("bytes", -16)


def mutants(program, threads):
    seen = Counter()
    for number, original in enumerate(program.body.walk()):
        seen[original.kind] += 1
        for name, mutate in mutations(original):
            mutant = program.clone()
            op = list(mutant.body.walk())[number]
            region = next(region for region in mutant.body.regions() if op in region.ops)
            position = region.ops.index(op)
            region.ops[position : position + 1], renamed = mutate(op, threads)
            mutant.body.substitute(renamed)
            yield f"{op.kind} #{seen[op.kind]}: {name}", mutant


def launches(options, tile, monkeypatch):
    """What `simulate` is given where rings wrap, blocks take several tiles, K is 0, a tile lacks panels, and one
    hybrid sum overflows.
    """
    calls = []
    monkeypatch.setattr(emmy.cpu.sim, "simulate", lambda *call: calls.append(call))
    kernel = emmy.kernel(product, device="sim", stages=3, **options)
    (bm, bn, bk), plain = tile, {"a_axes": (), "b_axes": (), "epilogue": None}
    a, b, out = (np.ones(shape, np.float16) for shape in ((3 * bm, 5 * bk), (5 * bk, 2 * bn), (3 * bm, 2 * bn)))
    a[0, 0] = b[0, 0] = 1000
    for m, n, k in [(bm, bn, 5 * bk), (3 * bm, 2 * bn, 3 * bk), (bm, bn, 0), (bm, 64, 3 * bk)]:
        kernel(a[:m, :k], b[:k, :n], out[:m, :n], None, BM=bm, BN=bn, BK=bk, **plain)
    assert len({id(program) for program, *_ in calls}) == 1
    return calls[0][0], [call[1:] for call in calls]


def is_reported(mutant, calls):
    try:
        for call in calls:
            simulate(mutant, *call)
    except emmy.EmmyError:
        return True
    return False


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_mutant_is_reported(schedule, monkeypatch):
    program, calls = launches(*SCHEDULES[schedule], monkeypatch)
    for call in calls:
        simulate(program, *call)
    reported = {name: is_reported(mutant, calls) for name, mutant in mutants(program, calls[0][0].threads)}
    assert len(reported) >= 6
    assert [name for name in reported if not reported[name]] == []
