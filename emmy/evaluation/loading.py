"""Loads a causal language model, and refuses any other kind."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import transformers

from emmy.errors import EmmyError
from emmy.torch import QuantizedLinear
from emmy.torch.checkpoints.loading import DTYPES, is_emmys_to_read, read_model, read_tokenizer


def load(name: str, dtype: str, on_gpu: bool, quantize: str | None = None, group: int | None = None) -> tuple[Any, Any]:
    """transformers reads what Emmy need not, since it also knows adapters and older kinds of file."""
    if on_gpu and not torch.cuda.is_available():
        raise EmmyError(f"PyTorch {torch.__version__} sees no GPU. Install a CUDA build, or pass --device cpu.")
    if quantize or group or is_emmys_to_read(name):
        model = read_model(name, DTYPES[dtype], quantize, group, progress=True)
        _require_causal(name, model)
        return model, read_tokenizer(name)
    transformers.logging.disable_progress_bar()
    with contextlib.suppress(OSError, ValueError):  # an adapter has no configuration, and other causes come up below
        _check_kind(name, transformers.AutoConfig.from_pretrained(name))
    with _explained(name):
        model, loaded = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=DTYPES[dtype], output_loading_info=True
        )
    model = model.to("cuda" if on_gpu else "cpu").eval()
    _require_causal(name, model)
    if missing := sorted(loaded["missing_keys"]):
        raise EmmyError(
            f"{name!r} lacks {len(missing)} of the weights of a causal language model, such as {missing[0]}, "
            "and they would be random. Give a checkpoint that was saved with its language-model head."
        )
    with _explained(name):
        return model, transformers.AutoTokenizer.from_pretrained(name)


@contextlib.contextmanager
def on_pytorch() -> Iterator[None]:
    """Quantised layers expand their weights at each call, and leave the product to PyTorch."""

    def forward(layer: Any, input: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(input, layer.weight, layer.bias)

    with mock.patch.object(QuantizedLinear, "forward", forward):
        yield


def _require_causal(name: str, model: Any) -> None:
    with on_pytorch():
        if sees_later_tokens(model):
            raise _not_causal(
                name, "its attention is bidirectional, so each prediction sees the token that it is to predict"
            )


@torch.no_grad()
def sees_later_tokens(model: Any) -> bool:
    """Whether the logits of four tokens change with the four that follow, by more than rounding."""
    vocabulary = model.get_input_embeddings().weight.shape[0]
    same = (torch.arange(8, device=model.device) + vocabulary // 4).repeat(2, 1)
    changed = same.clone()
    changed[0, 4:] += 4
    (first, twin), (other, beside) = (
        model(input_ids=tokens, use_cache=False).logits[:, :4].float() for tokens in (same, changed)
    )
    # Rounding may differ between the rows of a batch, and between batches where tokens are routed to experts.
    change = torch.minimum((other - first).norm(), (other - beside).norm())
    return bool(change > 4 * (first - twin).norm() + 1e-5 * first.norm())


def _check_kind(name: str, config: Any) -> None:
    if getattr(config, "is_encoder_decoder", False):
        raise _not_causal(name, f"it is an encoder-decoder ({config.model_type})")
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise _not_causal(name, f"transformers has no such form of its architecture ({config.model_type})")


def _not_causal(name: str, reason: str) -> EmmyError:
    return EmmyError(
        f"{name!r} is not a causal language model: {reason}. "
        "Give a model that predicts each token from the earlier ones alone, such as GPT-2, Llama or Gemma."
    )


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise EmmyError(f"cannot load the model {name!r}. Give a folder or a Hugging Face name. {reason}") from None
