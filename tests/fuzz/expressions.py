"""Writes random tiles of a given shape and dtype. Their elements are whole numbers, so that sums are exact."""

import math

from fuzz.drafts import Axis, Draft, Value
from fuzz.memory import itemsize
from fuzz.reference_tiles import FLOATS, INTEGERS, MINIFLOATS, sum_dtype

SMALL = 4  # the bound on a product's operands, and on what is added atomically
_EXTREMES = (2**31 - 1, -(2**31), 2**31, 2**31 - 40, 2**32 + 8, -(2**32), 2**30, 2**40)  # where 32 bits would wrap
_FUNCTIONS = ("sigmoid({})", "softplus({})", "log1p(abs({}))", "expm1({})", "tan({})", "atan({})", "atan2({}, {})")
_FUNCTIONS += ("asin({} / 4)", "acos({} / 4)")
_COMBINES = ("emmy.maximum", "lambda p, q: p + q", "lambda p, q: emmy.where(q != 0, q, p)", "lambda p, q: p")
_AFFINE = "lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1])"
_NARROW_PAIRS = [("e4m3", "e4m3")] * 3 + [("e5m2", "e4m3"), ("i8", "i8"), ("i8", "u8"), ("e2m1", "e2m1")]
_ELEMENTS_PER_FUEL = 1024  # a large tile takes longer to compile


