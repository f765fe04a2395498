"""The timer and the comparison with FP64 that the benchmarks use. The timer needs a GPU.

It and `check_gradients` need PyTorch.
"""

from __future__ import annotations

import functools
import inspect
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from emmy.errors import EmmyError
from emmy.runtime.jit.gradients.calls import vjp
from emmy.runtime.jit.kernel import Kernel

__all__ = ["Deviation", "assert_close", "check_gradients", "cold_copies", "compare", "race"]

_TOLERANCES = {"torch.float32": 2e-5, "torch.float16": 4e-3, "torch.bfloat16": 3e-2}
Input = TypeVar("Input")
Name = TypeVar("Name")


class Deviation(NamedTuple):
    relative: float  # ‖result − exact‖ / ‖exact‖
    worst: float  # max |result − exact| / max |exact|, which shows the one wrong element that a norm would hide


def compare(result: Any, exact: Any) -> Deviation:
    """How far a result is from the exact one, in FP64. Takes two NumPy, PyTorch or CuPy arrays of one shape."""
    if tuple(result.shape) != tuple(exact.shape):
        raise AssertionError(f"the result has shape {tuple(result.shape)}, not {tuple(exact.shape)}")
    if 0 in exact.shape:
        return Deviation(0.0, 0.0)
    exact = _in_fp64(exact)
    difference = _in_fp64(result) - exact
    # Where the exact result is all zeros, the error is absolute.
    return Deviation(*(size(difference) / (size(exact) or 1.0) for size in (_norm, _largest)))


def assert_close(result: Any, exact: Any, tolerance: float) -> Deviation:
    """Raises AssertionError unless both measures of the error are within the tolerance. A NaN never is."""
    error = compare(result, exact)
    if not (error.relative <= tolerance and error.worst <= tolerance):
        raise AssertionError(
            f"wrong result: the error is {error.relative:.1e} in norm and {error.worst:.1e} at the worst element, "
            f"against a tolerance of {tolerance:.1e}"
        )
    return error


def check_gradients(
    function: Callable[..., Any],
    reference: Callable[..., Any],
    /,
    *arguments: Any,
    tolerance: float | None = None,
    **constants: Any,
) -> dict[str, Deviation]:
    """Holds the results and the gradients of `function` to those of a PyTorch `reference` in FP64, or raises.

    `function` is a kernel, whose arguments end with its outputs, or any function that PyTorch can differentiate. The
    reference takes the inputs and returns the results. Every float tensor among the inputs is checked. By default the
    tolerance suits the narrowest float among the arguments.
    """
    import torch

    def is_float(value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16, torch.float32)

    def leaves(convert: Callable[[Any], Any]) -> list[Any]:
        return [convert(it.detach()).requires_grad_() if is_float(it) else it for it in arguments[: len(names)]]

    names = list(inspect.signature(reference).parameters)[: len(arguments)]
    positions = [number for number, value in enumerate(arguments[: len(names)]) if is_float(value)]
    if not positions:
        raise EmmyError("no input is a float tensor, so there is no gradient to check. Pass PyTorch's tensors.")
    exact = _results(reference(*(wide := leaves(torch.Tensor.double))))
    outputs: Sequence[Any]
    if isinstance(function, Kernel):
        names, outputs = [function._parameters.name(number) for number in range(len(names))], arguments[len(names) :]
        function(*arguments, **constants)
    else:
        outputs = _results(function(*(own := leaves(torch.Tensor.clone)), **constants))
    if len(outputs) != len(exact):
        raise EmmyError(f"the reference gives {len(exact)} results for {len(outputs)} outputs. It must give each.")
    random = torch.Generator().manual_seed(0)
    seeds = {n: torch.randn(it.shape, generator=random).to(it) for n, it in enumerate(outputs) if is_float(it)}

    def gradients(results: Sequence[Any], inputs: Sequence[Any]) -> Sequence[Any]:
        total = sum((results[number] * seed).sum() for number, seed in seeds.items())
        return torch.autograd.grad(total, [inputs[number] for number in positions], materialize_grads=True)

    if isinstance(function, Kernel):
        cotangents = {function._parameters.name(len(names) + number): seed for number, seed in seeds.items()}
        found = vjp(function, *arguments, cotangents=cotangents, wrt=[names[n] for n in positions], **constants)
    else:
        found = gradients(outputs, own)
    if tolerance is None:
        tolerance = max(_TOLERANCES[str(it.dtype)] for it in (*arguments, *outputs) if is_float(it))
    labels = [*(f"result {number}" for number in seeds), *(f"the gradient of `{names[n]}`" for n in positions)]
    pairs = [*((outputs[n], exact[n]) for n in seeds), *zip(found, gradients(exact, wide), strict=True)]
    errors = {}
    for label, (result, wanted) in zip(labels, pairs, strict=True):
        try:
            errors[label] = assert_close(result, wanted, tolerance)
        except AssertionError as error:
            raise AssertionError(f"{label}: {error}") from None
    return errors


