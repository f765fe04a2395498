"""`@emmy.kernel`: takes a call to its trace, and the trace to a device."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, ClassVar, NoReturn, overload

from emmy.errors import EmmyError, entry_point
from emmy.ir.launch import count_tiles
from emmy.ir.ops import Dot, Loop
from emmy.lang.host.guard import NEVER_HOLDS, Guard
from emmy.lang.trace import ScalarSpec
from emmy.runtime.arrays.views import View
from emmy.runtime.conditions import Conditions
from emmy.runtime.jit import warm
from emmy.runtime.jit.arguments import Parameters, check_outputs, check_runnable, common_device, describe, facts_of
from emmy.runtime.jit.calls import Call, plan_for, run_on_gpu, run_on_host
from emmy.runtime.jit.choice import Choice, open_constants
from emmy.runtime.jit.compiled import CompiledKernel
from emmy.runtime.jit.devices import RECORDER, Options, resolve
from emmy.runtime.jit.interface import Expected, Interface
from emmy.runtime.jit.options import Block, requested, situation, validate
from emmy.runtime.jit.pass_keys import PassWatch
from emmy.runtime.jit.programs import Trace
from emmy.runtime.jit.recording import current_capture
from emmy.runtime.jit.tracing import Traces
from emmy.runtime.jit.warm import DESCRIBERS, WarmCache
from emmy.runtime.memo import Memo

_TIMED_CHOICES = 8
_LONG_TILE_BYTES, _FEW_TILES = 1 << 17, 4  # for each SM


def _may_leave_card_idle(trace: Trace, arrays: list[View], facts: list[Any], options: Options) -> bool:
    """Whether its tiles are so few and long that a split, or more warps, might pay. A product's order is fixed."""
    tiles = count_tiles(trace.grid.extents, trace.grid.steps, facts)
    if not 0 < tiles <= _FEW_TILES * options.target.sms:
        return False
    is_long = sum(array.size * array.dtype.bytes for array in arrays) >= _LONG_TILE_BYTES * tiles
    return is_long and bool(trace.program.ops(Loop)) and not trace.program.ops(Dot)


class _Recorder:
    def __init__(self) -> None:
        self.kernels: list[CompiledKernel] = []


