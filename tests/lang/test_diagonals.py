"""`tril`, `triu` and `eye`."""

import numpy as np
import pytest
from lang.checks import assert_gives, assert_like_numpy
from samples import F16, F32, normal

import emmy


@pytest.mark.parametrize("dtype", [F16, np.uint8, np.bool_])
def test_triangles_of_the_last_two_axes(device, dtype):
    def triangles(xp, x):
        return [xp.tril(x), xp.triu(x), xp.tril(x, -2), xp.triu(x, k=3), xp.tril(x[0].T, 1)]

    assert_like_numpy(triangles, (abs(normal(2, 5, 12)) * 9).astype(dtype))


@pytest.mark.parametrize("k", [-(2**63), -3, 0, 2, 2**32, 2**63 - 1])
def test_a_run_time_diagonal(device, k):
    x, near = np.full((6, 9), np.nan, F32), min(max(k, -99), 99)
    expected = [np.tril(x, near), np.triu(x, near), np.eye(6, 9, near, F32)]
    assert_gives(lambda x, k: [emmy.tril(x, k), emmy.triu(x, k), emmy.eye(6, 9, k)], [x, k], expected)


def test_eye_is_a_variable(device):
    def doubled():
        power = emmy.eye(5, dtype=emmy.i16)
        for _ in emmy.range(3):
            power += power
        return [power]

    assert_gives(doubled, [], [8 * np.eye(5, dtype=np.int16)])
