"""From a checkpoint's name to its model and its tokenizer."""

import functools
import os
from typing import Any

import torch
import transformers

import emmy
from emmy.errors import EmmyError
from emmy.torch.checkpoints import assembly, experts, files, shards
from emmy.torch.checkpoints.schemes import SCHEMES
from emmy.torch.checkpoints.stored import about, first_line
from emmy.torch.quantized import chosen_layers
from emmy.torch.tensors import FLOATS

Name = str | os.PathLike[str]
DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}


def read_model(name: Name, dtype: torch.dtype | None, format: str | None, group: int | None, progress: bool) -> Any:
    """On the device of the current options, and not yet accelerated."""
    if dtype is not None and dtype not in FLOATS:
        raise EmmyError(f"`dtype` is {dtype!r}. Use torch.float16, torch.bfloat16 or torch.float32.")
    if format is None and group is not None:
        raise EmmyError("`group` is for `quantize`. Pass both, or neither.")
    device = torch.device("cuda" if emmy.current_options().device == "cuda" else "cpu")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise EmmyError(f'PyTorch {torch.__version__} sees no GPU. Install a CUDA build, or use the device "cpu".')
    source = files.locate(name)
    checkpoint = (_gguf_files() if source.gguf_file else shards).open_checkpoint(source)
    with about(str(name)), torch.no_grad():
        model = assembly.empty_model(checkpoint, dtype, device)
        model.config.name_or_path = model.name_or_path = source.name
        if format is None:
            return assembly.Assembly(model, device).fill(checkpoint, progress)
        quantizer = functools.partial(emmy.ops.quantize, format=format, group=group)
        return assembly.Assembly(model, device, quantizer, _chosen(model, format, group)).fill(checkpoint, progress)


def is_emmys_to_read(name: Name) -> bool:
    """Whether it is a GGUF file, or in one of the schemes. Whoever reads it will say what is wrong with it."""
    try:
        if (source := files.locate(name)).gguf_file:
            return True
        path = source.find(files.CONFIG)
        settings = path and shards.quantization_settings(files.read_json(path))
    except EmmyError:
        return str(name).lower().endswith(".gguf")
    return isinstance(settings, dict) and settings.get("quant_method") in tuple(SCHEMES)


def _gguf_files() -> Any:
    """Only those who have such a file wait for the gguf package."""
    from emmy.torch.checkpoints import gguf_files

    return gguf_files


def _chosen(model: Any, format: str, group: int | None) -> set[str]:
    """The weights that `emmy.torch.quantize` would take, and those of experts."""
    chosen = {f"{name}.weight" for name in chosen_layers(model, format, group)}
    return chosen | {f"{name}.{part}" for name, one in model.named_modules() for part in experts.matrices_of(one)}


def read_tokenizer(name: Name) -> Any:
    """Call `read_model` first, which says more of a damaged GGUF file or configuration."""
    source = files.locate(name)
    if source.is_folder and not source.gguf_file:
        for path in filter(None, map(source.find, ("tokenizer_config.json", "tokenizer.json"))):
            files.read_json(path)
    try:
        if source.gguf_file:
            tokenizer = _gguf_files().read_tokenizer(source)
        else:
            tokenizer = transformers.AutoTokenizer.from_pretrained(source.name, trust_remote_code=False)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise EmmyError(f"{name} has no tokenizer that transformers can load: {first_line(error)}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one where the files are missing
        raise EmmyError(f"{name} has no tokenizer. Copy the model's tokenizer.json and tokenizer_config.json there.")
    return tokenizer
