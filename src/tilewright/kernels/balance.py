"""Brings a product's factors to like sizes, for the methods that add them before multiplying.

A sum loses the digits of its smaller side. So each step of the depth, each column and each row is
first scaled to a mean magnitude of about 1. The scales are powers of two, so that is exact. A row
that holds NaN or infinity becomes zeros with a scale of NaN, and so stays out of the other rows.
"""

from collections.abc import Callable, Sequence

from tilewright.kernels.product import Product
from tilewright.kernels.workload import Workload
from tilewright.loops import index
from tilewright.loops.arithmetic import bitwise, cast, reinterpret, select
from tilewright.loops.expr import Expr, Shape, Size
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.stage import Stage
from tilewright.tensors.broadcasting import broadcast_indices
from tilewright.tensors.tensor import Axis, Reduction, compute, reduce, reduce_axis

_EXPONENT_BITS = 0x7F800000


class BalancedWeights:
    """A constant right factor, filled up with zeros to `depth`."""

    def __init__(self, workload: Workload, product: Product, depth: int) -> None:
        self._product, batch = product, product.right_batch
        self._weights = weights = compute((*batch, product.depth, product.columns), product.right)
        k, n = reduce_axis(product.depth), reduce_axis(product.columns)
        steps = compute(weights.shape[:-1], lambda *i: reduce("sum", abs(weights[(*i, n)]), n))

        def level(*i: Expr) -> Expr:
            # Every other pair changes its sign, so that a row's own term stays small after a ReLU.
            size = _power_of_two(steps[i], product.columns)
            return select(i[-1] < product.depth, select(index.equal(i[-1] % 8, 1), -size, size), 0)

        def magnitude(*i: Expr) -> Reduction:
            *matrix, column = i
            return reduce("sum", abs(weights[(*matrix, k, column)]) * sizes[(*matrix, k)], k)

        levels = compute((*batch, depth), level, "levels")
        self._inverses = compute(levels.shape, lambda *i: _inverse(levels[i]))
        sizes = compute(levels.shape, lambda *i: abs(self._inverses[i]))
        totals = compute((*batch, product.columns), magnitude)
        scales = compute(totals.shape, lambda *i: _power_of_two(totals[i], product.depth), "scales")
        self._factors = compute(scales.shape, lambda *i: _inverse(scales[i]))
        self._levels, self._scales = workload.prepared(levels), workload.prepared(scales)

    def __call__(self, matrix: Sequence[Expr], k: Expr, column: Expr) -> Expr:
        """For formulas that are worked out when compiling."""
        exists = (k < self._product.depth) & (column < self._product.columns)
        factor = self._inverses[(*matrix, k)], self._factors[(*matrix, column)]
        return select(exists, self._weights[(*matrix, k, column)] * factor[0] * factor[1], 0)

    def level(self, batch: Sequence[Expr], k: Expr) -> Expr:
        """What this step of the depth was divided by, and so what the rows are multiplied by."""
        return self._levels[(*broadcast_indices(self._product.right_batch, batch), k)]

    def scale(self, batch: Sequence[Expr], column: Expr) -> Expr:
        return self._scales[(*broadcast_indices(self._product.right_batch, batch), column)]


class BalancedRows:
    """The left factor as [*batch, tile, row, k]. Copies of the last row fill up the last tile."""

    def __init__(
        self, workload: Workload, product: Product, weights: BalancedWeights, tile: tuple[int, int]
    ) -> None:
        (height, depth), lanes = tile, workload.lanes
        shape = (*product.batch, index.ceil_divide(product.rows, height), height)

        def levelled(*i: Expr) -> Expr:
            *batch, number, row, k = i
            row = index.minimum(number * height + row, product.rows - 1)
            value = select(k < product.depth, product.left(*batch, row, k), 0)
            return value * weights.level(batch, k)

        def scale(*i: Expr) -> Expr:
            size = _power_of_two(self._magnitudes(*i), product.depth)
            return size + size * 0  # NaN in place of infinity

        self._levelled = compute((*shape, depth), levelled, "levelled")
        self._magnitudes = LaneSums(shape, depth, lanes, lambda *i: abs(self._levelled[i]))
        self.scales = compute(shape, scale, "row_scales")
        self._factors = compute(shape, lambda *i: _inverse(self.scales[i]), "row_factors")

    def __call__(self, *i: Size) -> Expr:
        factor = self._factors[i[:-1]]
        return select(factor > 0, self._levelled[i] * factor, 0)

    def arrange(self, schedule: Schedule, parent: Stage, tile: Axis) -> None:
        self._magnitudes.arrange(schedule, parent, tile)
        for tensor in (self._levelled, self.scales, self._factors):
            schedule[tensor].compute_at(parent, tile)
            schedule[tensor].vectorize(tensor.op.axis[-1])


class LaneSums:
    """Sums along several rows at once, each in the lanes of a vector. Only every `stride`th term
    counts. `length` is a multiple of the lanes."""

    def __init__(
        self, shape: Shape, length: int, lanes: int, term: Callable[..., Expr], stride: int = 1
    ) -> None:
        k, lane = reduce_axis(length // lanes), reduce_axis(lanes, "lane")
        self._parts = parts = compute(
            (*shape, lanes), lambda *i: reduce("sum", term(*i[:-1], k * lanes + i[-1]), k), "parts"
        )
        counts = index.equal(lane % stride, 0)
        self._totals = compute(
            shape, lambda *i: reduce("sum", select(counts, parts[(*i, lane)], -0.0), lane), "totals"
        )

    def __call__(self, *i: Size) -> Expr:
        return self._totals[i]

    def arrange(self, schedule: Schedule, parent: Stage, loop: Axis) -> None:
        parts, totals = schedule[self._parts], schedule[self._totals]
        *_, row, lane = parts.op.axis
        parts.reorder(*parts.op.reduce_axis, row, lane)
        parts.unroll(row)
        parts.vectorize(lane)
        totals.unroll(totals.op.reduce_axis[0])
        for stage in (parts, totals):
            stage.compute_at(parent, loop)


def _power_of_two(total: Expr, count: Size) -> Expr:
    """Within a factor of two of the mean. 0 below the normal numbers, and infinity for NaN."""
    bits = reinterpret(total / cast(count, "float32"), "int32")
    return reinterpret(bitwise("bit_and", bits, _EXPONENT_BITS), "float32")


def _inverse(scale: Expr) -> Expr:
    return select(scale != 0, 1 / scale, 0)
