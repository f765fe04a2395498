"""One case, in its own process: it is compiled, checked against an FP32 run, timed and profiled."""

import functools
import gc
import operator
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from emmy import testing
from emmy.bench.harness import weights
from emmy.bench.harness.caches import CACHE, hold_sliding_counts
from emmy.bench.harness.measure import interleaved, machine, peak_bytes, wall_seconds
from emmy.bench.harness.profiles import kernel_times
from emmy.bench.harness.turns import Facts
from emmy.bench.harness.worker import describe
from emmy.bench.models.catalogue import BACKEND, COMPILED, EAGER, EMMY, GRAPHS, LAYERS, MODELS, Case
from emmy.torch import accelerate, report, restore

ROUNDS, GENERATE_ROUNDS = 7, 3
CONTEXT, GENERATED = 256, 64  # tokens
_COMPARED = 32  # rows of a result
_MOST_LAYERS = 12  # for the back end, as each pass of Dynamo over a whole decoder takes minutes
_COPY_BYTES = 1 << 30


class Measurement:
    rounds = ROUNDS

    def __init__(self, case: Case, names: tuple[str, ...]) -> None:
        described = MODELS[case.model]
        kind = operator.attrgetter(described.kind)(transformers)
        layers = LAYERS if described.is_cut and case.task != "bandwidth" else described.layers
        config = kind.config_class(**described.settings, num_hidden_layers=layers)
        self.case, self.stock = case, weights.with_dummy_weights(kind, config, getattr(torch, described.dtype))
        self.ours = accelerate(weights.shallow_copy(self.stock))
        self.contenders = self.set_up(names)
        self.failures: dict[str, str] = {}  # of those that could not be compiled

    def set_up(self, names: tuple[str, ...]) -> dict[str, Callable[[], Any]]:
        raise NotImplementedError

    def result(self, name: str) -> Tensor:
        raise NotImplementedError

    def exact(self) -> Tensor:
        raise NotImplementedError

    def milliseconds(self, name: str) -> float:
        raise NotImplementedError

    def measure(self) -> Facts:
        weights.fill_at_random(self.stock)
        results = {name: self.result(name) for name in self.contenders}
        if "forward" in (left := report(self.ours).left):
            raise RuntimeError(f"the model was not fused: {left['forward']}")
        timed = [name for name in self.contenders if name != EAGER or self.case.task not in ("generate", "bandwidth")]
        facts: Facts = {"ms": interleaved(timed, self.milliseconds, self.rounds, warmup=2), "left": left}
        facts["failures"] = self.failures
        facts["bytes"] = {name: peak_bytes(self.contenders[name], self.stock) for name in (EAGER, EMMY)}
        facts |= kernel_times(self.contenders[EMMY])
        self.contenders.clear()
        restore(self.ours)
        torch._dynamo.reset()
        gc.collect()
        weights.widen_for_one_pass(self.stock)
        exact = self.exact()
        return facts | {"errors": {name: testing.compare(result, exact).relative for name, result in results.items()}}


class Forward(Measurement):
    """One forward pass with no cache, which gives every token's logits, or an encoder's last hidden states."""

    def set_up(self, names: tuple[str, ...]) -> dict[str, Callable[[], Any]]:
        shape = MODELS[self.case.model].inputs or (1, self.case.size)
        if len(shape) == 2:
            self.input, self.options = weights.prompt(self.stock, shape[1], shape[0]), {"use_cache": False}
        else:
            values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
            self.input, self.options = values.to(weights.DEVICE, self.stock.dtype), {}
        compiled = functools.partial(torch.compile, self.stock, dynamic=False)
        models = {
            EAGER: self.stock,
            COMPILED: compiled(),
            GRAPHS: compiled(mode="reduce-overhead"),
            BACKEND: compiled(backend="emmy"),
            EMMY: self.ours,
        }
        names = tuple(name for name in names if name != BACKEND or self.stock.config.num_hidden_layers <= _MOST_LAYERS)
        return {name: functools.partial(models[name], self.input, **self.options) for name in names}

    def result(self, name: str) -> Tensor:
        return _some_rows(self.contenders[name]()[0])

    def exact(self) -> Tensor:
        return _some_rows(
            self.stock(self.input.float() if self.input.is_floating_point() else self.input, **self.options)[0]
        )

    def milliseconds(self, name: str) -> float:
        return 1000 * wall_seconds(self.contenders[name])