class Kernel:
    """A function that runs as a tile kernel. A call returns None, or on "sim" the simulator's report."""

    timing: ClassVar[Callable[[Kernel, list[dict[str, Any]]], Kernel]]  # the autotuner, which builds on this class

    def __init__(self, function: Callable[..., Any], defaults: dict[str, Any]) -> None:
        if not callable(function) or isinstance(function, type):
            raise EmmyError(f"emmy.kernel takes a function, not {function!r}. Options go by keyword.")
        self.__name__ = "kernel"
        functools.update_wrapper(self, function, updated=())
        self.function, self.defaults = function, defaults
        self._watched = function  # the trace lasts while what this reads stays the same
        self.report: Any = None  # of the latest call on "sim"
        self._parameters = Parameters(function, self.__name__)
        self._arity, self._positional = len(self._parameters.names), self._parameters.positional
        self._traces = Traces(self._parameters)
        self._tuners: Memo[str, Kernel] = Memo(256)  # by the choices that they time
        # One attribute, so that no thread pairs a new guard with launches from an older one.
        self._guarded: tuple[Guard, WarmCache, PassWatch | Guard] = NEVER_HOLDS, WarmCache(), NEVER_HOLDS

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}>"

    def __reduce__(self) -> str:
        """By name, as a function is pickled."""
        return getattr(self, "__qualname__", self.__name__)

    @entry_point
    def __getitem__(self, grid: Any) -> NoReturn:
        raise EmmyError(
            "a kernel takes no [grid]: call it as f(x, y), and loop over emmy.grid(shape, tile=...) in its body."
        )

    __iter__ = None  # or Python would iterate by indexing

    def __call__(self, /, *given: Any, **constants: Any) -> Any:
        try:
            if len(given) != self._arity or (constants and not self._positional.isdisjoint(constants)):
                given, constants = self._parameters.bind(given, constants)
            try:
                described = [DESCRIBERS[type(value)](value) for value in given]
            except (KeyError, RuntimeError):  # an array with no quick description
                described = None
            if described is None:
                return self._call_through_views(given, constants)
            guard, cache, passes = self._guarded
            if not (guard.holds() and passes.holds()):
                guard, cache = self._current_guard()
            key = situation(), guard.constants_key(constants) if constants else (), *described
            hit = cache.hits.get(key) or cache.at_new_addresses(key)
            if hit is None:
                return self._call(given, constants, key)
            ready, outputs = hit
            ready.launch()
            if capture := current_capture():
                capture.add(ready.plan, given)
            for position, mark_written in outputs:
                mark_written(given[position])
            return None
        except EmmyError as error:
            error.for_user()
            raise

    @entry_point
    def compile(self, /, *given: Any, **constants: Any) -> CompiledKernel:
        """Compiles the kernel for these arguments. It needs no GPU, and runs nothing."""
        given, constants = self._parameters.bind(given, constants)
        call = self._prepare(given, constants, {**requested(self.defaults), RECORDER: _Recorder()})
        return self._compiled(call, constants)

    @entry_point
    def choose(self, /, *given: Any, **constants: Any) -> Choice:
        """What the cost model makes of this call. It needs no GPU, and compiles nothing."""
        return self._ranked(*self._parameters.bind(given, constants), requested(self.defaults), 1)[0]

    def _prepared(self, given: tuple[Any, ...], constants: dict[str, Any]) -> tuple[Call, list[Any]]:
        """The call, traced and checked but not run, and its arguments that are not None."""
        given, constants = self._parameters.bind(given, constants)
        call = self._prepare(given, constants, {**requested(self.defaults), RECORDER: True})
        return call, [value for value in given if value is not None]

    def _ranked(
        self, given: tuple[Any, ...], constants: dict[str, Any], requests: dict[str, Any], count: int
    ) -> list[Choice]:
        described = [describe(value, self._parameters.name(position)) for position, value in enumerate(given)]
        requests = {**requests, RECORDER: True}
        options = resolve(requests, common_device([argument for argument in described if isinstance(argument, View)]))
        return self._traces.choose(self._current_guard()[0], described, constants, options, requests, count)

    def _tuned(self, given: tuple[Any, ...], constants: dict[str, Any], requests: dict[str, Any]) -> Kernel:
        configurations = [it.constants | it.options for it in self._ranked(given, constants, requests, _TIMED_CHOICES)]
        key = repr(sorted(configurations, key=repr))
        return self._tuners.get(key) or self._tuners.remember(key, Kernel.timing(self, configurations))

    def _current_guard(self) -> tuple[Guard, WarmCache]:
        guard, cache, passes = self._guarded
        if not (guard.holds() and passes.holds()):
            old_keys, guard, passes = (guard.key, passes.key), Guard(self._watched), PassWatch()
            cache = cache if (guard.key, passes.key) == old_keys else WarmCache()
            self._guarded = guard, cache, passes
        return guard, cache

    def _call_through_views(self, given: tuple[Any, ...], constants: dict[str, Any]) -> Any:
        values, has_gpu_array = [], False
        for position, value in enumerate(given):
            argument = describe(value, self._parameters.name(position))
            if isinstance(argument, View):
                warm.learn(type(value), argument)
                has_gpu_array |= argument.ordinal is not None
                value = argument
            values.append(value)
        if has_gpu_array and all(type(value) in DESCRIBERS for value in values):
            return self(*values, **constants)
        return self._call(tuple(values), constants, None)

    def _prepare(
        self,
        given: tuple[Any, ...],
        constants: dict[str, Any],
        requests: dict[str, Any],
        lacking: frozenset[str] = frozenset(),
    ) -> Call:
        described = [describe(value, self._parameters.name(position)) for position, value in enumerate(given)]
        arguments: list[Any] = [argument for argument in described if argument is not None]
        names = [self._parameters.name(position) for position, value in enumerate(given) if value is not None]
        arrays = [argument for argument in arguments if isinstance(argument, View)]
        ordinal = common_device(arrays)
        options = resolve(requests, ordinal)
        if lacking:
            options = replace(options, target=options.target.without(lacking))
        if RECORDER not in requests:
            check_runnable(arrays, options.device)
        guard, cache = self._current_guard()
        facts, choice, asked = facts_of(arguments), None, requests
        if not (is_open := bool(open_constants(self.function, constants))):
            trace, is_lasting = self._traces.find(guard, described, constants, options, requests)
            is_open = is_lasting and _may_leave_card_idle(trace, arrays, facts, options)
        if is_open:
            (choice,) = self._traces.choose(guard, described, constants, options, requests)
            options, requests = replace(options, **choice.options), requests | choice.options
            trace, is_lasting = self._traces.find(guard, described, constants | choice.constants, options, requests)
        has_work = trace.check(facts)
        if options.card and has_work and RECORDER not in requests and (doubts := trace.variant.unconfirmed):
            from emmy.runtime.jit import confirming

            if more := confirming.lacking(doubts, options, requests, arrays, kernel):
                return self._prepare(given, constants, asked, lacking | more)
        if RECORDER not in requests:
            check_outputs(arguments, trace.written)
        folder, is_on_gpu = requests.get("cache_dir"), ordinal is not None
        lasting = cache if is_lasting and not lacking else None
        return Call(arguments, names, len(given), options, folder, trace, lasting, has_work, is_on_gpu, choice)

    def _compiled(self, call: Call, constants: dict[str, Any]) -> CompiledKernel:
        remarks = []
        if call.choice and (chosen := call.choice.constants | call.choice.options):
            remarks.append(f"The cost model chose {', '.join(f'{name}={value}' for name, value in chosen.items())}.")
        if obstacle := self._guarded[0].obstacle_with(constants):
            remarks.append(f"It is traced again on every call, because it reads {obstacle}. Read that before the call.")
        elif not call.warm:
            remarks.append("It is traced again on the next call, because its Python has changed a value that it reads.")
        with _naming_strides(call):
            return CompiledKernel(
                call.trace.variant, call.cache_dir, remarks, self._interface(call), facts_of(call.arguments)
            )

    def _interface(self, call: Call) -> Interface:
        expected: dict[str, Expected] = dict.fromkeys(map(self._parameters.name, range(call.positions)))
        for name, argument, parameter in zip(call.names, call.arguments, call.trace.program.parameters, strict=True):
            expected[name] = parameter.type if isinstance(argument, View) else ScalarSpec(argument.dtype, argument.weak)
        return Interface(expected, Conditions(call.names, call.trace.written, call.trace.checks, call.trace.grid))

    def _call(self, given: tuple[Any, ...], constants: dict[str, Any], key: warm.Key | None) -> Any:
        requests = requested(self.defaults)
        if requests.get("tune") and (names := open_constants(self.function, constants)):
            return self._tuned(given, constants, requests)(
                *given, **{k: constants[k] for k in constants if k not in names}
            )
        call = self._prepare(given, constants, requests)
        if recorder := requests.get(RECORDER):
            if call.has_work:
                recorder.kernels.append(self._compiled(call, constants))
            return None
        if not call.has_work:
            return None
        result = None
        with _naming_strides(call):
            if call.options.device == "cuda":
                plan = plan_for(call)
                run_on_gpu(plan, call.arguments, call.is_on_gpu)
                if capture := current_capture():
                    capture.add(plan, call.arguments)
                if call.is_on_gpu and key is not None and call.warm is not None:
                    call.warm.add(key, given, call.arguments, plan)
            else:
                result = self.report = run_on_host(call)
        for index in call.trace.written:
            call.arguments[index].library.mark_written(call.arguments[index].base)
        return result


