"""Any shapes that NumPy multiplies, laid out in any way, give NumPy's result and leave the bytes around it alone."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from samples import BF16, F16, F32, integers, wide

import emmy


@st.composite
def placed(draw, shape, dtype):
    """Memory full of NaN, and a view of it with permuted, stepped, reversed and offset axes."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 2, -1])) for _ in shape]
    memory = np.full([2 * shape[axis] + 8 for axis in order], np.nan, dtype)
    offset = draw(st.sampled_from([0, 1, 8]))
    view = memory.transpose(np.argsort(order).tolist())[..., *(slice(offset, None) for _ in shape)]
    view = view[..., *(slice(None, None, step) for step in steps)]
    return memory, view[..., *map(slice, shape)]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=2, min_side=0, max_side=5),
    st.sampled_from([F16, BF16, F32]),
    st.data(),
)
def test_matmul_is_numpys(shapes, dtype, data):
    (_, a), (_, b), (memory, out) = (data.draw(placed(s, dtype)) for s in (*shapes.input_shapes, shapes.result_shape))
    a[...], b[...] = integers(*a.shape), integers(*b.shape, seed=1)
    with emmy.options(device="cpu"):
        emmy.ops.matmul(a, b, out=out)
    np.testing.assert_array_equal(wide(out), wide(a) @ wide(b))
    assert np.isnan(wide(memory)).sum() == memory.size - out.size
