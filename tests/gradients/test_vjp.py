"""Derived gradients, held to PyTorch's autograd in FP64."""

import math
import re

import numpy as np
import pytest

import emmy
from emmy import f32
from emmy.bench.gradients.kernels import cross_entropy
from emmy.ir.core import DEFINITIONS, Effect, Level
from emmy.ir.gradient import Differentiable
from emmy.ir.ops import FUNCTIONS
from emmy.testing import assert_close, check_gradients

torch = pytest.importorskip("torch")
F = torch.nn.functional


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + math.prod(shape))).to(dtype)


def explained(kernel, *arguments, wrt, out="out", **constants):
    seed = {out: arguments[-1]}
    return [it.explain() for it in emmy.compile(emmy.vjp, kernel, *arguments, cotangents=seed, wrt=wrt, **constants)]


def workspace(explanations):
    return max(
        int(it.replace(",", "")) for it in re.findall(r"uses ([\d,]+) bytes of workspace", "".join(explanations))
    )


def test_every_float_operation_has_a_rule():
    on_floats = {kind for kind, function in FUNCTIONS.items() if f32 in function.dtypes and not function.is_comparison}
    with_slopes = {kind for kind, function in FUNCTIONS.items() if function.slopes or function.is_flat}
    assert on_floats - with_slopes == {"select", "bitcast", "rcp"}  # the last stands only in recipes
    pure = {it for it in DEFINITIONS.values() if it.effect is Effect.PURE and Level.TILE in it.level}
    with_rules = {it for it in pure if issubclass(it, Differentiable) and it.gradient is not Differentiable.gradient}
    assert {it.kind for it in pure - with_rules} <= {
        "const",
        "dim",
        "iota",
        "all_finite",
        "last_part",
        "combine_parts",
    }


@emmy.kernel
def rms_norm(x, weight, out):
    for rows in emmy.grid(x.shape[0], tile=4):
        tile = x[rows, :].to(f32)
        out[rows, :] = tile * emmy.rsqrt((tile * tile).mean(1, keepdims=True)) * weight[:]


def test_a_weight_that_every_step_reads(device):
    """With no epsilon, the rows past the end are NaN."""
    x, weight = normal(301, 48), normal(48)
    check_gradients(rms_norm, lambda x, w: F.rms_norm(x, (48,), w, 0.0), x, weight, torch.empty_like(x))
    first, *_ = (it for it in explained(rms_norm, x, weight, x.clone(), wrt=("x", "weight")) if "backward" in it)
    assert "partial sums" in first and "its gradient is stored" in first and workspace([first]) == 0


@emmy.kernel
def matmul_gelu(a, b, bias, out, *, BM=64, BN=64, BK=32):
    for rows, cols in emmy.grid(out.shape, tile=(BM, BN)):
        acc = emmy.zeros((BM, BN))
        for ks in emmy.tiles(a.shape[1], BK):
            acc += a[rows, ks] @ b[ks, cols]
        z = acc + bias[cols]
        out[rows, cols] = 0.5 * z * (1 + emmy.erf(z * 0.5**0.5))


@pytest.mark.parametrize("accumulate", ["fp32", pytest.param("hybrid", marks=pytest.mark.long)])
def test_a_matmul_gets_two_products(device, accumulate):
    a, b, bias = (normal(*shape, dtype=torch.float16) / 3 for shape in ((70, 72), (72, 80), (80,)))
    with emmy.options(accumulate=accumulate):
        check_gradients(matmul_gelu, lambda a, b, bias: F.gelu(a @ b + bias), a, b, bias, a.new_empty(70, 80))


