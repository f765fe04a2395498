"""Reads the text to score, as editors on any system save it."""

import codecs
import json
import re
from pathlib import Path
from typing import NamedTuple

from emmy.errors import EmmyError

_MARKS = {  # UTF-32's comes first, as it starts with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_LINE_END = re.compile(r"\r*\n|\r")  # str.splitlines would also split inside a JSON string, at U+2028


class Line(NamedTuple):
    where: str
    text: str


def read_lines(path: Path) -> list[Line]:
    """The lines that are not blank."""
    numbered = enumerate(_LINE_END.split(_read_text(path)), 1)
    # Files that were joined end to end have a byte order mark at each joint.
    lines = [Line(f"{path}, line {number}", text.lstrip("\ufeff")) for number, text in numbered]
    for line in lines:
        if "\0" in line.text:
            raise EmmyError(f"{line.where}: a NUL character, so this is not UTF-8 text. Save the file as UTF-8.")
    if not (lines := [line for line in lines if line.text.strip()]):
        raise EmmyError(f"{path} holds no text.")
    return lines


def is_jsonl(path: Path, lines: list[Line]) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson", ".json") or bool(re.match(r'\s*\{\s*"', lines[0].text))


def field_of(line: Line, field: str) -> Line:
    try:
        record = json.loads(line.text)
    except json.JSONDecodeError as error:
        raise EmmyError(
            f"{line.where}: not JSON ({error.msg}, column {error.colno}). Each line must hold one whole object."
        ) from None
    if not isinstance(record, dict):
        raise EmmyError(f'{line.where}: not a JSON object. Write {{"{field}": "..."}} on each line.')
    if field not in record:
        raise EmmyError(f"{line.where}: no field {field!r} among {list(record)}. Name another with --field.")
    text = record[field]
    if not isinstance(text, str):
        raise EmmyError(f"{line.where}: {field!r} is {json.dumps(text)[:40]}, not a string.")
    if re.search("[\ud800-\udfff]", text):
        raise EmmyError(f"{line.where}: {field!r} holds half of a surrogate pair, which is no character. Remove it.")
    return Line(line.where, text)


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise EmmyError(f"cannot read {path}: {error.strerror}.") from None
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        number = len(_LINE_END.split(data[: error.start].decode(encoding, "replace")))
        raise EmmyError(f"{path}, line {number}: not valid {encoding.upper()}. Save the file as UTF-8.") from None
