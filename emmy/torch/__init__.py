"""Emmy for PyTorch: custom operators, and `accelerate` for whole models. The core never imports this package."""

import importlib.metadata
import importlib.util

from emmy.errors import EmmyError

if importlib.util.find_spec("torch") is None:
    raise EmmyError("emmy.torch needs PyTorch. In Emmy's folder, run `pip install '.[torch]'`.")

from emmy.torch.explanation import Explanation, explain
from emmy.torch.models import accelerate, load, restore
from emmy.torch.operators import attention, linear, matmul, rms_norm
from emmy.torch.quantized import QuantizedLinear, quantize
from emmy.torch.registration import register
from emmy.torch.reports import Report, report

# An installed Emmy has an entry point, by which PyTorch finds the back end. A clone on the path has none.
if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="emmy"):
    importlib.import_module("torch._dynamo").register_backend(
        importlib.import_module("emmy.torch.backend").backend, "emmy"
    )

__all__ = [
    "Explanation",
    "QuantizedLinear",
    "Report",
    "accelerate",
    "attention",
    "explain",
    "linear",
    "load",
    "matmul",
    "quantize",
    "register",
    "report",
    "restore",
    "rms_norm",
]
