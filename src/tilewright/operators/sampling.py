"""Reading images between their pixels, at places that come from data. Channels are last."""

from functools import reduce

from tilewright.dtypes import INDEX
from tilewright.loops import arithmetic, index
from tilewright.loops.arithmetic import cast, real_function, select
from tilewright.loops.builder import Code
from tilewright.loops.expr import Expr, Size
from tilewright.loops.stmt import LoopKind
from tilewright.operators.operator import Kind, operator, require_same_type
from tilewright.operators.resize import RADII, clamped, filter_weight, weighted
from tilewright.operators.routine import Filled, routine
from tilewright.operators.windows import sum_of_taps
from tilewright.tensors.tensor import Reduction, Tensor, compute

_CUBIC_COEFFICIENT = -0.75


def _floor(x: Expr) -> Expr:
    return real_function("floor", x)


def _brought_inside(at: Expr, size: Size, padding: str, aligns_corners: bool) -> Expr:
    last = cast(size - 1, at.dtype)
    if padding == "reflection":
        margin = 0.0 if aligns_corners else 0.5
        period = 2 * (last + 2 * margin)
        phase = arithmetic.remainder(abs(at + margin), arithmetic.maximum(period, 1))
        at = arithmetic.minimum(phase, period - phase) - margin
    return at if padding == "zeros" else arithmetic.minimum(arithmetic.maximum(at, 0), last)


def _tap_tables(
    places: Tensor, size: Size, mode: str, padding: str, aligns_corners: bool
) -> tuple[Tensor, Tensor]:
    """For one axis, each tap's position and weight, as [tap, *point]."""

    def tap_at(tap: Expr, *point: Expr) -> tuple[Expr, Expr]:
        centre = places[point]
        if mode != "cubic":
            centre = _brought_inside(centre, size, padding, aligns_corners)
        if mode == "nearest":
            at, weight = real_function("round", centre), arithmetic.cast(1, places.dtype)
        else:
            offset = cast(tap + 1 - RADII[mode], places.dtype)
            at = _floor(centre) + offset
            weight = filter_weight(mode, centre - _floor(centre) - offset, _CUBIC_COEFFICIENT)
        if padding == "zeros":
            weight = select((at >= 0) & (at < cast(size, at.dtype)), weight, 0)
        elif mode == "cubic":
            at = _brought_inside(at, size, padding, aligns_corners)
        return cast(at, "int32"), weight

    shape = (2 * RADII[mode] if mode in RADII else 1, *places.shape)
    return (
        compute(shape, lambda *i: tap_at(*i)[0], "positions"),
        compute(shape, lambda *i: tap_at(*i)[1], "weights"),
    )


@operator(Kind.ANCHOR)
def sample(data: Tensor, *places: Tensor, mode: str, padding: str, aligns_corners: bool) -> Tensor:
    """Each of `places` is [image, *point], and holds coordinates in pixels along one axis."""
    _, *sizes, channels = data.shape
    tables = [
        _tap_tables(p, n, mode, padding, aligns_corners) for p, n in zip(places, sizes, strict=True)
    ]

    def element(*i: Expr) -> Expr | Reduction:
        def term(*taps: Expr) -> Expr:
            found, weight = [], arithmetic.cast(1, data.dtype)
            for tap, size, (positions, weights) in zip(taps, sizes, tables, strict=True):
                found.append(clamped(positions[(tap, *i[:-1])], size))
                weight = weight * cast(weights[(tap, *i[:-1])], data.dtype)
            return weighted(data[(i[0], *found, i[-1])], weight)

        return sum_of_taps(tuple(positions.shape[0] for positions, _ in tables), term)

    return compute((*places[0].shape, channels), element, "sample")


class _Bin:
    """The samples of one of a box's bins, along one axis."""

    def __init__(
        self, code: Code, start: Expr, extent: Expr, number: Expr, size: Size, ratio: int
    ) -> None:
        self.code, self.size, self.extent = code, size, code.variable(extent)
        self.start = code.variable(start + cast(number, start.dtype) * self.extent)
        self.count = code.variable(
            cast(ratio, start.dtype) if ratio else real_function("ceil", self.extent)
        )
        self.first: Size = 0
        self.stop: Size = ratio
        if not ratio:
            # These samples are over half a pixel apart. Of those outside the image, which add
            # nothing, all but a few are skipped, so that a huge box takes no longer than the image.
            before = cast((-1 - self.start) * self.count / self.extent - 2, "int32")
            self.first = code.variable(index.maximum(cast(before, INDEX), 0))
            count = cast(cast(self.count, "int32"), INDEX)
            self.stop = code.variable(index.minimum(count, self.first + 2 * size + 8))

    def neighbours(self, number: Expr) -> tuple[Expr, list[tuple[Expr, Expr]]]:
        """Whether a sample is near enough to the image, and its two pixels with their weights."""
        code, dtype = self.code, self.start.dtype
        at = code.variable(self.start + (cast(number, dtype) + 0.5) * self.extent / self.count)
        inside = arithmetic.minimum(arithmetic.maximum(at, 0), cast(self.size - 1, dtype))
        low = code.variable(clamped(inside, self.size))
        high = code.variable(index.minimum(low + 1, self.size - 1))
        fraction = code.variable(inside - cast(low, dtype))
        is_near = (at >= -1) & (at <= cast(self.size, dtype))
        return is_near, [(low, 1 - fraction), (high, fraction)]


