"""Resampling along one axis.

Tables that `pick` and `resample` read have the rank of the data, and are long only along that axis,
so that they follow the data into any layout.
"""

from tilewright.dtypes import INDEX
from tilewright.loops import arithmetic, index
from tilewright.loops.arithmetic import cast, select
from tilewright.loops.expr import Expr, Shape, Size
from tilewright.operators.operator import Kind, operator, replace_at
from tilewright.operators.windows import sum_of_taps
from tilewright.tensors.tensor import Reduction, Tensor, compute, reduce, reduce_axis

RADII = {"linear": 1, "cubic": 2}


def clamped(position: Expr, size: Size) -> Expr:
    return index.maximum(index.minimum(cast(position, INDEX), size - 1), 0)


def filter_weight(mode: str, distance: Expr, cubic_coefficient: float) -> Expr:
    """The triangle, or Keys' cubic. Both are exactly 0 at every whole distance but 0."""
    x, a = abs(distance), cubic_coefficient
    if mode == "linear":
        return arithmetic.maximum(1 - x, 0)
    near, far = (x - 1) * (((a + 2) * x - 1) * x - 1), a * (x - 1) * (x - 2) * (x - 2)
    return select(x >= 2, 0, select(x <= 1, near, far))


def weighted(value: Expr, weight: Expr) -> Expr:
    """An infinity or a NaN does not spread from a tap that has no weight."""
    return select(arithmetic.equal(weight, 0), 0, value * weight)


@operator(Kind.MOVEMENT, per_axis=("factors",))
def repeat_elements(x: Tensor, *, factors: tuple[int, ...]) -> Tensor:
    shape = [index.plain(size * factor) for size, factor in zip(x.shape, factors, strict=True)]
    return compute(
        shape, lambda *i: x[[at // n for at, n in zip(i, factors, strict=True)]], "repeated"
    )


@operator(Kind.SELECTION)
def source_coordinates(
    grown: Tensor, original: Tensor, *crop: Tensor, size: Size, length: Size, transform: str
) -> Tensor:
    """Where each of `length` outputs lies among `size` inputs, at a scale of `grown / original`.

    Dividing last keeps whole and half positions exact, on which the nearest neighbour depends.
    """
    last, steps = cast(size - 1, "float64"), cast(index.maximum(length - 1, 1), "float64")

    def element(i: Expr) -> Expr:
        at, is_alone = cast(i, "float64"), index.equal(length, 1)
        centre = (at + 0.5) * original[()] / grown[()]
        match transform:
            case "asymmetric":
                return at * original[()] / grown[()]
            case "tf_half_pixel_for_nn":
                return centre
            case "pytorch_half_pixel":
                return select(is_alone, 0, centre - 0.5)
            case "half_pixel_symmetric":
                covered = cast(length, "float64") * original[()] / grown[()]
                return centre - 0.5 + (last + 1 - covered) / 2
            case "align_corners":
                return at * last / steps
            case "tf_crop_and_resize":
                start, stop = (bound[()] for bound in crop)
                spread = (start * (steps - at) + stop * at) * last / steps
                return select(is_alone, (start + stop) / 2 * last, spread)
        return centre - 0.5

    return compute((length,), element, "coordinates")


@operator(Kind.ANCHOR)
def filter_table(
    centres: Tensor,
    firsts: Tensor,
    stretch: Tensor,
    *,
    size: Size,
    taps: Size,
    mode: str,
    cubic_coefficient: float,
    excludes_outside: bool,
) -> Tensor:
    """[tap, output]: weights that sum to 1, for inputs from `firsts` on."""

    def raw(tap: Expr, i: Expr) -> Expr:
        at = firsts[i] + cast(tap, "float64")
        weight = filter_weight(mode, (at - centres[i]) / stretch[()], cubic_coefficient)
        is_inside = (at >= 0) & (at < cast(size, "float64"))
        return select(is_inside, weight, 0) if excludes_outside else weight

    weights, k = compute((taps, *centres.shape), raw, "raw"), reduce_axis(taps)
    totals = compute(centres.shape, lambda i: reduce("sum", weights[k, i], k), "totals")
    return compute(weights.shape, lambda tap, i: weights[tap, i] / totals[i], "weights")


def _entry(table: Tensor, axis: int, position: Size) -> Expr:
    return table[replace_at((0,) * table.ndim, axis, position)]


@operator(Kind.SELECTION, axes=("axis",))
def pick(x: Tensor, positions: Tensor, *, axis: int) -> Tensor:
    """The elements at `positions`, or at the nearer end."""
    return compute(
        replace_at(x.shape, axis, positions.shape[axis]),
        lambda *i: x[replace_at(i, axis, clamped(_entry(positions, axis, i[axis]), x.shape[axis]))],
        "picked",
    )


@operator(Kind.ANCHOR, axes=("axis",))
def resample(x: Tensor, firsts: Tensor, weights: Tensor, *, axis: int, taps: Size) -> Tensor:
    """`weights` is a flattened `filter_table`. Beyond its ends, `x` repeats its edges."""
    length = firsts.shape[axis]

    def term(i: Shape, tap: Expr) -> Expr:
        at = clamped(cast(_entry(firsts, axis, i[axis]), INDEX) + tap, x.shape[axis])
        return weighted(x[replace_at(i, axis, at)], _entry(weights, axis, tap * length + i[axis]))

    def element(*i: Expr) -> Expr | Reduction:
        return sum_of_taps((taps,), lambda tap: term(i, tap))

    return compute(replace_at(x.shape, axis, length), element, "resampled")