def test_exchanged_products_stream_and_sum_in_f32():
    a = torch.empty(1024, 1024, dtype=torch.float16)
    with emmy.options(target="sm_120", accumulate="hybrid"):
        found = explained(matmul_gelu, a, a, a[0], torch.empty_like(a), wrt=("a", "b"))
    assert [it.partition(":")[0] for it in found] == [f"matmul_gelu_backward{end}" for end in ("", "_a", "_b")]
    assert all(it.count("]: by TMA") == 2 and "hybrid" not in it and "atomic" not in it for it in found[1:])
    assert workspace(found) == a.nbytes


@emmy.kernel
def squared(a, b, out, *, BM=emmy.auto, BN=emmy.auto, BK=emmy.auto):
    for rows, cols in emmy.grid(out.shape, tile=(BM, BN)):
        acc = emmy.zeros((BM, BN))
        for ks in emmy.tiles(a.shape[1], BK):
            left = a[rows, ks]
            acc += (left * left) @ b[ks, cols]
        out[rows, cols] = acc


def test_batch_invariance_keeps_the_forward_tiles():
    a = torch.empty(4096, 4096, dtype=torch.float16)
    with emmy.options(target="sm_90a", batch_invariant=True):
        forward = squared.choose(a, a, torch.empty_like(a)).constants
        found = (explained(squared, a, a, torch.empty_like(a), wrt="a", **it) for it in ({}, forward))
        assert next(found) == next(found)


def microseconds(explanations):
    return sum(float(re.search(r"about ([\d,.]+) µs", it)[1].replace(",", "")) for it in explanations)


def test_open_tiles_are_chosen_for_the_backward_kernels():
    a = torch.empty(4096, 4096, dtype=torch.float16)
    with emmy.options(target="sm_90a"):
        forward = squared.choose(a, a, torch.empty_like(a)).constants
        chosen, kept = (explained(squared, a, a, torch.empty_like(a), wrt=("a", "b"), **it) for it in ({}, forward))
    assert microseconds(chosen) < 0.8 * microseconds(kept)


def test_plain_sums_of_products_get_tiles_of_their_own():
    a = torch.empty(4096, 4096, dtype=torch.float16)
    with emmy.options(target="sm_90a"):
        best = matmul_gelu.choose(a, a, a[0], torch.empty_like(a), BM=emmy.auto, BN=emmy.auto, BK=emmy.auto)
        found = explained(matmul_gelu, a, a, a[0], torch.empty_like(a), wrt=("a", "b"), BM=32, BN=16, BK=16)
    assert microseconds(found[1:]) < 2.1 * best.microseconds


@emmy.kernel
def gated_heads(x, gate, up, out, *, BM=32, BN=16, BK=32):
    """Two sums share `x`, the batch shares the weights, and the grid has its tiled axes first, in the other order."""
    for cols, rows, item, head in emmy.grid(out.shape[::-1], tile=(BN, BM, None, None)):
        first, second = emmy.zeros((BM, BN)), emmy.full((BM, BN), 0.5)
        for ks in emmy.tiles(gate.shape[2] - 3, BK):
            left = x[item, rows, head, ks]
            first += left @ gate[head, cols, ks].T
            second += left @ up[ks, cols].to(x.dtype)
            second += left @ gate[head, cols, ks].T
        out[head, item, rows, cols] = emmy.sigmoid(first) * second


def test_sums_of_products_in_any_arrangement(device):
    def reference(x, gate, up):
        first = torch.einsum("imhk,hnk->himn", x[:, :37, :, :42], gate[..., :42])
        return first.sigmoid() * (0.5 + torch.einsum("imhk,kn->himn", x[:, :37, :, :42], up[:42]) + first)

    x, gate = (normal(*shape, dtype=torch.float16) / 2 for shape in ((2, 40, 2, 48), (2, 21, 45)))
    arguments = x, gate, normal(48, 21) / 2, x.new_empty(2, 2, 37, 21)
    check_gradients(gated_heads, reference, *arguments)
    assert sum("ROWS=" in it for it in explained(gated_heads, *arguments, wrt=("x", "gate", "up"))) == 4


