"""A card's bandwidth and L2 size come from its driver."""

from dataclasses import replace

import numpy as np
import pytest
from fake_driver import Gpu

import emmy
from emmy.bench.harness.workloads import other_set
from emmy.hardware.targets import TARGETS
from emmy.ops.gemm import product

MB = 1 << 20
H100 = Gpu(memory_mhz=2619, bus_bits=5120, l2_bytes=50 * MB)
H200 = Gpu("NVIDIA H200", memory_mhz=3201, bus_bits=6016, l2_bytes=60 * MB)
RTX_4090 = Gpu("NVIDIA GeForce RTX 4090", (8, 9), 128, 101_376, memory_mhz=10_501, bus_bits=384, l2_bytes=72 * MB)
RTX_5090 = Gpu("NVIDIA GeForce RTX 5090", (12, 0), 170, 101_376, memory_mhz=14_001, bus_bits=512, l2_bytes=96 * MB)
SPARK = Gpu("NVIDIA GB10", (12, 1), 48, 101_376, memory_mhz=4266, bus_bits=256, l2_bytes=24 * MB, is_integrated=True)


@pytest.mark.parametrize(
    ("card", "schedule", "gigabytes_per_second", "l2_megabytes"),
    [
        (H100, "sm_90a", 3352, 50),
        (H200, "sm_90a", 4814, 60),
        (RTX_4090, "sm_89", 1008, 72),
        (RTX_5090, "sm_120", 1792, 96),
        (SPARK, "sm_120", 273, 24),
        (replace(SPARK, memory_mhz=8533), "sm_120", 273, 24),  # its data rate, in place of its clock
        (replace(H200, memory_mhz=0), "sm_90a", 3350, 60),
        (replace(H200, memory_mhz=None), "sm_90a", 3350, 60),
        (replace(H200, bus_bits=0, l2_bytes=0), "sm_90a", 3350, 50),
    ],
)
def test_figures(fake, card, schedule, gigabytes_per_second, l2_megabytes):
    fake.gpus = [card]
    target = emmy.target()
    assert (target.name, target.l2_bytes) == (schedule, l2_megabytes * MB)
    assert round(target.dram_bytes_per_second / 1e9) == gigabytes_per_second


@pytest.mark.parametrize("name", TARGETS)
def test_a_named_target_keeps_its_own(fake, name):
    fake.gpus = [H200]
    with emmy.options(target=name):
        target, row = emmy.target(), TARGETS[name]
    assert (target.l2_bytes, target.dram_bytes_per_second) == (row.l2_bytes, row.dram_bytes_per_second)


@pytest.mark.parametrize("card", [H100, RTX_4090, RTX_5090], ids=lambda card: card.name)
def test_a_rows_usual_card_gets_the_rows_tiles(fake, card):
    fake.gpus = [card]
    for _, m, n, k in other_set()[::6]:
        arrays = np.empty((m, k), np.float16), np.empty((n, k), np.float16).T, np.empty((m, n), np.float16), None
        own, rows = (emmy.kernel(product, target=name).choose(*arrays) for name in (None, emmy.target().name))
        assert own[:2] == rows[:2]
