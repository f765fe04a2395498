"""The verifier, the printer and dead-code removal."""

import pytest

import emmy
from emmy.ir.builder import Builder
from emmy.ir.core import Program, Region, Value
from emmy.ir.dead_code import remove_dead_code
from emmy.ir.printer import format_program
from emmy.ir.types import TileType, f16, f32, i64
from emmy.ir.verify import InvalidProgram, verify


def counting():
    """A loop that carries two sums, of which one is printed."""
    build = Builder(Region([Value(TileType(i64), "n")]))
    body = Region([Value(TileType(i64), name) for name in ("i", "kept", "unused")])
    with build.inside(body):
        body.results = [build.apply("add", total, body.arguments[0]) for total in body.arguments[1:]]
    zero, one = build.const(0, i64), build.const(1, i64)
    loop = build.op("for", [zero, build.region.arguments[0], one, zero, one], [TileType(i64)] * 2, [body])
    build.op("print", loop.results[:1], labels=("", ""))
    return Program("counting", build.region), build, body


def test_a_sum_that_only_feeds_itself_is_removed():
    program, _, _ = counting()
    remove_dead_code(program.body)
    verify(program)
    assert format_program(program) == (
        "kernel counting(%n: i64)\n"
        "  %0: i64 = for 0:i64, %n, 1:i64, 0:i64\n"
        "  with (%i: i64, %kept: i64):\n"
        "    %1: i64 = add %kept, %i\n"
        "    yield %1\n"
        "  print %0 {labels=('', '')}\n"
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda build, body: build.apply("neg", body.results[0]), "outside its region"),
        (lambda build, body: body.results.pop(), "carried"),
        (lambda build, body: body.ops.append(body.ops[0]), "two definitions"),
        (lambda build, body: build.apply("add", build.const(1, f16), build.const(1, f32)), "dtypes differ"),
        (lambda build, body: build.apply("add", build.splat(1, f32, (2,)), build.splat(1, f32, (3,))), "shapes differ"),
        (lambda build, body: build.value("reshape", [build.splat(1, f32, (4,))], TileType(f32, (5,))), "wrong shape"),
    ],
)
def test_the_verifier_finds_damage(damage, message):
    program, build, body = counting()
    verify(program)
    damage(build, body)
    with pytest.raises(InvalidProgram, match=message):
        verify(program)


def test_a_dtype_refuses_comparison_only_with_what_names_one():
    assert emmy.f32 not in (None, "auto", "relu")
    for name in ("float32", "torch.float32", "f32", float):
        with pytest.raises(emmy.EmmyError, match="compare it with Emmy's"):
            _ = emmy.f32 == name
