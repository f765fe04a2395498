"""A first kernel: add two vectors, then take the softmax of each row of a matrix.

Run it with `python tutorials/01_first_kernel.py`. It uses a GPU if there is one, and the CPU otherwise.
"""

import numpy as np

import emmy

random = np.random.default_rng(0)


# A kernel is a plain function. Its positional arguments are arrays and run-time scalars, and its keyword-only
# arguments are compile-time constants. `emmy.grid` cuts a shape into tiles that run in parallel, and yields a span for
# each. Indexing an array with a span loads or stores a tile.
@emmy.kernel
def scaled_add(x, y, out, scale, *, TILE=1024):
    for span in emmy.grid(out.shape[0], tile=TILE):
        out[span] = scale * x[span] + y[span]


# 5,000 is no multiple of 1,024, and needs no mask: past the end, loads give zero and stores are dropped.
x, y = random.standard_normal((2, 5000), np.float32)
out = np.empty_like(x)
scaled_add(x, y, out, 2.0)
assert np.allclose(out, 2 * x + y)
print("scaled_add is right, on the device", emmy.current_options().device)


# Tiles have NumPy's operators, broadcasting and reductions. `:` takes a whole axis, and compiles for its length.
@emmy.kernel
def softmax(x, out, *, ROWS=4):
    for rows in emmy.grid(x.shape[0], tile=ROWS):
        scores = x[rows, :].to(emmy.f32)
        weights = emmy.exp(scores - scores.max(1, keepdims=True))
        out[rows, :] = (weights / weights.sum(1, keepdims=True)).to(out.dtype)


scores = random.standard_normal((30, 200)).astype(np.float16)
probabilities = np.empty_like(scores)
softmax(scores, probabilities)
exact = np.exp(scores.astype(np.float64))
assert np.allclose(probabilities, exact / exact.sum(1, keepdims=True), rtol=1e-3)
print("softmax is right")


# Emmy runs your function once, to record it, so the body of a loop over `emmy.tiles` runs once too. A value that must
# pass from one step to the next is a variable: `emmy.zeros`, `emmy.full` or `emmy.var` makes one, and `+=` or
# `v[...] =` writes it. Rebinding the name instead is an error, never a wrong number.
@emmy.kernel
def row_sums(x, out, *, rebind):
    for rows in emmy.grid(x.shape[0], tile=4):
        total = emmy.zeros((4,), emmy.f32)
        for cols in emmy.tiles(x.shape[1], 64):
            if rebind:
                total = total + x[rows, cols].sum(1)
            else:
                total += x[rows, cols].sum(1)
        out[rows] = total


sums = np.empty(30, np.float32)
row_sums(probabilities, sums, rebind=False)
assert np.allclose(sums, 1, atol=1e-3)
try:
    row_sums(probabilities, sums, rebind=True)
except emmy.EmmyError as error:
    print(f"\nThe mistake is caught:\n{error}")
