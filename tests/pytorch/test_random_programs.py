"""Random PyTorch functions give PyTorch's bits, strides and side effects through the back end."""

import random

import pytest
import torch
from compiled import compiled, fallbacks_of
from hypothesis import HealthCheck, given, settings
from torch_programs import copies, program, programs

import emmy

pytestmark = pytest.mark.filterwarnings("ignore")
QUICKLY = dict(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


def check(source, inputs, place="cpu", dynamic=False):
    namespace = {"torch": torch}
    exec(source, namespace)
    function, made = compiled(namespace["function"], dynamic=dynamic, fullgraph=True)
    ours, theirs = {name: tensor.to(place) for name, tensor in copies(inputs).items()}, copies(inputs)
    results = [*function(**ours), *ours.values()]
    for number, (mine, wanted) in enumerate(
        zip(results, [*namespace["function"](**theirs), *theirs.values()], strict=True)
    ):
        assert mine.dtype == wanted.dtype and torch.equal(mine.cpu(), wanted), f"result {number} of\n{source}"
    return fallbacks_of(made)


@settings(max_examples=25, **QUICKLY)
@given(case=programs)
def test_random_programs(place, case):
    check(*case, place)


@settings(max_examples=6, **QUICKLY)
@given(case=programs)
def test_with_every_length_dynamic(place, case):
    check(*case, place, dynamic=True)


@pytest.mark.parametrize("target", ["sm_90a", "sm_89"])
@settings(max_examples=3, **QUICKLY)
@given(case=programs)
def test_on_the_simulator(target, case):
    with emmy.options(device="sim", target=target):
        check(*case)


@pytest.mark.long
@pytest.mark.parametrize("first", range(0, 400, 20))
def test_many_more(place, first):
    for seed in range(first, first + 20):
        check(*program(random.Random(seed), steps=24), place, dynamic=seed % 4 == 0)
