"""The gate on library kernels can fail: each fault that it looks for is found in PTX written to have it."""

import pytest
from assembler import assemble


def entry(body, target="sm_90a", directives=""):
    return f"""
.version 8.7
.target {target}
.address_size 64
.visible .entry sample(.param .u64 address) {directives}
{{
    .reg .u64 p;
    .reg .u32 i;
    .reg .f32 x<100>;
    ld.param.u64 p, [address];
    mov.u32 i, %tid.x;
    {body}
    ret;
}}
"""


def hold(count):
    loads = [f"ld.volatile.global.f32 x{i}, [p+{4 * i}];" for i in range(count)]
    stores = [f"st.volatile.global.f32 [p+{4 * i}], x{count - 1 - i};" for i in range(count)]
    return "\n".join(loads + stores)


LOCAL = """
    .local .align 4 .b8 depot[64];
    st.local.u32 [depot], i;
"""
EARLY_READ = """
    wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {x0, x1, x2, x3}, p, p, 0, 1, 1, 0, 0;
    st.global.f32 [p], x0;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {x0, x1, x2, x3}, p, p, 1, 1, 1, 0, 0;
    wgmma.commit_group.sync.aligned;
    wgmma.wait_group.sync.aligned 0;
    st.global.v4.f32 [p+16], {x0, x1, x2, x3};
"""
CLUSTER_LOAD = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [i], [p, {i, i}], [i];"


def test_a_sound_kernel_passes():
    result = assemble(entry(hold(40)))
    assert result.faults() == {}
    assert 40 <= result.registers < 64
    assert result.sass().count("STG") == 40


@pytest.mark.parametrize(
    ("fault", "ptx"),
    [
        ("spill", entry(hold(100), directives=".maxnreg 32")),
        ("local memory", entry(LOCAL)),
        ("serialised wgmma", entry(EARLY_READ)),
        ("ignored setmaxnreg", entry("setmaxnreg.dec.sync.aligned.u32 24;")),
        ("system call", entry(CLUSTER_LOAD, target="sm_120")),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_each_fault_is_found(fault, ptx):
    assert fault in assemble(ptx).faults()


def test_invalid_ptx_fails_with_the_log():
    with pytest.raises(AssertionError, match="wgmma"):
        assemble(entry(EARLY_READ, target="sm_89"))
