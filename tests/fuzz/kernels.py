"""Writes a random legal kernel, with its arguments and options."""

import contextlib
import math
from typing import NamedTuple

from fuzz.drafts import Axis, Value
from fuzz.expressions import SMALL, Expressions, as_arguments, step_number
from fuzz.reference_tiles import FLOATS

SCHEDULES = ("sm_90a", "sm_120", "sm_89")
_DEEPEST = 5  # scopes, the function's and the grid's among them
_VARIABLE_BOUND = 20_000
_WARPS = (4, 8, 1, 2, 3, 6, 12, 16, 20, 24, 32)


class _Style(NamedTuple):
    rows: tuple
    columns: tuple
    depths: tuple
    largest: int  # elements in any tile but the grid's own


_ODD = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 31, 33, 40)
_TINY = _Style(_ODD, _ODD, _ODD, 2048)
_LONG_ROWS = _Style((1, 1, 2, 3, 4), (128, 256, 777, 1000, 1024, 2048), (1, 2, 32, 96, 512), 8192)
_MIDDLING = _Style((16, 32, 48, 64, 20, 100), (8, 16, 32, 64, 24, 72, 50), (16, 32, 64, 48, 8, 24), 4096)
_WARPGROUP = _Style((64, 64, 64, 128), (16, 32, 32, 64, 64, 128, 8, 24, 40, 96), (16, 32, 32, 64, 64, 48, 128), 8192)
_SHORT = _Style((8, 16, 24, 40, 48, 80, 96), (64, 64, 128), (16, 32, 64, 64), 8192)  # products that are swapped
_LARGE = _Style((128, 128, 64, 192, 256), (128, 256, 192, 64, 136), (32, 64, 64, 16), 16384)
_HUGE = _Style((192, 192, 256, 320, 384, 128), (208, 256, 144, 128, 200, 320), (16, 32, 64), 16384)  # fills an SM


def write_kernel(random, targets=SCHEDULES, repeats=1):
    """`random` is a random.Random, or Hypothesis's stand-in for one. `repeats` lengthens the grid's first axis."""
    return _Writer(random, targets, repeats).write()


