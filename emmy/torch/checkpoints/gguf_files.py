"""A checkpoint of llama.cpp: one GGUF file, or the numbered parts of one."""

import functools
import re
import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from torch import Tensor, nn

from emmy.errors import EmmyError
from emmy.torch.checkpoints.files import FETCH_AGAIN, Source
from emmy.torch.checkpoints.gguf_blocks import READERS
from emmy.torch.checkpoints.gguf_config import Architecture, Header, architecture_of, config_of
from emmy.torch.checkpoints.stored import Checkpoint, Stored, Value, about, first_line

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
# The metadata names one token that ends a text, and often not the one that ends a chat's turn.
_TURN_ENDS = frozenset({"<eos>", "<end_of_turn>", "<turn|>", "<|eot_id|>", "<|im_end|>", "<|endoftext|>"})
_TYPES = gguf.GGUFValueType
Tensors = dict[str, tuple[Path, Any]]


class _Reader(gguf.GGUFReader):
    """Takes an array in one piece. A mapped view of each element costs over a minute for Gemma's vocabulary."""

    def _get_field_parts(self, start: int, raw_type: int) -> tuple[int, list[Any], list[int], list[Any]]:
        if raw_type != _TYPES.ARRAY or self.byte_order != "I":
            return super()._get_field_parts(start, raw_type)
        data, end = memoryview(self.data), start + 12
        kind, count = struct.unpack_from("<IQ", data, start)
        if kind != _TYPES.STRING:
            values = np.frombuffer(data, self.gguf_scalar_to_np[kind], count, end)
            return 12 + values.nbytes, [values], [0], [_TYPES.ARRAY]
        texts = []
        for _ in range(count):
            (length,) = struct.unpack_from("<Q", data, end)
            texts.append(str(data[end + 8 : (end := end + 8 + length)], "utf-8", "replace"))
        return end - start, [np.array(texts, object)], [0], [_TYPES.ARRAY]


def open_checkpoint(source: Source) -> Checkpoint:
    paths = _parts(source)
    readers = [_reader(path) for path in paths]
    tensors = {tensor.name: (path, tensor) for path, one in zip(paths, readers, strict=True) for tensor in one.tensors}
    fields = readers[0].fields
    with about(str(paths[0])):
        name = fields["general.architecture"].contents() if "general.architecture" in fields else "not given"
        architecture = architecture_of(name)
        for key, (_, tensor) in tensors.items():
            if (kind := tensor.tensor_type.name) not in (*READERS, *_FLOATS):
                raise EmmyError(f"{key} is {kind}, and Emmy reads {', '.join(READERS)} and floats. Use another file.")
        if "token_embd.weight" not in tensors:
            raise EmmyError("it has no token_embd.weight, so it is not a whole model.")
        keys = {key.partition(".")[2]: field.contents() for key, field in fields.items() if key.startswith(f"{name}.")}
        divisors = tensors.pop("rope_freqs.weight", None)
        header = Header(keys, tensors, divisors and _rows(*divisors, torch.device("cpu")).view(torch.float32))
        size = int(tensors["token_embd.weight"][1].shape[1])
        config = config_of(architecture, header, vocab_size=size, **_special_tokens(fields))
    return Checkpoint(config, None, functools.partial(_weights, tensors, name, architecture))


def _parts(source: Source) -> list[Path]:
    assert source.gguf_file
    if not (match := _PART.search(source.gguf_file)):
        return [source.require(source.gguf_file, "the file that was asked for")]
    stem, count = source.gguf_file[: match.start()], int(match[1])
    return [source.require(f"{stem}-{n + 1:05}-of-{count:05}.gguf", "one of the model's parts") for n in range(count)]


