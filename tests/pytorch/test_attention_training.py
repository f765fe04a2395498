"""Attention's and the norm's gradients through the operators and the back end, and PyTorch's own samples."""

from functools import partial

import pytest
import torch
from compiled import assert_as_good, compiled, fallbacks_of, in_f64, mapped
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import emmy.torch
from emmy.testing import assert_close
from emmy.torch import sdpa


def normal(place, *shape, dtype=torch.float16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(place, dtype)


def with_gradients(function, *inputs, **how):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = function(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, normal(out.device, *out.shape).to(out.dtype), **how)]


def test_every_option_eagerly_compiled_and_by_the_reference(place):
    ids, table = torch.arange(48, device=place)[None] // 20, torch.tensor([[2, 0, 1]], device=place)
    how = dict(segment_ids=(ids[:, 24:44], ids), page_table=table, kv_lengths=table.new_tensor([44]), causal=True)

    def attend(q, k, v, bias, sinks, weight):
        return emmy.torch.attention(emmy.torch.rms_norm(q, weight), k, v, mask=bias, sinks=sinks, **how)

    shapes = (1, 2, 20, 16), (3, 1, 16, 16), (3, 1, 16, 8), (20, 48), (2,), (16,)
    inputs, (fast, programs) = [normal(place, *shape) for shape in shapes], compiled(attend)
    eager, by_reference = (with_gradients(attend, *inputs, create_graph=is_nested) for is_nested in (False, True))
    for own, lowered, wanted in zip(eager, with_gradients(fast, *inputs), by_reference, strict=True):
        assert torch.equal(own, lowered)
        assert_close(own, wanted.detach(), 4e-3)
    assert not fallbacks_of(programs)


def test_dropout_follows_pytorchs_generator_and_survives_a_checkpoint(place):
    def attend(x):
        return emmy.torch.attention(x, x, x, dropout=0.5)

    x, results = normal(place, 1, 1, 20, 16), []
    for seed, function in ((1, attend), (1, lambda x: checkpoint(attend, x, use_reentrant=False)), (2, attend)):
        torch.manual_seed(seed)
        results.append(torch.stack(with_gradients(function, x)))
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])
    with pytest.raises(emmy.EmmyError, match="no forward or second derivative"):
        with_gradients(attend, x, create_graph=True)


@pytest.mark.parametrize("way", ["the operator", pytest.param("the back end", marks=pytest.mark.long)])
def test_hidden_nans(place, way):
    (q, k, v), mask = normal(place, 3, 1, 1, 20, 16), torch.arange(20, device=place)[None] != 7
    k[..., 7, :] = v[..., 7, :] = torch.nan

    def attend(hide_nans):
        if way == "the operator":
            return lambda *inputs: emmy.torch.attention(*inputs, mask=mask, hide_nans=hide_nans)
        options = dict(hide_nans=hide_nans)
        return torch.compile(
            lambda *it: functional.scaled_dot_product_attention(*it, mask), backend="emmy", options=options
        )

    assert not any(it.isnan().any() for it in with_gradients(attend(True), q, k, v))
    out, dq, *_ = with_gradients(attend(False), q, k, v)
    assert dq.isnan().all() and bool(out.isnan().all()) == (way == "the back end")