@contextlib.contextmanager
def _naming_strides(call: Call) -> Iterator[None]:
    try:
        yield
    except EmmyError as error:
        if error.array in call.names:
            view = call.arguments[call.names.index(error.array)]
            pitches = ", ".join(f"{stride * view.dtype.bytes} bytes" for stride in view.strides)
            error.message += f" The strides of `{error.array}` are {pitches}."
        raise


@overload
def kernel(function: Callable[..., Any], /, **defaults: Any) -> Kernel: ...
@overload
def kernel(**defaults: Any) -> Callable[[Callable[..., Any]], Kernel]: ...
@entry_point
def kernel(function: Callable[..., Any] | None = None, /, **defaults: Any) -> Any:
    """Makes a function a kernel. The keywords are those of `emmy.options`, and become this kernel's defaults."""
    if function is None:
        return functools.partial(kernel, **validate(defaults))
    if isinstance(function, Kernel):
        return Kernel(function.function, function.defaults | validate(defaults))
    return Kernel(function, validate(defaults))


@entry_point
def compile(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> list[CompiledKernel]:
    """Calls a function, such as `emmy.ops.matmul`, and compiles each kernel that it would launch. None is run."""
    recorder = _Recorder()
    with Block({RECORDER: recorder}):
        function(*arguments, **keywords)
    return recorder.kernels
