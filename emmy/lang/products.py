"""Matrix products. A batch of them is one product for each matrix."""

from emmy.hardware.products import CHUNK_MULTIPLE
from emmy.ir.core import Value
from emmy.ir.ops import Accumulation, Concat, Dot
from emmy.ir.types import TileType, f16, f32
from emmy.lang.movement import common_shape, concatenate, constant_int, reshape, subscript
from emmy.lang.promotion import Operand, convert, dtype_of, float_dtype, shape_of
from emmy.lang.tracer import current, error


def product(x: Operand, y: Operand, accumulate: Accumulation | None = None, promote_every: int | None = None) -> Value:
    left, right = shape_of(x), shape_of(y)
    if not {len(left), len(right)} <= {2, 3}:
        raise error(
            f"a product needs 2-D tiles, or 3-D ones for a batch, not shapes {left} and {right}: "
            "make a vector 2-D with [None, :] or [:, None], and merge batch axes with .reshape"
        )
    if left[-1] != right[-2]:
        raise error(f"shapes {left} and {right} cannot be multiplied: {left[-1]} is not {right[-2]}. Is a .T missing?")
    dtypes = dtype_of(x), dtype_of(y)
    if dtypes[0] is not dtypes[1]:
        raise error(f"a product needs tiles of one dtype, not {dtypes[0]} and {dtypes[1]}: convert one with .to(dtype)")
    if accumulate == "hybrid" and dtypes[0] is not f16:
        raise error(f"emmy.mma_hybrid needs f16 tiles, not {dtypes[0]}: write `x @ y`, or convert with .to(emmy.f16)")
    if promote_every is not None:
        promote_every = constant_int(promote_every, "promote_every")
        if promote_every < 1 or promote_every % CHUNK_MULTIPLE:
            raise error(
                f"promote_every must be a positive multiple of {CHUNK_MULTIPLE}, such as 64, not {promote_every}"
            )
    tracer, shape, batch = current(), (left[-2], right[-1]), common_shape(left[:-2], right[:-2])
    factors = [convert(factor, f16 if dtypes[0].format else float_dtype(x)) for factor in (x, y)]

    def one(number: int) -> Value:
        dot = Dot(accumulate=accumulate, promote_every=promote_every, k_range=(0, left[-1]))
        matrices = [_matrix(factor, number) for factor in factors]
        return tracer.value(dot, [*matrices, tracer.splat(0, f32, shape)], TileType(f32, shape))

    return _stacked([one(number) for number in range(*batch)]) if batch else one(0)


def accumulate_product(acc: Value, bare: Value) -> Value:
    """The product `bare` again, but summed straight into `acc`."""
    if dot := bare.made_by(Dot):
        return current().value(dot.unbound(), [*dot.factors, acc], acc.type)
    stack = bare.made_by(Concat)
    layers = [layer.op for layer in (stack.operands if stack else [bare]) if layer.op]
    return _stacked([accumulate_product(_matrix(acc, n), layer.operands[0]) for n, layer in enumerate(layers)])


def _matrix(x: Value, number: int) -> Value:
    return x if len(x.shape) == 2 else subscript(x, (number % x.shape[0],))


def _stacked(matrices: list[Value]) -> Value:
    return concatenate([reshape(matrix, (1, *matrix.shape)) for matrix in matrices], 0)
