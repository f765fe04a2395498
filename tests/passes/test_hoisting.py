"""Where a kernel without products starts its loads."""

import numpy as np
import pytest

import emmy
from emmy.ir.ops import Load, Reduce, Store


@emmy.kernel
def normalise(x, gain, out):
    for row in emmy.grid(x.shape[0]):
        values = x[row, :]
        out[row, :] = values / values.sum()
        out[row, :] += gain[row, :]


def accesses(x, gain, out):
    with emmy.options(device="cpu", target="sm_89"):
        program = normalise.compile(x, gain, out).program("hoist_loads")
    return [op.array.name if isinstance(op, Load) else type(op) for op in program.ops(Load, Reduce, Store)]


def test_loads_come_before_a_reduction_but_never_pass_a_store_to_their_memory():
    x, gain, out = (np.ones((4, 512), np.float32) for _ in range(3))
    assert accesses(x, gain, out) == ["x", "gain", Reduce, Store, "out", Store]
    assert accesses(x, out, out) == ["x", Reduce, Store, "out", "gain", Store]


@pytest.mark.parametrize("is_aliased", [False, True])
def test_the_result_stays(device, is_aliased):
    x, out = np.ones((4, 512), np.float32), np.full((4, 512), 7, np.float32)
    normalise(x, out if is_aliased else x, out)
    assert (out == 1 / 512 + (1 / 512 if is_aliased else 1)).all()
