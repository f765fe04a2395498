"""Runs a traced kernel on PyTorch in FP64, so that autograd gives its gradients with none of Emmy's rules.

Every result is rounded to its dtype, with a slope of one, so that comparisons and casts fall as they do in Emmy.
Python and NumPy work out whatever holds no float.
"""

import itertools
import operator

import numpy as np
import torch

from emmy.cpu.interpreter import _function_of
from emmy.ir.scalar import round_to


class Unjudged(Exception):
    """The kernel has no one right gradient on these data."""


def _softplus(x):
    return torch.logaddexp(x, torch.zeros_like(x))


_ELEMENTWISE = {"cast": lambda x: x, "bitcast": lambda x: x, "fma": lambda x, y, z: x * y + z, "softplus": _softplus}
_ELEMENTWISE |= {"min": torch.minimum, "max": torch.maximum, "fmod": torch.remainder, "stop_gradient": torch.detach}
_ELEMENTWISE |= {"select": lambda c, x, y: torch.where(c != 0, x, y), "ffloordiv": lambda x, y: (x / y).floor()}


def _take(op, x, indices):
    inside = (indices >= 0) & (indices < x.shape[op.axis])
    x = x.expand(*indices.shape[: op.axis], -1, *indices.shape[op.axis + 1 :])
    return torch.where(inside, x.gather(op.axis, torch.where(inside, indices, 0).long()), 0)


def _bincount(op, ids, weights):
    length = op.result.shape[0]
    places = torch.where((ids >= 0) & (ids < length), ids, length).long().reshape(-1)
    return weights.new_zeros(length + 1).index_add(0, places, weights.expand(ids.shape).reshape(-1))[:length]


def _slice(op, x):
    for axis, (start, step, count) in enumerate(zip(op.starts, op.steps, op.result.shape, strict=True)):
        x = x.index_select(axis, start + step * torch.arange(count))
    return x


def _dot(op, x, y, acc, *scales):
    if scales or op.accumulate == "hybrid":  # whose roundings would move a later cast or comparison
        raise Unjudged
    return acc + x[:, slice(*op.k_range)] @ y[slice(*op.k_range)]


_MEANINGS = {
    "broadcast": lambda op, x: x.expand(op.result.shape),
    "reshape": lambda op, x: x.reshape(op.result.shape),
    "transpose": lambda op, x: x.permute(op.axes),
    "concat": lambda op, *parts: torch.cat(parts, op.axis),
    "permute": lambda op, x: x.index_select(
        op.axis, torch.as_tensor(op.positions(np.arange(op.result.shape[op.axis])))
    ),
    "reduce": lambda op, x: {"add": torch.sum, "max": torch.amax, "min": torch.amin}[op.combine](x, op.axis),
    "slice": _slice,
    "take": _take,
    "bincount": _bincount,
    "dot": _dot,
}


