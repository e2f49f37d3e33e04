"""Products that run past the peak of the multiply-add units, on CPUs that have adders beside them.

Winograd's identity of 1968 trades a multiplication for two additions:

    x0 * w0 + x1 * w1  =  (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1

The last two terms belong to the row alone and to the column alone, so they cost next to nothing.
Half of the terms are paired like this and the others are not, which keeps both kinds of unit busy.

A sum such as `x0 + w1` would lose the digits of the smaller side. So both factors are first
balanced, with powers of two, which is exact: each step of the depth, each column and each row.
"""

from __future__ import annotations

from tilewright.kernels.product import Product
from tilewright.kernels.tasks import share
from tilewright.kernels.tiles import RegisterTile, has_long_epilogue, pack_panels
from tilewright.kernels.workload import Workload
from tilewright.loops import arithmetic, index
from tilewright.loops.arithmetic import bitwise, choose, reinterpret, select
from tilewright.loops.expr import Expr, Size
from tilewright.operators.operator import broadcast_indices
from tilewright.schedule.schedule import Schedule
from tilewright.tensors.tensor import Axis, Reduction, Tensor, compute, reduce, reduce_axis

# A row is cut into chunks of one cache line. Each term of a chunk's first quarter is paired with
# one of its second, so that a row's own term is a product of vectors.
CHUNK, _QUARTER = 16, 4
_EXPONENT_BITS = 0x7F800000


