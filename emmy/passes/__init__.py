"""The compiler's passes, in order. Each changes a program in place."""

from collections.abc import Callable, Iterator

from emmy.ir.core import Program
from emmy.passes.context import Context, Note
from emmy.passes.products import select_products
from emmy.settings import Settings

Pass = Callable[[Program, Context], None]

# These fix a kernel's arithmetic. Every device runs their result, so all agree on it.
TILE_PASSES: dict[str, Pass] = {
    "select_products": select_products,
}
# These decide how a GPU does the work, and change no bit of it but for the order within a reduction.
SCHEDULE_PASSES: dict[str, Pass] = {}


def run_passes(program: Program, context: Context, passes: dict[str, Pass]) -> Iterator[str]:
    """Yields each pass's name once it has run."""
    for name, run in passes.items():
        run(program, context)
        yield name


def fix_arithmetic(traced: Program, settings: Settings) -> Program:
    """The tile program that the interpreter runs."""
    program = traced.clone()
    for _ in run_passes(program, Context(settings), TILE_PASSES):
        pass
    return program


def schedule(traced: Program, settings: Settings) -> tuple[Program, list[Note]]:
    """The scheduled program, and the reasons for its choices. Raises EmmyError if the target cannot run it."""
    program, context = traced.clone(), Context(settings)
    for _ in run_passes(program, context, TILE_PASSES | SCHEDULE_PASSES):
        pass
    return program, context.notes
