"""A matmul, and what the compiler makes of it for three generations of GPU. None of it needs one.

Run it with `python tutorials/02_matmul.py`.
"""

import re
from collections import Counter

import numpy as np

import emmy
from emmy import testing


# Each tile of c is a sum of products of tiles. The source names no hardware.
@emmy.kernel
def matmul(a, b, c, *, BM=128, BN=128, BK=64):
    for rows, cols in emmy.grid(c.shape, tile=(BM, BN)):
        acc = emmy.zeros((BM, BN), emmy.f32)
        for ks in emmy.tiles(a.shape[1], BK):
            acc += a[rows, ks] @ b[ks, cols]
        c[rows, cols] = acc.to(c.dtype)


random = np.random.default_rng(0)
a, b = (random.standard_normal(shape).astype(np.float16) for shape in ((128, 3840), (3840, 128)))
c = np.empty((128, 128), np.float32)

# 1. How `@` sums is an option. An RTX card sums in f16 twice as fast as in f32, but the error then grows with K.
# Hybrid sums 64 products at a time in f16, and adds those in f32.
exact = a.astype(np.float64) @ b.astype(np.float64)
errors = {}
for mode in ("fp32", "hybrid", "fp16"):
    with emmy.options(accumulate=mode):
        matmul(a, b, c)
    errors[mode] = testing.compare(c, exact).relative
    print(f"accumulate={mode:8}error against FP64: {errors[mode]:.1e}")
assert errors["fp32"] < errors["hybrid"] < errors["fp16"]

# 2. `compile` runs nothing. This is the function as it was recorded: the loops are still loops, and `acc` has become a
# value that the inner one carries.
print("\n" + str(matmul.compile(a, b, c).ir(after="trace")))

# 3. For each target, `explain` says how each load and product was done, and the PTX shows the instructions.
for target in ("sm_89", "sm_120", "sm_90a"):
    with emmy.options(target=target):
        compiled = matmul.compile(a, b, c)
        print(f"\n=== {emmy.target().card}, with {compiled.shared_bytes} bytes of shared memory")
    print(compiled.explain())
    counts = Counter(
        re.findall(r"cp\.async\.bulk\.tensor|cp\.async\.c[ag]|ldmatrix|mma\.sync|wgmma\.mma", compiled.ptx)
    )
    print("In the PTX:", ", ".join(f"{count} {name}" for name, count in counts.items()))

# 4. TMA needs rows that start on multiples of 16 bytes. Where they do not, the kernel is still right, and `explain`
# says what it lost and why.
with emmy.options(target="sm_90a"):
    print("\n=== With a misaligned a")
    print(matmul.compile(a[:, 1:], b[1:], c).explain())
