import importlib.util
import os

import pytest

import emmy

collect_ignore_glob = [] if all(map(importlib.util.find_spec, ("torch", "transformers"))) else ["test_*.py"]


@pytest.fixture(scope="session", autouse=True)
def one_thread_in_each_worker():
    """The workers already fill the cores, and PyTorch's threads would spin while they wait for one another."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        importlib.import_module("torch").set_num_threads(1)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    """Where the tensors lie, which is also Emmy's device."""
    if request.param not in request.config.getoption("--devices"):
        pytest.skip("left out by --devices")
    with emmy.options(device=request.param):
        yield request.param


@pytest.fixture
def unfused():
    from small_models import layer_by_layer

    with layer_by_layer():
        yield


@pytest.fixture
def launches(monkeypatch):
    """The number of tokens in each pass through a whole model's fused kernels. A replayed graph adds none."""
    from emmy.torch.programs import Program

    seen, run = [], Program.__call__

    def counted(self, *inputs):
        seen.append(inputs[0].shape[1])
        return run(self, *inputs)

    monkeypatch.setattr(Program, "__call__", counted)
    return seen
