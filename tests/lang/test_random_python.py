"""Random functions, run as kernels and as plain Python. A kernel gives Python's number or an error, never another."""

import random
import re

import numpy as np
import pytest

import emmy

SOUND = [
    "v += {x}",
    "w[...] = ({x} + v * 3) % 1009",
    "t = {x} + 1; v += t * 2",
    "t = w.copy(); w[...] = v % 1009; v[...] = t",
    "s = [{x} + k for k in range(2)]; w += s[1]",
    "bump(v)",
]
DOUBTFUL = [
    "p = {x} + 1",
    "p += 1",
    "p = 2",
    "q = p",
    "p, q = q, p",
    "v += p * 5 + q",
    "w += box[-1] + len(box)",
    "box.append(1)",
    "box[0] += 1",
    "box.pop(); box.append(4)",
    "v = v + 1",
    "break",
    "continue",
    "return v * 7 + w",
]


def block(rng, statements, scalars, depth, in_loop):
    lines = []
    for _ in range(rng.randint(1, 3)):
        x, kind = rng.choice(scalars), rng.randrange(9) if depth < 3 else 9

        def body(scalars=scalars, in_loop=in_loop):
            return [f"  {line}" for line in block(rng, statements, scalars, depth + 1, in_loop)]

        if kind < 2:
            loop = f"emmy.range({x} % 3)" if kind else "range(2)"
            lines += [f"for i{depth} in {loop}:", *body([*scalars, f"i{depth}"], True)]
        elif kind < 4:
            lines += [f"with emmy.when(({x} + v) % 2 == 0):", *body()]
            lines += ["with emmy.otherwise():", *body()] if kind == 3 else []
        elif kind == 4:
            lines += [f"if len(scalars) {rng.choice('<>')} 1:", *body(), "else:", *body()]
        else:
            usable = [line for line in statements if in_loop or line not in ("break", "continue")]
            lines.append(rng.choice(usable).format(x=x))
    return lines


def random_source(seed, statements):
    rng = random.Random(seed)
    lines = ["v, w, p, q, box = emmy.var(1), emmy.var(2), 3, 4, [5]", "m, n = scalars"]
    lines += [*block(rng, statements, ["m", "n"], 0, False), "return v * 7 + w"]
    return "def function(*scalars):\n" + "".join(f"  {line}\n" for line in lines)


def bump(variable):
    variable += 1


def define(source):
    namespace = {"emmy": emmy, "np": np, "bump": bump}
    exec(source, namespace)
    return namespace["function"]


def as_plain_python(source):
    source = re.sub(r"with emmy\.when\((.*)\):", r"if \1:", source).replace("with emmy.otherwise():", "else:")
    return source.replace("emmy.range", "range").replace("emmy.var", "np.array")


def agrees_with_python(source):
    @emmy.kernel
    def run(inputs, out, *, function):
        for row in emmy.grid(out.shape[0]):
            out[row] = function(inputs[row, 0], inputs[row, 1])

    inputs, out = np.indices((3, 3)).reshape(2, -1).T, np.zeros(9, np.int64)
    run(inputs, out, function=define(source))
    plain = define(as_plain_python(source))
    return out.tolist() == [plain(m, n) for m, n in inputs.tolist()]


@pytest.mark.parametrize("seed", range(8))
def test_sound_code_is_right(device, seed):
    source = random_source(seed, SOUND)
    assert agrees_with_python(source), source


def test_doubtful_code_is_right_or_refused():
    refusals = 0
    for seed in range(300):
        source = random_source(seed, SOUND * 3 + DOUBTFUL)
        try:
            with emmy.options(device="cpu"):
                assert agrees_with_python(source), source
        except emmy.EmmyError:
            refusals += 1
    assert 50 < refusals < 250
