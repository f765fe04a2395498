"""A card tries an unconfirmed instruction before it uses one. The fake card runs no kernel, so it fails every trial."""

import re
import warnings

import numpy as np
import pytest
from fake_driver import Gpu

import emmy
from emmy.hardware.targets import TARGETS, UNCONFIRMED, target_for_card
from emmy.runtime.jit import confirming

INSTRUCTIONS = {
    "fp8_conversions": [r"cvt\.rn\.f16x2\.e4m3x2", r"satfinite\.e4m3x2", r"satfinite\.e5m2x2"],
    "int8_products": [r"s32\.s8\.s8", r"mma\.sync\S*s32\.u8\.s8"],
    "fp8_mma": [r"f32\.e4m3\.e4m3\.f32", r"f16\.e5m2\.e4m3\.f16"],
    "block_scales": [rf"kind::{kind}\." for kind in ("mxf8f6f4", "mxf4", "mxf4nvf4")],
}


def make_product():
    @emmy.kernel
    def product(a, b, c):
        for _ in emmy.grid(1):
            c[...] = a[...] @ b[...].T

    return product


def arrays(fake, stream=None):
    a = fake.array((64, 64), np.int8, stream=stream)
    return a, a, fake.array((64, 64), np.float32, stream=stream)


@pytest.mark.parametrize(
    "name, capability",
    [(name, it) for name in ("sm_89", "sm_90a", "sm_120") for it in sorted(TARGETS[name].capabilities & UNCONFIRMED)],
)
def test_a_trial_uses_its_instructions_and_passes_on_the_simulator(name, capability):
    ptx = []

    def simulated(function):
        def call(*arguments):
            with emmy.options(device="cpu" if len(ptx) % 2 == 0 else "sim"):
                ptx.append(emmy.kernel(function).compile(*arguments).ptx)
                emmy.kernel(function)(*arguments)

        return call

    assert confirming._fault(capability, {"target": name}, simulated) is None
    assert [form for form in INSTRUCTIONS[capability] if not re.search(form, "".join(ptx))] == []


def test_a_card_that_disagrees_widens_with_one_warning(fake):
    with pytest.warns(UserWarning, match=r"failed Emmy's trial of int8_products: \d+ of 2048 results differ"):
        make_product()(*arrays(fake))
    trial, own = (module.ptx for module in fake.modules)
    assert ".s8.s8" in trial and ".s8.s8" not in own and ".f16.f16" in own
    with warnings.catch_warnings(action="error"):
        make_product()(*arrays(fake))
    assert len(fake.launches) == 3 and not emmy.target().has("int8_products")
    a = np.full((64, 64), -128, np.int8)
    with emmy.options(device="cpu"):
        make_product()(a, a, c := np.zeros((64, 64), np.float32))
    assert (c == 64 * 128**2).all()


def test_a_card_that_agrees_is_tried_once(fake, monkeypatch):
    trials = []
    monkeypatch.setattr(confirming, "_fault", lambda capability, *_: trials.append(capability))
    for _ in range(2):
        make_product()(*arrays(fake))
    assert trials == ["int8_products"] and ".s8.s8" in fake.modules[-1].ptx


def test_a_capture_widens_until_there_has_been_a_trial(fake, monkeypatch):
    monkeypatch.setattr(confirming, "_fault", lambda *_: None)
    product, given = make_product(), arrays(fake, stream=7)
    fake.captured = {7}
    with pytest.warns(UserWarning, match="before the capture"):
        product(*given)
    fake.captured = set()
    product(*given)
    assert [".s8.s8" in module.ptx for module in fake.modules] == [False, True]


def test_a_driver_too_old_for_block_scales_widens(fake):
    ml = pytest.importorskip("ml_dtypes")
    fake.gpus, fake.version = [Gpu("NVIDIA GeForce RTX 5090", (12, 0), 170, 101_376)], 12080
    a = np.zeros((64, 64), ml.float8_e4m3fn)
    with pytest.warns(UserWarning) as caught:
        make_product()(a, a, np.zeros((64, 64), np.float32))
    assert any("needs NVIDIA driver 575" in str(it.message) for it in caught)
    assert ".target sm_120\n" in fake.modules[-1].ptx


def test_block_scales_belong_to_one_family():
    capabilities = (10, 0), (12, 0), (12, 1), (13, 0)
    found = [target_for_card("card", *it, 100, 101_376).has("block_scales") for it in capabilities]
    assert found == [False, True, True, False]
