"""Kernels that once came out wrong or were refused, cut down. Each is held to the NumPy reference."""

from fuzz.checking import check
from fuzz.memory import Array

import emmy


def test_a_postponed_product_keeps_clear_of_a_staged_operand(device):
    def kernel(q, k1, k2, v, out):
        for rows in emmy.grid(out.shape[0], tile=64):
            acc = emmy.zeros((64, 64))
            for ks in emmy.tiles(v.shape[0], 64):
                x = -q[rows, ks]
                scores = x @ k1[0:64, ks] - x @ k2[0:64, ks]
                acc += ((scores.to(emmy.i32) & 7) - 3).to(emmy.f16) @ -v[ks, 0:64]
            out[rows, 0:64] = acc

    wide = Array("f16", (64, 192))
    check(kernel, dict(q=wide, k1=wide, k2=wide, v=Array("f16", (192, 64)), out=Array("f32", (64, 64))), [device])


def test_a_product_is_both_summed_into_and_read(device):
    def kernel(a, b, out):
        for rows in emmy.grid(out.shape[0], tile=64):
            x, y = a[rows, 0:64], b[0:64, 0:64]
            first = x @ y
            both = emmy.var(first)
            both += y @ x
            out[rows, 0:64] = both * first

    square = Array("f16", (64, 64))
    check(kernel, dict(a=square, b=square, out=Array("f32", (64, 64))), [device])


def test_computed_operands_that_fit_shared_memory_only_once(device):
    def kernel(a, b, out):
        for rows in emmy.grid(out.shape[0], tile=128):
            acc = emmy.zeros((128, 96))
            for ks in emmy.tiles(a.shape[1], 128):
                acc += -a[rows, ks] @ -b[ks, 0:96]
            out[rows, 0:96] = acc

    check(kernel, dict(a=Array("f16", (128, 256)), b=Array("f16", (256, 96)), out=Array("f32", (128, 96))), [device])
