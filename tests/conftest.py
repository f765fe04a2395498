"""Runs the same tests on every device. `--devices cpu,sim,cuda` picks among them."""

import functools
import gc
import re
import zlib
from collections import defaultdict

import pytest

import emmy
from emmy.hardware.targets import TARGETS
from emmy.ir.verify import verify
from emmy.passes import SCHEDULE_PASSES, TILE_PASSES
from emmy.runtime.cuda import driver

DEVICES = ("cpu", "sim", "cuda")
SCHEDULES = ("sm_90a", "sm_120", "sm_89")


def pytest_addoption(parser):
    parser.addoption("--devices", default=",".join(DEVICES), help="where tests run: any of cpu, sim, cuda")
    parser.addoption("--long", action="store_true", help="run the long sweeps too")


def pytest_configure(config):
    gc.set_threshold(100_000, 20, 100)  # at the default, collecting takes a tenth of the suite's time
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU, and is skipped without one")
    config.addinivalue_line("markers", "nosim: too large for the simulator")
    config.addinivalue_line("markers", "long: a sweep that runs only with --long, as in `make test-long`")
    config.addinivalue_line("markers", "sampled(n): of a test's cases, all but every n-th are long")
    if unknown := set(chosen_devices(config)) - set(DEVICES):
        raise pytest.UsageError(f"--devices takes {', '.join(DEVICES)}, not {', '.join(sorted(unknown))}")


def chosen_devices(config):
    return config.getoption("--devices").split(",")


def schedules_for_the_gpu():
    cards = driver.cards()
    return [name for name in SCHEDULES if cards and can_run(cards[0], name)]


def can_run(card, name):
    try:
        TARGETS[name].on(card.target)
    except emmy.EmmyError:
        return False
    return True


def pytest_generate_tests(metafunc):
    if "device" not in metafunc.fixturenames:
        return
    chosen = chosen_devices(metafunc.config)
    cases = [pytest.param(("cpu", None), id="cpu")] if "cpu" in chosen else []
    if "sim" in chosen and not metafunc.definition.get_closest_marker("nosim"):
        cases += [pytest.param(("sim", name), id=f"sim-{name}") for name in SCHEDULES]
    if "cuda" in chosen:
        cases += [pytest.param(("cuda", n), id=f"cuda-{n}", marks=pytest.mark.gpu) for n in schedules_for_the_gpu()]
    metafunc.parametrize("device", cases, indirect=True)


@pytest.hookimpl(tryfirst=True)  # before -m
def pytest_collection_modifyitems(config, items):
    """Each case is simulated on one schedule, in turn, and is long on the others. A test picked by name runs whole."""
    if config.option.keyword or any("::" in argument for argument in config.args):
        return
    cases = defaultdict(dict)
    for item in items:
        if not hasattr(item, "callspec") or item.get_closest_marker("gpu") or item.get_closest_marker("long"):
            continue
        name, schedule = item.callspec.params.get("device", (None, None))
        function, case = item.nodeid.partition("[")[0], re.sub(r"\b(cpu|sim-sm_\w+)\b", "", item.callspec.id)
        sampled = item.get_closest_marker("sampled")
        turn, rest = divmod(cases[function].setdefault(case, len(cases[function])), sampled.args[0] if sampled else 1)
        if rest or (name == "sim" and schedule != SCHEDULES[(turn + zlib.crc32(function.encode())) % len(SCHEDULES)]):
            item.add_marker(pytest.mark.long)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ("cuda" in chosen_devices(item.config) and driver.cards()):
        pytest.skip("needs a GPU")
    if item.get_closest_marker("long") and not item.config.getoption("--long"):
        pytest.skip("a long sweep: run `make test-long`")


@pytest.fixture
def device(request):
    """The device's name, with its options entered."""
    name, target = request.param
    with emmy.options(device=name, target=target):
        yield name


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """Tests neither read nor fill the user's cache, and the user's defaults do not reach them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EMMY_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("EMMY_DEVICE", raising=False)
        patch.delenv("EMMY_TARGET", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def verified_passes():
    """The verifier runs after every pass of every kernel that the tests compile."""

    def verified(run):
        @functools.wraps(run)
        def run_and_verify(program, context):
            run(program, context)
            verify(program)

        return run_and_verify

    with pytest.MonkeyPatch.context() as patch:
        for passes in (TILE_PASSES, SCHEDULE_PASSES):
            for name, run in passes.items():
                patch.setitem(passes, name, verified(run))
        yield
