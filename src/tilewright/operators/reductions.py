"""Reductions, matrix products, and the normalisations that are built from reductions."""

from collections.abc import Callable

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.loops import arithmetic
from tilewright.loops.arithmetic import real_function
from tilewright.loops.expr import Expr
from tilewright.operators.operator import Kind, operator, replace_at, total_type
from tilewright.tensors.broadcasting import broadcast_indices, broadcast_shapes
from tilewright.tensors.tensor import Reduction, Tensor, compute, identity_of, reduce_axis
from tilewright.tensors.tensor import reduce as reduce_over


@operator(Kind.ANCHOR, axes=("axes",))
def reduce(x: Tensor, *, axes: tuple[int, ...], reducer: str) -> Tensor:
    """The reduced axes stay, with size 1."""
    over = {axis: reduce_axis(x.shape[axis], f"k{axis}") for axis in sorted(axes)}
    return compute(
        [1 if axis in over else size for axis, size in enumerate(x.shape)],
        lambda *i: reduce_over(
            reducer, x[[over.get(n, at) for n, at in enumerate(i)]], over.values()
        ),
        reducer,
    )


@operator(Kind.ANCHOR, axes=("axes",))
def locate(x: Tensor, wanted: Tensor, *, axes: tuple[int], reducer: str) -> Tensor:
    """The "min" or "max" position along one axis at which `x` is what is wanted, or NaN."""
    (axis,) = axes
    k = reduce_axis(x.shape[axis])
    dtype = "int32" if k.high < 2**31 - 1 else "int64"

    def element(*i: Expr) -> Reduction:
        value = x[replace_at(i, axis, k)]
        is_found = arithmetic.equal(value, wanted[i])
        if dtypes.is_float(x.dtype):
            is_found |= arithmetic.not_equal(value, value)
        position = arithmetic.select(is_found, k.astype(dtype), identity_of(reducer, dtype))
        return reduce_over(reducer, position, k)

    return compute(wanted.shape, element, "locate")


@operator(Kind.ANCHOR)
def matmul(
    left: Tensor, right: Tensor, *, total: str = "", bound: int | None = None, rounded_to: str = ""
) -> Tensor:
    """Multiplies the last two axes, and broadcasts the others.

    With `total`, the factors are bfloat16 or at most 255 in magnitude, and are widened to that
    type. `bound` is a promise: the greatest magnitude of the mean of the right factor's rows 2i and
    2i + 1. A kernel may round both factors to `rounded_to`, their type in the model.
    """
    total = total_type(left, right, total)
    if min(left.ndim, right.ndim) < 2 or left.shape[-1] != right.shape[-2]:
        raise Error(f"cannot multiply the matrices {list(left.shape)} and {list(right.shape)}")
    batch = broadcast_shapes([left.shape[:-2], right.shape[:-2]])
    k = reduce_axis(left.shape[-1])

    def element(*i: Expr) -> Reduction:
        first = left[(*broadcast_indices(left.shape[:-2], i[:-2]), i[-2], k)]
        second = right[(*broadcast_indices(right.shape[:-2], i[:-2]), k, i[-1])]
        return reduce_over("sum", arithmetic.cast(first, total) * arithmetic.cast(second, total), k)

    return compute((*batch, left.shape[-2], right.shape[-1]), element, "matmul")


def _along_rows(reducer: str, x: Tensor, term: Callable[..., Expr], name: str) -> Tensor:
    """One value for each row of `x`: the reduction of `term(*row, k)` over its last axis."""
    k = reduce_axis(x.shape[-1])
    return compute(x.shape[:-1], lambda *row: reduce_over(reducer, term(*row, k), k), name)


@operator(Kind.ANCHOR)
def softmax(x: Tensor) -> Tensor:
    """Along the last axis, like the other normalisations here."""
    peak = _along_rows("max", x, x, "peak")  # measured from it, exp cannot overflow
    powers = compute(x.shape, lambda *i: real_function("exp", x[i] - peak[i[:-1]]), "powers")
    total = _along_rows("sum", x, powers, "total")
    scale = compute(total.shape, lambda *row: 1 / total[row], "scale")
    return compute(x.shape, lambda *i: powers[i] * scale[i[:-1]], "softmax")


@operator(Kind.ANCHOR)
def log_softmax(x: Tensor) -> Tensor:
    """The maximum's own term, 1, is kept out of the sum, where it would swallow small terms."""
    peak = _along_rows("max", x, x, "peak")

    def gap(*i: Expr) -> Expr:
        return x[i] - peak[i[:-1]]

    def lesser_power(*i: Expr) -> Expr:
        return arithmetic.select(arithmetic.equal(gap(*i), 0), 0, real_function("exp", gap(*i)))

    rest = _along_rows("sum", x, lesser_power, "rest")
    ties = _along_rows(
        "sum", x, lambda *i: arithmetic.cast(arithmetic.equal(gap(*i), 0), x.dtype), "ties"
    )
    logarithm = compute(
        rest.shape, lambda *row: real_function("log1p", ties[row] - 1 + rest[row]), "logarithm"
    )
    return compute(x.shape, lambda *i: gap(*i) - logarithm[i[:-1]], "log_softmax")


def _scaled_to_unit_power(
    x: Tensor, value: Callable[..., Expr], epsilon: float, name: str
) -> Tensor:
    count = arithmetic.cast(x.shape[-1], x.dtype)
    power = _along_rows("sum", x, lambda *i: value(*i) * value(*i), "power")
    scale = compute(
        power.shape, lambda *row: 1 / real_function("sqrt", power[row] / count + epsilon), "scale"
    )
    return compute(x.shape, lambda *i: value(*i) * scale[i[:-1]], name)


@operator(Kind.ANCHOR)
def layer_norm(x: Tensor, *, epsilon: float) -> Tensor:
    """Each row with mean 0 and variance 1. The learnt scale and bias are separate operators."""

    # Measured from the row's first element, nearly equal values lose nothing to their sum.
    def offset(*i: Expr) -> Expr:
        return x[i] - x[(*i[:-1], 0)]

    total = _along_rows("sum", x, offset, "total")
    count = arithmetic.cast(x.shape[-1], x.dtype)
    mean = compute(total.shape, lambda *row: total[row] / count, "mean")
    return _scaled_to_unit_power(x, lambda *i: offset(*i) - mean[i[:-1]], epsilon, "layer_norm")


@operator(Kind.ANCHOR)
def rms_norm(x: Tensor, *, epsilon: float) -> Tensor:
    return _scaled_to_unit_power(x, x, epsilon, "rms_norm")


NORMS = (softmax, log_softmax, layer_norm, rms_norm)
