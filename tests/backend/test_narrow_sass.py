"""What `ptxas` makes of products with narrow operands, as a user would first write them."""

import re
from collections import Counter

import pytest
from assembler import assemble

import emmy
from emmy import bf16, e2m1, e4m3, f16, i8, u4, u8

pytestmark = pytest.mark.sampled(3)

N, K = 4096, 4096


@emmy.kernel
def linear(a, w, c, *, BM=emmy.auto, BN=emmy.auto, BK=emmy.auto):
    for rows, cols in emmy.grid(c.shape, tile=(BM, BN)):
        acc = emmy.zeros((BM, BN), emmy.f32 if a.dtype.is_float else emmy.i32)
        for ks in emmy.tiles(a.shape[1], BK):
            acc += a[rows, ks] @ w[cols, ks].T
        c[rows, cols] = acc.to(c.dtype)


@emmy.kernel
def linear_by_nibbles(x, codes, scales, c, *, kind):
    for rows, cols in emmy.grid(c.shape, tile=(16, 128)):
        acc = emmy.zeros((16, 128))
        for ks in emmy.tiles(x.shape[1], 256):
            q = codes[cols, emmy.span(ks.start // 2, 128)].bitcast(kind)
            groups = (q - 8 if kind is u4 else q).to(x.dtype).reshape(128, 8, 32)
            acc += x[rows, ks] @ (groups * scales[cols, emmy.span(ks.start // 32, 8)][:, :, None]).reshape(128, 256).T
        c[rows, cols] = acc.to(c.dtype)


def opcodes(compiled):
    assembled = assemble(compiled.ptx)
    assert assembled.faults() == {}
    return Counter(re.findall(r"\*/\s+(?:@!?\w+ )?([A-Z]\w+)", assembled.sass())), assembled.sass()


@pytest.mark.parametrize(
    "target, dtype, instruction",
    [
        ("sm_90a", e4m3, "QGMMA"),
        ("sm_90a", i8, "IGMMA"),
        ("sm_89", e4m3, "QMMA"),
        ("sm_89", i8, "IMMA"),
        ("sm_120", e4m3, "QMMA.SF"),
    ],
    ids=str,
)
def test_a_plain_product_gets_its_instruction(target, dtype, instruction):
    with emmy.options(target=target):
        compiled = linear.compile(emmy.empty((2048, K), dtype), emmy.empty((N, K), dtype), emmy.empty((2048, N), bf16))
    counts, sass = opcodes(compiled)
    assert instruction in sass and not counts["HMMA"] + counts["HGMMA"]
    assert counts["LDGSTS" if target == "sm_89" else "UTMALDG"]


@pytest.mark.parametrize("target", ["sm_90a", "sm_89"])
@pytest.mark.parametrize("kind, dtype", [(u4, bf16), (e2m1, f16)], ids=str)
def test_nibbles_unpack_in_registers_with_no_conversion(target, kind, dtype):
    x, c = emmy.empty((16, K), dtype), emmy.empty((16, N), dtype)
    with emmy.options(target=target):
        compiled = linear_by_nibbles.compile(
            x, emmy.empty((N, K // 2), u8), emmy.empty((N, K // 32), dtype), c, kind=kind
        )
    counts, sass = opcodes(compiled)
    assert "the left operand from registers" in compiled.explain()
    assert not re.search(r"I2F\w*\.B?F16|F2F\.", sass) and counts["I2F"] + counts["I2FP"] < 16
