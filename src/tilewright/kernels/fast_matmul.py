"""Float32 products with constant weights, where fewer multiplications repay balancing the rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product as combinations

from tilewright.kernels.fast_sums import CHUNK, FastSums, FastWeights
from tilewright.kernels.product import Product
from tilewright.kernels.strassen import FEW_ROWS, STRASSEN, WHOLE, Scheme
from tilewright.kernels.tasks import (
    FULL_SPEED_TILES,
    MOST_TASKS,
    share_panels,
    share_rows,
)
from tilewright.kernels.tiles import (
    RegisterTile,
    best_register_tile,
    even_steps,
    in_tiles,
    product_traits,
)
from tilewright.kernels.workload import Alternative, Template, Traits, Workload
from tilewright.loops import index
from tilewright.loops.arithmetic import FALSE
from tilewright.schedule.schedule import Schedule

# With fewer rows than this, a machine with many cores waits for Strassen's larger weights.
_LEAST_STRASSEN_ROWS = 96
# Strassen's weights take 1.75 times the memory. A model with larger matrices takes gigabytes.
_MOST_STRASSEN_WEIGHTS = 3 << 20
# A product's time, as a share of the plain one's, has three parts. The first is its terms. Paired
# steps run at 1.2 times the peak alone, and at this share of the time among all else.
_PAIRED_SHARE = 0.88
# Preparing a row costs as much as this many more columns, and finishing a result as much as this
# many more terms. Each is given without and with Strassen's method.
_ROW_COLUMNS, _RESULT_TERMS = (18, 30), (7, 17)
# The estimate is rough, and a tie should go to the plain method, which is more accurate.
_MOST_SHARE = 0.96
# Rows are read in order, so a block need not fit the level 2 cache. One of this many slices reads
# the weights seldom enough.
_BLOCK_SLICES = 4
# A paired step holds two factors of a row and two sums of factors, beside two rows of the panel.
_PAIRED_VECTORS, _PAIRED_SPARE = 2, 5


@dataclass(frozen=True)
class FastMatmul(Template):
    tile_rows: int
    tile_columns: int
    block_rows: int
    owns_rows: bool  # whether a task takes a block through all panels, or else a slice through one
    is_strassen: bool

    @classmethod
    def default(cls, workload: Workload) -> FastMatmul | None:
        """None if the product does not suit these methods."""
        choices = {
            (tile, is_strassen): _share_of_time(workload, tile, is_strassen)
            for is_strassen in _methods(workload)
            for tile in _tiles(workload)
        }
        if min(choices.values(), default=1) > _MOST_SHARE:
            return None
        tile, is_strassen = min(choices, key=choices.__getitem__)
        rows = Product.of(workload).sizes(workload)[0]
        height = _scheme(is_strassen).down * tile.rows
        slice_rows = FULL_SPEED_TILES * height
        # Rows that a task prepares for itself stay in its cache, but there must be many of them.
        owns_rows = rows >= slice_rows * MOST_TASKS // 2
        block_rows = slice_rows * (1 if owns_rows else _BLOCK_SLICES)
        return cls(tile.rows, tile.columns, block_rows, owns_rows, is_strassen)

    @classmethod
    def candidates(cls, workload: Workload) -> Iterator[FastMatmul]:
        rows = Product.of(workload).sizes(workload)[0]
        for is_strassen, tile in combinations(_methods(workload), _tiles(workload)):
            if _share_of_time(workload, tile, is_strassen) < 1 / _MOST_SHARE:
                steps = even_steps(rows, _scheme(is_strassen).down * tile.rows, most=32)
                for block_rows, owns_rows in combinations(steps[-4:], (False, True)):
                    yield cls(tile.rows, tile.columns, block_rows, owns_rows, is_strassen)

    def traits(self, workload: Workload) -> Traits:
        product, tile = Product.of(workload), RegisterTile(self.tile_rows, self.tile_columns)
        rows, _, columns = sizes = product.sizes(workload)
        tasks = -(-rows // self.block_rows) * (1 if self.owns_rows else -(-columns // tile.columns))
        share = _share_of_time(workload, tile, self.is_strassen)
        traits = product_traits(tile, sizes, self.block_rows, tasks, workload)
        return traits | {"cycles": product.cycles(workload) * share}

    def alternative(self, workload: Workload) -> Alternative | None:
        are_few = index.less(Product.of(workload).rows, _LEAST_STRASSEN_ROWS)
        if are_few is FALSE or not self.is_strassen:
            return None
        return Alternative(are_few, self._schedule(workload, FEW_ROWS))

    def schedule(self, workload: Workload) -> Schedule:
        return self._schedule(workload, _scheme(self.is_strassen))

    def _schedule(self, workload: Workload, scheme: Scheme) -> Schedule:
        product = Product.of(workload)
        weights = workload.once(_weights, self.tile_columns, self.is_strassen)
        sums = FastSums(workload, product, weights, self.tile_rows, scheme)
        output = workload.output((*product.batch, product.rows, product.columns), sums)
        schedule = workload.schedule(output)
        stage, block_tiles = schedule[output], -(-self.block_rows // sums.tile.rows)
        tile, panel, row, _ = in_tiles(stage, sums.tile, tail="pad")
        if self.owns_rows:
            task, tile = share_rows(stage, tile, block_tiles)
            stage.reorder(panel, tile, row)
            sums.arrange(schedule, stage, panel, task)
        else:
            task, tile = share_panels(
                stage, tile, panel, product.cut(workload, sums.tile, self.block_rows)
            )
            sums.arrange(schedule, stage, task, None)
        return schedule


def _weights(workload: Workload, width: int, is_strassen: bool) -> FastWeights:
    return FastWeights(workload, Product.of(workload), width, _scheme(is_strassen))


def _scheme(is_strassen: bool) -> Scheme:
    return STRASSEN if is_strassen else WHOLE


def _methods(workload: Workload) -> list[bool]:
    """Whether it may be done without Strassen's method, and with it."""
    if not workload.has_even_weights:
        return []
    rows, depth, columns = Product.of(workload).sizes(workload)
    is_fit = rows >= _LEAST_STRASSEN_ROWS and depth * columns <= _MOST_STRASSEN_WEIGHTS
    return [False] * workload.machine.can_pair_products + [True] * is_fit