class _Script(transformers.LogitsProcessor):
    """Notes when the first token is there. With `tokens`, it keeps the scores and makes `generate` follow those."""

    def __init__(self, cache: Any, tokens: Tensor | None) -> None:
        self.cache, self.tokens, self.start = cache, tokens, 0.0
        self.scores: list[Tensor] = []

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if not self.start:
            testing.torch_on_gpu().cuda.synchronize()
            self.start = time.perf_counter()
        if self.cache is not None:
            hold_sliding_counts(self.cache, CONTEXT)
        if self.tokens is None:
            return scores
        self.scores.append(scores)
        return torch.zeros_like(scores).scatter_(1, self.tokens[:, ids.shape[1], None], 1)


class Generate(Measurement):
    """The time of a token after the first. The peer's static cache makes `generate` compile it for CUDA graphs."""

    rounds, checked = GENERATE_ROUNDS, 6

    def set_up(self, names: tuple[str, ...]) -> dict[str, Callable[[], Any]]:
        self.ids = weights.prompt(self.stock, CONTEXT + self.checked, self.case.size or 1)
        self.static = transformers.StaticCache(self.stock.config, max_cache_len=CONTEXT + GENERATED + 1)
        wanted = [name for name in (EAGER, GRAPHS, EMMY) if name in names and (name != GRAPHS or self.case.size)]
        return {name: functools.partial(self.generate, name, 4 if name != EMMY else 8) for name in wanted}

    def generate(self, name: str, count: int, tokens: Tensor | None = None) -> _Script:
        script, ids = _Script(self.static if name == GRAPHS else None, tokens), self.ids[:, :CONTEXT]
        options = dict(attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, eos_token_id=None)
        if name == GRAPHS:
            self.static.reset()
            options[CACHE] = self.static
        (self.ours if name == EMMY else self.stock).generate(ids, logits_processor=[script], **options)
        return script

    def result(self, name: str) -> Tensor:
        return torch.stack(self.generate(name, self.checked, self.ids).scores, 1)[:4]

    def exact(self) -> Tensor:
        return self.stock(self.ids[:4, :-1], logits_to_keep=self.checked, use_cache=False).logits

    def milliseconds(self, name: str) -> float:
        start = self.generate(name, GENERATED + 1).start
        testing.torch_on_gpu().cuda.synchronize()
        return 1000 * (time.perf_counter() - start) / GENERATED


class Bandwidth(Generate):
    """The whole model's weights are read once for each token, but for an embedding that is not the head's."""

    def measure(self) -> Facts:
        layers = [*self.stock.model.layers.parameters(), self.stock.lm_head.weight]
        return {
            "copy rate": _copy_rate(),
            "weights": sum(one.nbytes for one in layers),
        } | super().measure()


def _copy_rate() -> float:
    """Bytes read and written in a second."""
    source, target = (torch.empty(_COPY_BYTES, dtype=torch.uint8, device=weights.DEVICE) for _ in range(2))
    seconds = min(wall_seconds(lambda: [target.copy_(source) for _ in range(20)]) for _ in range(20)) / 20
    return 2 * _COPY_BYTES / seconds


def _some_rows(result: Tensor) -> Tensor:
    rows = result.flatten(0, -2)
    return rows[:: max(len(rows) // _COMPARED, 1)].float().clone()


_KINDS = {"prefill": Forward, "encoder": Forward, "generate": Generate, "bandwidth": Bandwidth}
_prepared: dict[str, Measurement] = {}


@torch.no_grad()
def prepare(name: str, case: Case, names: tuple[str, ...]) -> Facts:
    facts = machine() | {"transformers": transformers.__version__}
    measurement = _prepared[name] = _KINDS[case.task](case, names)
    for contender in [contender for contender in measurement.contenders if contender != EAGER]:
        try:
            measurement.contenders[contender]()
        except Exception as error:
            if contender == EMMY:
                raise
            measurement.failures[contender] = describe(error)
            del measurement.contenders[contender]
    weights.drop_matrices(measurement.stock)
    testing.torch_on_gpu().cuda.empty_cache()
    return facts


@torch.no_grad()
def measure(name: str) -> Facts:
    return _prepared.pop(name).measure()