class _Writer(Expressions):
    def __init__(self, random, targets, repeats):
        super().__init__(random)
        self.repeats = repeats
        self.style = self.weighted(
            {_TINY: 7, _LONG_ROWS: 2, _MIDDLING: 4, _WARPGROUP: 7, _SHORT: 3, _LARGE: 1, _HUGE: 1}
        )
        self.is_large = self.style in (_LARGE, _HUGE)
        self.rows = self.pick(*self.style.rows)
        most = 192 * 256 if self.style is _HUGE else 128 * 256
        self.columns = self.pick(*(size for size in self.style.columns if size * self.rows <= most))
        self.depth = self.pick(*self.style.depths)
        self.sizes = [self.rows, self.columns, self.depth, self.pick(*self.style.depths, *_ODD[:4])]
        self.largest = self.style.largest
        self.fuel = self.pick(2, 4, 8, 16)
        # A kernel of tidy arrays and little but products is the one that gets the deepest pipelines.
        self.is_lean = self.style not in (_TINY, _LONG_ROWS) and self.chance(0.5)
        if self.is_lean:
            self.tidiness, self.fuel = 1, self.pick(0, 0, 12)
        self.products_left = self.pick(0, 0, 1, 2, 3) if self.style is _TINY else self.pick(1, 2, 3)
        if self.style is _LONG_ROWS:
            self.products_left, self.fuel = 0, 16
        self.grid = []
        self.options = self.choose_options(targets)
        if "split" in self.options or self.style is _SHORT:  # few kernels with more are shared, or swapped
            self.products_left = min(self.products_left, self.pick(1, 1, 1, 3))
        self.has_tma = self.options["target"] in ("sm_90a", "sm_120")

    def choose_options(self, targets):
        hopper = (
            4 if self.style in (_WARPGROUP, _SHORT) or self.is_large else 1
        )  # it has the most paths for these tiles
        options = {"target": self.weighted({name: hopper if name == "sm_90a" else 1 for name in targets})}
        if self.products_left and self.chance(0.15 if options["target"] == "sm_90a" else 0.4):
            options["accumulate"] = self.pick("hybrid", "hybrid", "hybrid", "fp16", "auto")
            options["promote_every"] = self.pick(64, 16, 32, 48, 128, 256)
        if self.chance(0.2):
            options["transport"] = self.pick("cp_async", "tma" if options["target"] in ("sm_90a", "sm_120") else "auto")
        if self.chance(0.5 if self.style is _HUGE else 0.25):
            fewest = max(self.largest, self.rows * self.columns) / 4096
            options["warps"] = self.pick(*(count for count in _WARPS if count >= fewest))
        if self.products_left and self.product_dtype == "f32" and self.chance(0.7):
            options["f32_products"] = "tf32"
        if self.chance(0.3):
            options["stages"] = self.between(1, 5 if not self.is_large else 3)
        if self.chance(0.03 if options["target"] == "sm_89" else 0.25):
            options["split"] = self.pick(2, "stream_k", 3, 4, 5, 8)
        return options

    def write(self):
        if self.chance(0.15):  # what comes before the grid is for its tiles to use
            self.tile(self.pick(self.any_shape(), (self.depth, self.columns)), self.product_dtype)
        elif self.products_left > 1 and not self.is_large and self.chance(0.05):
            self.sum_before_grid()
        sizes = self.pick([self.rows, self.columns], [self.rows, self.columns], [self.rows], [None])
        sizes = [None] * self.chance(0.15) + sizes
        most = 2 if self.is_large or len(sizes) > 2 or self.chance(0.5) else 3
        counts = [self.between(1, most) for _ in sizes]
        if not self.is_large and self.chance(0.05):  # enough for the order of tiles to turn a corner
            counts = [*[1] * (len(sizes) - 2), self.between(9, 19), 2][: len(sizes)]
        counts[0] *= self.repeats
        self.grid = [self.loop_axis("g", size, count) for size, count in zip(sizes, counts, strict=True)]
        if self.options["target"] == "sm_90a" and self.chance(0.6 if self.is_lean else 0.1):
            self.options["cluster"] = self.pick(2, 2, 4, 3, *([(2, 1), (1, 2), (2, 2)] if len(sizes) > 1 else []))
            if "split" in self.options:  # a cluster has eight blocks at most
                self.options["split"] = 2
        names = ", ".join(axis.text for axis in self.grid)
        extents = ", ".join(str(axis.extent) if self.chance(0.15) else axis.length for axis in self.grid)
        grid = f"({extents}), tile={tuple(sizes)}" if len(sizes) > 1 else f"{extents}, tile={sizes[0]}"
        with self.block(f"for {names} in emmy.grid({grid}):", *self.grid):
            self.statement()
            while self.fuel > 0 or self.products_left > 0:
                self.statement()
            for variable in self.scopes[-1].variables:
                self.store(variable)
            if not self.counts["out"]:
                self.store()
        return self.case(self.options)

    def sum_before_grid(self):
        acc = self.variable(f"emmy.zeros({(self.depth, self.columns)})", (self.depth, self.columns), "f32", "acc")
        with self.steps(self.depth):
            self.accumulate(acc, self.depth)
        self.at_most(self.cast(acc, self.product_dtype), SMALL)

    def loop_axis(self, prefix, size, steps):
        extent = steps
        if size is not None:
            granule = 1 if self.chance(0.4) else 8
            extent = size * steps - self.pick(0, self.between(0, (size - 1) // granule) * granule)
        return Axis(self.name(prefix), size, extent, self.argument("n", extent))

    def statement(self):
        self.fuel -= 1
        may_nest = len(self.scopes) < _DEEPEST
        ways = {self.store: 3, self.update: 5, self.atomic: 1, self.reload: 1}
        ways |= {self.loop: 3 * may_nest, self.branch: 2 * may_nest}
        ways[self.fold] = may_nest
        if "split" in self.options and len(self.scopes) == 2 and self.chance(0.85):  # most other loops forbid it
            ways = {self.matmul: 1} if self.products_left > 0 else {self.fold: 4, self.store: 1, self.atomic: 1}
            return self.weighted(ways)()
        if self.products_left > 0:
            urge = 1 if self.style is _TINY and self.fuel > 0 else 3
            ways |= {self.matmul: 6 * urge, self.chain: 2 * urge, self.batch: urge * (not self.is_large)}
            ways |= (
                {self.attention: 2 * urge, self.recurrence: 3 * urge, self.fork: urge} if self.products_left > 1 else {}
            )
        return self.weighted(ways)()

    def body(self):
        self.statement()
        while self.fuel > 0 and self.chance(0.4):
            self.statement()

    def shape(self):
        return (self.rows, self.columns) if self.chance(0.3) else self.any_shape()

    def variable(self, text, shape, dtype, prefix="v"):
        variable = Value(self.name(prefix), shape, dtype, _VARIABLE_BOUND)
        self.line(f"{variable} = {text}")
        return variable

    def new_variable(self):
        shape, dtype = self.shape(), self.any_dtype()
        text = f"emmy.zeros({shape}, emmy.{dtype})" if self.chance(0.5) else f"emmy.var({self.tile(shape, dtype)})"
        variable = self.variable(text, shape, dtype)._replace(bound=math.inf)
        self.scopes[-1].variables.append(variable)
        self.scopes[-1].values.append(variable)
        return variable

    def update(self):
        variable = self.pick(*self.visible("variables") or [self.new_variable()])
        if variable.dtype == "f32" and len(variable.shape) == 2 and self.products_left > 0:
            self.line(f"{variable}[...] = {self.at_most(variable, 1000)}")
            self.accumulate(variable, self.any_size([max(variable.shape)]))
        elif variable.shape and self.chance(0.3):
            self.write_part(variable)
        elif self.chance(0.5):
            self.line(f"{variable} {self.pick('+=', '-=')} {self.operand(variable.shape, variable.dtype)}")
        else:
            self.line(f"{variable}[...] = {self.derive(variable, keeps_shape=True)}")

    def write_part(self, variable):
        items, shape = [], ()
        for length in variable.shape[: self.between(1, len(variable.shape))]:
            start = self.between(0, length - 1)
            way = self.pick("slice", "slice", "whole", "run time", "run time", "constant")
            if way in ("run time", "constant"):
                items.append(self.scalar(-1, length) if way == "run time" else str(start - self.pick(0, length)))
                continue
            stop, step = self.between(start + 1, length), self.pick(1, 1, 1, 2, 3, -1, -2)
            cut = slice(None) if way == "whole" else slice(start, stop if step > 0 else None, step)
            items.append(":".join("" if it is None else str(it) for it in (cut.start, cut.stop, cut.step)))
            shape += (len(range(length)[cut]),)
        part = self.operand((*shape, *variable.shape[len(items) :]), variable.dtype)
        self.line(f"{variable}[{', '.join(items)}] = {part}")

    @contextlib.contextmanager
    def steps(self, size):
        """A loop, over spans of `size` or over scalars."""
        if self.chance(0.06):
            with self.countdown(size):
                yield
            return
        most = self.pick(3, 6, 6 if size or self.style is not _TINY else 20)  # loads run up to eight steps ahead
        axis = self.loop_axis("k", size, self.between(1, most if len(self.scopes) == 2 else 2))
        way = self.weighted({"length": 6, "constant": 1, "run time": 2, "start": 2, "causal": bool(self.grid)})
        bounds = str(axis.extent) if way == "constant" else self.bounded(axis.length)
        if way == "run time":
            bounds = self.bound(self.pick(0, axis.extent // 2), axis.extent)
        elif way == "start":
            step = 8 if size and not self.is_untidy() else 1
            start = self.bound(self.pick(0, -1), 1)
            bounds = f"{start} * {step}, {self.pick(bounds, self.bound(1, axis.extent))}"
        elif way == "causal" and self.grid[-1].size:
            bounds = f"emmy.minimum({self.grid[-1].text}.stop, {bounds})"
        elif way == "causal" and size is None:
            bounds = self.pick(f"{bounds} - 1, -1, -1", f"0, {bounds}, 2", f"0, {bounds}, {self.argument('s', 2)}")
        header = f"for {axis.text} in emmy.{f'tiles({bounds}, {size})' if size else f'range({bounds})'}:"
        if not (size and self.chance(0.12)):
            with self.block(header, axis):
                yield
            return
        # An address that the loop carries cannot be worked out some steps ahead.
        offset, moving = self.variable("emmy.var(0)", (), "i64", "offset"), self.name("k")
        with self.block(header, Axis(moving, size, axis.extent)):
            self.line(f"{moving} = emmy.span({offset}, {size})")
            self.line(f"{offset} += {self.pick(size, size, 8)}")
            yield

    def bound(self, low, high):
        return self.bounded(self.scalar(low, high, may_be_extreme=False))

    def bounded(self, text):
        """A loop that may end at any 64-bit number is not split."""
        is_clipped = "split" in self.options and self.chance(0.9)
        return f"emmy.minimum(emmy.maximum({text}, -9), 99999)" if is_clipped else text

    def loop(self):
        if not self.visible("variables") or self.chance(0.4):
            self.new_variable()
        with self.steps(self.pick(None, self.any_size())):
            self.body()
            self.end_block()

    @contextlib.contextmanager
    def countdown(self, size):
        """A `while_` loop, whose condition is a scalar's or a whole tile's."""
        shape = self.pick((), (self.any_size(),))
        left = self.variable(f"emmy.var({self.tile(shape, 'i32')} % 4)", shape, "i32", "left")
        step, span = Axis(self.name("k"), None, 3), Axis(self.name("k"), size, 3 * (size or 1))
        condition = f"({left} > 0).any()" if shape else f"{left} > 0"
        with self.block(f"for {step.text} in emmy.while_(lambda: {condition}):", span if size else step):
            if size:
                self.line(f"{span.text} = emmy.span({step.text} * {size}, {size})")
            self.line(f"{left} -= 1")
            yield

    def fold(self):
        """Loops whose steps a cluster can share: sums, extremes, and sums that decay as a maximum rises."""
        size, width = self.pick(None, self.any_size(), self.any_size()), self.pick(0, 1, 1)
        shape = tuple(self.any_size([size or 1]) for _ in range(width)) if size else self.any_shape()
        kinds = [self.pick("+=", "+=", "-=", "maximum", "minimum") for _ in range(self.between(1, 3))]
        dtypes = [self.pick("f32", "f32", "i32", self.any_dtype()) for _ in kinds]
        starts = [self.pick(f"emmy.zeros({shape}, emmy.{it})", f"emmy.var({self.tile(shape, it)})") for it in dtypes]
        folds = [
            self.variable(start, shape, it)._replace(bound=math.inf) for start, it in zip(starts, dtypes, strict=True)
        ]
        decays = self.chance(0.3)
        if decays:
            top = self.variable(f"emmy.full({shape}, {self.pick(-4, 0)}, emmy.f32)", shape, "f32", "top")
            total = self.variable(f"emmy.full({shape}, {self.pick(0, 3)}, emmy.f32)", shape, "f32", "total")

        def term(dtype, how):
            if size is None:
                return self.at_most(self.tile(shape, dtype), SMALL)
            x = self.at_most(self.tile((*shape, size), dtype), SMALL)
            return self.assign(f"{x}.{how}(-1).to(emmy.{dtype})", shape, dtype, 2**64)

        with self.steps(size):
            for kind, variable in zip(kinds, folds, strict=True):
                with self.steps(None) if self.chance(0.1) else contextlib.nullcontext():
                    x = term(variable.dtype, "sum" if "=" in kind else kind[:3])
                    self.line(
                        f"{variable} {kind} {x}" if "=" in kind else f"{variable}[...] = emmy.{kind}({variable}, {x})"
                    )
            if decays:
                new = self.assign(f"emmy.maximum({top}, {term('f32', 'max')})", shape, "f32", SMALL)
                weight = f"emmy.exp2({term('f32', 'min')} - {new})"
                self.line(f"{total}[...] = {total} * emmy.exp2({top} - {new}) + {weight}")
                self.line(f"{top}[...] = {new}")
            elif self.chance(0.4):
                self.pick(self.store_step, self.store_step, self.atomic)()
        folds += [top, total._replace(bound=math.inf)] if decays else []
        self.scopes[-1].values += folds
        for variable in folds:
            if self.chance(0.3):  # a second pass, as a norm makes
                with self.steps(size):
                    x = variable._replace(text=f"{variable}[{':, ' * len(shape)}None]") if size else variable
                    self.store_step(x._replace(shape=(*shape, size) if size else shape))
            else:
                self.deliver(variable)

    def store_step(self, base=None):
        """Each step of the loop has its own part of the array."""
        step = self.scopes[-1].axes[-1]
        shape = base.shape if base else tuple(filter(None, (self.any_size([step.size or 1]), step.size)))
        x = self.tile(shape, base.dtype if base else self.any_dtype())
        own = [self.span(size, may_reuse=False) for size in (shape[:-1] if step.size else shape)]
        axes = [*map(step_number, self.grid), *own, step]
        index = ", ".join(axis.text for axis in axes)
        self.line(f"{self.array('out', x.dtype, axes, is_written=True)}[{index}] = {x}{f' - {base}' * bool(base)}")

    def branch(self):
        if not self.visible("variables") or self.chance(0.3):
            self.new_variable()
        for header in [f"with emmy.when({self.condition(())}):"] + ["with emmy.otherwise():"] * self.chance(0.5):
            with self.block(header):
                self.body()
                self.end_block()

    def end_block(self):
        for variable in self.scopes[-1].variables:
            self.deliver(variable)

    def derive(self, x, keeps_shape=False):
        self.fuel -= 1 + math.prod(x.shape) // 4096
        way = self.weighted({"arithmetic": 4, "choice": 1, "centre": 2, "reduce": 2, "transpose": 1, "reshape": 1})
        if way == "choice":
            return self.choice(x.shape, x.dtype, x)
        if way == "centre" and x.shape:
            y = self.cast(self.reduce(x, self.between(0, len(x.shape) - 1), keepdims=True), x.dtype)
            return self.assign(f"{x} - {y}", x.shape, x.dtype, 2**32 if x.dtype[0] == "u" else x.bound + y.bound)
        if way == "transpose" and (not keeps_shape or x.shape == x.shape[::-1]):
            return self.assign(f"{x}.T", x.shape[::-1], x.dtype, x.bound)
        if way == "reduce" and x.shape and not keeps_shape:
            return self.reduce(x, self.pick(*range(len(x.shape)), None), keepdims=self.chance(0.3))
        if way == "reshape" and not keeps_shape:
            shape = self.factors(math.prod(x.shape))
            return self.assign(f"{x}.reshape({shape})", shape, x.dtype, x.bound)
        return self.arithmetic(x.shape, x.dtype, x)

    def deliver(self, x):
        """Lets a tile show in the results."""
        while self.fuel > 0 and self.chance(0.35):
            x = self.derive(x)
        outer = [each for scope in self.scopes[:-1] for each in scope.variables if each.shape == x.shape]
        if outer and self.chance(0.7):
            variable = self.pick(*outer)
            self.line(f"{variable}[...] = {variable} + {self.cast(x, variable.dtype)}")
        else:
            self.weighted({self.store: 8, self.atomic: 1, self.reload: "split" not in self.options})(x)

    def accumulate(self, acc, depth, scale=""):
        dtype = self.product_dtype if self.chance(0.9) else self.pick("f16", "bf16")
        self.products_left -= 1
        x, y = self.factor((acc.shape[0], depth), dtype), self.factor((depth, acc.shape[1]), dtype)
        self.products_left += 1
        x, y = (f"({x} * {scale})", f"({y} * {scale})") if scale else (x, y)
        self.line(f"{acc} += {self.multiply(x, y, dtype)}")

    def matmul(self):
        shape = (self.rows, self.columns)
        count = self.between(1, self.products_left)
        copies = self.between(1, count) if math.prod(shape) <= 128 * 64 or self.chance(0.2) else 1
        sums = [self.variable(f"emmy.zeros({shape})", shape, "f32", "acc") for _ in range(copies)]
        # These sums overflow f16, so that hybrid products have to be redone.
        scale = "64" if self.options.get("accumulate") == "hybrid" and self.chance(0.3) else ""
        if not scale and self.chance(0.1):
            self.line(f"{sums[0]}[...] = {self.at_most(self.operand(shape, 'f32'), 100)}")
        if self.chance(0.15):  # an operand that stays for the whole loop
            self.load(self.pick((self.rows, self.depth), (self.depth, self.columns)), self.product_dtype, frills=0)
        with contextlib.ExitStack() as nest:
            if self.chance(0.15) and len(self.scopes) < _DEEPEST:
                nest.enter_context(self.steps(None))
            if self.chance(0.9):
                nest.enter_context(self.steps(self.depth))
            for number in range(count):
                with (
                    self.block(f"with emmy.when({self.condition(())}):")
                    if self.chance(0.1)
                    else contextlib.nullcontext()
                ):
                    self.accumulate(sums[number % copies], self.depth, scale)
            if self.chance(0.15):
                self.deliver(self.pick(*self.scopes[-1].values, *sums)._replace(bound=math.inf))
            elif self.chance(0.1):
                self.line(f"{sums[0]}[...], {sums[-1]}[...] = -{sums[-1]}, {sums[0]}.copy()")
        for acc in sums:
            self.deliver(self.assign(f"{acc} / 4096", shape, "f32", _VARIABLE_BOUND) if scale else acc)

    def batch(self):
        """A product of 3-D tiles. One operand may serve the whole batch."""
        dtype, count, rows, depth = self.product_dtype, self.pick(1, 2, 2, 3), min(self.rows, 64), min(self.depth, 32)
        shape = (count, rows, min(self.columns, 64))
        acc = self.variable(f"emmy.zeros({shape})", shape, "f32", "acc")
        batches = self.shuffled([(count,), self.pick((count,), (count,), (1,), ())])
        self.products_left -= 1
        with self.steps(depth) if self.chance(0.7) else contextlib.nullcontext():
            x, y = (
                self.at_most(self.pick(self.load, self.load, self.tile)((*batch, *matrix), dtype), SMALL)
                for batch, matrix in zip(batches, [(rows, depth), (depth, shape[2])], strict=True)
            )
            self.line(self.pick(f"{acc} += {x} @ {y}", f"{acc} += {x} @ {y}", f"{acc} -= {x} @ {y}"))
        self.deliver(acc)

    def fork(self):
        """Products sum into copies of earlier sums, which are read too."""
        shape = (self.rows, self.any_size([self.rows]))
        with self.steps(self.depth) if self.chance(0.5) else contextlib.nullcontext():
            sums = [self.product(shape, "f32")]
            while self.products_left > 0:
                sums.append(self.variable(f"emmy.var({self.pick(*sums)})", shape, "f32", "acc"))
                self.accumulate(sums[-1], self.depth)
            read = [str(x) for x in sums[:-1] if self.chance(0.7)] + [str(sums[-1])]
            self.deliver(self.assign(f"{' - '.join(read)} + 1", shape, "f32", _VARIABLE_BOUND))

    def chain(self):
        """Each product's result is an operand of the next."""
        dtype = self.product_dtype
        x = self.product((self.rows, self.any_size([self.rows])), "f32")
        while self.products_left > 0 and self.chance(0.8):
            x = self.at_most(self.derive(x, keeps_shape=True) if self.chance(0.5) else x, SMALL)
            x = self.assign(f"{x}.T", x.shape[::-1], x.dtype, x.bound) if self.chance(0.2) else x
            (rows, columns), size = x.shape, self.any_size([max(x.shape)])
            if self.chance(0.75):
                pair, shape = (self.cast(x, dtype), self.factor((columns, size), dtype)), (rows, size)
            else:
                pair, shape = (self.factor((size, rows), dtype), self.cast(x, dtype)), (size, columns)
            x = self.assign(self.multiply(*pair, dtype), shape, "f32", SMALL**2 * max(x.shape))
        self.deliver(x)

    def recurrence(self):
        """Each step makes products, works on their sum, and multiplies that into an accumulator."""
        dtype, rows, inner, width = (
            self.product_dtype,
            self.rows,
            self.any_size([self.rows]),
            self.any_size([self.rows]),
        )
        acc = self.variable(f"emmy.zeros(({rows}, {width}))", (rows, width), "f32", "acc")
        count, self.products_left = self.products_left - 1, 0
        left = self.factor((rows, self.depth), dtype) if self.chance(0.5) else None
        with self.steps(inner):
            terms = []
            for _ in range(count):
                left = left if left and self.chance(0.7) else self.factor((rows, self.depth), dtype)
                right = self.factor((self.depth, inner), dtype)
                terms.append(self.assign(self.multiply(left, right, dtype), (rows, inner), "f32", 16 * self.depth))
            x = terms[0] if count == 1 else self.assign(" - ".join(map(str, terms)), (rows, inner), "f32", math.inf)
            if self.chance(0.4):
                x = self.assign(f"emmy.where({self.window(x.shape)}, {x}, 1)", x.shape, x.dtype, x.bound)
            x = self.at_most(self.derive(x, keeps_shape=True) if self.chance(0.3) else x, SMALL)
            if self.chance(0.15):
                self.store(x)
            if self.chance(0.3):
                self.line(f"{acc} -= {self.at_most(self.operand(acc.shape, 'f32'), SMALL)}")
            self.line(f"{acc} += {self.multiply(self.cast(x, dtype), self.factor((inner, width), dtype), dtype)}")
        self.products_left = 0
        self.deliver(acc)

    def attention(self):
        """An online softmax whose weights are powers of two."""
        dtype, rows, keys, width = self.product_dtype, self.rows, self.any_size([self.rows]), self.any_size([self.rows])
        self.products_left -= 2
        queries = self.factor((rows, self.depth), dtype)
        top = self.variable(f"emmy.full(({rows}, 1), -1000, emmy.f32)", (rows, 1), "f32", "top")
        total = self.variable(f"emmy.zeros(({rows}, 1))", (rows, 1), "f32", "total")
        acc = self.variable(f"emmy.zeros(({rows}, {width}))", (rows, width), "f32", "acc")
        with self.steps(keys):
            scores = self.multiply(queries, self.factor((self.depth, keys), dtype), dtype)
            if self.chance(0.5):
                scores = f"emmy.where({self.window((rows, keys))}, {scores}, -np.inf)"
            scores = self.assign(scores, (rows, keys), "f32", math.inf)
            new = self.assign(f"emmy.maximum({top}, {scores}.max(1, keepdims=True))", (rows, 1), "f32", math.inf)
            weights = self.assign(f"emmy.exp2(emmy.maximum({scores} - {new}, -2))", (rows, keys), "f32", math.inf)
            decay = self.assign(f"emmy.exp2(emmy.maximum({top} - {new}, -1))", (rows, 1), "f32", math.inf)
            self.line(f"{total}[...] = {total} * {decay} + {weights}.sum(1, keepdims=True)")
            self.line(f"{top}[...] = {new}")
            self.line(f"{acc} *= {decay}")
            values = self.factor((keys, width), dtype)
            self.line(f"{acc} += {self.multiply(self.cast(weights, dtype), values, dtype)}")
        self.products_left += 2
        if self.chance(0.3):
            self.store(top._replace(bound=math.inf))
        self.store(self.assign(f"{acc} / {total}", (rows, width), "f32", math.inf))

    def own_indices(self, shape):
        """Indices that no other tile of the grid reaches: each of the grid's axes appears in one of them."""
        axes, unused = [], list(self.grid)
        for size in shape:
            own = next((axis for axis in unused if axis.size == size), None)
            if own and self.chance(0.95):
                unused.remove(own)
            axes.append(own if own and own not in unused else self.span(size))
        if self.chance(0.5):
            unused += [axis for axis in self.visible("axes")[len(self.grid) :] if axis not in axes][-1:]
        free = [number for number, axis in enumerate(axes) if axis not in self.grid]
        if free and not unused and self.chance(0.3):
            axes[free[0]] = self.scatter(shape[free[0]])
        elif free and free[0] == 0 and self.chance(0.2):
            axes[0] = self.scatter(shape[0])
        return [*map(step_number, unused), *axes]

    def scatter(self, size):
        extent = size + self.between(0, 3)
        step = self.pick(*(n for n in (1, 3, 5, 7, 11) if math.gcd(n, extent) == 1))
        index = f"(emmy.arange({size}) * {step} + {self.scalar(0, 3)}) % {extent}{self.pick('', ' - 1')}"
        return Axis(index, size, extent, is_span=False)

    def output(self, x):
        x = x or self.tile(self.shape(), self.any_dtype())
        if self.chance(0.4):
            x = self.cast(x, self.pick("f16", "bf16", "f32") if x.dtype in FLOATS else self.any_dtype())
        axes = self.own_indices(x.shape)
        return x, self.array("out", x.dtype, axes, is_written=True), axes

    def store(self, x=None):
        x, array, axes = self.output(x)
        if mask := self.mask(x.shape, 0.1):
            self.line(f"emmy.store({array}, {as_arguments(axes)}, value={x}{mask})")
        else:
            sign = "+=" if self.chance(0.02 if "split" in self.options else 0.12) else "="
            self.line(f"{array}[{', '.join(axis.text for axis in axes)}] {sign} {x}")
        return x, array, axes

    def reload(self, x=None):
        """Loads what this tile of the grid has stored, often into other threads, and may then overwrite it."""
        x, array, stored = self.store(x)
        owners = self.grid + [step_number(axis) for axis in self.grid]
        axes = [
            self.span(axis.size, may_reuse=False) if axis.size and axis.is_span and axis not in owners else axis
            for axis in stored
        ]
        axes = [old if new.text == ":" else new for old, new in zip(stored, axes, strict=True)]
        source = self.argument("alias", array) if self.chance(0.25) else array
        y = self.load_from(source, axes, x.shape, x.dtype, max(x.bound, 2**32 * (x.dtype[0] == "u")) + 3, frills=0.1)
        if self.chance(0.5):
            self.line(f"emmy.store({array}, {as_arguments(stored)}, value={self.derive(y, keeps_shape=True)})")
        else:
            self.store(self.derive(y))
        self.scopes[-1].values.append(y)

    def atomic(self, x=None):
        x = x or self.tile(self.shape(), self.any_dtype())
        x = self.cast(x, "i32") if x.dtype == "bool" else x
        if self.chance(0.5):  # no position repeats, so the old values are defined
            x, array, axes = self.output(x)
            name, keywords = self.pick(*_commuting(x.dtype), "exchange", "cas"), self.mask(x.shape, 0.3)
            if name == "cas":  # it compares bits, and the reference does not keep the sign of a zero
                keywords += f", expected={self.pick(1, -2) if x.dtype in FLOATS else self.operand(x.shape, x.dtype)}"
            call = f"emmy.atomic_{name}({array}, {as_arguments(axes)}, value={x}{keywords})"
            old = self.assign(call, x.shape, x.dtype, math.inf)
            if self.chance(0.6):
                self.store(old)
            return
        x = self.cast(self.at_most(x, SMALL), "f32") if x.dtype in FLOATS else x
        name, axes = self.pick(*_commuting(x.dtype)), self.indices(x.shape, gathers=0.4)
        array = self.array("out", x.dtype, axes, is_written=True)
        self.line(f"emmy.atomic_{name}({array}, {as_arguments(axes)}, value={x}{self.mask(x.shape, 0.3)})")


def _commuting(dtype):
    """The atomics whose order does not show in the array."""
    return "add", "add", "add", "max", "min", *(() if dtype in FLOATS else ("and", "or", "xor"))
