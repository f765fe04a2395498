"""The quantised kernels assemble cleanly at Gemma 4 12B's shapes, and keep their operands on the fast paths."""

import dataclasses

import numpy as np
import pytest
from assembler import assemble

import emmy
from emmy.bench.harness.workloads import PROJECTIONS
from emmy.ops import QuantizedWeight, linear, quantize

ml_dtypes = pytest.importorskip("ml_dtypes")


def blank_weight(name, n, k):
    """Nothing touches its memory. It comes with the kernels that would make it."""

    def entries(group, dtype=np.uint8, rows=n):
        return np.empty((k // group, rows), dtype).T

    nibbles, outer = np.empty((n, k // 2), np.uint8), entries(256, np.float16)
    if name == "gptq":
        order = np.empty(k, np.int32)
        return QuantizedWeight("int4", nibbles, entries(128, np.float16), (1, 128), zeros=entries(128), order=order), []
    if name == "q4_k":
        others = dict(zeros=0, minimums=entries(32), outer_scales=outer, outer_minimums=outer.copy("F"))
        return QuantizedWeight("int4", nibbles, entries(32), (1, 32), **others), []
    if name == "q6_k":
        return QuantizedWeight("int8", np.empty((n, k), np.int8), entries(16, np.int8), (1, 16), outer_scales=outer), []
    if name == "fp8 blocks":
        scales = np.empty((n // 128, k // 128), np.float32)
        return dataclasses.replace(blank_weight("fp8", n, k)[0], scales=scales, block=(128, 128)), []
    made = []
    kernels = emmy.compile(lambda: made.append(quantize(np.empty((n, k), np.float16), name)))
    return made[0], kernels


def check(name, layers, lengths, target):
    with emmy.options(device="cpu", target=target):
        kernels = {}
        for layer in layers:
            n, k = PROJECTIONS[layer]
            weight, making = blank_weight(name, n, k)
            kernels |= {kernel.ptx: (layer, kernel) for kernel in making}
            for m in lengths:
                for kernel in emmy.compile(linear, np.empty((m, k), np.float16), weight):
                    kernels[kernel.ptx] = f"{layer}, M={m}", kernel
    assert {(case, it.name): faults for case, it in kernels.values() if (faults := assemble(it.ptx).faults())} == {}
    products = {case: it.explain() for case, it in kernels.values() if it.name == "quantized_product"}
    staged = [case for case, text in products.items() if "operand goes through shared memory" in text]
    assert products and (staged == [] or target != "sm_90a")  # an RTX card's DRAM leaves time for that


def test_a_decode_step_in_int4():
    check("int4", ["gate_up"], [16], "sm_90a")


@pytest.mark.long
@pytest.mark.parametrize("target", ["sm_89", "sm_90a", "sm_120"])
@pytest.mark.parametrize("name", ["int4", "fp8", "int8", "mxfp4", "nvfp4", "fp8 blocks", "gptq", "q4_k", "q6_k"])
def test_gemmas_layers(request, name, target):
    if (name, target) == ("int8", "sm_120"):
        request.applymarker(pytest.mark.xfail(reason="gate_up at M = 1 spills 8 bytes"))
    if (name, target) == ("q6_k", "sm_90a"):
        request.applymarker(pytest.mark.xfail(reason="two cases spill: down at M = 1 by 8 bytes, outside its loop"))
    layers = [layer for layer in PROJECTIONS if layer != "head"] if name in ("int4", "fp8") else ["gate_up", "down"]
    check(name, layers, [1, 16, 2048], target)
