"""`@emmy.autotune`: takes a call to its best configuration, from memory, from the disk or by a search."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from emmy.errors import EmmyError, entry_point, warn
from emmy.lang.host.guard import NEVER_HOLDS
from emmy.runtime.arrays.foreign import libraries_of
from emmy.runtime.arrays.views import View
from emmy.runtime.jit import cache, warm
from emmy.runtime.jit.arguments import describe
from emmy.runtime.jit.calls import Call
from emmy.runtime.jit.compiled import CompiledKernel
from emmy.runtime.jit.devices import RECORDER, default_card
from emmy.runtime.jit.kernel import Kernel
from emmy.runtime.jit.options import Block, requested, situation, validate
from emmy.runtime.jit.recording import current_capture
from emmy.runtime.jit.signature import MAX_ALIGNMENT
from emmy.runtime.memo import Memo
from emmy.runtime.tuning import winners
from emmy.runtime.tuning.results import Configuration, Trial, Tuning, detached, label

if TYPE_CHECKING:
    from emmy.runtime.tuning.search import Search

TUNABLE_OPTIONS = ("accumulate", "promote_every", "transport", "warps", "stages", "cluster", "split")
_ONE_AT_A_TIME = threading.RLock()  # two searches would time each other


class TunedKernel(Kernel):
    """A kernel that picks among configurations. `.tuning` is the `Tuning` behind its latest call."""

    def __init__(
        self,
        kernel: Kernel,
        configurations: list[Configuration],
        key: Callable[..., Any] | None,
        tolerance: float | None,
        progress: bool,
    ) -> None:
        super().__init__(kernel.function, kernel.defaults)
        self.configurations = configurations
        self.tuning: Tuning | None = None
        self._key, self._tolerance, self._progress = key, tolerance, progress
        self._kernels: dict[frozenset[Any], Kernel] = {}  # by their options
        self._choices: Memo[Any, tuple[Tuning, Kernel, Configuration]] = Memo(4096)  # by the calls' descriptions
        self._tunings: Memo[str, Tuning] = Memo(1024)  # by the keys that the disk has
        for configuration in configurations:
            self._split(configuration)

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}, tuned over {len(self.configurations)} configurations>"

    def __call__(self, /, *given: Any, **constants: Any) -> Any:
        try:
            if len(given) != self._arity or not self._positional.isdisjoint(constants):
                given, constants = self._parameters.bind(given, constants)
            description = self._describe(given, constants)
            if (choice := self._choices.get(description)) is None:
                tuning, is_final = self._choose(given, constants)
                choice = tuning, *self._split(tuning.winner)
                if is_final and None not in description[:2]:
                    self._choices.remember(description, choice)
                elif not is_final and (capture := current_capture()):
                    capture.is_final = False
            self.tuning, kernel, chosen = choice
            self.report = kernel(*given, **chosen, **constants)
            return self.report
        except EmmyError as error:
            error.for_user()
            raise

    @entry_point
    def tune(self, /, *given: Any, **constants: Any) -> Tuning:
        """Tunes for these arguments, unless the result is known, and writes none of them.

        Off the GPU it checks every configuration against the first, and times none.
        """
        self.tuning, _ = self._choose(*self._parameters.bind(given, constants), insist=True)
        return self.tuning

    @entry_point
    def compile(self, /, *given: Any, **constants: Any) -> CompiledKernel:
        """Compiles the known winner, or else the first configuration that fits. It runs nothing."""
        kernel, given, constants = self._known_winner(given, constants)
        return kernel.compile(*given, **constants)

    def _prepared(self, given: tuple[Any, ...], constants: dict[str, Any]) -> tuple[Call, list[Any]]:
        kernel, given, constants = self._known_winner(given, constants)
        return kernel._prepared(given, constants)

    def _known_winner(
        self, given: tuple[Any, ...], constants: dict[str, Any]
    ) -> tuple[Kernel, tuple[Any, ...], dict[str, Any]]:
        given, constants = self._parameters.bind(given, constants)
        with Block({RECORDER: True}):
            kernel, chosen = self._split(self._choose(given, constants)[0].winner)
        return kernel, given, dict(**chosen, **constants)

    def _is_option(self, name: str) -> bool:
        return name in TUNABLE_OPTIONS and name not in self._parameters.constants

    def _split(self, configuration: Configuration) -> tuple[Kernel, Configuration]:
        """The kernel with a configuration's options, and its constants."""
        options = validate({name: value for name, value in configuration.items() if self._is_option(name)})
        constants = {name: value for name, value in configuration.items() if name not in options}
        for name in constants:
            if name in self._positional or not (name in self._parameters.constants or self._parameters.takes_any):
                known = ", ".join([*self._parameters.constants, *filter(self._is_option, TUNABLE_OPTIONS)])
                raise EmmyError(f"{self.__name__} has no constant or option {name!r} to tune. It has {known}.")
        key = frozenset(options.items())
        if key not in self._kernels:
            self._kernels[key] = Kernel(self.function, self.defaults | options)
        return self._kernels[key], constants

    def _describe(self, given: tuple[Any, ...], constants: dict[str, Any]) -> tuple[Any, ...]:
        """What a choice depends on. It starts with two parts that are None where they cannot be known."""
        guard, launches = self._current_guard()
        parts: list[Any] = [guard.key and launches, guard.constants_key(constants), situation(), default_card()]
        starts: dict[int, int] = {}  # which arrays begin at one address, as in a call that works in place
        for position, value in enumerate(given):
            try:
                first, *rest = warm.DESCRIBERS[type(value)](value)
            except (KeyError, RuntimeError):
                argument = describe(value, self._parameters.name(position))
                if not isinstance(argument, View):
                    parts.append(type(value))
                    continue
                warm.learn(type(value), argument)
                first, *rest = warm.DESCRIBERS[View](argument)
            if len(rest) < warm.SCALAR_FACTS:
                parts.append(type(value))
            else:
                parts.append((first % MAX_ALIGNMENT, starts.setdefault(first, position), *rest))
        return (*parts, self._key and repr(self._key(*given)))

    def _open_configurations(self, constants: dict[str, Any]) -> list[Configuration]:
        """What the call or an `emmy.options` block has set is not tuned."""
        fixed = {*constants, *filter(self._is_option, dict(situation()[0]))}
        left = [{name: value for name, value in it.items() if name not in fixed} for it in self.configurations]
        return list({NEVER_HOLDS.constants_key(it) or number: it for number, it in enumerate(left)}.values())

    def _choose(self, given: tuple[Any, ...], constants: dict[str, Any], insist: bool = False) -> tuple[Tuning, bool]:
        """The tuning, and whether later calls like this one should follow it."""
        from emmy.runtime.tuning.search import Search

        configurations = self._open_configurations(constants)
        calls = [self._traced(configuration, given, constants) for configuration in configurations]
        search, is_inspecting = Search(self.__name__, configurations, calls), RECORDER in requested({})
        first, card = search.first, search.first.options.card
        has_work = any(call.has_work for call in search.calls.values())
        if card is None and insist and not is_inspecting:
            return search.run(self._tolerance, self._progress), True
        if card is None or not has_work:
            return search.first_that_fits(to_run=False), card is None and not is_inspecting

        shapes = [argument.shape for argument in first.arguments if isinstance(argument, View)]
        problem = repr(self._key(*given) if self._key else shapes)
        key = self._disk_key(search, len(configurations), f"{problem} on {card.name}")
        if known := self._known(key, first, configurations):
            return known, not is_inspecting
        if is_inspecting:
            return search.first_that_fits(to_run=False), False
        if card.is_capturing(libraries_of(first.arguments)[0].stream(card.ordinal)):
            message = f"{self.__name__} cannot be tuned while a CUDA graph is captured"
            if insist:
                raise EmmyError(f"{message}. Tune it before the capture.")
            warn(f"{message}, so the graph gets the first configuration that fits. Call it once before the capture.")
            return search.first_that_fits(to_run=True), False
        with _ONE_AT_A_TIME:
            if (tuning := self._tunings.get(key)) is None:  # or another thread has just done it
                tuning = self._tunings.remember(key, search.run(self._tolerance, self._progress))
                trials = [[label(trial.configuration), trial.microseconds, trial.problem] for trial in tuning.trials]
                entry = {"kernel": self.__name__, "problem": problem, "trials": trials}
                winners.store(first.cache_dir, card.name, key, entry)
        return tuning, True

    def _traced(self, choice: Configuration, given: tuple[Any, ...], constants: dict[str, Any]) -> Call | EmmyError:
        kernel, chosen = self._split(choice)
        try:
            return kernel._prepare(given, chosen | constants, requested(kernel.defaults))
        except EmmyError as error:
            return detached(error)

    def _disk_key(self, search: Search, count: int, problem: str) -> str:
        """The candidates' digests cover the code, the signature, the options and the compiler."""
        digests = [f"{number} {call.trace.variant.digest}" for number, call in search.calls.items()]
        return cache.digest(problem, repr(self._tolerance), str(count), *digests)

    def _known(self, key: str, call: Call, configurations: list[Configuration]) -> Tuning | None:
        card = call.options.card
        assert card is not None
        if key not in self._tunings and (entry := winners.load(call.cache_dir, card.name, key)):
            trials = [Trial(it, *stored[1:]) for it, stored in zip(configurations, entry["trials"], strict=True)]
            self._tunings.remember(key, Tuning(self.__name__, card.name, trials))
        return self._tunings.get(key)