class Run:
    """A value is its numbers in NumPy, and the tensor through which its gradient flows, or None."""

    def __init__(self, program, arguments):
        """`arguments` are NumPy arrays in their dtypes' carriers, and numbers."""
        self.largest_gradient = 0.0  # of any value, which sets the scale of what cancels
        self.values = {}
        for parameter, given in zip(program.parameters, arguments, strict=True):
            numbers = round_to(parameter.dtype, given)
            is_float_array = isinstance(given, np.ndarray) and parameter.dtype.is_float
            self.values[parameter] = numbers, _tensor(numbers).requires_grad_() if is_float_array else None
        self.leaves = {parameter: tensor for parameter, (_, tensor) in self.values.items()}
        with np.errstate(all="ignore"):
            self.region(program.body)

    def tensor(self, value):
        numbers, tensor = self.values[value]
        return _tensor(numbers) if tensor is None else tensor

    def region(self, region, arguments=None):
        self.values.update(zip(region.arguments, arguments, strict=True) if arguments is not None else ())
        for op in region.ops:
            results = getattr(self, f"_{op.kind}", self._pure)(op)
            self.values.update(zip(op.results, results or (), strict=False))
        return [self.values[value] for value in region.results]

    def _pure(self, op):
        if op.kind.startswith("atomic"):
            return self._other_atomic(op)
        if op.kind in ("const", "dim", "iota"):
            return [(_function_of(op)(*(self.values[it][0] for it in op.operands)), None)]
        dtype, flows = op.result.dtype, any(self.values[it][1] is not None for it in op.operands)
        carries_bits = op.kind in ("bitcast", "select", "reduce") and dtype.name in ("i32", "f32") and flows
        from_integer = op.kind == "cast" and not op.operands[0].dtype.is_float
        tensor = None
        if (dtype.is_float and op.kind != "bitcast" and not from_integer) or carries_bits:
            operands = [self.tensor(it) for it in op.operands]
            if (
                op.kind in ("fmin", "fmax")
                and op.operands[0] is not op.operands[1]
                and flows
                and torch.eq(*operands).any()
            ):
                raise Unjudged  # either may take a tie's gradient
            meaning = _MEANINGS.get(op.kind)
            tensor = (
                meaning(op, *operands) if meaning else (_ELEMENTWISE.get(op.kind) or getattr(torch, op.kind))(*operands)
            )
        if tensor is None or op.kind == "bitcast" or not dtype.is_float:
            if op.kind == "dot":
                x, y, acc = (self.values[it][0] for it in op.operands)
                return [
                    ((acc + x[:, slice(*op.k_range)].astype(np.int64) @ y[slice(*op.k_range)]).astype(np.int32), None)
                ]
            numbers = _function_of(op)(*(np.asarray(self.values[it][0]) for it in op.operands))
        else:
            numbers = round_to(dtype, tensor.detach().numpy())
        if tensor is None or not tensor.requires_grad:
            return [(numbers, None)]
        tensor = _Rounded.apply(tensor, _tensor(numbers)) if dtype.is_float else tensor
        tensor.register_hook(self._note)
        return [(numbers, tensor)]

    def _note(self, gradient):
        if gradient is not None:
            self.largest_gradient = max(self.largest_gradient, float(gradient.abs().max()))

    def _places(self, op):
        """In the flattened array, with one past its end for an element that takes no part."""
        shape, inside, places = self.values[op.array][0].shape, self.values[op.mask][0], 0
        for index, length in zip(op.access.indices, shape, strict=True):
            at = np.asarray(self.values[index.start][0]).astype(object)
            if index.tile_axis is not None:
                along = [size if axis == index.tile_axis else 1 for axis, size in enumerate(op.shape)]
                at = at + np.arange(op.shape[index.tile_axis]).reshape(along).astype(object)
                inside = inside & (at < int(self.values[index.limit][0]))
            inside, places = inside & (at >= 0) & (at < length), places * length + at
        return np.broadcast_to(np.where(inside, places, int(np.prod(shape))), op.shape).astype(np.int64)

    def _load(self, op):
        places, (numbers, tensor) = self._places(op), self.values[op.array]
        inside = places < numbers.size
        loaded = np.where(inside, np.append(numbers, numbers.dtype.type(0))[places], self.values[op.value][0])
        if tensor is None:
            return [(loaded, None)]
        taken = torch.where(torch.as_tensor(inside), _padded(tensor)[torch.as_tensor(places)], self.tensor(op.value))
        taken.register_hook(self._note)
        return [(loaded, taken)]

    def _store(self, op, adds=False):
        if not op.array.dtype.is_float:
            return
        places, (numbers, tensor) = self._places(op).reshape(-1), self.values[op.array]
        inside = places[places < numbers.size]
        if not adds and len(set(inside.tolist())) < len(inside):
            raise Unjudged  # which of equal positions wins
        value = self.tensor(op.value).expand(op.shape).reshape(-1)
        flat = _padded(tensor).index_put((torch.as_tensor(places),), value, accumulate=adds)
        self.values[op.array] = numbers, flat[:-1].reshape(numbers.shape)

    def _atomic_add(self, op):
        self._store(op, adds=True)

    def _other_atomic(self, op):
        if op.array.dtype.is_float:
            raise Unjudged

    def _check(self, op):
        pass

    def _grid(self, op):
        axes = [range(0, int(self.values[it][0]), step) for it, step in zip(op.extents, op.steps, strict=True)]
        for starts in itertools.product(*axes):
            self.region(op.body, [(np.int64(start), None) for start in starts])

    def _for(self, op):
        state = [self.values[it] for it in op.initial]
        for index in range(*(int(self.values[it][0]) for it in op.controls)):
            state = self.region(op.body, [(np.int64(index), None), *state])
        return state

    def _while(self, op):
        state, steps = [self.values[it] for it in op.initial], itertools.count()
        while operator.truth(state[0][0]):
            state = self.region(op.body, [(np.int64(next(steps)), None), *state])
        return state

    def _if(self, op):
        return self.region(op.regions[0 if self.values[op.condition][0] else 1])


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(_, exact, rounded):
        return rounded.clone()

    @staticmethod
    def backward(_, gradient):
        return gradient, None


def _tensor(numbers):
    return torch.tensor(np.asarray(numbers).astype(np.float64))


def _padded(tensor):
    return torch.cat([tensor.reshape(-1), tensor.new_zeros(1)])
