"""The sums of a float32 product with constant weights, in fewer multiplications.

Where a CPU has adders beside its multiply-add units, Winograd's identity of 1968 trades some of
them for additions:

    x0 * w0 + x1 * w1  =  (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1

The last two terms belong to the row alone and to the column alone, so they cost next to nothing.
Two of every four terms are paired like this, which keeps both kinds of unit busy. A level of
Strassen's method can save another eighth. Without pairs, preparing its rows would cost as much.

A tile of the result is a grid of register tiles, one for each block of the scheme. Both factors
are balanced, and packed in the order in which they are read.
"""

from collections.abc import Sequence

from tilewright.kernels.balance import BalancedRows, BalancedWeights, LaneSums
from tilewright.kernels.product import Product
from tilewright.kernels.strassen import Scheme
from tilewright.kernels.tasks import share
from tilewright.kernels.tiles import RegisterTile
from tilewright.kernels.workload import Workload
from tilewright.loops import index
from tilewright.loops.arithmetic import select
from tilewright.loops.expr import Expr, Size
from tilewright.schedule.instructions import QUAD, paired_step, paired_tile
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.stage import Stage
from tilewright.tensors.broadcasting import broadcast_indices
from tilewright.tensors.tensor import Axis, Reduction, compute, reduce, reduce_axis

# The terms of one iteration. Paired steps leave no slot free for a loop's own instructions.
CHUNK = 16
# This many terms of a row lie side by side: a vector to write, and nearly in order to read.
_RUN = 8