def _tiles(workload: Workload) -> list[RegisterTile]:
    """Tallest first. A last tile is filled up, so the height should fit the rows."""
    machine, lanes = workload.machine, workload.lanes
    if not machine.can_pair_products:
        rows, _, columns = Product.of(workload).sizes(workload)
        return [best_register_tile(-(-rows // 2), -(-columns // 2), lanes, machine, stride=1)]
    tallest = machine.vector_unit.tallest_tile(_PAIRED_VECTORS, _PAIRED_SPARE)
    # Beyond this, the addresses' offsets and the code grow, and nothing is gained.
    tallest = min(tallest, 10)
    heights = range(tallest, max(tallest * 2 // 3, 3), -1)
    return [RegisterTile(height, _PAIRED_VECTORS * lanes) for height in heights]


def _share_of_time(workload: Workload, tile: RegisterTile, is_strassen: bool) -> float:
    """Against the plain product."""
    sizes, scheme = Product.of(workload).sizes(workload), _scheme(is_strassen)
    steps = scheme.down * tile.rows, scheme.across * CHUNK, scheme.across * tile.columns
    padding = math.prod(
        -(-size // step) * step / size for size, step in zip(sizes, steps, strict=True)
    )
    share = scheme.products / (scheme.down * scheme.across**2)
    share *= _PAIRED_SHARE if workload.machine.can_pair_products else 1
    return (
        padding * share
        + _ROW_COLUMNS[is_strassen] / sizes[2]
        + _RESULT_TERMS[is_strassen] / sizes[1]
    )
