"""A kernel while it is being written: its lines, its arguments, and the names that are in scope."""

import contextlib
import math
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from fuzz.checking import Case
from fuzz.memory import Array, itemsize


class Value(NamedTuple):
    text: str
    shape: tuple
    dtype: str
    bound: float  # roughly the largest magnitude, or infinity where an element may be no whole number

    def __str__(self):
        return self.text


class Axis(NamedTuple):
    """An index for one axis of an array."""

    text: str
    size: int | None  # None for a scalar
    extent: int  # the length of array that it is meant for
    length: str | None = None  # the argument that holds the extent, unless an array's shape takes its place
    is_span: bool = True


@dataclass
class Scope:
    values: list = field(default_factory=list)
    variables: list = field(default_factory=list)
    axes: list = field(default_factory=list)


class Draft:
    def __init__(self, random):
        self.random = random
        self.lines, self.arguments, self.scopes = [], {}, [Scope()]
        self.lengths = {}  # each stand-in for a loop's extent, and the array's length that it has become
        self.counts = Counter()
        self.tidiness = self.pick(1, 1, 0.9, 0.6, 0.2)  # how often an array or a span suits TMA

    def pick(self, *choices):
        return choices[self.random.randrange(len(choices))]

    def weighted(self, weights):
        """A key, as often as its whole-number weight says. Hypothesis shrinks towards the first."""
        return self.pick(*(key for key, weight in weights.items() for _ in range(weight)))

    def chance(self, probability):
        return self.random.randrange(100) >= 100 - round(100 * probability)

    def between(self, low, high):
        return self.random.randint(low, high)

    def shuffled(self, items):
        items = list(items)
        return [items.pop(self.random.randrange(len(items))) for _ in range(len(items))]

    def is_untidy(self):
        return self.chance(1 - self.tidiness)

    def name(self, prefix):
        self.counts[prefix] += 1
        return f"{prefix}{self.counts[prefix]}"

    def line(self, text):
        self.lines.append("    " * len(self.scopes) + text)

    @contextlib.contextmanager
    def block(self, header, *axes):
        self.line(header)
        self.scopes.append(Scope(axes=list(axes)))
        yield
        if self.lines[-1].endswith(":"):
            self.line("pass")
        self.scopes.pop()

    def visible(self, kind):
        return [item for scope in self.scopes for item in getattr(scope, kind)]

    def assign(self, text, shape, dtype, bound):
        value = Value(self.name("t"), shape, dtype, 1 if dtype == "bool" else bound)
        self.line(f"{value} = {text}")
        self.scopes[-1].values.append(value)
        return value

    def argument(self, prefix, value):
        name = self.name(prefix)
        self.arguments[name] = value
        return name

    def array(self, prefix, dtype, axes, values=(-3, 3), is_written=False):
        shape = tuple(self._length(axis) for axis in axes)
        name = self.argument(prefix, Array(dtype, shape, *self._layout(dtype, shape, axes, is_written), values))
        for number, axis in enumerate(axes):
            if axis.length and shape[number] == axis.extent and self.chance(0.9):
                self.lengths.setdefault(axis.length, f"{name}.shape[{number}]")
        return name

    def _length(self, axis):
        if axis.text == ":" or not self.chance(0.15):
            return axis.extent
        return max(0 if self.chance(0.1) else 1, axis.extent + self.pick(-1, 1, -3, 8, -8, 19))

    def _layout(self, dtype, shape, axes, is_written):
        order = list(range(len(shape)))
        if self.is_untidy():
            order = self.shuffled(order)
        else:
            order.sort(key=lambda axis: axes[axis].size is not None)
            if len(order) > 1 and axes[order[-2]].size and self.chance(0.15 if is_written else 0.4):
                order[-2:] = order[:-3:-1]
        untidy = self.is_untidy()
        granule = self.pick(1, 2, 4, 8) if untidy else 16 // itemsize(dtype)
        strides, reach = [0] * len(shape), self.pick(1, 1, 1, 2, 3) if untidy else 1
        for axis in reversed(order):
            strides[axis] = reach * (self.pick(1, 1, 1, 1, 1, -1, int(is_written)) if untidy else 1)
            reach = (math.ceil(reach * max(shape[axis], 1) / granule) + self.pick(0, 0, 1)) * granule
        return tuple(strides), self.pick(0, 1, 2, 4) if untidy else 0

    def case(self, options):
        body = "\n".join(self.lines)
        body = re.sub(r"\bn\d+\b", lambda match: self.lengths.get(match[0], match[0]), body)
        return make_case(body, self.arguments, options)


def make_case(body, arguments, options):
    words = set(re.findall(r"\w+", body))
    words |= {value for name, value in arguments.items() if name in words and isinstance(value, str)}
    used = {name: value for name, value in arguments.items() if name in words}
    return Case(f"def kernel({', '.join(used)}):\n{body}\n", used, options)