class PairedSums:
    """The sums of a product with constant weights. The result's stage may be any."""

    def __init__(self, workload: Workload, product: Product, tile: RegisterTile) -> None:
        self._tile = tile
        self._weights = weights = _BalancedWeights(workload, product, tile.columns)
        self._rows = rows = _BalancedRows(workload, product, weights.levels, tile.rows)
        chunk, lane = reduce_axis(rows.chunks, "chunk"), reduce_axis(_QUARTER, "lane")
        step = reduce_axis(3, "step")

        def element(*i: Expr) -> Reduction:
            *batch, number, panel, row, column = i
            matrix = broadcast_indices(product.right_batch, batch)
            places = [quarter * _QUARTER + lane for quarter in range(CHUNK // _QUARTER)]
            x = [rows.packed[(*batch, number, chunk, row, at)] for at in places]
            w = [weights.panels[(*matrix, panel, chunk, at, column)] for at in places]
            left = choose(step, [x[0] + w[1], x[2], x[3]])
            right = choose(step, [x[1] + w[0], w[2], w[3]])
            return reduce("sum", left * right, [chunk, lane, step])

        counts = rows.packed.shape[-4], weights.panels.shape[-4]
        self._sums = compute((*product.batch, *counts, tile.rows, tile.columns), element, "sums")

    def __call__(self, *i: Expr) -> Expr:
        *batch, row, column = i
        height, width = self._tile.rows, self._tile.columns
        total = self._sums[(*batch, row // height, column // width, row % height, column % width)]
        row_term, row_scale = self._rows.term_and_scale(*batch, row)
        column_term, column_scale = self._weights.term_and_scale(*batch, column)
        return (total - row_term - column_term) * column_scale * row_scale

    def arrange(
        self,
        schedule: Schedule,
        result: Tensor,
        row: Axis,
        column: Axis,
        panel: Axis,
        block: Axis | None,
    ) -> None:
        consumer, producer = schedule[result], schedule[self._sums]
        tile, row = consumer.split(row, self._tile.rows, tail="pad")
        if not has_long_epilogue(consumer):
            consumer.unroll(row)
        consumer.vectorize(column)
        producer.compute_at(consumer, tile)
        *_, row, column = producer.op.axis
        chunk, lane, step = producer.op.reduce_axis
        producer.reorder(chunk, lane, step, row, column)
        for axis in (lane, step, row):
            producer.unroll(axis)
        producer.vectorize(column)
        consumer.prefetch(self._weights.panels, panel, 1, spread=chunk)
        self._rows.arrange(schedule, result, block)


class _BalancedWeights:
    """`levels` takes the size of each step of the depth over to the rows. Then each column is
    scaled to a mean magnitude of about 1."""

    def __init__(self, workload: Workload, product: Product, width: int) -> None:
        batch, depth, columns = product.right_batch, product.depth, product.columns
        chunks, k, n = index.ceil_divide(depth, CHUNK), reduce_axis(depth), reduce_axis(columns)
        weights = compute((*batch, depth, columns), product.right, "weights")
        sizes = compute((*batch, depth), lambda *i: reduce("sum", abs(weights[(*i, n)]), n))

        def level(*i: Expr) -> Expr:
            # Every other pair changes its sign, so that a row's term stays small after a ReLU.
            k, size = i[-1], _power_of_two(sizes[i], columns)
            is_flipped = (k % CHUNK < _QUARTER) & (k % 2 == 1)
            return select(k < depth, select(is_flipped, -size, size), 0)

        levels = compute((*batch, index.product([chunks, CHUNK])), level, "levels")
        inverses = compute(levels.shape, lambda *i: _inverse(levels[i]))
        totals = compute(
            (*batch, columns),
            lambda *i: reduce(
                "sum", abs(weights[(*i[:-1], k, i[-1])]) * abs(inverses[(*i[:-1], k)]), k
            ),
        )
        scales = compute(totals.shape, lambda *i: _power_of_two(totals[i], depth), "column_scales")
        factors = compute(totals.shape, lambda *i: _inverse(scales[i]))

        def balanced(*i: Expr) -> Expr:
            *matrix, chunk, at, column = i
            k = chunk * CHUNK + at
            weight = select(k < depth, weights[(*matrix, k, column)], 0)
            return weight * inverses[(*matrix, k)] * factors[(*matrix, column)]

        def term(*i: Expr) -> Reduction:
            chunk, lane = reduce_axis(chunks), reduce_axis(_QUARTER)
            w0, w1 = (panels[(*i[:-1], chunk, at, i[-1])] for at in (lane, _QUARTER + lane))
            return reduce("sum", w0 * w1, [chunk, lane])

        panels = pack_panels(batch, (chunks, CHUNK), columns, width, balanced)
        terms = compute((*panels.shape[:-3], width), term, "column_terms")
        self.levels, self._scales, self.panels, self._terms = map(
            workload.prepared, (levels, scales, panels, terms)
        )
        self._batch, self._width = batch, width

    def term_and_scale(self, *i: Expr) -> tuple[Expr, Expr]:
        matrix, column = broadcast_indices(self._batch, i[:-1]), i[-1]
        term = self._terms[(*matrix, column // self._width, column % self._width)]
        return term, self._scales[(*matrix, column)]


class _BalancedRows:
    """`packed` is [*batch, tile, chunk, row, place]. One more chunk has each row's term and scale."""

    def __init__(self, workload: Workload, product: Product, levels: Tensor, height: int) -> None:
        depth, self._height, self._lanes = product.depth, height, workload.lanes
        self.chunks = chunks = index.ceil_divide(depth, CHUNK)
        shape = (*product.batch, index.ceil_divide(product.rows, height), height)

        def levelled(i: tuple[Expr, ...], k: Expr) -> Expr:
            *batch, tile, row = i
            # The last tile is filled up with copies of the last row.
            row = index.minimum(tile * height + row, product.rows - 1)
            level = levels[(*broadcast_indices(product.right_batch, batch), k)]
            return select(k < depth, product.left(*batch, row, k), 0) * level

        def balanced(i: tuple[Expr, ...], chunk: Expr, at: Expr) -> Expr:
            return levelled(i, chunk * CHUNK + at) * self._factors[i]

        def magnitude(*i: Expr) -> Reduction:
            chunk = reduce_axis(chunks, "chunk")
            return reduce("sum", abs(levelled(i[:-1], chunk * CHUNK + i[-1])), chunk)

        def term(*i: Expr) -> Reduction:
            chunk = reduce_axis(chunks, "chunk")
            x0, x1 = (balanced(i[:-1], chunk, at) for at in (i[-1], _QUARTER + i[-1]))
            return reduce("sum", x0 * x1, chunk)

        def packed(*i: Expr) -> Expr:
            *outer, chunk, row, at = i
            place = (*outer, row)
            own = select(at < 1, terms[place], self._scales[place])
            return select(chunk < chunks, balanced(place, chunk, at), own)

        def total(parts: Tensor) -> Tensor:
            lane = reduce_axis(parts.shape[-1], "lane")
            return compute(shape, lambda *i: reduce("sum", parts[(*i, lane)], lane), "total")

        magnitudes = compute((*shape, CHUNK), magnitude, "magnitudes")
        totals = total(magnitudes)
        self._scales = compute(shape, lambda *i: _power_of_two(totals[i], depth), "row_scales")
        self._factors = compute(shape, lambda *i: _inverse(self._scales[i]), "row_factors")
        products = compute((*shape, _QUARTER), term, "row_products")
        terms = total(products)
        self._parts, self._totals = (magnitudes, products), (totals, terms)
        self.packed = compute((*shape[:-1], chunks + 1, height, CHUNK), packed, "rows")

    def term_and_scale(self, *i: Expr) -> tuple[Expr, Expr]:
        *batch, row = i
        place = (*batch, row // self._height, self.chunks, row % self._height)
        return self.packed[(*place, 0)], self.packed[(*place, 1)]

    def arrange(self, schedule: Schedule, result: Tensor, block: Axis | None) -> None:
        stage = schedule[self.packed]
        *outer, chunk, row, at = stage.op.axis
        if block is None:
            tile = share(stage, *outer)
        else:
            stage.compute_at(schedule[result], block)
            tile = outer[-1]
        stage.split(chunk, self.chunks)
        stage.unroll(row)
        stage.vectorize(at)
        for tensor in (*self._parts, *self._totals, self._scales, self._factors):
            part = schedule[tensor]
            part.compute_at(stage, tile)
            if tensor in self._parts:
                part.reorder(*part.op.reduce_axis, *part.op.axis[-2:])
                part.unroll(part.op.axis[-2])
                part.vectorize(part.op.axis[-1])
            else:
                part.reorder(*part.op.reduce_axis, part.op.axis[-1])
                part.vectorize(part.op.axis[-1])
                for axis in part.op.reduce_axis:
                    part.unroll(axis)


def _power_of_two(total: Expr, count: Size) -> Expr:
    """Within a factor of two of the mean. 0 below the normal numbers, and infinity for NaN."""
    bits = reinterpret(total / arithmetic.cast(count, "float32"), "int32")
    return reinterpret(bitwise("bit_and", bits, _EXPONENT_BITS), "float32")


def _inverse(scale: Expr) -> Expr:
    return select(scale != 0, 1 / scale, 0)
