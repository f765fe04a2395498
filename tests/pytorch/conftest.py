import importlib.util

import pytest

import emmy

collect_ignore_glob = [] if all(map(importlib.util.find_spec, ("torch", "transformers"))) else ["test_*.py"]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    """Where the tensors lie, which is also Emmy's device."""
    if request.param not in request.config.getoption("--devices"):
        pytest.skip("left out by --devices")
    with emmy.options(device=request.param):
        yield request.param
