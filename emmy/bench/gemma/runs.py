"""The whole-model measurements. Each has a process of its own: all of them `prepare` at once, and `measure` in turn."""

import functools
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers

from emmy import testing
from emmy.bench.gemma import kernels
from emmy.bench.gemma.config import COMPILED, EAGER, EMMY, Config
from emmy.bench.gemma.model import configuration, fill
from emmy.bench.harness.caches import CACHE, hold_sliding_counts
from emmy.bench.harness.measure import interleaved, machine, peak_bytes, wall_seconds
from emmy.bench.harness.turns import Facts
from emmy.bench.harness.weights import prompt, shallow_copy, with_dummy_weights
from emmy.torch import accelerate, report, restore

ROUNDS, STEPS = 7, 8  # a round of decode has this many tokens
GENERATED = 256
Contender = Callable[[], Callable[[], object]]  # it sets up, and returns what is timed


class Measurement:
    def __init__(self, config: Config, tokens: int) -> None:
        shapes = configuration(config.checkpoint, config.layers)
        self.config = config
        self.stock = with_dummy_weights(transformers.Gemma4UnifiedForCausalLM, shapes, torch.float16)
        self.ids = prompt(self.stock, tokens)

    def measure(self) -> Facts:
        raise NotImplementedError

    def accelerated(self, model: Any) -> Any:
        if left := report(accelerate(model, **self.config.options)).left:
            raise RuntimeError(f"part of the model was left as it is: {left}")
        return model

    def generate(self, model: Any, count: int) -> None:
        model.generate(self.ids, max_new_tokens=count, do_sample=False, eos_token_id=None)


class Prefill(Measurement):
    """One forward pass that fills a dynamic cache, and gives the last token's logits."""

    def __init__(self, config: Config, tokens: int) -> None:
        super().__init__(config, tokens)
        self.peers = {EAGER: self.stock, COMPILED: torch.compile(self.stock, dynamic=False)}
        if COMPILED in config.peers:
            self.peer(self.peers[COMPILED])()

    def peer(self, model: Any) -> Callable[[], object]:
        """The cache is set up beforehand, or each of its layers would make PyTorch wait for the GPU."""
        cache = transformers.DynamicCache(config=self.stock.config)
        for layer in cache.layers:
            layer.lazy_initialization(self.stock.lm_head.weight, self.stock.lm_head.weight)
        return functools.partial(model, self.ids, **{CACHE: cache}, logits_to_keep=1)

    def measure(self) -> Facts:
        fill(self.stock, self.config.checkpoint)
        ours = functools.partial(self.accelerated(shallow_copy(self.stock)), self.ids, logits_to_keep=1)
        contenders: dict[str, Contender] = {
            name: functools.partial(self.peer, self.peers[name]) for name in self.config.peers
        }
        milliseconds = _race(contenders | {EMMY: lambda: ours})

        def first_call(*cuts: int) -> float:
            shorter = [self.ids[:, min(cut, self.ids.shape[1] - 2) :] for cut in cuts]
            calls = (functools.partial(ours.func, ids, logits_to_keep=1) for ids in shorter)
            return 1000 * statistics.median(map(wall_seconds, calls))

        return {
            "ms": milliseconds,
            "new length ms": first_call(1, 2, 3),
            "new tiles ms": first_call(8, 16, 24),  # the cost model rates each run of eight lengths once
            "bytes": {EAGER: peak_bytes(self.peer(self.stock), self.stock), EMMY: peak_bytes(ours, self.stock)},
        }