class Expressions(Draft):
    def __init__(self, random):
        super().__init__(random)
        self.fuel = 0  # once it is spent, every tile is a load or a name
        self.products_left = 0
        self.sizes = []  # tiles' lengths come from a few, so that shapes often meet
        self.largest = 0  # elements in a tile
        self.inputs = []
        self.has_tma = False
        self.product_dtype = self.weighted({"f16": 6, "bf16": 3, "f32": 1})
        self.narrow = self.pick(*_NARROW_PAIRS) if self.chance(0.2) else None  # the dtypes that products are given
        self.mixes_modes = self.chance(0.12)  # seldom, as one hybrid product rules wgmma out for the whole kernel

    def any_dtype(self):
        return self.weighted({"f32": 7, "f16": 5, "bf16": 2, **dict.fromkeys(INTEGERS, 1), "i32": 3})

    def any_size(self, beside=()):
        room = max(1, self.largest // math.prod(beside))
        return self.pick(*[size for size in self.sizes if size <= room] or [min(room, 2)])

    def any_shape(self):
        shape = ()
        for _ in range(self.weighted({2: 6, 1: 3, 3: 1, 0: 1})):
            shape += (self.any_size(shape),)
        return shape

    def cast(self, x, dtype):
        if x.dtype == dtype:
            return x
        wraps = dtype[0] == "u" and x.dtype not in (*FLOATS, "bool")
        return Value(f"{x}.to(emmy.{dtype})", x.shape, dtype, 2**32 if wraps else x.bound)

    def at_most(self, x, bound):
        """Keeps the low bits, where clipping would hide most errors."""
        if x.bound <= bound:
            return x
        low = f"({self.cast(x, 'i32')} & 7)" if x.dtype[0] == "u" else f"(({self.cast(x, 'i32')} & 7) - 3)"
        return self.assign(self.cast(Value(low, x.shape, "i32", 4), x.dtype).text, x.shape, x.dtype, SMALL)

    def tile(self, shape, dtype):
        self.fuel -= 1 + math.prod(shape) // _ELEMENTS_PER_FUEL
        known = [value for value in self.visible("values") if value.shape in (shape, shape[::-1])]
        ways = {self.load: 4, self.positions: 1}
        if self.fuel > 0:
            ways |= {self.arithmetic: 6, self.choice: 2, self.conversion: 1, self.reduction: 3 * (len(shape) < 3)}
        if self.fuel > 0 and math.prod(shape) <= 2048:
            ways[self.function] = 1
        if self.fuel > 0 and shape:
            ways |= {self.triangle: len(shape) > 1, self.other_bits: dtype in INTEGERS}
            ways |= {self.transposition: len(shape) - 1, self.reshaping: 1, self.part: 2, self.joining: 1}
            ways |= {self.broadcast: 1, self.stencil: 2, self.lookup: 2, self.histogram: len(shape) == 1}
        if self.fuel > 0 and shape and math.prod(shape) <= 1024:
            ways |= {self.running: 1, self.scan: 1, self.ordering: 1}
        if len(shape) == 2 and self.products_left > 0:
            ways[self.product] = 4
        if known and self.chance(0.45):
            x = self.pick(*reversed(known))
            if x.shape != shape or (len(shape) == 2 and shape[0] == shape[1] and self.chance(0.3)):
                x = x._replace(text=f"{x}.T", shape=shape)
            return self.cast(x, dtype)
        return self.cast(self.weighted(ways)(shape, dtype), dtype)

    def operand(self, shape, dtype):
        """Something that broadcasts to the shape."""
        if self.chance(0.15):
            return Value(str(self.between(0 if dtype[0] == "u" else -3, 3)), (), dtype, 3)
        return self.tile(self.narrower(shape) if self.chance(0.4) else shape, dtype)

    def other_operand(self, x):
        """Seldom `x` itself, since `x - x` and `x < x` show nothing of it."""
        y = self.operand(x.shape, x.dtype)
        return self.load(x.shape, x.dtype) if y.text == x.text and self.chance(0.9) else y

    def narrower(self, shape):
        return tuple(self.pick(length, 1) for length in shape)[self.pick(0, 0, self.between(0, len(shape))) :]

    def condition(self, shape):
        if self.chance(0.15):
            return self.compare_positions(shape)
        way = self.weighted({"comparison": 5, "valid": 2, "load": 1, "logic": self.fuel > 0, "any": self.fuel > 0})
        spans = [
            f"{axis.text}.valid{_along(number, shape)}"
            for axis in self.visible("axes")
            for number, length in enumerate(shape)
            if axis.size == length
        ]
        if way == "valid" and spans:
            return self.pick(*spans)
        if way == "load":
            return self.load(shape, "bool").text
        if way == "logic":
            self.fuel -= 1
            return f"({self.pick('', '~')}{self.condition(shape)} {self.pick('&', '|', '^')} {self.condition(shape)})"
        if way == "any" and len(shape) < 3:
            x = self.tile((*shape, self.any_size(shape)), self.any_dtype())
            return self.pick(f"({x} > 2).any(-1)", f"({x} < 3).all(-1)")
        x = self.tile(shape, self.any_dtype())
        return f"({x} {self.pick('>', '<', '>=', '<=', '!=', '==')} {self.other_operand(x)})"

    def compare_positions(self, shape):
        """As a causal mask or a window does."""
        sides = [[self.scalar(-4, self.pick(8, 200))], []]
        for number, length in enumerate(shape):
            self.pick(*sides).append(self.position(length) + _along(number, shape))
        left, right = (self.pick(" + ", " - ").join(side) or self.scalar(0, 20) for side in self.shuffled(sides))
        return f"({left} {self.pick('<', '<=', '>', '>=', self.pick('==', '!='))} {right})"

    def window(self, shape):
        """A mask that holds everywhere in some steps of a loop, and only in part in others."""
        ways = self.compare_positions, self.compare_positions, self.condition
        return " & ".join(self.pick(*ways)(shape) for _ in range(self.pick(1, 1, 2)))

    def position(self, length):
        spans = [f"{axis.text}.index" for axis in self.visible("axes") if axis.size == length]
        return self.pick(*spans, *spans, f"emmy.arange({length})")

    def mask(self, shape, probability):
        if not self.chance(probability):
            return ""
        return f", where={self.condition(self.narrower(shape) if self.chance(0.4) else shape)}"

    def scalar(self, low, high, may_be_extreme=True):
        """An integer that is known only at run time."""
        if may_be_extreme and self.chance(0.03):
            return self.argument("s", self.pick(*_EXTREMES))
        way = self.weighted({"argument": 2, "index": 3, "load": 3, "tile": self.fuel > 0})
        if way == "argument":
            return self.argument("s", self.between(low, high))
        if way == "load":
            axis = self.scalar_axis()
            array = self.array("x", self.pick("i32", "i64"), [axis._replace(length=None)], values=(low, high))
            return f"{array}[{axis.text}]"
        x = self.cast(self.tile((), self.any_dtype()), "i32") if way == "tile" else self.scalar_axis().text
        return f"({x} % {high - low + 1}{f' + {low}' * bool(low)})".replace("+ -", "- ")

    def scalar_axis(self):
        axes = self.visible("axes")
        return step_number(self.pick(*reversed(axes))) if axes else Axis("0", None, 1)

    def span(self, size, may_reuse=True):
        known = [axis for axis in self.visible("axes") if axis.size == size and may_reuse]
        if known and self.chance(0.85):
            axis = self.pick(*reversed(known))
            if not self.chance(0.1):
                return axis
            shift = self.pick(1, -1, 3, -4) if self.is_untidy() else self.pick(8, -8, 16, size)
            return Axis(f"emmy.span({axis.text}.start + {shift}, {size})", size, max(1, axis.extent + shift))
        step = self.pick(1, 2, 4) if self.is_untidy() or size < 8 else 8
        way = self.weighted({"plain": 4, "whole": 1, "constant": 1, "start": 2, "stop": 2})
        if way == "whole":
            return Axis(":", size, size)
        if way == "constant":
            return Axis(f"{step}:{step + size}", size, step + size)
        start = "0" if way == "plain" else f"{self.scalar(-(size > step) * self.between(0, 1), 2)} * {step}"
        stop = f", {self.scalar(size // 2 + step, size + 2 * step)}" if way == "stop" else ""
        return Axis(f"emmy.span({start}, {size}{stop})", size, size if way == "plain" else size + 2 * step)

    def gather(self, shape, extent=None):
        """Some positions lie outside the array."""
        extent = extent or self.between(1, 40)
        if self.chance(0.5):
            index = self.load(
                shape, self.pick("i32", "i64", "i8", "u8", "u32", "i16", "u16", "u64"), values=(-1, extent)
            )
        else:
            index = f"{self.tile(shape, self.pick('i32', 'i64'))} % {extent + 1}{self.pick('', ' - 1')}"
        return Axis(str(index), math.prod(shape), extent, is_span=False)

    def indices(self, shape, gathers):
        axes = [self.span(length) for length in shape]
        if shape and self.chance(gathers):
            self.fuel -= 2
            if self.chance(0.3):
                return [self.gather(shape), *(self.gather(self.narrower(shape)) for _ in range(self.between(0, 1)))]
            axis = self.between(0, len(shape) - 1)
            return [*axes[:axis], self.gather(shape[axis : axis + 1]), *axes[axis + 1 :]]
        for _ in range(self.weighted({0: 7, 1: 2, 2: 1}) or not shape):
            axes.insert(self.pick(0, self.between(0, len(axes))), self.scalar_axis())
        return axes

    def load(self, shape, dtype, values=(-3, 3), frills=0.15):
        axes = self.indices(shape, frills if self.fuel > -4 else 0)
        kind = dtype, len(axes), values
        known = [name for name, its_kind in self.inputs if its_kind == kind]
        if known and self.chance(0.15) and all(axis.text != ":" for axis in axes):
            array = self.pick(*known)
        else:
            array = self.array("x", dtype, axes, values)
            self.inputs.append((array, kind))
            if self.suits_tma(array, axes, shape) and self.chance(0.06):
                return self.assign(f"emmy.tma_load({array}, {as_arguments(axes)})", shape, dtype, max(map(abs, values)))
        return self.load_from(array, axes, shape, dtype, max(map(abs, values)), frills)

    def suits_tma(self, array, axes, shape):
        is_block = len(shape) == 2 and all(axis.is_span for axis in axes) and all(size % 16 == 0 for size in shape)
        is_plain = self.tidiness == 1 and self.arguments[array].dtype in FLOATS
        return self.has_tma and is_block and is_plain and math.prod(shape) <= 2048

    def load_from(self, array, axes, shape, dtype, bound, frills):
        index = ", ".join(axis.text for axis in axes)
        keywords = self.mask(shape, frills if self.fuel > -4 else 0)
        if dtype != "bool" and self.chance(frills if self.fuel > -4 else 0):
            fill = self.operand(shape, dtype)
            keywords, bound = f"{keywords}, fill={fill}", max(bound, fill.bound)
        text = f"emmy.load({array}, {as_arguments(axes)}{keywords})" if keywords else f"{array}[{index}]"
        return self.assign(text, shape, dtype, bound)

    def positions(self, shape, dtype):
        terms = [self.scalar_axis().text if len(self.scopes) > 1 else self.argument("s", self.between(-5, 5))]
        for number, length in enumerate(shape):
            scale = self.pick("", " * 3", " // 2", " * -1", f" * {2**26 + 1}")
            terms.append(f"{self.position(length)}{_along(number, shape)}{scale}")
        modulus = self.pick(5, 4, 7, 100)
        return self.assign(f"({' + '.join(terms)}) % {modulus}", shape, "i64", modulus - 1)

    def arithmetic(self, shape, dtype, x=None):
        x = x or self.tile(shape, dtype)
        forms = ["{} + {}", "{1} - {0}", "{} * {}", "emmy.maximum({}, {})", "emmy.minimum({1}, {0})"]
        if dtype in FLOATS:
            forms += [self.pick("emmy.fmax({}, {})", "emmy.fmin({1}, {0})")]
        else:
            forms += ["{} // {}", "{} % {}", "{} ^ {}", "{} & {}", "{} | {}"]
        if self.chance(0.15):
            forms = ["-{}", "abs({})", "emmy.sign({})"]
            forms += ["emmy.round({} / 2)"] if dtype in FLOATS else ["~{}", "{} >> 1", "{} << 2", "{} // 3", "{} % 4"]
            text, bound = self.pick(*forms).format(x), 4 * x.bound + 3
        else:
            form, y = self.pick(*forms), self.other_operand(x)
            text, bound = form.format(x, y), x.bound * y.bound if "*" in form else 2 * max(x.bound, y.bound)
        return self.assign(text, shape, dtype, 2**32 if dtype[0] == "u" else bound)

    def choice(self, shape, dtype, x=None):
        x = x or self.tile(shape, dtype)
        y = self.other_operand(x)
        condition = self.condition(self.narrower(shape) if self.chance(0.4) else shape)
        return self.assign(f"emmy.where({condition}, {x}, {y})", shape, dtype, max(x.bound, y.bound))

    def function(self, shape, dtype):
        """Of whole numbers from -3 to 4, in sixteenths. None is near a tie, so the last bits cannot show."""
        form = self.pick(*_FUNCTIONS)
        self.fuel -= 2
        operands = [self.cast(self.tile(shape, dtype), "i32") for _ in range(form.count("{}"))]
        call = form.format(*(f"(({x} & 7) - 3).to(emmy.f32)" for x in operands))
        return self.assign(f"emmy.round(emmy.{call} * 16)", shape, "f32", 1000)

    def triangle(self, shape, dtype):
        k = self.scalar(-8, 8) if self.chance(0.5) else self.between(-2, 2)
        if len(shape) == 2 and self.chance(0.25):
            return self.assign(f"emmy.eye({shape[0]}, {shape[1]}, {k}, emmy.{dtype})", shape, dtype, 1)
        x = self.tile(shape, dtype)
        return self.assign(f"emmy.{self.pick('tril', 'triu')}({x}, {k})", shape, dtype, x.bound)

    def other_bits(self, shape, dtype):
        """Among integers alone: the reference keeps neither a NaN's bits nor the sign of a zero."""
        row, room = shape[-1] * itemsize(dtype), max(shape[-1], self.largest // math.prod(shape[:-1]))
        source = self.pick(*(it for it in INTEGERS if row % itemsize(it) == 0 and row // itemsize(it) <= room))
        x = self.tile((*shape[:-1], row // itemsize(source)), source)
        return self.assign(f"{x}.bitcast(emmy.{dtype})", shape, dtype, 2**64)

    def conversion(self, shape, dtype):
        return self.tile(shape, self.any_dtype())

    def reduction(self, shape, dtype):
        if 1 in shape and self.chance(0.8):
            axis = shape.index(1)
            source = (*shape[:axis], self.any_size(shape), *shape[axis + 1 :])
            return self.reduce(self.tile(source, dtype), axis, keepdims=True)
        if not shape and self.chance(0.5):
            return self.reduce(self.tile(self.any_shape() or (1,), dtype), None, keepdims=False)
        axis = self.between(0, len(shape))
        return self.reduce(self.tile((*shape[:axis], self.any_size(shape), *shape[axis:]), dtype), axis, False)

    def reduce(self, x, axis, keepdims):
        how = self.weighted({"sum": 5, "max": 3, "min": 1, "argmax": 1, "argmin": math.prod(x.shape) <= 1024})
        reduced = range(len(x.shape)) if axis is None else [axis]
        shape = tuple(1 if n in reduced else size for n, size in enumerate(x.shape) if keepdims or n not in reduced)
        count = math.prod(x.shape) // math.prod(shape)
        mask = "" if how.startswith("arg") else self.mask(x.shape, 0.3)
        if how == "sum":
            x = self.at_most(x, 2**21 / count) if x.dtype in FLOATS else x
            dtype, bound = sum_dtype(x.dtype), x.bound * count
        else:
            dtype, bound = ("i64", count) if how.startswith("arg") else (x.dtype, math.inf if mask else x.bound)
        return self.assign(f"{x}.{how}({axis}{', keepdims=True' * keepdims}{mask})", shape, dtype, bound)

    def rounded(self, shape, dtype):
        """Floats are often thirds, so that the order of a sum shows in its bits."""
        x = self.tile(shape, dtype)
        return self.assign(f"{x} / 3", shape, dtype, math.inf) if dtype in FLOATS and self.chance(0.5) else x

    def running(self, shape, dtype):
        x, axis = self.rounded(shape, dtype), self.between(0, len(shape) - 1)
        name = self.pick("cumsum", "cumsum", "cumprod", "cummax", "flip")
        self.fuel -= 4
        bound = {"cumsum": x.bound * shape[axis], "cumprod": math.inf}.get(name, x.bound)
        dtype = sum_dtype(dtype) if name in ("cumsum", "cumprod") else dtype
        return self.assign(f"emmy.{name}({x}, {axis})", shape, dtype, bound)

    def scan(self, shape, dtype):
        """Or a reduction. Most of the functions do not commute."""
        self.fuel -= 4
        name, source, axis = "scan", shape, self.between(0, len(shape) - 1)
        if len(shape) < 3 and self.chance(0.4):
            axis = self.between(0, len(shape))
            name, source = "reduce", (*shape[:axis], self.any_size(shape), *shape[axis:])
        x, keywords = self.rounded(source, dtype), ", reverse=True" * (name == "scan" and self.chance(0.3))
        if self.chance(0.3):
            gains = self.cast(Value(f"({self.tile(source, 'i32')} % 2 * 2 - 1)", source, "i32", 1), dtype)
            call = f"emmy.{name}({_AFFINE}, ({gains}, {x}), {axis}{keywords})[1]"
        else:
            call = f"emmy.{name}({self.pick(*_COMBINES)}, {x}, {axis}{keywords})"
        return self.assign(call, shape, dtype, 2**64 if dtype[0] == "u" else x.bound * source[axis])

    def ordering(self, shape, dtype):
        self.fuel -= 8
        axis, name = self.between(0, len(shape) - 1), self.pick("sort", "argsort", "topk")
        length = max(shape[axis], self.any_size((*shape[:axis], *shape[axis + 1 :]))) if name == "topk" else shape[axis]
        x = self.tile((*shape[:axis], length, *shape[axis + 1 :]), dtype)
        if dtype in FLOATS and self.chance(0.3):  # for NaN, infinities and both zeros
            x = self.assign(f"{x} / {self.load(x.shape, dtype)}", x.shape, dtype, math.inf)
        if name == "topk":
            gives_positions = self.chance(0.5)
            call = f"emmy.topk({x}, {shape[axis]}, {axis})[{int(gives_positions)}]"
        else:
            gives_positions, call = name == "argsort", f"emmy.{name}({x}, {axis}, descending={self.chance(0.5)})"
        return self.assign(call, shape, *(("i64", length) if gives_positions else (dtype, x.bound)))

    def lookup(self, shape, dtype):
        """Run-time indices into a tile."""
        self.fuel -= 2
        axis, way = self.between(0, len(shape) - 1), self.pick("along", "tile", "scalar" if len(shape) < 3 else "tile")
        before, after = shape[:axis], shape[axis + (way != "scalar") :]
        length = self.any_size((*before, *after))
        x = self.tile((*before, length, *after), dtype)
        if way == "along":
            indices = self.gather((*(self.pick(n, n, 1) for n in before), shape[axis], *after), length).text
            return self.assign(f"emmy.take_along_axis({x}, {indices}, {axis})", shape, dtype, x.bound)
        index = self.scalar(-1, length) if way == "scalar" else self.gather(shape[axis : axis + 1], length).text
        return self.assign(f"{x}[{':, ' * axis}{index}]", shape, dtype, x.bound)

    def histogram(self, shape, dtype):
        self.fuel -= 3
        source = self.any_shape() or (1,)
        ids, count = self.gather(source, shape[0]).text, math.prod(source)
        if self.chance(0.3):
            return self.assign(f"emmy.bincount({ids}, {shape[0]})", shape, "i64", count)
        weights = self.tile(self.pick(source, source, self.narrower(source)), dtype)
        weights = self.at_most(weights, 100) if dtype in FLOATS else weights
        return self.assign(
            f"emmy.bincount({ids}, {shape[0]}, {weights})", shape, sum_dtype(dtype), weights.bound * count
        )

    def stencil(self, shape, dtype):
        """Neighbouring spans of one array, which start between its vectors."""
        *outer, size = shape
        axes = [self.span(length) for length in outer]
        axis = self.pick(*[it for it in self.visible("axes") if it.size == size] or [Axis("", size, size)])
        array, start = self.array("x", dtype, [*axes, axis]), f"{axis.text}.start" if axis.text else "0"
        stop = self.pick("", "", f", {axis.text}.stop" if axis.text else f", {self.scalar(0, size)}")
        shifts = [self.pick(self.between(-9, 9), self.scalar(-9, 9)) for _ in range(self.between(1, 3))]
        spans = [Axis(f"emmy.span({start} + {shift}, {size}{stop})", size, size) for shift in shifts]
        terms = [self.load_from(array, [*axes, span], shape, dtype, 3, frills=0.1) for span in spans]
        bound = 2**64 if dtype[0] == "u" else sum(term.bound for term in terms)
        return self.assign(" - ".join(map(str, terms)), shape, dtype, bound)

    def transposition(self, shape, dtype):
        order = (1, 0) if len(shape) == 2 else tuple(self.shuffled(range(len(shape))))
        x = self.tile(tuple(shape[order.index(axis)] for axis in range(len(shape))), dtype)
        return self.assign(f"{x}.T" if len(shape) == 2 else f"{x}.transpose{order}", shape, dtype, x.bound)

    def factors(self, size):
        shape = []
        for _ in range(self.between(0, 2)):
            shape.append(self.pick(*(n for n in range(1, min(size, 256) + 1) if size % n == 0)))
            size //= shape[-1]
        return tuple(self.shuffled([*shape, size]))

    def reshaping(self, shape, dtype):
        x = self.tile(self.factors(math.prod(shape)), dtype)
        return self.assign(f"{x}.reshape({shape})", shape, dtype, x.bound)

    def part(self, shape, dtype):
        axis = self.between(0, len(shape) - 1)
        size, may_double = shape[axis], 2 * math.prod(shape) <= self.largest
        cuts = [(size, "::-1"), (size + 1, "1:"), (size + 3, f"2:{size + 2}")] if math.prod(shape) < 16384 else []
        cuts += [(2 * size, cut) for cut in (f":{size}", f"{size}:", "::2", "1::2", "::-2") if may_double]
        length, cut = self.pick(*cuts or [(size, "::-1")])
        if may_double and len(shape) < 3 and self.chance(0.15):
            x, cut = self.tile((*shape[:axis], 2, *shape[axis:]), dtype), self.between(0, 1)
        else:
            x = self.tile((*shape[:axis], length, *shape[axis + 1 :]), dtype)
        return self.assign(f"{x}[{':, ' * axis}{cut}]", shape, dtype, x.bound)

    def joining(self, shape, dtype):
        axis = self.between(0, len(shape) - 1)
        if shape[axis] == 1:
            return self.load(shape, dtype)
        first = self.pick(shape[axis] // 2, self.between(1, shape[axis] - 1))
        x, y = (self.tile((*shape[:axis], size, *shape[axis + 1 :]), dtype) for size in (first, shape[axis] - first))
        return self.assign(f"emmy.concatenate([{x}, {y}], {axis})", shape, dtype, max(x.bound, y.bound))

    def broadcast(self, shape, dtype):
        x = self.tile(self.narrower(shape), dtype)
        return self.assign(f"emmy.broadcast_to({x}, {shape})", shape, dtype, x.bound)

    def factor(self, shape, dtype):
        """An operand of a product. Most are plain loads, as only those are copied asynchronously."""
        if self.narrow and self.chance(0.7):
            return self.narrow_factor(shape, self.narrow[0])
        if shape[0] % 8 == shape[1] % 8 == 0 and self.chance(0.1):
            return self.cast(self.narrow_factor(shape, self.pick("u4", "i4", "e2m1")), dtype)
        known = [x for x in self.visible("values") if x.dtype == dtype and x.shape in (shape, shape[::-1])]
        if known and self.chance(0.3):
            x = self.at_most(self.pick(*known), SMALL)
            return x if x.shape == shape else x._replace(text=f"{x}.T", shape=shape)
        way = self.weighted({"load": 10, "transposed": 4, "tile": 2, "scaled": 1, "converted": 1, "rows": 3})
        if way == "rows":
            x = self.rows_of(shape, dtype)
        elif way == "transposed":
            x = self.rows_of(shape[::-1], dtype) if self.chance(0.2) else self.load(shape[::-1], dtype, frills=0.03)
            x = x._replace(text=f"{x}.T", shape=shape)
        elif way == "scaled":
            x = self.arithmetic(shape, dtype, self.load(shape, dtype, frills=0.03))
        elif way == "converted":
            x = self.cast(self.load(shape, self.pick("i8", "f32", "f16"), frills=0.03), dtype)
        else:
            x = self.tile(shape, dtype) if way == "tile" else self.load(shape, dtype, frills=0.03)
        return self.at_most(x, SMALL)

    def narrow_factor(self, shape, dtype):
        """Only the product sees it. It is 4-bit codes from wider integers, or a load."""
        is_turned, count = self.chance(0.5), len(self.scopes[-1].values)
        rows, columns = shape[::-1] if is_turned else shape
        if dtype in ("u4", "i4", "e2m1"):
            word, each = self.pick(("u8", 2), ("u8", 2), ("i32", 8))
            codes = self.load((rows, -(-columns // each)), word, (-(2**31), 2**31), frills=0.03)
            text = f"{codes}.bitcast(emmy.{dtype})" + f"[:, :{columns}]" * (columns % each > 0)
            text = f"({text} - 8)" if dtype == "u4" else text
        else:
            text = self.load_from(
                self.array("x", dtype, axes := self.indices((rows, columns), 0)), axes, (rows, columns), dtype, 3, 0
            ).text
        self.scopes[-1].values[count:] = [x for x in self.scopes[-1].values[count:] if x.dtype not in MINIFLOATS]
        return Value(text + ".T" * is_turned, shape, dtype, SMALL)

    def scales(self, x, y):
        depth, dtype = x.shape[1], self.pick("e8m0", "e8m0", "e4m3", "f32")
        group = self.pick(*[size for size in (32, 32, 16, 64) if depth % size == 0 and depth <= 4 * size], depth)
        shapes = {"x_scale": (x.shape[0], depth // group), "y_scale": (depth // group, y.shape[1])}
        names = self.pick([*shapes], [*shapes], ["x_scale"], ["y_scale"])
        loads = {name: self.load(shapes[name], "i8", (1, 2), frills=0) for name in names}
        return "".join(f", {name}=emmy.maximum({it} & 2, 1).to(emmy.{dtype})" for name, it in loads.items())

    def rows_of(self, shape, dtype):
        """A matrix whose rows are gathered, or are those of a box, or both."""
        rows, columns = shape
        lengths = self.factors(rows) if self.chance(0.5) else (rows,)
        axes = [self.span(length) for length in lengths]
        if len(lengths) == 1 or self.chance(0.3):
            number = self.between(0, len(lengths) - 1)
            axes[number : number + 1] = [self.gather((lengths[number],)) for _ in range(self.pick(1, 1, 2))]
        axes.append(self.span(columns))
        array, box = self.array("x", dtype, axes), (*lengths, columns)
        if self.chance(0.2):
            mask = self.condition((*lengths, 1))
            x = self.assign(f"emmy.load({array}, {as_arguments(axes)}, where={mask})", box, dtype, 3)
        else:
            x = self.load_from(array, axes, box, dtype, 3, frills=0.03)
        return x if box == shape else self.assign(f"{x}.reshape({shape})", shape, dtype, x.bound)

    def multiply(self, x, y, dtype):
        self.products_left -= 1
        forms = {"{} @ {}": 10, "emmy.mma({}, {})": 1}
        is_plain = all(isinstance(it, Value) and len(it.shape) == 2 for it in (x, y))
        scales = self.scales(x, y) if is_plain and self.chance(0.3 if self.narrow else 0.03) else ""
        x, y = (f"{it}.to(emmy.{to})" for it, to in zip((x, y), self.narrow or (dtype, dtype), strict=True))
        if scales:
            return f"emmy.mma({x}, {y}{scales})"
        if dtype == "f16" and self.mixes_modes and not self.narrow:
            forms |= {"emmy.mma_hybrid({}, {})": 5, f"emmy.mma_hybrid({{}}, {{}}, {self.pick(16, 32, 48, 128)})": 5}
        return self.weighted(forms).format(x, y)

    def product(self, shape, dtype):
        dtype, depth = self.product_dtype, self.any_size([max(shape)])
        self.products_left -= 1  # so that the operands leave this one its place
        x, y = self.factor((shape[0], depth), dtype), self.factor((depth, shape[1]), dtype)
        self.products_left += 1
        return self.assign(self.multiply(x, y, dtype), shape, "f32", SMALL**2 * depth)


def step_number(axis):
    """A scalar that counts a loop's steps."""
    if axis.size is None:
        return axis
    return Axis(f"({axis.text}.start // {axis.size})", None, -(-axis.extent // axis.size))


def as_arguments(axes):
    """A call cannot hold a bare slice."""
    return ", ".join(
        f"emmy.span({axis.extent - axis.size}, {axis.size})"
        if axis.text[0] in ":123456789" and axis.size
        else axis.text
        for axis in axes
    )


def _along(axis, shape):
    return "" if len(shape) == 1 else f"[{', '.join(':' if n == axis else 'None' for n in range(len(shape)))}]"
