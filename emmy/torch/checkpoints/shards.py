"""A checkpoint of transformers: config.json, and one safetensors file or the shards that an index names."""

import functools
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from torch import Tensor

from emmy.errors import EmmyError
from emmy.torch.checkpoints.files import CONFIG, FETCH_AGAIN, INDEX, WEIGHTS, Source, read_json
from emmy.torch.checkpoints.schemes import Scheme, scheme_of
from emmy.torch.checkpoints.stored import Checkpoint, Stored, Value, about, first_line

_ITEM_BYTES = {"16": 2, "32": 4, "64": 8}


def open_checkpoint(source: Source) -> Checkpoint:
    """Whatever the configuration rules out is refused before any weights are downloaded."""
    if (path := source.find(CONFIG)) is None:
        hint = "" if source.is_folder else " Check the name and the network, or add /FILE.gguf to the name."
        raise EmmyError(f"{source.name} has no {CONFIG}, so it is not a whole transformers checkpoint.{hint}")
    settings = quantization_settings(content := read_json(path))
    with about(str(path)):
        scheme = None if settings is None else scheme_of(settings)
        config = _config(path, content)
    return Checkpoint(config, _generation_config(source), lambda _: _weights(_tensors(source), scheme))


def quantization_settings(config: dict[str, Any]) -> Any:
    text = config.get("text_config")
    found = config.get("quantization_config") or config.get("compression_config")
    return found or (quantization_settings(text) if isinstance(text, dict) else None)


def _config(path: Path, content: dict[str, Any]) -> Any:
    if not isinstance(kind := content.get("model_type"), str) or kind not in transformers.CONFIG_MAPPING:
        raise EmmyError(
            f"transformers {transformers.__version__} has no model_type {kind!r}. Upgrade it. "
            "For a model with code of its own, use `from_pretrained` and `emmy.torch.accelerate`."
        )
    try:
        config = transformers.AutoConfig.from_pretrained(path.parent, trust_remote_code=False)
    except Exception as error:  # each configuration's class validates in its own way
        raise EmmyError(f"transformers refuses it: {' '.join(str(error).split())}") from None
    for part in (config, config.get_text_config()):  # the layers will be Emmy's, and not in this scheme
        vars(part).pop("quantization_config", None)
    return config


def _generation_config(source: Source) -> Any:
    if (path := source.find("generation_config.json")) is None:
        return None
    try:
        return transformers.GenerationConfig.from_dict(read_json(path))
    except (TypeError, ValueError) as error:
        raise EmmyError(f"{path}: transformers refuses it: {first_line(error)}") from None


def _tensors(source: Source) -> dict[str, Stored]:
    if path := source.find(WEIGHTS):
        return _tensors_in(path)
    if (path := source.find(INDEX)) is None:
        raise EmmyError(
            f"{source.name} has neither {WEIGHTS} nor {INDEX}. Download it again. "
            "For weights in another kind of file, use `from_pretrained` and `emmy.torch.accelerate`."
        )
    places = read_json(path).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise EmmyError(f"{path} has no weight_map from tensors to their files. {FETCH_AGAIN}")
    files = {
        file: _tensors_in(source.require(file, f"a shard that {INDEX} names")) for file in sorted(set(places.values()))
    }
    for key, file in places.items():
        if key not in files[file]:
            raise EmmyError(f"{file} lacks {key}, which {path} places there. They may be of different revisions.")
    return {key: stored for tensors in files.values() for key, stored in tensors.items()}


def _tensors_in(path: Path) -> dict[str, Stored]:
    try:
        # A mapped file would stay in the process's memory, beside whatever is made from it.
        file = safetensors.safe_open(path, framework="pt", backend="pread")
    except safetensors.SafetensorError as error:
        raise EmmyError(f"{path} is truncated, or is not a safetensors file ({error}). {FETCH_AGAIN}") from None

    def read(key: str, device: torch.device) -> Tensor:
        return file.get_tensor(key).to(device)

    def size(part: Any) -> int:
        return torch.Size(part.get_shape()).numel() * _ITEM_BYTES.get(part.get_dtype()[-2:], 1)

    keys = file.keys()
    return {key: Stored(size(file.get_slice(key)), False, functools.partial(read, key)) for key in keys}


def _weights(tensors: dict[str, Stored], scheme: Scheme | None) -> dict[str, Stored]:
    """Joins the tensors of each quantised layer. A layer that the scheme left out is stored as in any checkpoint."""
    if scheme is None:
        return tensors
    layers: dict[str, dict[str, Stored]] = {
        name: {} for name, part in map(scheme.split, tensors) if part == scheme.marker
    }
    rest = {}
    for key, stored in tensors.items():
        name, part = scheme.split(key)
        if name in layers and part in scheme.parts:
            layers[name][part] = stored
        elif part not in scheme.unused:
            rest[key] = stored

    def read(name: str, device: torch.device) -> Value:
        return scheme.read(name, {part: stored.read(device) for part, stored in layers[name].items()})

    return rest | {
        name: Stored(sum(part.nbytes for part in parts.values()), True, functools.partial(read, name))
        for name, parts in layers.items()
    }