def _reader(path: Path) -> Any:
    with path.open("rb") as stream:
        if stream.read(4) != b"GGUF":
            raise EmmyError(f"{path} is not a GGUF file. Give one that is, or a checkpoint's folder.")
    try:
        reader = _Reader(path)
    except (ValueError, IndexError, KeyError, OverflowError, struct.error) as error:
        raise EmmyError(
            f"{path} is truncated, or too new for the gguf package ({first_line(error)}). {FETCH_AGAIN}"
        ) from None
    if reader.endianess is not gguf.GGUFEndian.LITTLE:
        raise EmmyError(f"{path} is big-endian. Convert it with `gguf-convert-endian FILE little`.")
    return reader


def _entry(fields: dict[str, Any], name: str) -> Any:
    return fields[key].contents() if (key := f"tokenizer.ggml.{name}") in fields else None


def _control_tokens(fields: dict[str, Any]) -> dict[str, int]:
    pairs = zip(_entry(fields, "tokens") or (), _entry(fields, "token_type") or (), strict=False)
    return {token: index for index, (token, kind) in enumerate(pairs) if kind == gguf.TokenType.CONTROL}


def _special_tokens(fields: dict[str, Any]) -> dict[str, Any]:
    ends = [_entry(fields, f"{name}_token_id") for name in ("eos", "eot", "eom")]
    ends += [index for token, index in _control_tokens(fields).items() if token in _TURN_ENDS]
    return {
        "bos_token_id": _entry(fields, "bos_token_id"),
        "eos_token_id": [end for end in dict.fromkeys(ends) if end is not None] or None,
        "pad_token_id": _entry(fields, "padding_token_id"),
    }


def read_tokenizer(source: Source) -> Any:
    """`AutoTokenizer` fails on Gemma 4's metadata, and some releases of transformers mix up the special tokens."""
    fields, first = _reader(_parts(source)[0]).fields, _PART.sub(r"-00001-of-\1.gguf", source.gguf_file or "")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(source.name, gguf_file=first)
    tokens = _entry(fields, "tokens")
    for ours, theirs in (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")):
        index = _entry(fields, f"{theirs}_token_id")
        setattr(tokenizer, f"{ours}_token", None if index is None else tokens[index])
    tokenizer.add_tokens([*_control_tokens(fields)], special_tokens=True)
    starts = _entry(fields, "add_bos_token")
    tokenizer.add_bos_token = _entry(fields, "model") == "llama" if starts is None else starts
    return tokenizer


def _weights(tensors: Tensors, name: str, architecture: Architecture, model: nn.Module) -> dict[str, Stored]:
    config: Any = model.config
    number = next(number for number, known in gguf.MODEL_ARCH_NAMES.items() if known == name)
    table, names = gguf.get_tensor_name_map(number, config.num_hidden_layers), {}
    for key in model.state_dict():
        if found := table.get_name(key, try_suffixes=(".weight", ".bias")):
            names[found if found.endswith((".weight", ".bias")) else f"{found}.weight"] = key
    if unknown := [key for key in tensors if key not in names]:
        raise EmmyError(f"{tensors[unknown[0]][0]} has {unknown[0]}, for which Emmy's {name} model has no place.")

    def read(key: str, device: torch.device) -> Value:
        rows, kind = _rows(*tensors[key], device), tensors[key][1].tensor_type
        if kind.name in _FLOATS:
            rows = rows.view(_FLOATS[kind.name])
        if architecture.interleaves_rope and re.search(r"\.attn_[qk]\.", key):
            rows = rows.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        if kind.name in _FLOATS:
            return rows.float() - architecture.norm_offset if key.endswith("norm.weight") else rows
        return READERS[kind.name](rows.unflatten(1, (-1, gguf.GGML_QUANT_SIZES[kind][1])))

    return {
        names[key]: Stored(int(tensor.n_bytes), tensor.tensor_type.name in READERS, functools.partial(read, key))
        for key, (_, tensor) in tensors.items()
    }


def _rows(path: Path, tensor: Any, device: torch.device) -> Tensor:
    """Its bytes. They are read, since the reader's mapping would stay in the process's memory once it was touched."""
    data = np.fromfile(path, np.uint8, int(tensor.n_bytes), offset=int(tensor.data_offset))
    return torch.from_numpy(data).to(device).view(*tensor.data.shape[:-1], -1)
