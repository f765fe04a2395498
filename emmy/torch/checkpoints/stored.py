"""What a reader of any kind of file hands on: a configuration, and weights that have not been read yet."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from emmy.errors import EmmyError
from emmy.ops import QuantizedWeight

Value: TypeAlias = Tensor | QuantizedWeight | list[QuantizedWeight]  # a list has one for each expert


class Stored(NamedTuple):
    nbytes: int
    is_quantized: bool
    read: Callable[[torch.device], Value]


class Checkpoint(NamedTuple):
    config: Any
    generation_config: Any  # or None, for the model's default
    # By transformers' names. It takes the empty model, as a GGUF file's names are looked up from the model's.
    weights: Callable[[nn.Module], dict[str, Stored]]


@contextlib.contextmanager
def about(subject: str) -> Iterator[None]:
    """Starts the message of an error with what it is about."""
    try:
        yield
    except EmmyError as error:
        raise EmmyError(f"{subject}: {error.message}") from None


def first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
