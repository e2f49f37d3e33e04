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
    has_share_for_each_thread,
    share_panels,
    share_rows,
)
from tilewright.kernels.tiles import (
    RegisterTile,
    best_register_tile,
    in_tiles,
    product_traits,
)
from tilewright.kernels.workload import Alternative, Template, Traits, Workload
from tilewright.loops import index
from tilewright.loops.arithmetic import FALSE
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.stage import Stage

# A thread that streams all the weights past fewer rows than this waits for them. The second number
# is for Strassen's, which are more.
_LEAST_OWN_ROWS = 32, 48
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
# The sums of this many tiles, in one panel, still share the level 1 cache with a part of it.
_BLOCK_TILES = 14
# Prepared rows are read in order, so a shared block need not fit the level 2 cache.
_BLOCK_ROWS = 128
# A paired step holds two factors of a row and two sums of factors, beside two rows of the panel.
_PAIRED_VECTORS, _PAIRED_SPARE = 2, 5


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
        choices = {
            (tile, is_strassen): _share_of_time(workload, tile, is_strassen)
            for is_strassen in _methods(workload)
            for tile in _tiles(workload)
        }
        if min(choices.values(), default=1) > _MOST_SHARE:
            return None
        tile, is_strassen = min(choices, key=choices.__getitem__)
        return cls(tile.rows, tile.columns, _BLOCK_TILES, is_strassen)

    @classmethod
    def candidates(cls, workload: Workload) -> Iterator[FastMatmul]:
        for is_strassen, tile in combinations(_methods(workload), _tiles(workload)):
            if _share_of_time(workload, tile, is_strassen) < 1 / _MOST_SHARE:
                yield from (cls(tile.rows, tile.columns, n, is_strassen) for n in (8, 14, 28))

    def traits(self, workload: Workload) -> Traits:
        product, tile = Product.of(workload), RegisterTile(self.tile_rows, self.tile_columns)
        sizes, block_rows = product.sizes(workload), self.block_tiles * self._height
        traits = product_traits(tile, sizes, block_rows, -(-sizes[0] // block_rows), workload)
        share = _share_of_time(workload, tile, self.is_strassen)
        return traits | {"cycles": product.cycles(workload) * share}

    def alternative(self, workload: Workload) -> Alternative | None:
        product = Product.of(workload)
        tiles = index.product([*product.batch, index.ceil_divide(product.rows, self._height)])
        are_many = has_share_for_each_thread(tiles, self._least_tiles)
        if are_many is FALSE:
            return None
        schedule, sums, stage = self._sums(workload, _scheme(self.is_strassen))
        tile, panel, row, _ = in_tiles(stage, sums.tile, tail="pad")
        task, tile = share_rows(stage, tile, self._least_tiles, self.block_tiles)
        stage.reorder(panel, tile, row)
        sums.arrange(schedule, stage, panel, task)
        return Alternative(are_many, schedule)

    def schedule(self, workload: Workload) -> Schedule:
        schedule, sums, stage = self._sums(workload, FEW_ROWS if self.is_strassen else WHOLE)
        tile, panel, _, _ = in_tiles(stage, sums.tile, tail="pad")
        cut = Product.of(workload).cut(workload, sums.tile, _BLOCK_ROWS)
        sums.arrange(schedule, stage, share_panels(stage, tile, panel, cut)[0], None)
        return schedule

    @property
    def _height(self) -> int:
        return _scheme(self.is_strassen).down * self.tile_rows

    @property
    def _least_tiles(self) -> int:
        return -(-_LEAST_OWN_ROWS[self.is_strassen] // self._height)

    def _sums(self, workload: Workload, scheme: Scheme) -> tuple[Schedule, FastSums, Stage]:
        product = Product.of(workload)
        weights = workload.once(_weights, self.tile_columns, self.is_strassen)
        sums = FastSums(workload, product, weights, self.tile_rows, scheme)
        output = workload.output((*product.batch, product.rows, product.columns), sums)
        schedule = workload.schedule(output)
        return schedule, sums, schedule[output]


def _weights(workload: Workload, width: int, is_strassen: bool) -> FastWeights:
    return FastWeights(workload, Product.of(workload), width, _scheme(is_strassen))


def _scheme(is_strassen: bool) -> Scheme:
    return STRASSEN if is_strassen else WHOLE


def _methods(workload: Workload) -> list[bool]:
    """Whether it may be done without Strassen's method, and with it."""
    if not workload.has_even_weights:
        return []
    rows, depth, columns = Product.of(workload).sizes(workload)
    are_possible = workload.machine.can_pair_products, depth * columns <= _MOST_STRASSEN_WEIGHTS
    # They gain little unless two threads can each have rows of their own.
    return [n for n in (False, True) if are_possible[n] and rows >= 2 * _LEAST_OWN_ROWS[n]]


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
