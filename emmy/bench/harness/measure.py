"""Measures one case, in the worker process: it checks each contender, then times those that pass."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from importlib import metadata
from typing import Any, NamedTuple

import emmy
from emmy import testing
from emmy.bench.harness.report import Row
from emmy.bench.harness.worker import describe
from emmy.errors import EmmyError

BURST = 200  # calls

Contender = Callable[[Any], Any]  # takes an input, and returns a tensor, a tuple of them, or None if it wrote `out`
Timer = Callable[[Mapping[str, Contender], Sequence[Any]], dict[str, float]]  # microseconds for each contender


class Reference(NamedTuple):
    exact: Any  # a tensor, or a tuple with one for each result
    tolerance: float
    part: Any = ...  # the index of what `exact` covers in each result


class Setup(NamedTuple):
    """A case, ready to run. Its contenders are checked on the first input, and timed on all of them in turn."""

    contenders: Mapping[str, Contender]
    inputs: Sequence[Any]
    reference: Reference
    out: Any = None  # the output that the contenders share
    overrides: Mapping[str, Reference] = {}  # for a contender that computes something else, or less precisely
    in_place: bool = False  # a contender overwrites its input
    timer: Timer | None = None  # by default `testing.race`


def measure(case: str, setup: Setup, skipped: Collection[str] = ()) -> Row:
    row = Row(case)
    for name, contender in setup.contenders.items():
        if name not in skipped:
            try:
                row.errors[name] = _check(setup, contender, setup.overrides.get(name, setup.reference))
            except Exception as error:
                row.failures[name] = describe(error)
                _raise_if_context_is_lost(name, error)
    timer = setup.timer or testing.race
    row.microseconds = timer({name: setup.contenders[name] for name in row.errors}, setup.inputs)
    return row


def _check(setup: Setup, contender: Contender, reference: Reference) -> float:
    """The largest relative error of a result. Outputs are filled with NaN, so that an unwritten element cannot pass."""
    if setup.out is not None:
        setup.out.fill_(math.nan)
    returned, errors = contender(setup.inputs[0].clone() if setup.in_place else setup.inputs[0]), []
    results = _as_tuple(setup.out if returned is None else returned)
    for result, exact in zip(results, _as_tuple(reference.exact), strict=True):
        if not result.isfinite().all():
            raise AssertionError("wrong result: some of it is not finite, or was never written")
        errors.append(testing.assert_close(result[reference.part], exact, reference.tolerance).relative)
    for result in results:
        result.fill_(math.nan if result.is_floating_point() else -1)  # the next contender may be allocated this memory
    return max(errors)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _raise_if_context_is_lost(contender: str, cause: Exception) -> None:
    try:
        testing.torch_on_gpu().cuda.synchronize()
    except RuntimeError:
        raise RuntimeError(f"{contender} broke the CUDA context. {describe(cause)}") from cause


def interleaved(
    names: Collection[str], sample: Callable[[str], float], rounds: int, warmup: int = 0
) -> dict[str, float]:
    """The median of `sample(name)` for each name. Every round samples them all, so that all meet the same clock."""
    samples: dict[str, list[float]] = {name: [] for name in names}
    for name in testing.taking_turns(list(names), warmup + rounds):
        samples[name].append(sample(name))
    return {name: statistics.median(values[warmup:]) for name, values in samples.items()}


def host_microseconds(contenders: Mapping[str, Contender], inputs: Sequence[Any]) -> dict[str, float]:
    """A `Timer` for the host's share of a warm call on the first input.

    The bursts are short, so the host never waits for room in the GPU's queue.
    """
    cuda, first = testing.torch_on_gpu().cuda, inputs[0]

    def burst(name: str) -> float:
        call = contenders[name]
        cuda.synchronize()
        start = time.perf_counter()
        for _ in range(BURST):
            call(first)
        return 1e6 * (time.perf_counter() - start) / BURST

    return interleaved(contenders, burst, rounds=15, warmup=1)


def wall_seconds(function: Callable[[], object]) -> float:
    """From an idle GPU until it is idle again."""
    cuda = testing.torch_on_gpu().cuda
    cuda.synchronize()
    start = time.perf_counter()
    function()
    cuda.synchronize()
    return time.perf_counter() - start


def peak_bytes(function: Callable[[], object], model: Any) -> int:
    """The model's weights, and all that the call allocates. What the other contenders hold is left out."""
    cuda = testing.torch_on_gpu().cuda
    cuda.reset_peak_memory_stats()
    before = cuda.memory_allocated()
    function()
    return cuda.max_memory_allocated() - before + sum(weight.nbytes for weight in model.parameters())


def machine() -> dict[str, Any]:
    torch = testing.torch_on_gpu()
    if (device := emmy.current_options().device) != "cuda":
        raise EmmyError(f"the benchmarks run on a GPU, but Emmy's device is {device!r}. See `emmy info`.")
    facts = {"card": torch.cuda.get_device_name(), "PyTorch": str(torch.__version__), "CUDA": torch.version.cuda}
    with contextlib.suppress(metadata.PackageNotFoundError):
        facts["Triton"] = metadata.version("triton")
    return facts
