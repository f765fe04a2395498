"""Finds a checkpoint's files, in a folder or on Hugging Face, and names one that is not what it should be."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, HFValidationError

from emmy.errors import EmmyError
from emmy.torch.checkpoints.stored import first_line

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
FETCH_AGAIN = "Download or copy it again."


@dataclass(frozen=True)
class Source:
    """A folder, or a repository on Hugging Face, and the GGUF file in it if that is what was meant."""

    name: str
    is_folder: bool
    gguf_file: str | None = None

    def find(self, file: str) -> Path | None:
        path = Path(self.name, file) if self.is_folder else self._download(file)
        if path is None or not path.exists():
            return None
        try:
            with path.open("rb") as stream:
                start = stream.read(64)
        except OSError as error:
            raise EmmyError(f"cannot read {path}: {error.strerror}.") from None
        if start.startswith(b"version https://git-lfs"):
            raise EmmyError(f"{path} is a Git LFS pointer, and not the file itself. Run `git lfs pull` in its folder.")
        if not start:
            raise EmmyError(f"{path} is empty. {FETCH_AGAIN}")
        return path

    def require(self, file: str, what: str) -> Path:
        if (path := self.find(file)) is None:
            raise EmmyError(f"{self.name} lacks {file}, {what}. Download or copy the checkpoint again.")
        return path

    def _download(self, file: str) -> Path | None:
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, file))
        except EntryNotFoundError:  # offline, too, where it is not in the cache
            return None
        except (OSError, HFValidationError) as error:
            raise EmmyError(
                f"{self.name!r} is not a folder, and Hugging Face did not give its {file}: {first_line(error)} "
                "Check the name. For a gated model, accept its terms and run `hf auth login`."
            ) from None


def locate(name: str | os.PathLike[str]) -> Source:
    if not isinstance(name, str | os.PathLike):
        raise EmmyError(f"a checkpoint is a folder, a GGUF file or a Hugging Face name, not a {type(name).__name__}.")
    path = Path(name).expanduser()
    if os.path.isdir(path):
        return Source(str(path), True, _only_gguf(path))
    if os.path.isfile(path):
        if path.suffix.lower() in (".safetensors", ".json", ".bin"):
            raise EmmyError(f"{path} is one file of a checkpoint. Give its folder, {path.parent}.")
        return Source(str(path.parent), True, path.name)
    if isinstance(name, os.PathLike) or path.is_absolute() or name.startswith("."):
        raise EmmyError(f"there is no folder or file {path}.")
    if path.suffix.lower() != ".gguf":
        return Source(name, False)
    if len(path.parts) < 3:
        raise EmmyError(f"there is no file {path}. One on Hugging Face is named as OWNER/REPOSITORY/FILE.gguf.")
    return Source("/".join(path.parts[:2]), False, "/".join(path.parts[2:]))


def _only_gguf(folder: Path) -> str | None:
    if (folder / WEIGHTS).exists() or (folder / INDEX).exists():
        return None
    # A vision encoder comes in a file of its own, and the first part of a split model stands for the rest.
    names = [path.name for path in sorted(folder.glob("[!.]*.gguf")) if "mmproj" not in path.name]
    names = [name for name in names if "-of-" not in name or "-00001-of-" in name]
    if len(names) > 1:
        raise EmmyError(f"{folder} has several GGUF files: {', '.join(names)}. Give the path of one.")
    return names[0] if names else None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except UnicodeDecodeError:
        raise EmmyError(f"{path} is not UTF-8. Save it as UTF-8, with no byte order mark.") from None
    except json.JSONDecodeError as error:
        if error.doc.startswith("\ufeff"):
            raise EmmyError(f"{path} has a byte order mark, which transformers refuses. Save it without.") from None
        raise EmmyError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Correct it, or download it again."
        ) from None
    if not isinstance(content, dict):
        raise EmmyError(f"{path} holds a {type(content).__name__}, and not a JSON object. {FETCH_AGAIN}")
    return content
