"""PyTorch's own samples of each operator that the back end lowers."""

import random

import pytest
import torch
from compiled import assert_as_good, compiled, fallbacks_of, in_f64, mapped

import emmy

pytestmark = pytest.mark.filterwarnings("ignore")
NAMES = """
    __getitem__ __radd__ __rpow__ __rsub__ _softmax_backward_data abs acos acosh add addcdiv addcmul addmm addmv all
    amax amin any arange argmax argmin argsort as_strided asin asinh atan atan2 atanh baddbmm bitwise_and
    bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor bmm bool broadcast_to cat ceil chunk clamp
    clamp_max clamp_min clone constant_pad_nd contiguous copysign cos cosh cumsum diag_embed diagonal diagonal_scatter
    diff div dot einsum eq erf exp exp2 expand expm1 eye fill flatten flip floor floor_divide fmax fmin fmod frac full
    full_like gather ge gt half histc index_add index_copy index_fill index_put index_select int isfinite isinf isnan le
    lerp linalg.vector_norm log log10 log1p log2 log_softmax logical_and logical_not logical_or logical_xor logsumexp lt
    masked_fill matmul max maximum mean min minimum mm movedim mul mv nan_to_num narrow native_layer_norm ne neg
    new_full new_ones new_zeros nn.functional.batch_norm nn.functional.conv1d nn.functional.conv2d nn.functional.conv3d
    nn.functional.cross_entropy nn.functional.elu nn.functional.embedding nn.functional.gelu nn.functional.glu
    nn.functional.group_norm nn.functional.hardswish nn.functional.hardtanh nn.functional.layer_norm
    nn.functional.leaky_relu nn.functional.linear nn.functional.mse_loss nn.functional.nll_loss nn.functional.normalize
    nn.functional.one_hot nn.functional.pad nn.functional.pixel_shuffle nn.functional.relu nn.functional.rms_norm
    nn.functional.scaled_dot_product_attention nn.functional.silu nn.functional.softplus nn.functional.unfold ones
    ones_like outer permute pow reciprocal remainder repeat reshape roll round rsqrt scalar_tensor scatter scatter_add
    scatter_reduce select select_scatter sigmoid sign sin sinh slice slice_scatter softmax sort split split_with_sizes
    sqrt squeeze stack std sub sum t take_along_dim tan tanh tile topk transpose tril triu trunc unbind unfold unsqueeze
    var var_mean view where zeros zeros_like
"""
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.bool]
# PyTorch leaves open which of several equal values comes first, or which of several writes wins.
ONLY_VALUES = {"sort", "topk"}
# Some of their samples need what has no lowering, such as a selection by a mask.
MAY_FALL_BACK = {"as_strided", "histc", "scatter", "scatter_reduce", "round", "__getitem__", "index_put", "embedding"}
MAY_FALL_BACK |= {"conv1d", "conv2d", "conv3d", "scaled_dot_product_attention"}


def infos(name):
    database = pytest.importorskip("torch.testing._internal.common_methods_invocations", exc_type=ImportError).op_db
    found = [info for info in database if info.name == name]
    assert found
    return found


def check(name, dtype, count, place="cpu", dynamic=False):
    """The samples share one graph, which saves time and tries fusion across them too. False if there are none."""
    torch.manual_seed(0)
    calls = []
    for info in infos(name):
        if dtype in info.supported_dtypes(place):
            samples = [(info.op, (it.input, *it.args), it.kwargs) for it in info.sample_inputs(place, dtype)]
            samples = [it for it in samples if not it[2].get("dropout_p") and is_usable(name, *it)]
            calls += random.Random(0).sample(samples, min(count, len(samples)))
    operators = [torch._dynamo.allow_in_graph(lambda *a, _op=op, **k: _op(*a, **k)) for op, _, _ in calls]
    arguments = [call[1:] for call in calls]

    def run(arguments):
        results = [operator(*args, **kwargs) for operator, (args, kwargs) in zip(operators, arguments, strict=True)]
        return [result[0] for result in results] if name in ONLY_VALUES else results

    if calls:
        function, programs = compiled(run, dynamic=dynamic)
        assert_as_good(
            function(mapped(torch.clone, arguments)), run(mapped(torch.clone, arguments)), exactly(run, arguments)
        )
        fallbacks = {op: why for op, why in fallbacks_of(programs).items() if "a tensor is" not in why}
        assert (
            not fallbacks
            or name.rpartition(".")[2] in MAY_FALL_BACK
            or all("does not fit" in why for why in fallbacks.values())
        )
    return bool(calls)


def is_usable(name, operator, args, kwargs):
    if name == "narrow" and any(map(torch.is_tensor, args[1:])):  # which Dynamo cannot trace
        return False
    if name == "argsort" and not kwargs.get("stable"):
        kwargs["stable"] = True
    try:
        operator(*mapped(torch.clone, args), **kwargs)
    except Exception:
        return False
    return True


def exactly(run, arguments):
    widened = [
        (args, {key: torch.float64 if is_float(it) else it for key, it in kwargs.items()}) for args, kwargs in arguments
    ]
    torch.set_default_dtype(torch.float64)
    try:
        return run(in_f64(widened))
    finally:
        torch.set_default_dtype(torch.float32)


def is_float(value):
    return isinstance(value, torch.dtype) and value.is_floating_point


@pytest.mark.parametrize("name", NAMES.split()[::12])
def test_a_few_samples(place, name):
    assert check(name, torch.float16, 3, place) or check(name, torch.int64, 3, place)


@pytest.mark.parametrize("name", NAMES.split()[5::40])
def test_a_few_samples_on_the_simulator(name):
    with emmy.options(device="sim", target="sm_90a"):
        assert check(name, torch.float32, 2) or check(name, torch.int64, 2)


@pytest.mark.long
@pytest.mark.parametrize("name", NAMES.split())
def test_every_operator(place, name):
    """f32, and two other dtypes in turn."""
    others = random.Random(name).sample(DTYPES[1:3], 1) + random.Random(name).sample(DTYPES[3:], 1)
    assert any([check(name, torch.float32, 8, place), *(check(name, dtype, 4, place) for dtype in others)])
