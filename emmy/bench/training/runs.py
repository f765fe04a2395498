"""In the worker process: each contender is compiled and checked against an FP32 run, and then they take turns."""

import copy
import functools
import time
from typing import Any

import torch
import transformers

from emmy import testing
from emmy.bench.harness import weights
from emmy.bench.harness.measure import interleaved, machine, peak_bytes, wall_seconds
from emmy.bench.harness.profiles import kernel_times
from emmy.bench.harness.turns import Facts
from emmy.bench.harness.worker import describe
from emmy.bench.training.catalogue import BACKEND, COMPILED, EAGER, EMMY, LLAMA
from emmy.torch import accelerate

ROUNDS, WARMUP = 9, 5  # a library call is replayed from its fifth on
_LOSS_TOLERANCE = 2.0**-9  # relative. A loss is one number, so that eager's own error is too much a matter of luck.


class Training:
    """All contenders share the weights and the optimizer, whose rate of zero keeps the weights as they are."""

    def __init__(self, depth: int, batch: int, length: int) -> None:
        torch.manual_seed(0)
        config = transformers.LlamaConfig(**LLAMA, num_hidden_layers=depth)  # type: ignore[arg-type]
        with torch.device(weights.DEVICE):
            self.stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        self.ids = weights.prompt(self.stock, length, batch)
        self.optimizer = torch.optim.AdamW(self.stock.parameters(), lr=0.0, fused=True)
        self.models: dict[str, Any] = {}
        self.errors: dict[str, dict[str, float]] = {}
        self.failures: dict[str, str] = {}

    def admit(self, names: tuple[str, ...]) -> None:
        """Eager comes first, since its error bounds the others'."""
        exact = self._in_f32()
        for name in names:
            start = time.perf_counter()
            try:
                model = _contender(name, weights.shallow_copy(self.stock))
                self.errors[name] = self._errors_of(model, *exact)
                self._check(self.errors[name])
                self.models[name] = model
            except Exception as error:
                if name == EAGER:
                    raise
                self.failures[name] = describe(error)
            self.optimizer.zero_grad()
            print(f"{name}, after {time.perf_counter() - start:.0f} s: {self.failures.get(name, 'right')}", flush=True)

    def _in_f32(self) -> tuple[float, list[torch.Tensor]]:
        """A sequence at a time, which takes less memory."""
        model = copy.deepcopy(self.stock).float()
        loss = sum(_backward(model, ids[None]).item() for ids in self.ids) / len(self.ids)
        return loss, [weight.grad / len(self.ids) for weight in model.parameters()]

    def _errors_of(self, model: Any, loss: float, gradients: list[torch.Tensor]) -> dict[str, float]:
        own = _backward(model, self.ids).item()
        pairs = zip(self.stock.parameters(), gradients, strict=True)
        errors, sizes = torch.tensor([[(it.grad - exact).norm().item(), exact.norm().item()] for it, exact in pairs]).T
        return {
            "loss": abs(own - loss) / loss,
            "gradients": float(errors.norm() / sizes.norm()),
            "worst gradient": float((errors / sizes).max()),
        }

    def _check(self, errors: dict[str, float]) -> None:
        for what, error in errors.items():
            if not error <= (bound := _LOSS_TOLERANCE if what == "loss" else 2 * self.errors[EAGER][what]):
                raise AssertionError(f"wrong result: its {what} is {error:.2e} from an FP32 run, over {bound:.2e}")

    def step(self, name: str) -> None:
        _backward(self.models[name], self.ids)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def measure(self) -> Facts:
        steps = {name: functools.partial(self.step, name) for name in self.models}
        times = interleaved(steps, lambda name: 1000 * wall_seconds(steps[name]), ROUNDS, WARMUP)
        state = sum(tensor.nbytes for own in self.optimizer.state.values() for tensor in own.values())
        peaks = {name: peak_bytes(step, self.stock) + state for name, step in steps.items()}
        _backward(self.stock, self.ids)
        alone = 1000 * min(wall_seconds(self.optimizer.step) for _ in range(3))
        self.optimizer.zero_grad()
        facts: Facts = {"ms": times, "bytes": peaks, "state": state, "optimizer ms": alone}
        try:
            facts["profiles"] = {name: kernel_times(step) for name, step in steps.items() if name != EAGER}
        except RuntimeError as error:  # where profiling is not allowed, the times still stand
            facts["profiles"] = describe(error)
        return facts | {"errors": self.errors, "failures": self.failures}


def _contender(name: str, model: Any) -> Any:
    if name in (COMPILED, BACKEND):
        return torch.compile(model, dynamic=False, backend="emmy" if name == BACKEND else "inductor")
    return accelerate(model) if name == EMMY else model


def _backward(model: Any, ids: torch.Tensor) -> torch.Tensor:
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    return loss.detach()


_prepared: dict[str, Training] = {}


def prepare(name: str, names: tuple[str, ...], *sizes: int) -> Facts:
    facts = machine() | {"transformers": transformers.__version__}
    _prepared[name] = Training(*sizes)
    _prepared[name].admit(names)
    testing.torch_on_gpu().cuda.empty_cache()
    return facts


def measure(name: str) -> Facts:
    return _prepared.pop(name).measure()
