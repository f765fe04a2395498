"""Runs a causal language model over samples. This is the only part of the command that imports PyTorch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from tqdm import tqdm

from emmy.errors import EmmyError
from emmy.evaluation.estimates import Scores
from emmy.evaluation.samples import Sample, batches

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}


def load(name: str, dtype: str, on_gpu: bool) -> tuple[Any, Any]:
    if on_gpu and not torch.cuda.is_available():
        raise EmmyError(f"PyTorch {torch.__version__} sees no GPU. Install a CUDA build, or pass --device cpu.")
    transformers.logging.disable_progress_bar()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=DTYPES[dtype])
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise EmmyError(f"cannot load the model {name!r}. Give a folder or a Hugging Face name. {reason}") from None
    return model.to("cuda" if on_gpu else "cpu").eval(), tokenizer


@torch.no_grad()
def score(model: Any, samples: Sequence[Sample], batch_tokens: int, label: str) -> Scores:
    loss, correct = np.zeros(len(samples)), np.zeros(len(samples), bool)
    counts = np.array([len(sample.tokens) - 1 for sample in samples])
    with tqdm(total=int(counts.sum()), desc=label, unit="token", mininterval=1) as progress:
        for batch in batches(samples, batch_tokens):
            loss[batch], correct[batch] = _score_batch(model, [samples[index] for index in batch])
            progress.update(int(counts[batch].sum()))
    return Scores(loss, counts, correct)


def _score_batch(model: Any, samples: Sequence[Sample]) -> tuple[list[float], list[bool]]:
    # Padding on the right needs no mask: no real token can see it.
    rows = [torch.tensor(sample.tokens) for sample in samples]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(model.device)
    logits, wanted = model(input_ids=tokens[:, :-1], use_cache=False).logits, tokens[:, 1:]
    losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), wanted.flatten(), reduction="none")
    losses, hits = losses.view_as(wanted).double().cpu(), (logits.argmax(-1) == wanted).cpu()
    ends = [len(sample.tokens) - 1 for sample in samples]
    return (
        [float(row[:end].sum()) for row, end in zip(losses, ends, strict=True)],
        [bool(row[end - sample.last_word : end].all()) for row, end, sample in zip(hits, ends, samples, strict=True)],
    )
