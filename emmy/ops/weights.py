"""`QuantizedWeight`: one description for the weights of every quantised format."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

import emmy
from emmy import Array
from emmy.ops import codes as in_kernels
from emmy.ops.arguments import output
from emmy.ops.codes import Codes

# For each kind of code, the dtype of the array that holds it, and how many share an element.
_STORAGE = {"int4": ("u8", 2), "fp4": ("u8", 2), "int8": ("i8", 1), "fp8": ("e4m3", 1)}
_FLOATS = ("f16", "bf16", "f32")
_SCALES = (*_FLOATS, "e4m3", "e8m0", "i8", "u8")
ARRAYS = (*in_kernels.ARRAYS, "order")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """A matrix of N outputs by K inputs, held as codes and scales. Its arrays are any that Emmy takes, on one device.

    In f32, with each step rounded once, an element is

        (code - zero) * (scale * outer_scale) - minimum * outer_minimum

    - `kind` is "int4" (codes from 0 to 15), "fp4" (e2m1), "int8" or "fp8" (e4m3).
    - `codes` is i8 or e4m3 [N, K]. For 4 bits it is u8 [N, K / 2], with the even k in a byte's low half.
    - `scales` has an entry for each `block` of (rows, k): [⌈N / rows⌉, ⌈K / k⌉]. It is f16, bf16, f32, e4m3, e8m0, i8
      or u8. The block (1, K) gives row scales, and (N, K) one scale.
    - `zeros` is u8 or i8 of the scales' shape, or one int for all, and is for integer codes. By default it is 8 for
      "int4", and else 0.
    - `minimums` has the scales' shape, and one of their dtypes.
    - `outer_scales` and `outer_minimums` are floats: [1, 1] for the whole matrix, or [N, K / k] with k a multiple of
      the block's. Where there are both, they have one shape. With `outer_divides`, the outer scale divides the scale.
    - `order` is i32 [K], a permutation: column j of the codes belongs to input `order[j]`.
    - With `quantize_inputs`, for "fp8" and "int8", `linear` converts its input to the same kind, with a scale for each
      token and each block's k, and multiplies in 8 bits. Otherwise it widens the weight to the input's dtype.
    """

    kind: str
    codes: Any
    scales: Any
    block: tuple[int, int]
    _: dataclasses.KW_ONLY
    zeros: Any = None
    minimums: Any = None
    outer_scales: Any = None
    outer_minimums: Any = None
    outer_divides: bool = False
    order: Any = None
    quantize_inputs: bool = False
    shape: tuple[int, int] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        if not isinstance(self.kind, str) or self.kind not in _STORAGE:
            raise emmy.EmmyError(f"`kind` is {self.kind!r}. Use one of {', '.join(map(repr, _STORAGE))}.")
        storage, per_element = _STORAGE[self.kind]
        codes = self._checked("codes", (storage,))
        if codes.ndim != 2 or 0 in codes.shape:
            raise emmy.EmmyError(f"`codes` has shape {codes.shape}. It must be a matrix, with a row for each output.")
        n, k = codes.shape[0], codes.shape[1] * per_element
        sizes = self.block if isinstance(self.block, tuple | list) else ()
        if len(sizes) != 2 or any(type(size) is not int or size < 1 for size in sizes):
            raise emmy.EmmyError(f"`block` is {self.block!r}. It must be two positive integers, (rows, k).")
        object.__setattr__(self, "shape", (n, k))
        object.__setattr__(self, "block", (min(sizes[0], n), min(sizes[1], k)))
        blocks = emmy.cdiv(n, self.block[0]), emmy.cdiv(k, self.block[1])
        self._checked("scales", _SCALES, blocks)
        for name, dtypes, shape in (
            ("zeros", ("u8", "i8"), blocks),
            ("minimums", _SCALES, blocks),
            ("order", ("i32",), (k,)),
        ):
            if name in self.arrays():
                self._checked(name, dtypes, shape)
        for name in ("outer_scales", "outer_minimums"):
            if getattr(self, name) is not None:
                self._check_outer(name, blocks[1])
        self._check_combination()

    def _checked(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...] | None = None) -> emmy.View:
        view, device = emmy.view(getattr(self, name), f"`{name}`"), emmy.view(self.codes).device
        if view.dtype.name not in dtypes:
            raise emmy.EmmyError(f"`{name}` has dtype {view.dtype}. For {self.kind} it must be {' or '.join(dtypes)}.")
        if shape is not None and view.shape != shape:
            raise emmy.EmmyError(
                f"`{name}` has shape {view.shape}, but a weight of shape {self.shape} in blocks of {self.block} "
                f"calls for {shape}."
            )
        if view.device != device:
            raise emmy.EmmyError(f"`{name}` is on {view.device}, but `codes` is on {device}. Move them to one device.")
        return view

    def _check_outer(self, name: str, groups: int) -> None:
        shape, (n, k) = self._checked(name, _FLOATS).shape, self.shape
        covers_blocks = len(shape) == 2 and shape[0] == n and shape[1] and groups % shape[1] == k % self.block[1] == 0
        if shape != (1, 1) and not (covers_blocks and self.block[0] == 1):
            raise emmy.EmmyError(
                f"`{name}` has shape {shape}. It must be (1, 1), or have {n} rows, with an entry for each equal run "
                f"of a row's {groups} scales."
            )

    def _check_combination(self) -> None:
        if self.zeros is not None and not self.kind.startswith("int"):
            raise emmy.EmmyError(f"{self.kind} codes take no `zeros`. Leave them out.")
        if type(self.zeros) is int and not -128 <= self.zeros < 128:
            raise emmy.EmmyError(f"`zeros` is {self.zeros}. One zero for all codes must fit i8.")
        outers = [emmy.view(array).shape for array in (self.outer_scales, self.outer_minimums) if array is not None]
        if len(set(outers)) > 1:
            raise emmy.EmmyError(f"`outer_scales` and `outer_minimums` have shapes {outers}. They must be equal.")
        if self.outer_minimums is not None and self.minimums is None:
            raise emmy.EmmyError("`outer_minimums` multiplies `minimums`, which is missing. Pass both.")
        if self.outer_divides and self.outer_scales is None:
            raise emmy.EmmyError("`outer_divides` needs `outer_scales`. Pass both.")
        if self.quantize_inputs and (self.kind not in ("fp8", "int8") or len(self.arrays()) > 2 or self.zeros):
            raise emmy.EmmyError("`quantize_inputs` is for fp8 or int8 codes with `scales` alone. Leave it out.")

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.kind}{list(self.shape)}, block={self.block})"

    def arrays(self) -> dict[str, Any]:
        """The arrays that it has, by their fields' names."""
        fields = {name: getattr(self, name) for name in ARRAYS}
        return {
            name: array for name, array in fields.items() if array is not None and (name, type(array)) != ("zeros", int)
        }

    @property
    def nbytes(self) -> int:
        return sum(view.dtype.bytes_for(view.size) for view in map(emmy.view, self.arrays().values()))

    def dequantize(self, dtype: Any = emmy.f32) -> Any:
        """The matrix, as an array of the codes' kind. It is worked out in f32, and then rounded to `dtype`."""
        result, out = output(None, self.shape, dtype, like=emmy.view(self.codes))
        weight = as_codes(self._settings, {name: emmy.view(array) for name, array in self.arrays().items()})
        _dequantize(out, self.order, *weight.arrays, form=weight.holding())
        return result

    @functools.cached_property
    def _settings(self) -> str:
        zero = self.zeros if type(self.zeros) is int else None
        fields = ("kind", "shape", "block", "outer_divides", "quantize_inputs")
        return json.dumps({name: getattr(self, name) for name in fields} | {"zeros": zero}, default=bool)


