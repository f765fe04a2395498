"""Tries an unconfirmed instruction on the card, against the CPU, before the first kernel that may use it.

If they disagree, the card's target loses the capability, and the compiler widens in its place.
"""

from __future__ import annotations

import contextvars
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from emmy import lang
from emmy.errors import EmmyError, warn
from emmy.hardware.products import MX_SCALES, NV_SCALES
from emmy.ir.scalar import from_memory, round_to, to_bits
from emmy.ir.types import DType, e2m1, e4m3, e5m2, f32, i8, i32, u8
from emmy.lang import Array
from emmy.runtime.arrays.dispatch import empty, view
from emmy.runtime.arrays.foreign import libraries_of
from emmy.runtime.arrays.views import View, as_numpy
from emmy.runtime.jit import devices
from emmy.runtime.jit.devices import Options
from emmy.runtime.jit.options import Block

Trial = tuple[Callable[..., None], list[View], dict[str, Any]]  # a kernel, its arrays with the result last, and options
_ROWS, _COLUMNS, _DEPTH = 64, 32, 256
_LOCK = threading.RLock()  # a trial of products may first need one of conversions


def lacking(
    doubts: frozenset[str], options: Options, requests: Mapping[str, Any], arrays: Sequence[View], kernel: Any
) -> frozenset[str]:
    """Those of these capabilities that the call must do without. `kernel` makes one of a function."""
    card, name = options.card, options.target.name
    assert card is not None
    with _LOCK:
        untried = frozenset(it for it in doubts if (name, it) not in card.tried)
        streams = {0, *(library.stream(card.ordinal) for library in libraries_of(arrays))}
        if untried and any(map(card.is_capturing, streams)):
            warn(
                "a CUDA graph is being captured, so Emmy cannot first try its 8-bit instructions on this card, and "
                "widens to 16 bits, which is slower. Call the kernel once before the capture."
            )
            return untried | doubts - card.target.capabilities
        kept = {key: requests[key] for key in ("target", "cache_dir") if key in requests}
        for capability in sorted(untried):
            card.tried.add((name, capability))
            try:
                with card.current():  # the caller's options and recordings stay out of it
                    fault = contextvars.Context().run(_fault, capability, kept, kernel)
            except BaseException:
                card.tried.remove((name, capability))
                raise
            if fault:
                card.target = card.target.without({capability})
                devices.forget_resolved()
                warn(
                    f"{card.name} failed Emmy's trial of {capability}: {fault}. Emmy widens to 16 bits in its place, "
                    "which is exact but slower. Please report this, with the output of `emmy selftest`."
                )
        return doubts - card.target.capabilities


def _fault(capability: str, requests: dict[str, Any], kernel: Any) -> str | None:
    for function, (*inputs, out), options in _TRIALS[capability](np.random.default_rng(0)):
        results = []
        for device in ("cpu", "cuda"):
            as_numpy(out)[...] = 0
            try:
                with Block({**requests, **options, "device": device}):
                    kernel(function)(*inputs, out)
            except EmmyError as error:
                if "PTX" not in error.message:  # only a driver that cannot assemble it says anything of the instruction
                    raise
                return error.message.rstrip(".")
            results.append(from_memory(out.dtype, as_numpy(out)).copy())
        cpu, card = results
        if wrong := np.count_nonzero((cpu != card) & ((cpu == cpu) | (card == card))):
            return f"{wrong} of {cpu.size} results differ from the CPU's"
    return None


def _convert(x: Array, out: Array) -> None:
    for row in lang.grid(x.shape[0]):
        out[row, :] = x[row, :].to(out.dtype)


def _multiply(a: Array, b: Array, out: Array) -> None:
    for _ in lang.grid(1):
        out[...] = (a[...] @ b[...].T).to(out.dtype)


def _multiply_scaled(a: Array, b: Array, a_scales: Array, b_scales: Array, out: Array) -> None:
    for _ in lang.grid(1):
        x, y = (it[...].bitcast(e2m1) if it.dtype is u8 else it[...] for it in (a, b))
        out[...] = lang.mma(x, y.T, x_scale=a_scales[...], y_scale=b_scales[...].T)


def _array(values: np.ndarray, dtype: DType, are_codes: bool = False) -> View:
    array = view(empty(values.shape, dtype))
    as_numpy(array).view(f"u{dtype.bytes}")[...] = values if are_codes else to_bits(dtype, round_to(dtype, values))
    return array


def _factors(random: np.random.Generator, left: DType, right: DType, rows: int = _ROWS) -> list[View]:
    """Floats of many magnitudes, so that alignment cuts bits off, and small enough for a sum in f16."""

    def draw(shape: tuple[int, int], dtype: DType) -> View:
        if dtype.is_integer:
            return _array(random.integers(0, 256, shape), dtype)
        return _array(np.ldexp(random.standard_normal(shape), random.integers(-9, 4, shape)), dtype)

    return [draw((rows, _DEPTH), left), draw((_COLUMNS, _DEPTH), right)]


def _result(dtype: DType, shape: tuple[int, ...] = (_ROWS, _COLUMNS)) -> View:
    return view(empty(shape, dtype))


def _conversions(random: np.random.Generator) -> Iterator[Trial]:
    yield _convert, [_array(np.arange(256)[None], e4m3, are_codes=True), _result(f32, (1, 256))], {}
    sizes = np.ldexp(random.integers(-64, 65, (4, 1024)), random.integers(-24, 14, (4, 1024)))
    sizes[0, :3] = np.nan, np.inf, -np.inf
    for dtype in (e4m3, e5m2):
        yield _convert, [_array(sizes, f32), _result(dtype, sizes.shape)], {}


def _integers(random: np.random.Generator) -> Iterator[Trial]:
    for left, rows in ((i8, _ROWS), (u8, 24)):  # the second suits no warpgroup
        yield _multiply, [*_factors(random, left, i8, rows), _result(i32, (rows, _COLUMNS))], {}


def _fp8(random: np.random.Generator, modes: Sequence[str] = ("fp32",)) -> Iterator[Trial]:
    for mode in modes:
        for left, right in ((e4m3, e4m3), (e5m2, e4m3)):
            yield _multiply, [*_factors(random, left, right), _result(f32)], {"accumulate": mode}


def _block_scales(random: np.random.Generator) -> Iterator[Trial]:
    yield from _fp8(random)
    for dtype, scales in ((e4m3, MX_SCALES), (u8, MX_SCALES), (u8, NV_SCALES)):
        groups = _DEPTH * (2 if dtype is u8 else 1) // scales.group
        factors = [_array(np.exp2(random.uniform(-8, 8, (rows, groups))), scales.dtype) for rows in (_ROWS, _COLUMNS)]
        yield _multiply_scaled, [*_factors(random, dtype, dtype), *factors, _result(f32)], {}


_TRIALS: dict[str, Callable[[np.random.Generator], Iterator[Trial]]] = {
    "fp8_conversions": _conversions,
    "int8_products": _integers,
    "fp8_mma": functools.partial(_fp8, modes=("fp32", "hybrid")),
    "block_scales": _block_scales,
}
