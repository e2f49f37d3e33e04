"""Float32 products with constant weights, where fewer multiplications repay balancing the rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product as combinations

from tilewright.kernels.fast_sums import CHUNK, FastSums, FastWeights
from tilewright.kernels.product import Product
from tilewright.kernels.strassen import FEW_ROWS, STRASSEN, WHOLE, Scheme
from tilewright.kernels.tasks import Cut, block_size, even_step, share_panels, share_rows
from tilewright.kernels.tiles import RegisterTile, best_register_tile, product_traits
from tilewright.kernels.workload import Alternative, Template, Traits, Workload
from tilewright.loops import index
from tilewright.loops.arithmetic import FALSE
from tilewright.schedule.schedule import Schedule

# With fewer rows than this, a machine with many cores waits for Strassen's larger weights.
_LEAST_STRASSEN_ROWS = 96
# Strassen's weights take 1.75 times the memory. A model with larger matrices takes gigabytes.
_MOST_STRASSEN_WEIGHTS = 3 << 20
_LEAST_GAIN = 1.03


@dataclass(frozen=True)
class FastMatmul(Template):
    tile_rows: int
    tile_columns: int
    block_rows: int
    owns_rows: bool  # whether a task takes a block through all panels, or else a slice through one
    is_strassen: bool

    @classmethod
    def default(cls, workload: Workload) -> FastMatmul | None:
        return None

    def alternative(self, workload: Workload) -> Alternative | None:
        are_few = index.less(Product.of(workload).rows, _LEAST_STRASSEN_ROWS)
        if are_few is FALSE or not self.is_strassen:
            return None
        return Alternative(are_few, self._schedule(workload, FEW_ROWS))

    def schedule(self, workload: Workload) -> Schedule:
        return self._schedule(workload, STRASSEN if self.is_strassen else WHOLE)

    def _schedule(self, workload: Workload, scheme: Scheme) -> Schedule:
        product = Product.of(workload)
        weights = workload.once(_weights, self.tile_columns, self.is_strassen)
        sums = FastSums(workload, product, weights, self.tile_rows, scheme)
        output = workload.output((*product.batch, product.rows, product.columns), sums)
        schedule = workload.schedule(output)
        stage, block_tiles = schedule[output], -(-self.block_rows // sums.tile.rows)
        *_, row, column = output.op.axis
        tile, row = stage.split(row, sums.tile.rows, tail="pad")
        panel, column = stage.split(column, sums.tile.columns)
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
    return FastWeights(workload, Product.of(workload), width, STRASSEN if is_strassen else WHOLE)