def flatten(weight: QuantizedWeight) -> tuple[Any, ...]:
    """Its settings as text, and then each of `ARRAYS` or None: all that launch replay and PyTorch's operators take."""
    return weight._settings, *map(weight.arrays().get, ARRAYS)


def unflatten(settings: str, *arrays: Any) -> QuantizedWeight:
    fields = json.loads(settings) | {name: it for name, it in zip(ARRAYS, arrays, strict=True) if it is not None}
    del fields["shape"]
    return QuantizedWeight(**fields)


def as_codes(settings: str, arrays: Mapping[str, Any]) -> Codes:
    """The weight as kernels see it. `arrays` may be anything with a shape. Its `order` is the caller's work."""
    fields = json.loads(settings)
    (n, k), (rows, group) = fields["shape"], fields["block"]
    outer = next((arrays[name].shape for name in ("outer_scales", "outer_minimums") if name in arrays), (1, 1))
    return Codes(
        kind=fields["kind"],
        block=(None if rows == n else rows, None if group == k else group),
        zero=8 * (fields["kind"] == "int4" and "zeros" not in arrays) if fields["zeros"] is None else fields["zeros"],
        outer_block=(None if outer[0] == 1 else 1, None if outer[1] == 1 else k // outer[1]),
        outer_divides=bool(fields["outer_divides"]),
        **{name: arrays.get(name) for name in in_kernels.ARRAYS},
    )


@emmy.kernel
def _dequantize(
    out: Array, order: Array | None, codes: Array, scales: Array, zeros: Array | None, minimums: Array | None,
    outer_scales: Array | None, outer_minimums: Array | None, *, form: Codes,
) -> None:  # fmt: skip
    weight = form.holding(codes, scales, zeros, minimums, outer_scales, outer_minimums)
    for rows, ks in emmy.grid(out.shape, tile=(16, 512)):
        inputs = ks if order is None else emmy.load(order, ks, fill=-1)
        out[rows, inputs] = weight.dequantized(rows, ks).to(out.dtype)