@routine
def align_boxes(
    code: Code,
    data: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    bins: tuple[int, int],
    ratio: int,
    mode: str,
    is_legacy: bool,
) -> Filled:
    """`boxes` is [box, (left, top, right, bottom)]. Legacy boxes are at least a pixel wide.

    A bin gives the "mean" or the "peak" of its samples, or the "peak term" of their interpolations.
    """
    require_same_type(data, boxes)
    takes_peak = mode != "mean"
    batch, *sizes, channels = data.shape
    result = Filled((boxes.shape[0], *bins, channels), data.dtype)
    with code.grid(result.shape[:-1], LoopKind.PARALLEL) as (box, *place):
        image = code.variable(arithmetic.checked(cast(images[box], INDEX), batch))
        sides = []
        for axis in range(2):
            start, extent = boxes[box, 1 - axis], boxes[box, 3 - axis] - boxes[box, 1 - axis]
            extent = (arithmetic.maximum(extent, 1) if is_legacy else extent) / bins[axis]
            sides.append(_Bin(code, start, extent, place[axis], sizes[axis], ratio))
        rows, columns = sides
        seen = code.variable(arithmetic.cast(0, data.dtype), "seen")
        with code.loop(channels, LoopKind.VECTOR) as c:
            code.store(result[(box, *place, c)], -float("inf") if takes_peak else 0)
        with code.count(rows.first, rows.stop) as row:
            is_row_near, ys = rows.neighbours(row)
            with code.count(columns.first, columns.stop) as column:
                is_column_near, xs = columns.neighbours(column)
                with code.when(is_row_near & is_column_near):
                    code.store(seen, seen + 1)
                    corners = [(y, x, code.variable(a * b)) for y, a in ys for x, b in xs]
                    with code.loop(channels, LoopKind.VECTOR) as c:
                        cell = result[(box, *place, c)]
                        terms = [data[image, y, x, c] * weight for y, x, weight in corners]
                        terms = [reduce(arithmetic.add, terms)] if mode == "peak" else terms
                        combine = arithmetic.maximum if takes_peak else arithmetic.add
                        code.store(cell, reduce(combine, terms, cell))
        count = code.variable(select(seen > 0, rows.count * columns.count, 1))
        with code.loop(channels, LoopKind.VECTOR) as c:
            cell = result[(box, *place, c)]
            # A sample outside the image is 0.
            peak = select(seen < count, arithmetic.maximum(cell, 0), cell)
            code.store(cell, peak if takes_peak else cell / count)
    return result


@routine
def pool_boxes(
    code: Code,
    data: Tensor,
    boxes: Tensor,
    *,
    bins: tuple[int, int],
    scale: float,
    slack: float = 0,
) -> Filled:
    """The peak in each bin, or 0. `boxes` is [box, (image, left, top, right, bottom)].

    A bin leaves out a pixel of which it covers no more than `slack`.
    """
    batch, *sizes, channels = data.shape
    result = Filled((boxes.shape[0], *bins, channels), data.dtype)

    def pixel(coordinate: Expr) -> Expr:
        """Halves round away from zero."""
        whole = _floor(abs(coordinate * scale) + 0.5)
        return code.variable(select(coordinate * scale < 0, -whole, whole))

    with code.grid(result.shape[:-1], LoopKind.PARALLEL) as (box, *place):
        image = code.variable(arithmetic.checked(cast(boxes[box, 0], INDEX), batch))
        spans = []
        for axis in range(2):
            start, end = pixel(boxes[box, 2 - axis]), pixel(boxes[box, 4 - axis])
            extent = arithmetic.maximum(end - start + 1, 1) / bins[axis]
            number = cast(place[axis], boxes.dtype)
            ends = (
                _floor(number * extent + slack),
                real_function("ceil", (number + 1) * extent - slack),
            )
            spans.append([code.variable(clamped(start + at, sizes[axis] + 1)) for at in ends])
        (top, bottom), (left, right) = spans
        lowest = arithmetic.constant(-float("inf"), data.dtype)
        initial = code.variable(select((top < bottom) & (left < right), lowest, 0))
        with code.loop(channels, LoopKind.VECTOR) as c:
            code.store(result[(box, *place, c)], initial)
        with (
            code.count(top, bottom) as y,
            code.count(left, right) as x,
            code.loop(channels, LoopKind.VECTOR) as c,
        ):
            cell = result[(box, *place, c)]
            code.store(cell, arithmetic.maximum(cell, data[image, y, x, c]))
    return result