@emmy.kernel
def mixed_columns(q, k, v, out, *, CHUNK=16, COLUMNS=16):
    for cols in emmy.grid(v.shape[1], tile=COLUMNS):
        state = emmy.zeros((CHUNK, COLUMNS))
        for ts in emmy.tiles(q.shape[0] - 20, CHUNK):
            queries = q[ts, :]
            scores = emmy.tanh(queries @ k[ts, :].T)
            state[...] = scores @ (v[ts, cols] + 0.1 * state) + queries.sum(1, keepdims=True)
            out[ts, cols] = state


def test_work_that_the_summed_steps_share_is_swept_once(device):
    def reference(q, k, v):
        states = [v.new_zeros(16, 40)]
        for queries, keys, values in zip(*(it[:32].split(16) for it in (q, k, v)), strict=True):
            states.append((queries @ keys.T).tanh() @ (values + 0.1 * states[-1]) + queries.sum(1, keepdim=True))
        return torch.cat(states[1:])

    arguments = normal(52, 16) / 2, normal(52, 16, seed=1) / 2, normal(52, 40), torch.empty(32, 40)
    check_gradients(mixed_columns, reference, *arguments)
    *_, exchanged = emmy.compile(emmy.vjp, mixed_columns, *arguments, cotangents={"out": arguments[3]}, wrt=("q", "k"))
    assert exchanged.ir("simplify").count("exp2") == 1  # of tanh, which only the sweep after the loop needs


@emmy.kernel
def gated_by_signs(a, b, w, out):
    for rows, cols in emmy.grid(out.shape, tile=(16, 16)):
        value, gate = emmy.zeros((16, 16)), emmy.zeros((16, 16))
        for ks in emmy.tiles(a.shape[1], 16):
            left = a[rows, ks]
            value += left @ b[ks, cols]
            value += left.to(emmy.i8).to(f32) @ w[ks, cols]
            gate += left @ w[ks, cols]
        out[rows, cols] = emmy.where(gate > 0, value, 0)


def test_a_product_with_no_gradient_adds_none():
    def reference(a, b, w):
        return torch.where(a @ w > 0, a @ b + a.trunc() @ w, 0)

    torch.use_deterministic_algorithms(True)  # which fills new memory with NaN
    try:
        arguments = 2 * normal(20, 40), normal(40, 24), normal(40, 24, seed=1), torch.empty(20, 24)
        check_gradients(gated_by_signs, reference, *arguments)
    finally:
        torch.use_deterministic_algorithms(False)


@emmy.kernel
def projected_keys(q, x, w, length, out):
    for rows in emmy.grid(q.shape[0], tile=16):
        total = emmy.zeros((16, 16))
        for ks in emmy.tiles(emmy.minimum(length[0], x.shape[0]), 16):
            keys = x[ks, :] @ w[:, :]
            total += emmy.sigmoid(q[rows, :] @ keys.T)
        out[rows] = total.sum(1)


def test_shared_work_gives_no_gradient_past_a_loaded_end(device):
    def reference(q, x, w, length):
        return (q @ (x[:21] @ w).T).sigmoid().sum(1) + 11 * 0.5

    arguments = normal(40, 16), normal(50, 16), normal(16, 16) / 8, torch.tensor([21]), torch.empty(40)
    check_gradients(projected_keys, reference, *arguments)


@emmy.kernel
def attention(q, k, v, out, *, stops=True, BM=64, BN=32):
    for head, rows in emmy.grid(q.shape[:2], tile=(None, BM)):
        queries, acc = q[head, rows, :], emmy.zeros((BM, emmy.static(v.shape[2])))
        top, total = emmy.full((BM, 1), -math.inf), emmy.zeros((BM, 1))
        for keys in emmy.tiles(rows.stop, BN):
            scores = queries @ k[head, keys, :].T * queries.shape[1] ** -0.5
            scores = emmy.where(keys.index <= rows.index[:, None], scores, -math.inf)
            new = emmy.maximum(top, scores.max(1, keepdims=True))
            new = emmy.stop_gradient(new) if stops else new
            weights, decay = emmy.exp(scores - new), emmy.exp(top - new)
            total[...] = total * decay + weights.sum(1, keepdims=True)
            acc *= decay
            acc += weights.to(v.dtype) @ v[head, keys, :]
            top[...] = new
        out[head, rows, :] = acc / total