def _results(returned: Any) -> Sequence[Any]:
    return returned if isinstance(returned, tuple | list) else [returned]


def _in_fp64(array: Any) -> Any:
    return array.detach().double() if hasattr(array, "double") else array.astype("float64")


def _norm(array: Any) -> float:
    return float((array * array).sum()) ** 0.5


def _largest(array: Any) -> float:
    return float(abs(array).max())


def race(
    contenders: Mapping[Name, Callable[[Input], object]], inputs: Sequence[Input], *, calls: int = 8, rounds: int = 9
) -> dict[Name, float]:
    """Each contender's median GPU time for one call, in microseconds.

    A contender is captured in a CUDA graph of at least `calls` calls that go round `inputs`, so that the host's time
    is left out. The graphs take turns, so that all meet the same clock as the card warms up and throttles.
    """
    torch = torch_on_gpu()
    sequence = list(inputs) * -(-calls // len(inputs))
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # the memory of earlier graphs cannot be reclaimed during a capture
    graphs = {name: _capture(torch, contender, sequence) for name, contender in contenders.items()}
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    samples: dict[Name, list[float]] = {name: [] for name in graphs}
    for name in taking_turns(list(graphs), rounds + 1):
        graphs[name].replay()  # keeps the GPU busy while the timed replay is submitted
        start.record()
        graphs[name].replay()
        end.record()
        end.synchronize()
        samples[name].append(1000 * start.elapsed_time(end) / len(sequence))
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def taking_turns(names: Sequence[Name], rounds: int) -> Iterator[Name]:
    """Every name once in each round, with a different one first."""
    for first in range(rounds):
        for offset in range(len(names)):
            yield names[(first + offset) % len(names)]


def cold_copies(tensor: Any) -> list[Any]:
    """A GPU tensor and enough copies of it that, used in turn, each has left the L2 cache before its next use."""
    cache_bytes = torch_on_gpu().cuda.get_device_properties(tensor.device).L2_cache_size
    count = min(-(-3 * cache_bytes // tensor.nbytes), 256)  # the limit keeps the graph of a tiny tensor short
    return [tensor, *(tensor.clone() for _ in range(count - 1))]


def torch_on_gpu() -> Any:
    """The `torch` module, once it is known to see a GPU."""
    try:
        import torch
    except ImportError:
        raise EmmyError("timing needs PyTorch, which is not installed. Run `pip install torch`.") from None
    if not torch.cuda.is_available():
        raise EmmyError(
            f"timing needs a GPU, and PyTorch {torch.__version__} sees none. "
            "Use a machine with an NVIDIA GPU and a CUDA build of PyTorch."
        )
    return torch


def _capture(torch: Any, contender: Callable[[Input], object], sequence: Sequence[Input]) -> Any:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
        contender(sequence[0])  # compiles, and lets cuBLAS set up this stream's workspace
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            for item in sequence:
                contender(item)
        finally:
            graph.capture_end()
    return graph


@functools.cache
def _capture_stream(device: int) -> Any:
    return torch_on_gpu().cuda.Stream(device)
