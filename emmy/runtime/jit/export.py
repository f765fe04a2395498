"""A compiled kernel in one file, which runs with no compiler.

The file is PTX. Its first three lines are comments: the format's version, a checksum of the rest, and JSON that says
what the code assumes of its arguments and how to launch it.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import uuid
from pathlib import Path
from typing import Any

from emmy.errors import EmmyError, entry_point
from emmy.ir.launch import Launch
from emmy.runtime.arrays.views import View
from emmy.runtime.cuda import driver
from emmy.runtime.cuda.modules import function_on
from emmy.runtime.jit import warm
from emmy.runtime.jit.arguments import check_outputs, check_runnable, common_device, describe
from emmy.runtime.jit.calls import plan_of, run_on_gpu
from emmy.runtime.jit.devices import RECORDER, resolve
from emmy.runtime.jit.interface import Interface
from emmy.runtime.jit.options import requested, situation
from emmy.runtime.jit.recording import current_capture

VERSION = 1
_HEADER = re.compile(rb"// emmy export (\d+)\n(?:// sha256 (\w+)\n)?")


def save(path: str | os.PathLike[str], name: str, ptx: str, launch: Launch, interface: Interface) -> None:
    description = json.dumps({"name": name, "interface": interface.to_json(), "launch": launch.to_json()})
    body = f"// {description}\n{ptx}".encode()
    header = f"// emmy export {VERSION}\n// sha256 {hashlib.sha256(body).hexdigest()}\n".encode()
    partial = Path(f"{os.fspath(path)}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            try:
                file.write(header + body)
                file.close()
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as problem:
        raise EmmyError(f"{path} cannot be written: {problem.strerror}. Choose another path.") from None


@entry_point
def load_kernel(path: str | os.PathLike[str]) -> LoadedKernel:
    """Reads what `CompiledKernel.save` wrote. It needs no LLVM, and no GPU until the kernel is called."""
    try:
        content = Path(path).read_bytes().replace(b"\r\n", b"\n")  # as a checkout on Windows may have made them
    except OSError as problem:
        raise EmmyError(f"{path} cannot be read: {problem.strerror}. Check the path.") from None
    header = _HEADER.match(content)
    if header is None:
        raise EmmyError(f"{path} is not a saved kernel. Make one with `kernel.compile(...).save(path)`.")
    if int(header[1]) != VERSION:
        versions = f"has format version {int(header[1])}, and this Emmy reads version {VERSION}"
        raise EmmyError(f"{path} {versions}. Upgrade Emmy, or save the kernel again with this one.")
    body = content[header.end() :]
    if header[2] != hashlib.sha256(body).hexdigest().encode():
        raise EmmyError(f"{path} has been damaged or edited. Save the kernel again.")
    comment, _, ptx = body.decode().partition("\n")
    data = json.loads(comment.removeprefix("//"))
    launch = Launch.from_json(data["launch"])
    return LoadedKernel(data["name"], ptx, launch, Interface.from_json(data["interface"], launch.steps))


class LoadedKernel:
    """A saved kernel. It takes all the original's positional arguments; its constants and options are fixed."""

    def __init__(self, name: str, ptx: str, launch: Launch, interface: Interface) -> None:
        self.name, self.ptx, self.launch = name, ptx, launch
        self._interface, self._names = interface, list(interface.expected)
        self._digest = json.dumps(launch.to_json())
        self._warm = warm.WarmCache()

    def __repr__(self) -> str:
        return f"<saved kernel {self.name}({', '.join(self._names)})>"

    def __call__(self, /, *given: Any, **keywords: Any) -> None:
        try:
            rest = self._names[len(given) :]
            if len(given) > len(self._names) or keywords.keys() != set(rest):
                raise EmmyError(
                    f"the saved kernel {self.name} takes ({', '.join(self._names)}): pass each of them, and no more. "
                    "It has no defaults, and its constants were fixed when it was compiled."
                )
            self._call(*given, *[keywords[name] for name in rest])
        except EmmyError as error:
            error.for_user()
            raise

    def _call(self, *given: Any) -> None:
        given, key = self._with_key(given)
        if key is not None and (hit := self._warm.hits.get(key) or self._warm.at_new_addresses(key)):
            hit.ready.launch()
            if capture := current_capture():
                capture.add(hit.ready.plan, given)
            for position, mark_written in hit.outputs:
                mark_written(given[position])
            return
        described = [describe(value, name) for value, name in zip(given, self._names, strict=True)]
        self._interface.require(described)
        conditions = self._interface.conditions
        arguments: list[Any] = [argument for argument in described if argument is not None]
        arrays = [argument for argument in arguments if isinstance(argument, View)]
        ordinal = common_device(arrays)
        facts = [argument.shape if isinstance(argument, View) else argument.value for argument in arguments]
        has_work = conditions.check(facts)
        if RECORDER in (requests := requested({})):
            return
        check_runnable(arrays, "cuda")
        check_outputs(arguments, conditions.written)
        card = self._card(requests.get("device"), ordinal)
        if not has_work:
            return
        plan = plan_of(function_on(card, self._digest, self.ptx, self.launch), conditions, arguments)
        run_on_gpu(plan, arguments, ordinal is not None)
        if capture := current_capture():
            capture.add(plan, arguments)
        if key is not None and ordinal is not None:
            self._warm.add(key, given, arguments, plan)
        for index in conditions.written:
            arguments[index].library.mark_written(arguments[index].base)

    def _with_key(self, given: tuple[Any, ...]) -> tuple[tuple[Any, ...], warm.Key | None]:
        """The arguments, with a view for any that has no quick description, and their key among earlier launches."""
        values, descriptions = list(given), []
        for position, value in enumerate(given):
            try:
                descriptions.append(warm.DESCRIBERS[type(value)](value))
            except (KeyError, RuntimeError):
                if not isinstance(argument := describe(value, self._names[position]), View):
                    return given, None
                warm.learn(type(value), argument)
                values[position] = argument
                descriptions.append(warm.DESCRIBERS[View](argument))
        return tuple(values), (situation(), (), *descriptions)

    def _card(self, device: str | None, ordinal: int | None) -> driver.Card:
        if device not in (None, "cuda") or not driver.cards():
            reason = driver.why_no_card() if device in (None, "cuda") else f"the device option is {device!r}"
            raise EmmyError(f"a saved kernel runs only on a GPU, but {reason}. Call the original kernel instead.")
        card = resolve({"device": "cuda"}, ordinal).card
        found = re.search(r"^\.target (sm_(\d+)(\d)(a?))", self.ptx, re.MULTILINE)
        assert card is not None and found is not None
        needed = int(found[2]), int(found[3])
        has_instructions = card.capability == needed if found[4] else card.capability >= needed
        if not has_instructions or self.launch.shared_bytes > card.shared_bytes:
            raise EmmyError(
                f"{self.name} was compiled for {found[1]}, with {self.launch.shared_bytes} bytes of shared memory, and "
                f"this GPU ({card.name}) cannot run that. Compile and save it with target={card.target.name!r}."
            )
        return card