@pytest.mark.parametrize("stops", [True, pytest.param(False, marks=pytest.mark.long)])
def test_flash_attention(device, stops):
    q, k, v = (normal(2, 100, 32, dtype=torch.float16, seed=seed) for seed in range(3))
    reference = lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True)  # noqa: E731
    check_gradients(attention, reference, q, k, v, torch.empty_like(q), stops=stops)


@emmy.kernel
def rescaled(a, b, gains, out):
    for rows, cols in emmy.grid(out.shape, tile=(16, 16)):
        acc = emmy.zeros((16, 16))
        for ks in emmy.tiles(a.shape[1], 16):
            acc *= gains[rows, ks.start // 16][:, None]
            acc += a[rows, ks] @ b[ks, cols]
        out[rows, cols] = acc


@pytest.mark.parametrize("dtype, tolerance", [(torch.float16, 2e-3), (torch.bfloat16, 1.6e-2)])
@pytest.mark.parametrize("gain, size", [(0.7, 1.0), (300.0, 1e-3)])
def test_a_rescaled_sum_keeps_its_range(device, dtype, tolerance, gain, size):
    a, b, grad = normal(40, 48, dtype=dtype), normal(48, 24, dtype=dtype), size * normal(40, 24)
    weights = gain ** (2.0 - torch.arange(48) // 16).double()
    arguments = a, b, torch.full((40, 3), gain), torch.empty(40, 24)
    da, db = emmy.vjp(rescaled, *arguments, cotangents={"out": grad}, wrt=("a", "b"))
    assert_close(da, grad.double() @ b.double().T * weights, tolerance)
    assert_close(db, (a.double() * weights).T @ grad.double(), tolerance)


def test_flash_attention_holds_no_matrix_of_scores():
    q = torch.empty(1, 2048, 64, dtype=torch.bfloat16)
    with emmy.options(target="sm_90a"):
        found = explained(attention, q, q, q, torch.empty_like(q), wrt=("q", "k", "v"), BN=128)
    assert workspace(found) < 2048 * 2048 * 2 / 8 and "atomic" not in "".join(found)


@emmy.kernel
def linear_attention(q, k, v, decay, out, *, CHUNK=16):
    for head in emmy.grid(q.shape[0]):
        state = emmy.zeros((emmy.static(k.shape[2]), emmy.static(v.shape[2])))
        for steps in emmy.tiles(q.shape[1], CHUNK):
            qs, ks, vs = q[head, steps, :], k[head, steps, :], v[head, steps, :]
            out[head, steps, :] = emmy.tril(qs @ ks.T) @ vs + qs @ state
            state[...] = state * emmy.sigmoid(decay[head]) + ks.T @ vs


def test_a_carried_state(device):
    def reference(q, k, v, decay):
        chunk = torch.arange(q.shape[1]) // 16
        age = (chunk[:, None] - chunk - 1).clamp(min=0)
        return ((q @ k.mT).tril() * decay.sigmoid()[:, None, None] ** age) @ v

    q, k, v = (normal(2, 50, 16, seed=seed) for seed in range(3))
    check_gradients(linear_attention, reference, q, k, v, normal(2), torch.empty_like(v))


@emmy.kernel
def embed(table, ids, out):
    for rows in emmy.grid(ids.shape[0], tile=8):
        out[rows, :] = emmy.tanh(table[ids[rows], :])


def test_a_gather_takes_atomics_and_says_so(device):
    table, ids = normal(5, 16), torch.tensor([0, 3, 3, 1, 3, 0, 4, 4, 4, 3, 0])
    check_gradients(embed, lambda table, ids: table[ids].tanh(), table, ids, torch.empty(11, 16))
    assert "bits can vary" in "".join(explained(embed, table, ids, torch.empty(11, 16), wrt="table"))


@emmy.kernel
def convolve(x, weight, out):
    for steps in emmy.grid(x.shape[0], tile=16):
        acc = emmy.zeros(16)
        for tap in emmy.range(weight.shape[0]):
            acc += weight[tap] * x[emmy.span(steps.start - tap, 16)]
        out[steps] = acc + x[emmy.span(steps.start + 1, 16)]


def test_overlapping_spans_take_no_atomics(device):
    def reference(x, weight):
        return F.conv1d(F.pad(x, (4, 0))[None], weight.flip(0)[None, None])[0] + F.pad(x[1:], (0, 1))

    check_gradients(convolve, reference, normal(70), normal(5), torch.empty(70))
    assert "atomic" not in "".join(explained(convolve, normal(70), normal(5), torch.empty(70), wrt=("x", "weight")))


@emmy.kernel
def on_a_tile(x, out, *, function):
    for _ in emmy.grid(1):
        out[...] = function(x[...])


ORDER = [3, 0, 0, 11, 5]
ON_TILES = {
    "slices": (lambda x: x[::-2, 1:9:3] * x[:3, :3], lambda x: x.flip(0)[::2, 1:9:3] * x[:3, :3]),
    "joins": (
        lambda x: emmy.concatenate([x[:, 6:], -x[:, :6]], 1) * x,
        lambda x: torch.cat([x[:, 6:], -x[:, :6]], 1) * x,
    ),
    "moves": (lambda x: x.reshape(2, 3, 12).transpose(2, 0, 1), lambda x: x.reshape(2, 3, 12).permute(2, 0, 1)),
    "extremes": (
        lambda x: x.max(0) * x.min() + emmy.round(x).max(0),
        lambda x: x.amax(0) * x.min() + x.round().amax(0),
    ),
    "ties": (lambda x: emmy.stack([x, x]).max(0), lambda x: x),
    "cumsum": (lambda x: emmy.cumsum(x * x, 1), lambda x: (x * x).cumsum(1)),
    "cumprod": (lambda x: emmy.cumprod(x, 0), lambda x: x.cumprod(0)),
    "cummax": (lambda x: emmy.cummax(x, 1), lambda x: x.cummax(1).values),
    "sort": (lambda x: emmy.sort(x, 1) * emmy.topk(x, 1, 0)[0], lambda x: x.sort(1).values * x.amax(0)),
    "run-time index": (lambda x: x[x[0].argmax() % 6] * x, lambda x: x[x[0].argmax() % 6] * x),
    "look-up": (lambda x: x[:, emmy.arange(5) ** 2 % 12], lambda x: x[:, torch.arange(5) ** 2 % 12]),
    "large look-up": (
        lambda x: emmy.broadcast_to(x.reshape(-1), (2, 72))[:, emmy.arange(80) * 7 % 72],
        lambda x: x.reshape(-1).expand(2, 72)[:, torch.arange(80) * 7 % 72],
    ),
    "bincount": (
        lambda x: emmy.bincount(emmy.arange(12) % 5, 4, x[1] * x[2]),
        lambda x: x.new_zeros(5).index_add(0, torch.arange(12) % 5, x[1] * x[2])[:4],
    ),
    "dropped NaN": (lambda x: emmy.where(x > 0, emmy.log(x), x), lambda x: torch.where(x > 0, x.abs().log(), x)),
    "stop_gradient": (lambda x: x * emmy.stop_gradient(x), lambda x: x * x.detach()),
    "scaled product": (
        lambda x: emmy.mma(x, x.T, x_scale=x[:, :3]),
        lambda x: (x * x[:, :3].repeat_interleave(4, 1)) @ x.T,
    ),
}


@pytest.mark.parametrize("name", ON_TILES)
@pytest.mark.parametrize("where", ["cpu", "sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_operations_on_tiles(where, name):
    (function, reference), x = ON_TILES[name], normal(6, 12)
    with emmy.options(device=where):
        check_gradients(on_a_tile, reference, x, reference(x).clone(), function=function)


@emmy.kernel
def awkward(x, fill, out, top, total):
    scale = fill[0] * 2
    for rows, cols in emmy.grid(x.shape, tile=(4, 8)):
        tile = emmy.load(x, rows, cols, where=(cols.index % 3 > 0)[None], fill=scale)
        out[rows, cols] = tile * 5
        value = emmy.var(tile)
        with emmy.when(rows.start > 0):
            value *= value
        out[rows, emmy.span(cols.start, 4)] = value[:, :4]
        with emmy.when(cols.start == 0):
            top[rows] = x[rows, 0] * 3
        emmy.atomic_add(total, 0, value=value.sum(where=rows.valid[:, None] & cols.valid))


def test_fills_branches_overwrites_and_atomic_sums(device):
    def reference(x, fill):
        tile = torch.where(torch.arange(20) % 3 > 0, x, fill * 2)
        value = torch.cat([tile[:4], tile[4:] ** 2])
        return torch.where(torch.arange(20) % 8 < 4, value, tile * 5), x[:, 0] * 3, value.sum()[None]

    check_gradients(awkward, reference, normal(10, 20), normal(1), torch.empty(10, 20), torch.empty(10), torch.zeros(1))


def test_a_store_that_every_step_repeats_counts_once():
    @emmy.kernel
    def repeats(x, out):
        for _, row in emmy.grid((3, x.shape[0])):
            out[row] = x[row] * x[row]

    with emmy.options(device="cpu"):
        check_gradients(repeats, lambda x: x * x, normal(4), torch.empty(4))


def test_a_transpose_in_front_of_a_loop():
    @emmy.kernel
    def both(x, y, out):
        for _ in emmy.grid(1):
            tile = x[...]
            turned, acc = tile.T, emmy.var(tile)
            for step in emmy.range(y.shape[0]):
                acc += y[step, :, :] @ turned
            out[...] = acc

    with emmy.options(device="cpu"):
        check_gradients(both, lambda x, y: x + y.sum(0) @ x.T, normal(8, 8), normal(2, 8, 8), torch.empty(8, 8))


def test_an_autotuned_kernel():
    tuned = emmy.autotune(CHUNK=[16, 32])(linear_attention)
    q = normal(1, 16, 16)
    with emmy.options(device="cpu"):
        found, wanted = (
            emmy.vjp(it, q, q, q, normal(1), q.clone(), cotangents={"out": q}, wrt="v")
            for it in (tuned, linear_attention)
        )
    assert torch.equal(found, wanted)


def test_it_changes_no_array_and_takes_numpys():
    x, weight, out = (np.full(shape, 2, np.float32) for shape in ((5, 8), 8, (5, 8)))
    for array in (x, weight, out):
        array.flags.writeable = False
    with emmy.options(device="cpu"):
        found = emmy.vjp(rms_norm, x, weight, out, cotangents={"out": x}, wrt="weight")
        assert_close(found, np.full(8, 10.0), 1e-6)
        (empty,) = emmy.vjp(rms_norm, x[:0], weight, out[:0], cotangents={"out": x[:0]}, wrt=["weight"])
    assert empty.tolist() == [0] * 8


def halves(x, out):
    for row in emmy.grid(x.shape[0]):
        value = emmy.var(x[row])
        for _ in emmy.while_(lambda: value > 1):  # noqa: B023
            value *= 0.5
        out[row] = value


def in_place(x, out):
    for row in emmy.grid(x.shape[0]):
        out[row] = out[row] * x[row]


def on_bits(x, out):
    for row in emmy.grid(x.shape[0]):
        out[row] = (x[row].bitcast(emmy.i32) & -256).bitcast(f32)


def to_a_loaded_end(x, out):
    for row in emmy.grid(x.shape[0]):
        value = emmy.var(x[row])
        for _ in emmy.range(x[0].to(emmy.i32)):
            value *= value
        out[row] = value


def largest(x, out):
    for row in emmy.grid(x.shape[0]):
        emmy.atomic_max(out, 0, value=x[row])


@pytest.mark.parametrize(
    "function, line, message",
    [
        (halves, "while_", "has no bound.*emmy.range"),
        (in_place, "out[row] *", "overwritten in place"),
        (on_bits, "bitcast", "bits have none"),
        (to_a_loaded_end, "emmy.range", "only the data bound its length"),
        (largest, "atomic_max", "has no gradient"),
    ],
)
def test_what_has_no_gradient_is_an_error_at_its_line(function, line, message):
    x = np.ones(4, np.float32)
    with pytest.raises(emmy.EmmyError, match=message) as caught:
        emmy.vjp(emmy.kernel(function), x, x.copy(), cotangents={"out": x}, wrt="x")
    assert line in caught.value.location.source


@pytest.mark.parametrize(
    "keywords, message",
    [
        (dict(wrt="w"), "no array of this call. Its arrays are x, weight, out"),
        (dict(wrt="out"), "which the kernel writes"),
        (dict(cotangents={"x": np.ones((4, 8), np.float32)}), "does not write"),
        (dict(cotangents={"out": np.ones(8, np.float32)}), r"the output's shape, \(4, 8\)"),
        (dict(cotangents=np.ones(8)), "must be a dict"),
    ],
)
def test_mistaken_calls(keywords, message):
    x = np.ones((4, 8), np.float32)
    with pytest.raises(emmy.EmmyError, match=message):
        emmy.vjp(rms_norm, x, x[0], x.copy(), **dict(cotangents={"out": x}, wrt="x") | keywords)


def test_a_wrong_gradient_is_found():
    with emmy.options(device="cpu"), pytest.raises(AssertionError, match="gradient of `x`"):
        check_gradients(
            on_a_tile, lambda x: x * x, normal(4), torch.empty(4), function=lambda x: x * emmy.stop_gradient(x)
        )


@emmy.kernel
def rounded_state(q, k, v, out, *, CHUNK=64):
    for head in emmy.grid(q.shape[0]):
        state = emmy.zeros((emmy.static(k.shape[2]), emmy.static(v.shape[2])))
        for steps in emmy.tiles(q.shape[1], CHUNK):
            out[head, steps, :] = (q[head, steps, :] @ state.to(q.dtype)).to(out.dtype)
            state += k[head, steps, :].T @ v[head, steps, :]


def test_a_state_that_is_only_used_rounded_is_kept_rounded(device):
    def reference(q, k, v):
        chunk = torch.arange(q.shape[1]) // 16
        return (q @ k.mT * (chunk[:, None] > chunk)) @ v

    q, k, v = (normal(2, 48, 16, dtype=torch.bfloat16, seed=seed) for seed in range(3))
    check_gradients(rounded_state, reference, q, k, v, out := torch.empty_like(q), CHUNK=16)
    assert workspace(explained(rounded_state, q, k, v, out, wrt=("q", "k", "v"), CHUNK=16)) == 2 * 3 * 16 * 16 * 2


def test_a_running_maximum_is_kept_and_not_reduced_again():
    logits, labels, out = torch.empty(4, 5000), torch.zeros(4, dtype=torch.int64), torch.empty(4)
    (kernel,) = emmy.compile(emmy.vjp, cross_entropy, logits, labels, out, cotangents={"out": out}, wrt="logits")
    assert kernel.ir("simplify").count("combine='max'") == 1