def test_the_backward_pass_holds_no_scores():
    x, sizes = normal("cpu", 1, 1, 512, 16).requires_grad_(), []

    class Sizes(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            mapped(lambda one: sizes.append(one.numel()), result)
            return result

    with Sizes():
        torch.ops.emmy.attention(x, x, x, None, None, True, None, None, None, "").sum().backward()
    assert x.grad.any() and max(sizes) == x.numel()


def test_repeated_heads_are_kept_once_and_a_mask_of_positions_stays_a_rule(monkeypatch):
    def attend(q, k, v):
        k, v = (x[:, :, None].expand(1, 2, 2, 20, 16).reshape(1, 4, 20, 16) for x in (k, -v))
        places, documents = torch.arange(20), torch.zeros(20, dtype=torch.int64).cumsum(0)
        mask = (places <= places[:, None]) & (documents == documents[:, None])
        return functional.scaled_dot_product_attention(q, k, v, mask[None, None])

    inputs, real, heads = [normal("cpu", 1, n, 20, 16) for n in (4, 2, 2)], emmy.ops.attention_backward, []
    monkeypatch.setattr(
        emmy.ops,
        "attention_backward",
        lambda *it, **how: heads.append((it[2].shape[1], how.get("causal"))) or real(*it, **how),
    )
    runs = (compiled(attend)[0], inputs), (attend, inputs), (attend, in_f64(inputs))
    assert_as_good(*(with_gradients(function, *arguments) for function, arguments in runs))
    assert heads == [(2, True)]


def test_the_backward_pass_frees_activations_as_it_goes(monkeypatch):
    def twice(x):
        first = emmy.torch.attention(x, x, x).cumprod(2)  # which PyTorch runs, between two parts
        return emmy.torch.attention(first, first, first)

    real, sums, alive = emmy.ops.attention_backward, [], []

    def spy(*arguments, **how):
        alive.extend(not it.expired() for it in sums)
        sums.append(StorageWeakRef(emmy.view(arguments[5]).base.untyped_storage()))
        return real(*arguments, **how)

    monkeypatch.setattr(emmy.ops, "attention_backward", spy)
    with_gradients(compiled(twice)[0], normal("cpu", 1, 1, 20, 16))
    assert alive == [False]


def samples(place, dtype):
    database = pytest.importorskip("torch.testing._internal.common_methods_invocations", exc_type=ImportError).op_db
    (info,) = (info for info in database if info.name == "nn.functional.scaled_dot_product_attention")
    torch.manual_seed(0)
    return list(info.sample_inputs(place, dtype))


def by_the_fused_kernel(q, k, v, scale=None, **options):
    """It takes only four axes and one head size. PyTorch's other path holds every score, and rounds nothing."""
    q = q.expand(*k.shape[: k.ndim - q.ndim], *q.shape)
    shape, width = (*q.shape[:-1], v.shape[-1]), max(q.shape[-1], v.shape[-1])
    padded = (functional.pad(x, (0, width - x.shape[-1]))[(None,) * (4 - x.ndim)] for x in (q, k, v))
    out = functional.scaled_dot_product_attention(*padded, scale=scale or q.shape[-1] ** -0.5, **options)
    return out[..., : v.shape[-1]].reshape(shape)


def results_of(sample):
    """Emmy's, the fused kernel's and FP64's. Dropout stays PyTorch's, and must draw the eager call's numbers."""
    inputs, options = [sample.input, *sample.args], sample.kwargs

    def attend(q, k, v, options):
        return functional.scaled_dot_product_attention(q, k, v, **options)

    def run(function, inputs, options):
        torch.manual_seed(0)
        return [function(*inputs, options), *with_gradients(lambda *inputs: function(*inputs, options), *inputs)]

    def fused(q, k, v, options):
        return by_the_fused_kernel(q, k, v, **options)

    (fast, programs), drops = compiled(attend), options.get("dropout_p")
    ours = run(fast, inputs, options)
    assert drops or (programs[0].has_attention and not fallbacks_of(programs))
    return ours, run(attend if drops else fused, inputs, options), run(attend, *in_f64([inputs, options]))


def test_a_causal_sample_with_more_keys_than_queries(place):
    usable = (it for it in samples(place, torch.bfloat16) if it.kwargs.get("is_causal") and not it.kwargs["dropout_p"])
    assert_as_good(*results_of(next(it for it in usable if it.input.shape[-2] < it.args[0].shape[-2])))


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_every_sample(place, dtype):
    """All are judged together. A sample's rows are few and sharp, so one last bit of its result can triple the error of
    its gradients, in any flash kernel. The next test takes that luck away.
    """
    usable = [it for it in samples(place, dtype) if place == "cpu" or not it.kwargs.get("dropout_p")]
    for drops in {bool(it.kwargs.get("dropout_p")) for it in usable}:  # on a GPU, FP64 draws other numbers
        found = [results_of(it) for it in usable if bool(it.kwargs.get("dropout_p")) == drops]
        assert all(ours.shape == exact.shape for one in found for ours, exact in zip(one[0], one[2], strict=True))
        assert_as_good(*([joined(one[side][n] for one in found) for n in range(5)] for side in range(3)))


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_each_sample_alone_where_both_backward_passes_start_from_one_result(place, dtype, monkeypatch):
    real, stock = emmy.ops.attention_backward, []

    def from_the_stock_result(grad, q, k, v, out, *rest, **how):
        same = functional.pad(stock[0], (0, out.shape[3] - stock[0].shape[-1])).reshape(out.shape)
        return real(grad, q, k, v, same, *rest, **how)

    monkeypatch.setattr(emmy.ops, "attention_backward", from_the_stock_result)
    for sample in (it for it in samples(place, dtype) if not it.kwargs.get("dropout_p")):
        inputs, options = [sample.input, *sample.args], sample.kwargs
        stock[:] = with_gradients(partial(by_the_fused_kernel, **options), *inputs)
        exact = with_gradients(partial(functional.scaled_dot_product_attention, **in_f64(options)), *in_f64(inputs))
        assert_as_good(with_gradients(partial(sdpa.scaled_dot_product_attention, **options), *inputs), stock, exact)


def joined(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])
