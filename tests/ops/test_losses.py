"""The head and its cross-entropy, against PyTorch's autograd in FP64."""

import numpy as np
import pytest
from assembler import assemble
from samples import BF16, F16, F32, normal, wide

import emmy
from emmy.ops import linear_cross_entropy, linear_cross_entropy_backward, losses
from emmy.testing import assert_close

torch = pytest.importorskip("torch")
TOLERANCES = {F16: 2.0**-10, BF16: 2.0**-7, F32: 2.0**-19}


def head(rows=20, classes=600, inputs=32, dtype=F16):
    targets = np.random.default_rng(0).integers(0, classes, rows)
    targets[:4] = [0, classes - 1, -100, min(256, classes - 1)][:rows]
    return normal(rows, inputs, dtype=dtype), (normal(classes, inputs, seed=1) / 2).astype(dtype), targets


def check(x, weight, targets, bias=None, **options):
    arrays = {name: it for name, it in dict(x=x, weight=weight, bias=bias).items() if it is not None}
    leaves, grad = [torch.tensor(wide(it), requires_grad=True) for it in arrays.values()], normal(len(x), dtype=F32)
    logits = torch.nn.functional.linear(*leaves) * options.get("scale", 1)
    logits = cap * (logits / cap).tanh() if (cap := options.get("softcap")) else logits
    how = dict(ignore_index=options.get("ignore_index", -100), reduction="none")
    exact = torch.nn.functional.cross_entropy(logits, torch.tensor(targets).long(), **how)

    found, lse = linear_cross_entropy(x, weight, targets, bias, **options, return_lse=True)
    assert_close(found, exact.detach().numpy(), TOLERANCES[F32])
    gradients = linear_cross_entropy_backward(grad, x, weight, targets, lse, bias, **options, wrt=tuple(arrays))
    for own, wanted in zip(gradients, torch.autograd.grad(exact, leaves, torch.tensor(wide(grad))), strict=True):
        assert_close(own, wanted.numpy(), TOLERANCES[x.dtype])


def test_three_chunks_with_a_cap_and_a_bias(device, monkeypatch):
    monkeypatch.setattr(losses, "CHUNK", 20 * 256)
    check(*head(), normal(600), scale=0.5, softcap=3.0)


@pytest.mark.nosim
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_one_chunk(device, dtype):
    x, weight, targets = head(rows=130, classes=256, dtype=dtype)
    check(x, weight, np.abs(targets).astype(np.int32), ignore_index=100)


def test_classes_that_a_bias_rules_out_in_a_whole_tile():
    x, weight, targets = head()
    check(x, weight, targets % 200, np.where(np.arange(600) < 200, 0, -np.inf).astype(F16))


def test_a_target_that_is_no_class_gives_nan():
    x, weight, targets = head()
    targets[5:8] = 600, -1, 2**32
    assert np.flatnonzero(np.isnan(linear_cross_entropy(x, weight, targets))).tolist() == [5, 6, 7]


def test_no_rows_give_a_gradient_of_zero():
    x, weight, targets = head(rows=0)
    found, lse = linear_cross_entropy(x, weight, targets, return_lse=True)
    into = [np.ones_like(weight)]
    linear_cross_entropy_backward(found, x, weight, targets, lse, wrt=("weight",), into=into)
    assert found.shape == (0,) and not into[0].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(weight=normal(600, 8)), r"\[classes, inputs\]"),
        (dict(weight=normal(600, 32, dtype=F32)), "one dtype"),
        (dict(targets=np.zeros(20, F32)), "an i32 or i64 for each row"),
        (dict(softcap=0), "`softcap` must be a finite number above zero"),
        (dict(ignore_index=None), "must be an integer"),
        (dict(wrt=("bias",)), "different names from"),
    ],
)
def test_mistakes(change, message):
    arguments = dict(zip(("x", "weight", "targets"), head(), strict=True), lse=np.zeros(20, F32))
    with pytest.raises(emmy.EmmyError, match=message):
        linear_cross_entropy_backward(np.zeros(20, F32), **arguments | change)


@pytest.mark.long
@pytest.mark.parametrize("target", ["sm_89", "sm_90a", "sm_120"])
def test_the_kernels_spill_nothing(target):
    (x, weight, targets), row = head(rows=256, classes=1000, inputs=128, dtype=BF16), np.zeros(256, F32)
    with emmy.options(target=target):
        kernels = emmy.compile(linear_cross_entropy, x, weight, targets, softcap=30.0)
        kernels += emmy.compile(linear_cross_entropy_backward, row, x, weight, targets, row, softcap=30.0, wrt=())
    assert [assemble(kernel.ptx).faults() for kernel in kernels] == [{}] * 3
