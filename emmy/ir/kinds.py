"""The operations of the tile level, and what they mean. `verify.py` holds programs to this.

Element-wise (`scalar.py`)
    Each operand is a scalar or has the result's shape. Operands share one dtype, but for `select`'s condition.
    `COMPOSED` kinds are replaced by those of `scalar.py` in the first pass.

Values
    const(value)                     a scalar
    dim(array; axis)                 i64, the array's length
    iota()                           i64[n]: 0, 1, ... n - 1

Movement
    broadcast(x)                     from a scalar, or from a tile of the same rank with some lengths 1
    reshape(x)                       row-major; a tile of one element may become a scalar, and back
    transpose(x; axes)               as numpy.transpose
    slice(x; starts, steps)          result[i] = x[starts + i * steps], the same rank; a step may be negative
    concat(*xs; axis)

Reductions
    reduce(x; axis, combine)         drops the axis. `combine` is "add", "max" or "min", in x's own dtype
    all_finite(x)                    a bool scalar

Products
    dot(x, y, acc; accumulate, promote_every, k_range)
        acc + x[:, k] @ y[k, :] over k_range = (begin, end), in order along k. `begin` is a multiple of 16, and the
        last step of 16 is filled up with zeros. x and y are both f16, bf16 or f32. `accumulate` is
          "fp32"    acc is f32. Tensor-core steps for 16-bit operands; one FMA for each k on f32 operands.
          "fp16"    acc is f16. Tensor-core steps that round to f16.
          "hybrid"  acc is f32. Each `promote_every` values of k, counted from `begin`, are summed from zero as for
                    "fp16", and then added to acc in f32, as is a last shorter chunk.
        That is its meaning after the tile passes. The tracer writes only f32 accumulators and the whole k_range, with
        accumulate "fp32" (emmy.mma), "hybrid" (emmy.mma_hybrid) or None (`@`); a None, here and in `promote_every`,
        leaves the choice to the options. `acc += x @ y` is dot(x, y, acc), and a bare product has zeros for acc.

Memory (`access.py`)
    load(access; demand)             `demand` is "tma" for emmy.tma_load, else absent
    store(access)                    which value wins among equal positions of one scatter is not defined
    atomic_add(access)               returns the old values, and zero where an element takes no part
    print(*values; labels)           labels[i] is the text before values[i], and the last label ends the line

Control
    grid(*extents; steps) {starts}   at most one, at the top level, with every store and atomic inside it. It runs
                                     its region in any order for starts = 0, step, ... < extent along each axis
    for(start, stop, step, *initial) {index, *carried -> *carried}       step > 0
    if(condition) {-> *results} {-> *results}
    check(condition; message)        at the top level; tested on the host before each launch
"""

from emmy.ir.core import Op
from emmy.ir.scalar import ELEMENTWISE

COMPOSED = frozenset({"exp", "log", "log2", "tanh", "erf", "sin", "cos", "pow", "ffloordiv", "fmod"})
MOVEMENT = frozenset({"broadcast", "reshape", "transpose", "slice", "concat"})
MEMORY = frozenset({"load", "store", "atomic_add", "stream", "block", "copy"})  # the last three: `scheduled.py`

# The result depends on the operands alone.
PURE = ELEMENTWISE | COMPOSED | MOVEMENT | {"const", "dim", "iota", "reduce", "all_finite", "dot"}
# Needed only if a result is. Everything else, but for `for` and `if`, is run for its effect.
REMOVABLE = PURE | {"load", "stream", "convert", "to_shared", "from_shared", "block"}


def has_effects(op: Op) -> bool:
    return any(inner.kind not in REMOVABLE and inner.kind not in ("for", "if") for inner in op.walk())