def _rounded_shape(argument: Any) -> list[int]:
    """Lengths that fill equally many large tiles share one tuning."""
    return [length if length <= 64 else -(-length // 64) * 64 for length in getattr(argument, "shape", ())]


Kernel.timing = functools.partial(
    TunedKernel, key=lambda *arguments: [*map(_rounded_shape, arguments)], tolerance=None, progress=True
)


@entry_point
def autotune(
    configurations: Iterable[Mapping[str, Any]] = ({},),
    /,
    *,
    key: Callable[..., Any] | None = None,
    tolerance: float | None = None,
    progress: bool = True,
    **choices: Iterable[Any],
) -> Callable[[Kernel], TunedKernel]:
    """Makes a kernel try configurations at its first call with each set of shapes, and keep the fastest.

    A configuration gives values to constants and options. Pass a list of dictionaries, or a list of values for each
    name, or both: every combination is tried. Calls for which `key(*arguments)` is equal share one tuning, whatever
    their shapes. `tolerance` is how far a float result may be from that of the first configuration.
    """
    combined = _combinations(configurations, choices)
    if not (key is None or callable(key)):
        raise EmmyError(f"key={key!r} is not valid: use a function of the kernel's positional arguments.")
    if not (tolerance is None or (isinstance(tolerance, int | float) and tolerance >= 0)):
        raise EmmyError(f"tolerance={tolerance!r} is not valid: use a number, zero or more.")
    return functools.partial(_decorate, configurations=combined, key=key, tolerance=tolerance, progress=progress)


def _combinations(configurations: Any, choices: dict[str, Any]) -> list[Configuration]:
    listed = list(configurations) if isinstance(configurations, Iterable) else []
    if not listed or not all(isinstance(it, Mapping) for it in listed) or not (choices or any(listed)):
        raise EmmyError("emmy.autotune needs something to try, as in `BM=[64, 128]` or `[dict(BM=64), dict(BM=128)]`.")
    axes = []
    for name, values in choices.items():
        axes.append([] if isinstance(values, str) or not isinstance(values, Iterable) else list(values))
        if not axes[-1]:
            raise EmmyError(f"{name}={values!r} is not valid: use a list of the values to try.")
        if any(name in it for it in listed):
            raise EmmyError(f"{name!r} is both in a configuration and a keyword of emmy.autotune. Drop one of them.")
    return [{**it, **dict(zip(choices, row, strict=True))} for it in listed for row in itertools.product(*axes)]


@entry_point
def _decorate(kernel: Kernel, **details: Any) -> TunedKernel:
    if isinstance(kernel, TunedKernel):
        raise EmmyError(f"{kernel.__name__} is tuned already. Give all its choices to one emmy.autotune.")
    if not isinstance(kernel, Kernel):
        raise EmmyError(f"emmy.autotune takes a kernel, not {kernel!r}. Put it above `@emmy.kernel`.")
    return TunedKernel(kernel, **details)
