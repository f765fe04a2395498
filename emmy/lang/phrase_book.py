"""How to write in Emmy what NumPy, PyTorch and Triton call by another name. For error messages."""

import math
from collections.abc import Iterable

import numpy as np


def _by_each_name(table: dict[str, str]) -> dict[str, str]:
    return {name: fix for names, fix in table.items() for name in names.split()}


_DTYPES = {
    "float16 half": "f16",
    "bfloat16": "bf16",
    "float32 float float64 double": "f32",
    "float8_e4m3fn float8e4nv fp8": "e4m3",
    "float8_e5m2 float8e5": "e5m2",
    "float8_e8m0fnu": "e8m0",
    "float4_e2m1fn fp4": "e2m1",
    "int4": "i4",
    "uint4": "u4",
    "int8": "i8",
    "uint8": "u8",
    "int16 short": "i16",
    "uint16": "u16",
    "int32 int": "i32",
    "uint32": "u32",
    "int64 long": "i64",
    "uint64": "u64",
    "bool bool_ int1": "bool",
}
DTYPE_NAMES = _by_each_name(_DTYPES)
_SPELLINGS = _by_each_name(
    {
        "jit": "write @emmy.kernel. A function that a kernel calls needs no decorator",
        "constexpr": "a constant is a keyword-only parameter, as in `def f(x, *, BLOCK=128)`",
        "program_id num_programs": "the grid is a loop, as in `for rows in emmy.grid(x.shape[0], tile=BLOCK):`",
        "language math functional nn": "the functions stand in emmy itself, as in emmy.exp",
        "Config heuristics": "write @emmy.autotune(BLOCK=[64, 128])",
        "make_block_ptr make_tensor_descriptor advance": "index the array with spans, as in x[rows, cols]",
        "stride strides data_ptr contiguous": "it has a .shape, and an index such as x[rows, cols] follows any strides",
        "static_range": "Python's range unrolls",
        "static_assert device_assert": "use Python's assert on constants, or emmy.check on shapes and scalars",
        "device_print": "write emmy.print",
        "rand randn": "write emmy.random(seed, index), which is uniform",
        "dot matmul mm": "write `x @ y` on 2-D tiles, or `acc += x @ y`",
        "expit": "write emmy.sigmoid(x)",
        "logsigmoid log_sigmoid": "write -emmy.softplus(-x)",
        "silu": "write x * emmy.sigmoid(x)",
        "relu": "write emmy.maximum(x, 0)",
        "gelu": "write 0.5 * x * (1 + emmy.erf(x * 0.5**0.5))",
        "softmax": "write e = emmy.exp(x - x.max(-1, keepdims=True)), then e / e.sum(-1, keepdims=True)",
        "std var_mean": "work it from .mean, as in ((x - x.mean()) ** 2).mean()",
        "clamp": "write emmy.clip(x, low, high)",
        "cat hstack vstack": "write emmy.concatenate([x, y], axis)",
        "pow power square": "write x ** y",
        "absolute fabs": "write abs(x)",
        "rint around": "write emmy.round(x)",
        "sgn": "write emmy.sign(x)",
        **{f"arc{name}": f"write emmy.a{name}(...)" for name in ("sin", "cos", "tan", "tan2")},
        "identity": "write emmy.eye(n)",
        "tile repeat": "emmy.broadcast_to repeats a tile, and emmy.tiles is the loop over spans",
        "masked_fill": "write emmy.where(mask, value, x)",
        "amax": "write x.max(axis)",
        "amin": "write x.min(axis)",
        "values indices": "a tile's .max gives the values alone, and .argmax the positions",
        "unsqueeze expand_dims": "add an axis with x[:, None] or x[None, :]",
        "view flatten ravel squeeze": "write x.reshape(...), or x.bitcast(dtype) for the same bits in another dtype",
        "expand": "write emmy.broadcast_to(x, shape)",
        "permute trans t swapaxes": "write x.T or x.transpose(axes)",
        "cast type": "write x.to(dtype)",
        "clone": "write x.copy()",
        "numel": "write .size",
        "dim": "write .ndim",
        "ones": "write emmy.full(shape, 1.0)",
        "zeros_like empty_like": "write emmy.zeros(x.shape, x.dtype), where x is a tile",
        "ones_like full_like": "write emmy.full(x.shape, value, x.dtype), where x is a tile",
        "fill fill_ zero_ copy_": "store to it, as in x[rows, cols] = 0",
        "item tolist numpy cpu": "its value exists only when the kernel runs, so store it, or show it with emmy.print",
    }
)
_KEYWORDS = {
    "dim": "axis",
    "keepdim": "keepdims",
    "keep_dims": "keepdims",
    "diagonal": "k",
    "mask": "where",
    "other": "fill",
    "min": "low",
    "max": "high",
}
_REAL_NAMES = frozenset([*dir(np), *dir(np.ndarray), *dir(math)])  # whoever writes one of these means it
_functions: set[str] = set()
_methods: set[str] = set()


def add_own_names(functions: Iterable[str], methods: Iterable[str]) -> None:
    """Emmy's own functions, and a tile's methods. Their modules import this one, so it cannot look them up."""
    _functions.update(functions)
    _methods.update(methods)


def spelling_of(name: str) -> str | None:
    """What to write for another library's function or method."""
    if name in DTYPE_NAMES:
        return f"the dtype is emmy.{DTYPE_NAMES[name]}, and x.to(emmy.{DTYPE_NAMES[name]}) converts a tile"
    if name in _SPELLINGS:
        return _SPELLINGS[name]
    if name in _functions:
        return f"write emmy.{name}(...)"
    if not name.startswith("_") and name in _methods:
        pairwise = f", or emmy.{name}imum(x, y) for two" if name in ("max", "min") else ""
        return f"write x.{name}(...) on a tile{pairwise}"
    return None


def keyword_for(name: str) -> str | None:
    return _KEYWORDS.get(name)


def _is_slip(written: str, meant: str) -> bool:
    """Whether they differ in case, and by at most a letter that is added, dropped, swapped with the next, or wrong."""
    extra, missing = written.lower(), meant.lower()
    while extra and extra[:1] == missing[:1]:
        extra, missing = extra[1:], missing[1:]
    while extra and extra[-1:] == missing[-1:]:
        extra, missing = extra[:-1], missing[:-1]
    if any(map(str.isdigit, extra + missing)):
        return False
    if len(extra) == len(missing) == 1:
        return len(meant) > 4  # a short word with another letter is another word, as `scan` is to `span`
    return len(extra + missing) <= 1 or (len(extra) == 2 and extra == missing[::-1])


def meant_by(name: str, known: Iterable[str]) -> str | None:
    """The known name that this one misspells, if there is one."""
    slips = [each for each in known if _is_slip(name, each)]
    return min(slips, key=lambda each: (each[:1] != name[:1], each.lower() != name.lower()), default=None)


def fix_for(name: str, known: Iterable[str]) -> str:
    """For a name that is not among the `known`: Emmy's spelling, else the one that it misspells, else them all."""
    public = sorted(each for each in known if not each.startswith("_"))
    if spelling := spelling_of(name):
        return spelling
    meant = None if name in _REAL_NAMES else meant_by(name, public)
    return f"did you mean `{meant}`?" if meant else f"it has {', '.join(public)}"