class Decode(Measurement):
    """Greedy steps, each of which waits for its token as `generate` does."""

    def __init__(self, config: Config, tokens: int) -> None:
        super().__init__(config, tokens)
        self.compiled = torch.compile(self.stock, mode="reduce-overhead", dynamic=False)
        self.static = transformers.StaticCache(self.stock.config, max_cache_len=tokens + (ROUNDS + 2) * STEPS)
        if COMPILED in config.peers:
            self.decoder(self.stock, self.compiled, self.static)(1)

    def decoder(self, model: Any, step: Any, cache: Any) -> Callable[..., None]:
        token = model(self.ids, **{CACHE: cache}, logits_to_keep=1).logits.argmax(-1)
        position = torch.full_like(token, self.ids.shape[1])

        def decode(steps: int = STEPS) -> None:
            for _ in range(steps):
                hold_sliding_counts(cache, self.ids.shape[1])
                token.copy_(step(token, position_ids=position, **{CACHE: cache}).logits.argmax(-1))
                position.add_(1)
                token.item()

        return decode

    def measure(self) -> Facts:
        fill(self.stock, self.config.checkpoint)
        stock, ours = self.stock, self.accelerated(shallow_copy(self.stock))
        self.static.reset()
        setups = {
            EAGER: (stock, stock, transformers.DynamicCache(config=stock.config)),
            COMPILED: (stock, self.compiled, self.static),
            EMMY: (ours, ours, transformers.DynamicCache(config=stock.config)),
        }
        decoders = {name: self.decoder(*setups[name]) for name in (*self.config.peers, EMMY)}
        rounds = _race({name: functools.partial(decoders.__getitem__, name) for name in decoders})
        models = {EAGER: stock, EMMY: ours}
        peaks = {name: peak_bytes(functools.partial(self.generate, one, 4), stock) for name, one in models.items()}
        first, all_of_them = (wall_seconds(functools.partial(self.generate, ours, n)) for n in (1, 1 + GENERATED))
        return {
            "ms": {name: milliseconds / STEPS for name, milliseconds in rounds.items()},
            "bytes": peaks,
            "generate ms": 1000 * (all_of_them - first) / GENERATED,
        }


class Start(Measurement):
    """From `accelerate` to the first token, in a process that has run no kernel of Emmy's."""

    def measure(self) -> Facts:
        fill(self.stock, self.config.checkpoint)
        return {"seconds": wall_seconds(lambda: self.generate(self.accelerated(self.stock), 1))}


class Accuracy(Measurement):
    """The logits' distance from an FP32 run, at prefill and in steps that cross the window's end."""

    def measure(self) -> Facts:
        fill(self.stock, self.config.checkpoint)
        steps = min(STEPS, self.stock.config.sliding_window - 1)
        first = self.stock.config.sliding_window - steps
        ids = prompt(self.stock, first + 2 * steps)

        def logits(model: Any) -> tuple[torch.Tensor, torch.Tensor]:
            prefill = model(ids[:, :first])
            later = [model(one, **{CACHE: prefill[CACHE]}).logits for one in ids[:, first:].split(1, 1)]
            return prefill.logits, torch.cat(later, 1)

        results = {EAGER: logits(self.stock), EMMY: logits(self.accelerated(self.stock))}
        exact = restore(self.stock).float()(ids, use_cache=False).logits.split([first, 2 * steps], 1)
        return {
            phase: {name: testing.compare(result[index], exact[index]).relative for name, result in results.items()}
            for index, phase in enumerate(("prefill", "decode"))
        }


class Kernels(Measurement):
    def measure(self) -> Facts:
        return kernels.measure_all(self.stock, self.config)


_KINDS = {"prefill": Prefill, "decode": Decode, "start": Start, "accuracy": Accuracy, "kernels": Kernels}
_prepared: dict[str, Measurement] = {}


@torch.no_grad()
def prepare(name: str, config: Config, tokens: int) -> Facts:
    facts = machine() | {"transformers": transformers.__version__}
    measurement = _prepared[name] = _KINDS[name.split()[0]](config, tokens)
    testing.torch_on_gpu().cuda.empty_cache()
    return facts | {"layers": measurement.stock.config.num_hidden_layers}


@torch.no_grad()
def measure(name: str) -> Facts:
    return _prepared.pop(name).measure()


def _race(contenders: Mapping[str, Contender]) -> dict[str, float]:
    """Median wall times in ms."""
    return interleaved(contenders, lambda name: 1000 * wall_seconds(contenders[name]()), ROUNDS, warmup=1)
