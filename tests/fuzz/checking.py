"""Compiles one kernel with every pass verified, and holds each device to the reference."""

import contextlib
import functools
import inspect
import linecache
import math
import zlib
from dataclasses import dataclass
from unittest import mock

import numpy as np
from fuzz import reference
from fuzz.memory import Array, Buffer

import emmy
from emmy import passes
from emmy.ir.ops import CombineParts
from emmy.ir.verify import verify


class TooLarge(Exception):
    """The compiler refused a kernel, and its tiles do exceed the card."""


@dataclass(frozen=True)
class Case:
    source: str  # defines `kernel`
    arguments: dict  # for each parameter an Array, a number, or the name of another whose array it is too
    options: dict

    def __repr__(self):
        arguments = "".join(f"    {name}={value!r},\n" for name, value in self.arguments.items())
        return f"{self.source}\narguments = dict(\n{arguments})\noptions = {self.options}\n"

    def function(self):
        file = f"<kernel {zlib.crc32(self.source.encode()):08x}>"
        linecache.cache[file] = len(self.source), None, self.source.splitlines(keepends=True), file
        namespace = {"emmy": emmy, "np": np}
        exec(compile(self.source, file, "exec"), namespace)
        return namespace["kernel"]


def check(function, arguments, devices, **options):
    """Returns the compiled kernel. Raises Inexact or TooLarge where there is nothing to judge."""
    # The data follow the name, so that they stay the same while a failing case is cut down.
    buffers = {name: Buffer(x, zlib.crc32(name.encode())) for name, x in arguments.items() if isinstance(x, Array)}
    given = [name if name in buffers else arguments[name] for name in inspect.signature(function).parameters]

    def bound(arrays):
        return [arrays[x] if isinstance(x, str) else x for x in given]

    @contextlib.contextmanager
    def placed_on(device):
        with contextlib.ExitStack() as stack:
            yield bound({name: stack.enter_context(buffer.on(device)) for name, buffer in buffers.items()})

    kernel = emmy.kernel(function)
    with emmy.options(**options):
        on_numpy = bound({name: buffer.for_reference() for name, buffer in buffers.items()})
        reference.execute(function, on_numpy, emmy.current_options().accumulate, "split" in options)
        with emmy.options(device=devices[-1]), placed_on("cpu") as values:
            compiled = _compile(kernel, values)
        for device in devices:
            with emmy.options(device=device), placed_on(device) as values:
                kernel(*values)
            for name, buffer in buffers.items():
                if difference := buffer.difference():
                    raise AssertionError(f"wrong result on {device}: in `{name}`, {difference}")
    return compiled


def _compile(kernel, values):
    products, joined = [], []

    def verified(name, run):
        @functools.wraps(run)
        def run_and_verify(program, context):
            run(program, context)
            if name == "select_products":  # which may widen them. A rehearsal runs only the later passes.
                products.extend((dot.operands[0].type, dot.operands[1].type) for dot in program.ops("dot"))
            if name == "split_loops":
                joined[:] = (value.type for op in program.ops(CombineParts) for value in op.results)
            try:
                verify(program)
            except AssertionError as error:
                raise AssertionError(f"invalid after {name}: {error}") from error

        return run_and_verify

    with contextlib.ExitStack() as patches:
        for table in (passes.TILE_PASSES, passes.SCHEDULE_PASSES):
            patches.enter_context(mock.patch.dict(table, {name: verified(name, run) for name, run in table.items()}))
        try:
            compiled = kernel.compile(*values)
        except emmy.EmmyError as error:
            if _exceeds_card(str(error), products, joined, emmy.current_options()):
                raise TooLarge from error
            raise
    verify(compiled._variant.after("lower"))
    return compiled


def _exceeds_card(complaint, products, joined, options):
    """Judges a refusal by the tiles' plain sizes, with a margin for padding and for the compiler's own buffers."""
    if "to join its parts" in complaint:  # each block gets every part's, and a thread's share fills 16 bytes
        parts = 2 if options.split == "stream_k" else options.split
        return parts * sum(max(tile.bytes, 512) for tile in joined) > 0.5 * options.target.shared_bytes
    if "bytes of shared memory" in complaint:
        operands = sum(_padded(tile.shape) * tile.dtype.bytes for pair in products for tile in pair)
        return operands * (options.stages or 1) > 0.8 * options.target.shared_bytes
    if "accumulator is too large" in complaint:
        largest = max(_padded((x.shape[0], y.shape[1])) for x, y in products)
        return largest > 0.6 * min(255 * 32 * (options.warps or 8), 2**16)
    return False


def _padded(shape):
    return math.prod(-(-length // 16) * 16 for length in shape)
