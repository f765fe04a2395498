"""Runs a causal language model over samples, and never holds more than a piece of a batch's logits."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from torch import Tensor
from tqdm import tqdm

from emmy.evaluation.estimates import Scores
from emmy.evaluation.samples import Sample, batches

MOST_LOGITS = 1 << 26  # 268 MB in f32, and a soft cap or the loss holds up to three such tensors at once
Logits = Callable[[slice], Tensor]  # of some positions, which must be asked for in order


@torch.no_grad()
def score(model: Any, samples: Sequence[Sample], batch_tokens: int, label: str) -> Scores:
    loss, correct = np.zeros(len(samples)), np.zeros(len(samples), bool)
    counts = np.array([len(sample.tokens) - 1 for sample in samples])
    rows = max(1, MOST_LOGITS // model.get_input_embeddings().weight.shape[0])
    with tqdm(total=int(counts.sum()), desc=label, unit="token", mininterval=1) as progress:
        for batch in batches(samples, batch_tokens, rows):
            loss[batch], correct[batch] = _score_batch(model, [samples[index] for index in batch], rows)
            progress.update(int(counts[batch].sum()))
    return Scores(loss, counts, correct)


def _score_batch(model: Any, samples: Sequence[Sample], rows: int) -> tuple[list[float], list[bool]]:
    # Padding on the right needs no mask: no real token can see it.
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(sample.tokens) for sample in samples], batch_first=True)
    given, wanted = tokens[:, :-1].to(model.device), tokens[:, 1:].to(model.device)
    width = rows // len(samples)
    pieces = [slice(start, start + width) for start in range(0, given.shape[1], width)]
    way = _at_once if len(pieces) == 1 else _through_the_head
    with way(model, given) as logits_of:
        judged = [_judge(logits_of(piece), wanted[:, piece]) for piece in pieces]
    losses, hits = (torch.cat(parts, 1).cpu() for parts in zip(*judged, strict=True))
    ends = [len(sample.tokens) - 1 for sample in samples]
    return (
        [float(row[:end].double().sum()) for row, end in zip(losses, ends, strict=True)],
        [bool(row[end - sample.last_word : end].all()) for row, end, sample in zip(hits, ends, samples, strict=True)],
    )


def _judge(logits: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), wanted.flatten(), reduction="none")
    return losses.view_as(wanted), logits.argmax(-1) == wanted


@contextlib.contextmanager
def _at_once(model: Any, tokens: Tensor) -> Iterator[Logits]:
    yield lambda piece: model(input_ids=tokens, use_cache=False).logits


@contextlib.contextmanager
def _through_the_head(model: Any, tokens: Tensor) -> Iterator[Logits]:
    """Calls the model for each piece, and gives its head those positions alone. The layers run in the first call only.

    So what follows the head, such as a soft cap or a scale, is still the model's own code.
    """
    head, piece = model.get_output_embeddings(), slice(0)

    def remembered(function: Callable[..., Any]) -> Callable[..., Any]:
        results: list[Any] = []
        again = itertools.cycle(results)

        def call(*args: Any, **kwargs: Any) -> Any:
            if piece.start:
                return next(again)
            results.append(function(*args, **kwargs))
            return results[-1]

        return call

    def logits_of(positions: slice) -> Tensor:
        nonlocal piece
        piece = positions
        logits = model(input_ids=tokens, use_cache=False).logits
        return logits[:, piece] if logits.shape[1] == tokens.shape[1] else logits  # the model may bypass its head

    with contextlib.ExitStack() as stack:
        for part in model.modules():
            if isinstance(part, transformers.PreTrainedModel) and part is not model and head not in part.modules():
                stack.enter_context(mock.patch.object(part, "forward", remembered(part.forward)))
        if head is not None:
            states = remembered(lambda inputs: inputs[0])
            stack.enter_context(head.register_forward_pre_hook(lambda _, inputs: states(inputs)[..., piece, :].clone()))
        yield logits_of
