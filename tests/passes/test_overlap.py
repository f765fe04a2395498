"""One pipeliner serves every spelling of a loop, and changes no bit."""

import re

import numpy as np
import pytest
from assembler import assemble
from samples import F16, F32

import emmy


@emmy.kernel
def attend(q, k, v, out, *, in_place):
    for rows in emmy.grid(q.shape[0], tile=128):
        queries, acc = q[rows, :], emmy.zeros((128, 64))
        for keys in emmy.tiles(k.shape[0], 64):
            scores = queries @ k[keys, :].T
            decay, weights = 1 / (1 + abs(scores).max(1, keepdims=True)), (scores * 0.25).to(emmy.f16)
            if in_place:
                acc *= decay
                acc += weights @ v[keys, :]
            else:
                acc[...] = acc * decay + weights @ v[keys, :]
        out[rows, :] = acc


@emmy.kernel
def scaled(a, b, scales, out, *, way="rows", BN=128):
    for rows, cols in emmy.grid(out.shape, tile=(128, BN)):
        acc, last = emmy.zeros((128, BN)), emmy.zeros((128, BN))
        for ks in emmy.tiles(a.shape[1], 64):
            x, y, scale = a[rows, ks], b[cols, ks].T, scales[rows, ks.start // 64][:, None]
            if way == "rows":
                acc += (x @ y) * scale
            elif way == "scalar":
                acc += (x @ y) * scales[0, ks.start // 64]
            elif way == "left operand":
                acc += ((x - 1) * scale.to(emmy.f16)) @ y
            elif way == "recurrence":
                acc *= 0.5
                acc += x @ y
            elif way == "stored":
                out[rows, cols] = (x @ y) * scale
            else:
                last[...] = x @ y
                acc += 1
        if way != "stored":
            out[rows, cols] = acc + last if way == "only the last" else acc


def normal(dtype, *shapes):
    return [np.random.default_rng(n).standard_normal(shape).astype(dtype) for n, shape in enumerate(shapes)]


def attention_inputs(steps):
    return normal(F16, (130, 64), (64 * steps, 64), (64 * steps, 64)), (130, 64)


def scaled_inputs(steps):
    return [*normal(F16, (130, 64 * steps), (128, 64 * steps)), *normal(F32, (130, 8))], (130, 128)


CASES = {
    "in place": (attend, attention_inputs, {"in_place": True}, "last product runs under the next step's arithmetic"),
    "apart": (attend, attention_inputs, {"in_place": False}, "last product runs under the next step's arithmetic"),
    "scaled rows": (scaled, scaled_inputs, {"way": "rows"}, "runs under the next step's product"),
    "scalar scale": (scaled, scaled_inputs, {"way": "scalar"}, "runs under the next step's product"),
    "left operand": (scaled, scaled_inputs, {"way": "left operand"}, "runs under the next step's arithmetic"),
    "only the last": (scaled, scaled_inputs, {"way": "only the last", "BN": 64}, "runs under the next step's"),
}


def compiled(kernel, inputs, constants, **options):
    arrays, shape = inputs(4)
    with emmy.options(device="cpu", target="sm_90a", **options):
        return kernel.compile(*arrays, np.zeros(shape, F32), **constants)


@pytest.mark.parametrize("case", [case for case in CASES if case != "only the last"])  # whose other steps are dead
def test_arithmetic_runs_under_a_product(case):
    *call, words = CASES[case]
    kernel = compiled(*call)
    assembled = assemble(kernel.ptx)
    assert words in kernel.explain() and assembled.faults() == {}
    # In the machine code, between a product's first instruction and the wait for it.
    under = re.findall(r"HGMMA(.*?)WARPGROUP\.DEPBAR\.LE gsb0, 0x0", assembled.sass(), re.DOTALL)
    assert max(len(re.findall(r"\b(FMUL|FADD|HADD2|HMUL2|HFMA2)\b", stretch)) for stretch in under) >= 16


@pytest.mark.parametrize("case", CASES)
def test_no_bit_changes_for_any_number_of_steps(device, case):
    if device == "cpu" or emmy.target().name != "sm_90a":
        pytest.skip("only asynchronous products are pipelined")
    kernel, inputs, constants, _ = CASES[case]
    for steps in range(5):
        arrays, shape = inputs(steps)
        got, expected = np.ones((2, *shape), F32)
        kernel(*arrays, got, **constants)
        with emmy.options(device="cpu"):
            kernel(*arrays, expected, **constants)
        np.testing.assert_array_equal(got, expected)


def test_each_spelling_keeps_its_own_rounding():
    arrays, shape = attention_inputs(4)
    outs = np.zeros((2, *shape), F32)
    with emmy.options(device="sim", target="sm_90a"):
        attend(*arrays, outs[0], in_place=True), attend(*arrays, outs[1], in_place=False)
    assert (outs[0] != outs[1]).any() and np.allclose(*outs, atol=1e-3)


@pytest.mark.parametrize(
    ("constants", "options", "reason"),
    [
        ({"way": "recurrence"}, {}, "need one another's results"),
        ({"way": "stored"}, {}, "a store, a load or a loop"),
        ({"BN": 192}, {}, "registers in each thread, of 232"),
        ({}, {"transport": "cp_async"}, "a producer warp does not issue"),
    ],
)
def test_explain_says_why_not(constants, options, reason):
    assert re.search(
        f"does not overlap its arithmetic, as .*{reason}",
        compiled(scaled, scaled_inputs, constants, **options).explain(),
    )
