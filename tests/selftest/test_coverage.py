"""The checks reach all that the compiler can emit, so that a new instruction cannot be left out."""

import functools
import re

import pytest

import emmy
from emmy.hardware.targets import TARGETS
from emmy.ir.core import DEFINITIONS
from emmy.ir.ops import FUNCTIONS
from emmy.ir.ops.thread import Instruction
from emmy.selftest.arrays import Arrays
from emmy.selftest.checks import CHECKS
from emmy.selftest.verdicts import Bounded

pytestmark = pytest.mark.sampled(3)

# One for each set of capabilities, with what it could run but has no use for.
UNUSED = {
    "sm_90a": {"paired.fma"},
    "sm_120": {"zeros", "bulk.load", "paired.fma"},  # only a producer warp fetches zeros
    "sm_89": {"zeros", "bar.warp"},  # both serve TMA
    "sm_86": {"zeros", "bar.warp"},
}
FORMS = {
    None: [
        *(rf"mma\.sync\S*\.{types} " for types in ("f32.f16.f16.f32", "f16.f16.f16.f16", "f32.bf16.bf16.f32")),
        *(rf"ldmatrix\S*\.{form}\.shared" for form in ("x4", "x4.trans", "x2.trans")),
        *(rf"cp\.async\.c[ag]\.shared\.global .*\], {size}," for size in (4, 8, 16)),
        *(rf"{access}\.global\.{width} " for access in ("ld", "st") for width in ("u8", "u16", "b32", "v4.b32")),
        *(rf"{kind}\.global\.add\.{type} " for kind in ("atom", "red") for type in ("noftz.f16", "f32", "u64")),
        *(rf"atom\.global\.{form} " for form in ("cas.b16", "cas.b32", "cas.b64", "exch.b32", "min.s64", "xor.b32")),
        r"red\.global\.add\.s32 ",
        r"red\.global\.add\S*\.f16x2 ",
        *(rf"red\.shared\.add\.{type} " for type in ("s32", "u64", "f32")),
        *(rf"{function}\.rn\.f16x2" for function in ("add", "sub", "mul")),
        r"shfl\.sync\.idx",
        r"cvt\.rn\.f16x2",
        r"cvt\.rn\.bf16x2",
        r"shfl\.sync\.bfly",
    ],
    "wgmma": [r"wgmma\S*\.bf16 ", r"wgmma\S* \{.*\}, \{", r"wgmma.*, 0, 0;", r"wgmma.*, 0, 1;", r"wgmma.*, 1, 0;"],
    "int8_products": [r"mma\.sync\S*\.s32\.u8\.s8\.s32 "],
    "fp8_mma": [rf"mma\.sync\S*\.{types} " for types in ("f32.e5m2.e4m3.f32", "f16.e4m3.e4m3.f16")],
    "fp8_wgmma": [r"wgmma\S*\.e4m3\.e4m3 ", r"wgmma\S*\.e4m3\.e5m2 ", r"wgmma\S*\.s8\.s8 "],
    "block_scales": [rf"kind::{kind}\." for kind in ("mxf8f6f4", "mxf4", "mxf4nvf4")],
    "atomic_bf16": [r"red\.global\.add\.noftz\.bf16 "],
    "vector_atomics": [rf"red\.global\.add\.v4\.{type} " for type in ("f32", "noftz.f16x2", "noftz.bf16x2")],
    "packed_bf16": [r"mul\.rn\.bf16x2"],
    "tma": [r"\.tensor\.3d"],
    "multicast": [r"\.tensor\.2d\S*multicast::cluster"],
}


@functools.cache
def compiled(target):
    """For each check, its kernels and what it returns."""
    found = {}
    for check in CHECKS:
        if check.suits(TARGETS[target]):
            returned = []
            with emmy.options(device="sim", target=target, **check.options):
                kernels = emmy.compile(lambda: returned.append(check.run(Arrays(is_large=False))))  # noqa: B023
            found[check.name] = (
                kernels,
                {op.kind for it in kernels for op in it.program("lower").body.walk()},
                returned[0],
            )
    return found


def test_each_set_of_capabilities_is_among_those_below():
    assert {TARGETS[name].capabilities for name in UNUSED} == {row.capabilities for row in TARGETS.values()}


@pytest.mark.parametrize("target", [pytest.param(it, marks=[pytest.mark.long] * (it == "sm_86")) for it in UNUSED])
def test_the_checks_cover_the_target(target):
    """One test, since each of the suite's processes would otherwise compile them again."""
    row, checks = TARGETS[target], compiled(target)
    instructions = {name: it.needs for name, it in DEFINITIONS.items() if issubclass(it, Instruction)}
    runnable = {name for name, needs in instructions.items() if needs is None or row.has(needs)}
    primitives = {name for name, function in FUNCTIONS.items() if not function.is_composed}
    assert (runnable | primitives) - set().union(*(kinds for _, kinds, _ in checks.values())) == UNUSED[target]

    ptx = "\n".join(kernel.ptx for kernels, _, _ in checks.values() for kernel in kernels)
    forms = [form for needs, forms in FORMS.items() if needs is None or row.has(needs) for form in forms]
    assert [form for form in forms if not re.search(form, ptx)] == []

    # The simulator's approximate instructions give the CPU's bits, and a card's do not.
    approximate = {name for name, function in FUNCTIONS.items() if function.is_approximate}
    bounded = {name for name, (_, _, returned) in checks.items() if isinstance(returned, Bounded)}
    assert bounded == {name for name, (_, kinds, _) in checks.items() if kinds & approximate} - {"float remainder"}
    assert [len(checks[name][0]) for name in ("launches, split-K", "attention, split decode")] == [2, 2]