class FastWeights:
    """The right factor of each of the scheme's products, as [*batch, product, panel, k, column]."""

    def __init__(self, workload: Workload, product: Product, width: int, scheme: Scheme) -> None:
        self._batch, self.width, side = product.right_batch, width, scheme.across
        chunks = -(-workload.typical(product.depth) // (side * CHUNK))
        # A part of a panel takes half of the level 1 cache, and the rows stream through the rest.
        most = max(1, workload.machine.level1_bytes // 2 // (4 * CHUNK * width))
        fewest = -(-chunks // most)
        self.parts = min(range(fewest, 2 * fewest), key=lambda parts: -chunks % parts)
        self.depth = depth = -(-chunks // self.parts) * self.parts * CHUNK
        self.balanced = balanced = BalancedWeights(workload, product, side * depth)
        self.panels = index.ceil_divide(product.columns, side * width)
        shape = (*self._batch, scheme.products, self.panels)

        def weight(*i: Expr) -> Expr:
            *matrix, panel, down, across, k, column = i
            return balanced(matrix, down * depth + k, (panel * side + across) * width + column)

        def factor(*i: Expr) -> Expr:
            *matrix, number, panel, k, column = i
            if side == 1:
                return weight(*matrix, panel, number, number, k, column)
            return scheme.right_factor(number, lambda *at: blocks[(*matrix, panel, *at, k, column)])

        def pairs(*i: Expr) -> Reduction:
            k = reduce_axis(depth // QUAD)
            w0, w1 = (factors[(*i[:-1], k * QUAD + term, i[-1])] for term in (0, 1))
            return reduce("sum", w0 * w1, k)

        blocks = compute((*self._batch, self.panels, side, side, depth, width), weight, "blocks")
        factors = compute((*shape, depth, width), factor, "panels")
        self.packed = workload.prepared(factors)
        self._terms = workload.prepared(compute((*shape, width), pairs, "column_terms"))

    def __call__(self, batch: Sequence[Expr], *i: Size) -> Expr:
        return self.packed[(*broadcast_indices(self._batch, batch), *i)]

    def term(self, batch: Sequence[Expr], *i: Size) -> Expr:
        return self._terms[(*broadcast_indices(self._batch, batch), *i)]


class FastSums:
    """Calling it gives an element. `scheme` needs no sums of weights that `weights` lacks."""

    def __init__(
        self,
        workload: Workload,
        product: Product,
        weights: FastWeights,
        height: int,
        scheme: Scheme,
    ) -> None:
        self._weights, self._height, self._scheme = weights, height, scheme
        self._rows = rows = _Rows(workload, product, weights, height, scheme)
        chunk, quad = reduce_axis(weights.depth // CHUNK, "chunk"), reduce_axis(CHUNK // QUAD)
        step = reduce_axis(QUAD - 1, "step")

        def element(*i: Expr) -> Reduction:
            *batch, panel, number, tile, row, column = i
            terms = [chunk * CHUNK + quad * QUAD + n for n in range(QUAD)]
            x = [rows(batch, tile, number, row, k) for k in terms]
            w = [weights(batch, number, panel, k, column) for k in terms]
            return reduce("sum", paired_step(step, x, w), [chunk, quad, step])

        shape = (weights.panels, scheme.products, rows.tiles, height, weights.width)
        self._sums = compute((*product.batch, *shape), element, "sums")
        self.tile = RegisterTile(scheme.down * height, scheme.across * weights.width)

    def __call__(self, *i: Expr) -> Expr:
        batch, scheme = i[:-2], self._scheme
        tile, down, row = _place(i[-2], scheme.down, self._height)
        panel, across, column = _place(i[-1], scheme.across, self._weights.width)

        def product(number: int) -> Expr:
            total = self._sums[(*batch, panel, number, tile, row, column)]
            total = total - self._rows.term(batch, tile, number, row)
            return total - self._weights.term(batch, number, panel, column)

        total = scheme.result(down, across, product) * self._weights.balanced.scale(batch, i[-1])
        return total * self._rows.scale(batch, tile, down, row)

    def arrange(self, schedule: Schedule, result: Stage, around: Axis, block: Axis | None) -> None:
        """`result`'s innermost loops are over the rows and columns of a tile, and `around` holds
        some tiles of one panel. Rows are prepared for each `block`, or else beforehand."""
        row, column = result.leaves[-2:]
        down, row = result.split(row, self._height, tail="pad")
        across, column = result.split(column, self._weights.width)
        result.reorder(row, down, across, column)
        result.unroll(down)
        result.unroll(across)
        result.vectorize(column)

        stage = schedule[self._sums]
        stage.compute_at(result, around)
        *_, number, tile, row, column = stage.op.axis
        chunk, quad, step = stage.op.reduce_axis
        parts: list[Axis] = []
        if self._weights.parts > 1:
            *parts, chunk = stage.split(chunk, nparts=self._weights.parts)
        stage.reorder(number, *parts, tile, chunk, quad, step, row, column)
        stage.unroll(quad)
        stage.tensorize(step, paired_tile())
        stage.unroll(row)
        stage.vectorize(column)
        stage.prefetch(self._weights.packed, number, 1, spread=chunk)
        self._rows.arrange(schedule, result, block)


class _Rows:
    """The left factor of each product, as [*batch, product, part, tile, run, row, place]. One more
    run has the terms and scales of a tile's rows, so that one parallel loop prepares them all."""

    def __init__(
        self,
        workload: Workload,
        product: Product,
        weights: FastWeights,
        height: int,
        scheme: Scheme,
    ) -> None:
        depth, self._depth = weights.depth, weights.depth
        self._runs = depth // weights.parts // _RUN
        tile = scheme.down * height, scheme.across * depth
        self._balanced = balanced = BalancedRows(workload, product, weights.balanced, tile)
        self.tiles = index.ceil_divide(product.rows, scheme.down * height)
        shape = (*product.batch, self.tiles, scheme.products, height)

        def factor(*i: Expr) -> Expr:
            *outer, number, row, k = i

            def block(down: int, across: int) -> Expr:
                return balanced(*outer, down * height + row, across * depth + k)

            return select(k < depth, scheme.left_factor(number, block), 0)

        def pair(*i: Expr) -> Expr:
            return factors[i] * factors[(*i[:-1], i[-1] + 1)]

        def element(*i: Expr) -> Expr:
            *batch, number, part, tile, run, row, place = i
            outer, k = (*batch, tile), (part * self._runs + run) * _RUN + place
            scale = balanced.scales[(*outer, number % scheme.down * height + row)]
            own = select(place < 1, self._terms(*outer, number, row), scale)
            return select(run < self._runs, factors[(*outer, number, row, k)], own)

        self._factors = factors = compute((*shape, depth + _RUN), factor, "factors")
        self._terms = LaneSums(shape, depth, workload.lanes, pair, QUAD)
        layout = scheme.products, weights.parts, self.tiles, self._runs + 1, height, _RUN
        self._packed = compute((*product.batch, *layout), element, "rows")

    def __call__(self, batch: Sequence[Expr], tile: Expr, number: Expr, row: Expr, k: Expr) -> Expr:
        part, run = k // _RUN // self._runs, k // _RUN % self._runs
        return self._packed[(*batch, number, part, tile, run, row, k % _RUN)]

    def term(self, batch: Sequence[Expr], tile: Expr, number: int, row: Expr) -> Expr:
        return self._packed[(*batch, number, 0, tile, self._runs, row, 0)]

    def scale(self, batch: Sequence[Expr], tile: Expr, down: Expr, row: Expr) -> Expr:
        return self._packed[(*batch, down, 0, tile, self._runs, row, 1)]

    def arrange(self, schedule: Schedule, result: Stage, block: Axis | None) -> None:
        stage = schedule[self._packed]
        *batch, number, part, tile, run, row, place = stage.op.axis
        stage.reorder(tile, number, part)
        if block is None:
            tile = share(stage, *batch, tile)
        else:
            stage.compute_at(result, block)
        stage.split(run, self._runs)
        stage.unroll(row)
        stage.vectorize(place)
        self._balanced.arrange(schedule, stage, tile)
        self._terms.arrange(schedule, stage, tile)
        factors = schedule[self._factors]
        factors.compute_at(stage, tile)
        *_, number, row, k = factors.op.axis
        last, k = factors.split(k, self._depth)
        run, k = factors.split(k, _RUN)
        factors.reorder(row, last, run, number, k)
        factors.unroll(number)
        factors.vectorize(k)


def _place(position: Expr, blocks: int, size: int) -> tuple[Expr, Expr, Expr]:
    """The tile, the block in that, and the place in the block."""
    return position // (blocks * size), position // size % blocks, position % size
