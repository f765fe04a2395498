"""Writes random PyTorch functions: views, broadcasts, mixed dtypes, reductions, products, mutation and empty tensors.

The data are small whole numbers, and every step keeps them so. So each result has one right value, bit for bit.
"""

import math

import torch
from hypothesis import strategies as st

DTYPES = ["float32", "float32", "float16", "bfloat16", "int64", "int32", "bool"]
LENGTHS = [1, 2, 2, 3, 4, 4, 5, 6, 8, 16, 17, 48]
LARGEST, MOST_ELEMENTS = 200, 40_000  # bf16 holds every whole number up to 256


class Writer:
    """It runs each line as it writes it, and drops those that PyTorch refuses or whose values grow too large."""

    def __init__(self, random):
        self.random, self.inputs, self.lines, self.values = random, {}, [], {}
        self.lengths = random.sample(LENGTHS, 3) + [0] * (random.random() < 0.08)
        self.generator = torch.Generator().manual_seed(random.randrange(2**31))

    def pick(self, *choices):
        return self.random.choice(choices)

    def input(self, shape=None, dtype=None, below=None):
        shape = [self.pick(*self.lengths) for _ in range(self.pick(0, 1, 2, 2, 3, 3, 4))] if shape is None else shape
        shape = shape if math.prod(shape) <= MOST_ELEMENTS else shape[:2]
        order = self.random.sample(range(len(shape)), len(shape)) if self.random.random() < 0.3 else range(len(shape))
        low, high = (-3, 4) if below is None else (0, max(below, 1))
        data = torch.randint(low, high, [shape[axis] for axis in order], generator=self.generator)
        data = (data > 0 if dtype == "bool" else data).to(getattr(torch, dtype or self.pick(*DTYPES)))
        name = f"x{len(self.inputs)}"
        self.inputs[name] = data.permute([list(order).index(axis) for axis in range(len(shape))])
        self.values[name] = self.inputs[name].clone()
        return name

    def tensor(self):
        names = list(self.values)
        return self.pick(*names[-3:], *names) if names and self.random.random() < 0.92 else self.input()

    def partner(self, x):
        """Something that broadcasts against x."""
        shape = self.values[x].shape
        alike = [name for name, value in self.values.items() if value.shape == shape[len(shape) - value.ndim :]]
        if alike and self.random.random() < 0.6:
            return self.pick(*alike)
        narrower = [self.pick(length, length, 1) for length in shape][
            self.pick(0, 0, self.random.randint(0, len(shape))) :
        ]
        return self.input(narrower) if self.random.random() < 0.8 else str(self.pick(-2, 1, 2, 3))

    def axis(self, x):
        return self.random.randrange(max(self.values[x].ndim, 1))

    def length(self, x, axis):
        return self.values[x].shape[axis] if self.values[x].ndim else 1

    def subscript(self, x):
        def item(length):
            start, step = self.random.randint(0, length // 2), self.pick(1, 1, 1, 2, 3)
            return self.pick(":", ":", f"{start}::{step}", f":{self.pick(-1, start + 1)}", f"{-start - 1}:", str(start))

        return ", ".join([item(length) for length in self.values[x].shape] or ["..."])

    def view(self, x):
        value, axis = self.values[x], self.axis(x)
        order, last = self.random.sample(range(value.ndim), value.ndim), self.length(x, axis)
        factor = self.pick(*[n for n in range(1, last + 1) if last % n == 0] or [1])
        return self.pick(
            f"{x}[{self.subscript(x)}]", f"{x}[{self.subscript(x)}]", f"{x}.permute({order})", f"{x}.flatten({axis})",
            f"{x}.unflatten({axis}, ({factor}, -1))", f"{x}.reshape({list(value.shape[::-1])})", f"{x}.flip({axis})",
            f"{x}.unsqueeze({axis}).expand({[*value.shape[:axis], self.pick(*self.lengths), *value.shape[axis:]]})",
            f"{x}.chunk(2, {axis})[{self.pick(0, -1)}]", f"{x}.diagonal()", f"{x}.unfold({axis}, 2, {self.pick(1, 2)})",
        )  # fmt: skip

    def arithmetic(self, x):
        y = self.partner(x)
        return self.pick(
            f"{x} + {y}", f"{x} - {y}", f"{x} * {y}", f"{x} {self.pick('<', '>=', '==', '!=')} {y}", f"{x}.abs() - 1",
            f"torch.where({self.partner(x)} > {x}, {x}, {y})", f"{x}.clamp(-1, 2)", f"{x} % 3", f"{x} // 2",
            f"{x}.relu()", f"{x}.to(torch.{self.pick(*DTYPES)})", f"{x}.{self.pick('tril', 'triu')}()",
            f"{x} + {x}.shape[{self.axis(x)}] % 5",
        )  # fmt: skip

    def reduction(self, x):
        axis, keep = self.axis(x), self.pick(True, False)
        axes = self.pick(axis, axis, sorted({axis, self.axis(x)}))
        return self.pick(
            f"{x}.sum({axes}, {keep})", f"{x}.amax({axes}, {keep})", f"{x} - {x}.amin({axes}, True)", f"{x}.sum()",
            f"{x}.argmax({axis}, {keep})", f"({x} > 0).any({axis})", f"{x}.cumsum({axis})", f"{x}.sort(dim={axis})[0]",
        )  # fmt: skip

    def joining(self, x):
        axis, y = self.axis(x), self.partner(x)
        pads = [self.pick(0, 1, 2, -1) for _ in range(self.pick(2, 4))]
        return self.pick(
            f"torch.cat([{x}, {x}.flip({axis}), {y}], {axis})", f"torch.cat({x}.chunk(2, {axis})[::-1], {axis})",
            f"torch.stack([{x}, {y}], {axis})", f"torch.nn.functional.pad({x}, {pads}, value=1)",
            f"{x}.roll(1, {axis})", f"{x}.repeat_interleave(2, {axis})",
            f"{x}.repeat({[self.pick(1, 2) for _ in self.values[x].shape]})",
        )  # fmt: skip

    def indexing(self, x):
        axis, shape = self.axis(x), list(self.values[x].shape)
        rows = self.input([self.pick(*self.lengths)], "int64", below=self.length(x, axis))
        if self.random.random() < 0.6:
            return self.pick(
                f"{x}[{':, ' * axis}{rows}]", f"{x}[{':, ' * axis}-1 - {rows}[:, None]]",
                f"{x}.index_select({axis}, {rows})", f"{x}.index_add({axis}, {rows}, {x}.index_select({axis}, {rows}))",
                f"{x}.index_fill({axis}, {rows}, 1)",
            )  # fmt: skip
        places = self.input(shape, "int64", below=self.length(x, axis))
        return self.pick(f"{x}.gather({axis}, {places})", f"{x}.scatter_add({axis}, {places}, {x})")

    def product(self, x):
        value, columns = self.values[x], self.pick(*self.lengths, 16)
        dtype, k = str(value.dtype).removeprefix("torch."), self.length(x, -1)
        first, second = (self.input([columns, k], dtype) for _ in range(2))
        return self.pick(
            f"{x} @ {first}.T", f"({x} @ {first}.T).clamp(-2, 2) * ({x} @ {second}.T)", f"{x} @ {x}.mT",
            f"{first} @ {x}.mT", f"torch.nn.functional.linear({x}, {first}, {second}[:, 0])",
            f"torch.cat([{x} @ {first}.T, {x} @ {second}[1:].T], -1)",
        )  # fmt: skip

    def mutation(self, x):
        part, y = f"{x}[{self.subscript(x)}]", self.partner(x)
        return self.pick(
            f"{x}.add_({y})",
            f"{x}.clamp_(-1, 2)",
            f"{part}.mul_(2)",
            f"{part}.fill_(1)",
            f"{part}.copy_({part} * 0 - 1)",
        )

    def step(self):
        ways = {self.view: 5, self.arithmetic: 6, self.reduction: 3, self.joining: 2, self.indexing: 2, self.product: 2}
        (way,) = self.random.choices([*ways, self.mutation], [*ways.values(), 2])
        name = f"v{len(self.lines)}"
        line = f"{name} = {way(self.tensor())}"
        try:
            values = run([*self.lines, line], self.inputs)
        except Exception:
            return
        is_small = all(not one.numel() or one.double().abs().max() <= LARGEST for one in values.values())
        result = values[name]
        start = result.untyped_storage().data_ptr()
        sharing = {key: one for key, one in values.items() if one.untyped_storage().data_ptr() == start}
        # torch.compile refuses a write through `unfold` even where a single window leaves nothing to overlap.
        is_unfolded = any(".unfold(" in text and text.split()[0] in sharing for text in self.lines)
        is_defined = way != self.mutation or not (is_unfolded or any(map(has_repeats, sharing.values())))
        if is_small and is_defined and result.numel() <= MOST_ELEMENTS and result.ndim <= 5:
            self.lines, self.values = [*self.lines, line], values


def has_repeats(x):
    """PyTorch leaves open what a write to such a view does."""
    offsets = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride())
    return offsets.unique().numel() < x.numel()


def copies(inputs):
    return {name: tensor.clone() for name, tensor in inputs.items()}


def run(lines, inputs):
    values = copies(inputs)
    exec("\n".join(lines), {"torch": torch}, values)
    return values


def program(random, steps=12):
    """A function's source, and its arguments by name."""
    writer = Writer(random)
    for _ in range(random.randint(2, steps)):
        writer.step()
    made = [name for name in writer.values if name.startswith("v")]
    returned = sorted({*made[-1:], *random.sample(made, len(made) // 2)})
    body = [*writer.lines, f"return [{', '.join(returned)}]"]
    return "\n    ".join([f"def function({', '.join(writer.inputs)}):", *body]), writer.inputs


programs = st.randoms(use_true_random=True).map(program)
