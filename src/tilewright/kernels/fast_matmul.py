"""Float32 products with constant weights, where fewer multiplications repay balancing the rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright.kernels.fast_sums import CHUNK, FastSums, FastWeights
from tilewright.kernels.product import Product
from tilewright.kernels.strassen import FEW_ROWS, STRASSEN, WHOLE, Scheme
from tilewright.kernels.tasks import has_share_for_each_thread, share_panels, share_rows
from tilewright.kernels.tiles import RegisterTile, in_tiles, product_traits
from tilewright.kernels.workload import Alternative, Template, Traits, Workload
from tilewright.loops import index
from tilewright.operators.reductions import matmul
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.stage import Stage


class _Method(NamedTuple):
    scheme: Scheme
    shared_scheme: Scheme  # for rows that are few, or few for each thread
    # A thread that streams all the weights past fewer rows than this waits for them.
    least_rows: int
    # Preparing a row costs as much as this many more columns, and finishing a result as much as
    # this many more terms.
    row_columns: int
    result_terms: int


# By whether Strassen's method is used.
_METHODS = {False: _Method(WHOLE, WHOLE, 32, 18, 7), True: _Method(STRASSEN, FEW_ROWS, 48, 30, 17)}
# Strassen's weights take 1.75 times the memory. A model with larger matrices takes gigabytes.
_MOST_STRASSEN_WEIGHTS = 3 << 20
# Paired steps run at 1.2 times the peak alone, and in this share of the time among all else.
_PAIRED_SHARE = 0.88
# The estimate is rough, and a tie should go to the plain method, which is more accurate.
_MOST_SHARE = 0.96
# The sums of this many tiles, in one panel, still share the level 1 cache with a part of it.
_BLOCK_TILES = 14
# Prepared rows are read in order, so a shared block need not fit the level 2 cache.
_BLOCK_ROWS = 128
# A paired step holds two factors of a row and two sums of factors, beside two rows of the panel.
_VECTORS, _SPARE = 2, 5
# Eight sums just hide the latency of two units, and more than twenty only lengthen the code.
_LEAST_HEIGHT, _MOST_HEIGHT = 4, 10


@dataclass(frozen=True)
class FastMatmul(Template):
    """Where each thread can have enough rows, it prepares them for itself and takes them through
    all panels. Otherwise the threads prepare the rows together, and then divide the panels."""

    tile_rows: int
    tile_columns: int
    block_tiles: int  # the most that a thread prepares at a time
    is_strassen: bool

    @classmethod
    def default(cls, workload: Workload) -> FastMatmul | None:
        """None if the product does not suit these methods."""
        best = min(_settings(workload), key=lambda x: x._share_of_time(workload), default=None)
        return best if best and best._share_of_time(workload) <= _MOST_SHARE else None

    @classmethod
    def candidates(cls, workload: Workload) -> Iterator[FastMatmul]:
        for setting in _settings(workload):
            if setting._share_of_time(workload) < 1 / _MOST_SHARE:
                for tiles in (_BLOCK_TILES // 2, _BLOCK_TILES, 2 * _BLOCK_TILES):
                    yield replace(setting, block_tiles=tiles)

    def traits(self, workload: Workload) -> Traits:
        product, tile = Product.of(workload), RegisterTile(self.tile_rows, self.tile_columns)
        sizes, block = (
            product.sizes(workload),
            self.block_tiles * self._method.scheme.down * tile.rows,
        )
        traits = product_traits(tile, sizes, block, -(-sizes[0] // block), workload)
        return traits | {"cycles": product.cycles(workload) * self._share_of_time(workload)}

    def schedule(self, workload: Workload) -> Schedule:
        schedule, sums, stage = self._sums(workload, self._method.shared_scheme)
        tile, panel, _, _ = in_tiles(stage, sums.tile, tail="pad")
        cut = Product.of(workload).cut(workload, sums.tile, _BLOCK_ROWS)
        task, _ = share_panels(stage, tile, panel, cut, may_be_few=workload.operator is matmul)
        sums.arrange(schedule, stage, task, None)
        return schedule

    def alternative(self, workload: Workload) -> Alternative:
        schedule, sums, stage = self._sums(workload, self._method.scheme)
        tile, panel, row, _ = in_tiles(stage, sums.tile, tail="pad")
        least = -(-self._method.least_rows // sums.tile.rows)
        tiles = index.product([*stage.op.tensor.shape[:-2], tile.size])
        task, tile = share_rows(stage, tile, least, self.block_tiles)
        stage.reorder(panel, tile, row)
        sums.arrange(schedule, stage, panel, task)
        return Alternative(has_share_for_each_thread(tiles, least), schedule)

    @property
    def _method(self) -> _Method:
        return _METHODS[self.is_strassen]

    def _sums(self, workload: Workload, scheme: Scheme) -> tuple[Schedule, FastSums, Stage]:
        product = Product.of(workload)
        weights = workload.once(_weights, self.tile_columns, self._method.scheme)
        sums = FastSums(workload, product, weights, self.tile_rows, scheme)
        output = workload.output((*product.batch, product.rows, product.columns), sums)
        schedule = workload.schedule(output)
        return schedule, sums, schedule[output]

    def _share_of_time(self, workload: Workload) -> float:
        """Against the plain product."""
        scheme, _, _, row_columns, result_terms = self._method
        _, depth, columns = sizes = Product.of(workload).sizes(workload)
        steps = (
            scheme.down * self.tile_rows,
            scheme.across * CHUNK,
            scheme.across * self.tile_columns,
        )
        padding = math.prod(
            1 + -size % step / size for size, step in zip(sizes, steps, strict=True)
        )
        terms = _PAIRED_SHARE * scheme.products / (scheme.down * scheme.across**2)
        return padding * terms + row_columns / columns + result_terms / depth


def _weights(workload: Workload, width: int, scheme: Scheme) -> FastWeights:
    return FastWeights(workload, Product.of(workload), width, scheme)


def _settings(workload: Workload) -> list[FastMatmul]:
    """Tallest tile first. A last tile is filled up, so the height should fit the rows."""
    if not (workload.machine.can_pair_products and workload.has_even_weights):
        return []
    rows, depth, columns = Product.of(workload).sizes(workload)
    tallest = min(workload.machine.vector_unit.tallest_tile(_VECTORS, _SPARE), _MOST_HEIGHT)
    return [
        FastMatmul(height, _VECTORS * workload.lanes, _BLOCK_TILES, is_strassen)
        for is_strassen, method in _METHODS.items()
        if not is_strassen or depth * columns <= _MOST_STRASSEN_WEIGHTS
        # They gain little unless two threads can each have rows of their own.
        if rows >= 2 * method.least_rows
        for height in range(tallest, max(tallest * 2 // 3, _LEAST_HEIGHT - 1), -1)
    ]
