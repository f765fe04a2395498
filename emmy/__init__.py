"""Emmy: a Python language and compiler for GPU tile kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from emmy import lang
from emmy.errors import EmmyAttributeError, EmmyError, entry_point
from emmy.hardware.targets import Target
from emmy.ir.types import DType
from emmy.lang import *  # noqa: F403
from emmy.lang.phrase_book import fix_for
from emmy.runtime.arrays.dispatch import empty, view
from emmy.runtime.arrays.views import View
from emmy.runtime.jit.choice import Choice, auto
from emmy.runtime.jit.compiled import CompiledKernel
from emmy.runtime.jit.devices import Options, current_options, target
from emmy.runtime.jit.export import LoadedKernel, load_kernel
from emmy.runtime.jit.gradients.calls import vjp
from emmy.runtime.jit.kernel import Kernel, compile, kernel
from emmy.runtime.jit.options import options
from emmy.runtime.jit.replay import replayed
from emmy.runtime.tuning.results import Tuning
from emmy.runtime.tuning.tuned import TunedKernel, autotune

if TYPE_CHECKING:
    from emmy import display as display
    from emmy import numerics as numerics
    from emmy import ops as ops
    from emmy import testing as testing
    from emmy import torch as torch

__version__ = "0.1.0"
__all__ = [
    "Choice",
    "CompiledKernel",
    "DType",
    "EmmyError",
    "Kernel",
    "LoadedKernel",
    "Options",
    "Target",
    "TunedKernel",
    "Tuning",
    "View",
    "auto",
    "autotune",
    "compile",
    "current_options",
    "empty",
    "entry_point",
    "kernel",
    "load_kernel",
    "options",
    "replayed",
    "target",
    "view",
    "vjp",
]
__all__ += lang.__all__

_IMPORTED_ON_USE = ("display", "numerics", "ops", "testing")

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    @entry_point
    def __getattr__(name: str) -> Any:
        if name in _IMPORTED_ON_USE or name == "torch":  # dir() leaves it out, or help(emmy) would need PyTorch
            return importlib.import_module(f"emmy.{name}")
        fix = "" if name.startswith("_") else f": {fix_for(name, [*__all__, *_IMPORTED_ON_USE])}"
        raise EmmyAttributeError(f"there is no emmy.{name}{fix}")

    def __dir__() -> list[str]:
        return [*globals(), *_IMPORTED_ON_USE]
