"""What the benchmark's child process does. All contenders share one set of weights."""

import copy
import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from emmy import testing
from emmy.bench.harness import weights
from emmy.bench.harness.measure import machine
from emmy.bench.harness.turns import Facts
from emmy.bench.serving.workload import EMMY, EMMY_WITHOUT_GRAPHS, LLAMA, PADDED, SETTINGS, Workload
from emmy.errors import EmmyError
from emmy.torch import accelerate, report

_CHECKED = 8  # requests
_SPARE = 1.25  # the scheduler admits no prompt to a cache that is nearly full
Answers = tuple[list[list[int]], Facts]


class Race:
    def __init__(self, workload: Workload) -> None:
        config = transformers.LlamaConfig(**LLAMA, num_hidden_layers=workload.depth, eos_token_id=None)
        self.stock = weights.with_dummy_weights(transformers.LlamaForCausalLM, config, torch.bfloat16)
        weights.fill_at_random(self.stock)
        generator, lengths = torch.Generator().manual_seed(0), torch.tensor(workload.lengths)
        self.prompts = [
            torch.randint(3, config.vocab_size, (length,), generator=generator).tolist()
            for length in lengths[torch.randperm(len(lengths), generator=generator)].tolist()
        ]
        self.new_tokens = workload.new_tokens
        self.contenders: dict[str, Callable[[], Answers]] = {}

    def enter(self, name: str) -> Facts:
        """Compiles it and captures its graphs, and checks its tokens."""
        testing.torch_on_gpu().cuda.empty_cache()  # the engine takes PyTorch's spare memory for used
        model = weights.shallow_copy(self.stock)
        if is_emmy := name in (EMMY, EMMY_WITHOUT_GRAPHS):
            accelerate(model)
        self.contenders[name] = self._padded(model) if name == PADDED else self._batched(model, SETTINGS[name])
        start = time.perf_counter()
        answers, facts = self.contenders[name]()
        facts = {"first call": time.perf_counter() - start, "engine": facts.get("engine")}
        if is_emmy and (left := report(model).left):
            raise EmmyError(f"it left work to PyTorch: {left}")
        return facts | self._check(answers)

    def time(self, name: str) -> Facts:
        testing.torch_on_gpu().cuda.synchronize()
        start = time.perf_counter()
        _, facts = self.contenders[name]()
        testing.torch_on_gpu().cuda.synchronize()
        return {"seconds": time.perf_counter() - start} | {key: it for key, it in facts.items() if key != "engine"}

    def _batched(self, model: Any, settings: dict[str, Any]) -> Callable[[], Answers]:
        """Its cache has a fixed size, as several share the card. No page is shared, or later rounds would skip work."""
        defaults = transformers.ContinuousBatchingConfig()
        page = getattr(defaults, "page_size", None) or defaults.block_size
        pages = sum((len(prompt) + self.new_tokens) // page + 2 for prompt in self.prompts)
        common = dict(num_blocks=int(_SPARE * pages), max_batch_tokens=min(8192, pages * page // 2))
        engine = transformers.ContinuousBatchingConfig(**common | settings, allow_block_sharing=False)
        generation = transformers.GenerationConfig(max_new_tokens=self.new_tokens, do_sample=False, eos_token_id=-1)

        def run() -> Answers:
            start = time.perf_counter()
            outputs = model.generate_batch(
                self.prompts, generation, engine, record_timestamps=True, persistent_manager=True, progress_bar=False
            ).values()
            if errors := [output.error for output in outputs if output.error]:
                raise EmmyError(f"{len(errors)} requests failed: {errors[0]}")
            if [len(output.generated_tokens) for output in outputs] != [self.new_tokens] * len(self.prompts):
                raise EmmyError("some requests were not finished. The engine's log says why.")
            stamps, used = [output.timestamps for output in outputs], model._cached_continuous_batching_manager
            return [output.generated_tokens for output in outputs], {
                "prompts": max(times[0] for times in stamps) - start,
                "step": statistics.median(later - earlier for times in stamps for earlier, later in pairwise(times)),
                "last token": max(times[-1] for times in stamps) - start,
                "engine": _describe(used),
            }

        return run

    def _padded(self, model: Any) -> Callable[[], Answers]:
        ids = _side_by_side(self.prompts, "left")

        def run() -> Answers:
            how = dict(max_new_tokens=self.new_tokens, do_sample=False, pad_token_id=0)
            return model.generate(ids, attention_mask=(ids != 0).long(), **how)[:, ids.shape[1] :].tolist(), {}

        return run

    @torch.no_grad()
    def _check(self, answers: list[list[int]]) -> Facts:
        """Random weights leave many near ties, after which two runs part. So each token is judged on its own prefix.

        Its shortfall is how far its logit lies below the best, in an FP32 run. The stock model's sets the scale.
        """
        order = sorted(range(len(answers)), key=lambda number: len(self.prompts[number]))
        chosen = order[:: -max(1, len(order) // _CHECKED)]
        prompts, tokens = [self.prompts[number] for number in chosen], [answers[number] for number in chosen]
        wide = copy.deepcopy(self.stock, {id(weight): nn.Parameter(weight.data) for weight in self.stock.parameters()})
        weights.widen_for_one_pass(wide)
        exact, stock = (_logits(model, prompts, tokens) for model in (wide, self.stock))
        own, stocks = (
            (exact.amax(2) - exact.gather(2, picks[..., None])[..., 0]).mean().item()
            for picks in (torch.tensor(tokens, device=exact.device), stock.argmax(2))
        )
        bound = max(4 * stocks, (stock - exact).square().mean().sqrt().item())  # twice the error falls 4 times as short
        if not own <= bound:
            raise EmmyError(
                f"its tokens fall {own:.2e} short of an FP32 run's best logits, and at most {bound:.2e} may."
            )
        return {"shortfall": own, "stock's shortfall": stocks}


def _describe(manager: Any) -> Facts:
    settings, inputs = manager.continuous_batching_config, manager.batch_processor.inputs_and_outputs
    return {
        "masks": getattr(inputs, "attention_mask", None) is not None,
        "graphs for prompts, decode": list(settings.cuda_graph_booleans),
        "overlapped": settings.use_async_batching,
        "table of pages": settings.max_blocks_per_request,
    }


def _side_by_side(rows: list[list[int]], side: str) -> Tensor:
    return nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], True, 0, side).to(weights.DEVICE)


def _logits(model: Any, prompts: list[list[int]], answers: list[list[int]]) -> Tensor:
    """Those from which each token of the answers was picked."""
    ids = _side_by_side([prompt + answer for prompt, answer in zip(prompts, answers, strict=True)], "right")
    hidden = model.model(ids, use_cache=False).last_hidden_state
    rows = [states[len(prompt) - 1 :][: len(answers[0])] for states, prompt in zip(hidden, prompts, strict=True)]
    return model.lm_head(torch.stack(rows)).float()


_races: list[Race] = []


def build(workload: Workload) -> Facts:
    facts = machine() | {"transformers": transformers.__version__}
    _races[:] = [Race(workload)]
    return facts


def enter(name: str) -> Facts:
    return _races[0].enter(name)


def measure(name: str) -> Facts:
    return _races[0].time(name)
