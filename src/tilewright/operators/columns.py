"""Normalisations down the columns of [image, row, column], so that vectors run along memory."""

from collections.abc import Callable

from tilewright.loops import index
from tilewright.loops.arithmetic import cast, real_function, select
from tilewright.loops.expr import Expr
from tilewright.operators.movement import transpose
from tilewright.operators.operator import Kind, Operator, operator
from tilewright.tensors.tensor import Reduction, Tensor, compute, reduce, reduce_axis

# The rows in a band: few enough to be read a second time from the cache and to give many tasks,
# and so many that combining the bands is a thirtieth of the work.
_BAND_ROWS = 64


@operator(Kind.ANCHOR)
def down_columns(x: Tensor, *, norm: Operator, **attributes: float) -> Tensor:
    """What `norm` does to each row, done to each column."""
    rows = norm.formula(transpose.formula(x, order=(0, 2, 1)), **attributes)
    return compute(x.shape, lambda n, row, column: rows.op.at((n, column, row)), norm.name)


@operator(Kind.ANCHOR)
def group_norm(x: Tensor, *, width: int, epsilon: float) -> Tensor:
    """Each group of `width` neighbouring columns, with mean 0 and variance 1.

    Each band of rows has moments of its own, which combine without cancellation (Chan, Golub and
    LeVeque, 1979). So bands can be measured in parallel, with one result on any number of threads.
    """
    images, rows, columns = x.shape
    # As in `layer_norm`, values are measured from their group's first.
    origin = compute(
        (images, columns),
        lambda n, c: select(index.less(0, rows), x[n, 0, c // width * width], 0),
        "origin",
    )

    def offset(n: Expr, row: Expr, c: Expr) -> Expr:
        return x[n, row, c] - origin[n, c]

    moments = _band_moments(x, offset)

    def group_mean(term: Callable[..., Expr], name: str) -> Callable[[Expr, Expr], Expr]:
        """The mean of `term(n, band, c)` over each column's group, with a weight for each row."""
        band, member = reduce_axis(moments.shape[1], "band"), reduce_axis(width, "member")
        by_column = compute(
            (images, columns),
            lambda n, c: reduce("sum", term(n, band, c) * _height(x, band), band),
            f"column_{name}",
        )
        totals = compute(
            (images, columns // width),
            lambda n, group: reduce("sum", by_column[n, group * width + member], member),
            f"group_{name}",
        )
        return lambda n, c: totals[n, c // width] / cast(rows * width, x.dtype)

    mean = compute(origin.shape, group_mean(lambda n, b, c: moments[n, b, 0, c], "sum"), "mean")

    def spread(n: Expr, band: Expr, c: Expr) -> Expr:
        gap = moments[n, band, 0, c] - mean[n, c]
        return gap * gap + moments[n, band, 1, c]

    variance = group_mean(spread, "spread")
    scale = compute(
        origin.shape, lambda n, c: 1 / real_function("sqrt", variance(n, c) + epsilon), "scale"
    )
    return compute(
        x.shape, lambda n, row, c: (offset(n, row, c) - mean[n, c]) * scale[n, c], "group_norm"
    )


def _height(x: Tensor, band: Expr) -> Expr:
    return cast(index.minimum(x.shape[1] - band * _BAND_ROWS, _BAND_ROWS), x.dtype)


def _band_moments(x: Tensor, value: Callable[..., Expr]) -> Tensor:
    """[image, band, (mean, variance), column] of `value`, which has the shape of `x`."""
    images, rows, columns = x.shape
    bands = index.ceil_divide(rows, _BAND_ROWS)

    def band_mean(term: Callable[..., Expr], name: str) -> Tensor:
        def total(n: Expr, band: Expr, c: Expr) -> Reduction:
            k = reduce_axis(_BAND_ROWS)
            row = band * _BAND_ROWS + k
            return reduce("sum", select(row < rows, term(n, band, row, c), 0), k)

        totals = compute((images, bands, columns), total, f"{name}_total")
        return compute(totals.shape, lambda *i: totals[i] * (1 / _height(x, i[1])), name)

    def square(n: Expr, band: Expr, row: Expr, c: Expr) -> Expr:
        gap = value(n, row, c) - means[n, band, c]
        return gap * gap

    means = band_mean(lambda n, _, row, c: value(n, row, c), "band_mean")
    variances = band_mean(square, "band_variance")
    return compute(
        (images, bands, 2, columns),
        lambda n, band, kind, c: select(kind < 1, means[n, band, c], variances[n, band, c]),
        "moments",
    )
