"""Matrix products, and the 1x1 convolutions that are nothing else."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright import dtypes
from tilewright.kernels.product import Product
from tilewright.kernels.tasks import MOST_THREADS, Cut, even_step, share_panels
from tilewright.kernels.tiles import (
    DEPTH_STEP,
    RegisterTile,
    best_register_tile,
    depth_step_for,
    even_steps,
    in_tiles,
    pack_panels,
    product_traits,
    register_tiles,
    schedule_tiles,
    tail_for,
)
from tilewright.kernels.workload import Template, Traits, Workload
from tilewright.loops import index
from tilewright.loops.expr import Expr
from tilewright.schedule.schedule import Schedule
from tilewright.tensors.broadcasting import broadcast_indices
from tilewright.tensors.tensor import Reduction, compute, reduce_axis


@dataclass(frozen=True)
class Matmul(Template):
    tile_rows: int
    tile_columns: int
    tile_depth: int | None  # None sums the whole depth in registers
    block_rows: int  # these rows stay in the cache while the panels go by
    is_panel_major: bool  # whether neighbouring tasks share a panel, or else their block

    @classmethod
    def default(cls, workload: Workload) -> Matmul:
        product, machine = Product.of(workload), workload.machine
        rows, depth, columns = product.sizes(workload)
        tile = best_register_tile(
            rows,
            columns,
            workload.lanes,
            machine,
            stride=depth,
            # Four vectors of sums keep up with the memory, and narrower panels give more tasks.
            widest=max(4, columns // workload.lanes // MOST_THREADS),
            spare=workload.multiplier.spare_registers,
        )
        element = dtypes.byte_width(workload.anchor.dtype)
        weight_bytes, panel_bytes = depth * columns * element, depth * tile.columns * element
        # What neighbouring tasks do not share is read again and again, so it should be the smaller.
        # But if the cache holds all panels, a thread does better to stay on the rows that it wrote.
        # The other 40% is for the rows and the results.
        stays_on_rows = weight_bytes <= 0.6 * machine.level2_bytes and rows > 2 * tile.rows
        # Open rows may be many. If they are few, they make one block, and the order is the same.
        is_fixed = isinstance(product.rows, int)
        is_panel_major = is_fixed and columns > rows and not stays_on_rows
        block_rows, step = machine.level2_bytes // 2 // (depth * element), None
        if stays_on_rows:
            block_rows = product.cut(workload, tile, block_rows).tiles * tile.rows
        block_rows = max(1, block_rows // tile.rows) * tile.rows
        if is_fixed:
            block_rows = even_step(rows, block_rows, tile.rows)
        if is_panel_major:
            step = depth_step_for(panel_bytes, machine)
        elif weight_bytes <= machine.level2_bytes // 8:
            block_rows = tile.rows  # small weights are cheap to reread, and memory goes by in order
        elif panel_bytes > 1.5 * machine.level1_bytes:  # then little of it survives a tile
            step = DEPTH_STEP
        return cls(tile.rows, tile.columns, step, block_rows, is_panel_major)

    @classmethod
    def candidates(cls, workload: Workload) -> Iterator[Matmul]:
        product = Product.of(workload)
        rows, depth, columns = product.sizes(workload)
        for tile in register_tiles(rows, columns, workload.lanes, workload.machine):
            for step in (None, *(step for step in (128, 256) if step < depth)):
                for block_rows in even_steps(rows, tile.rows, most=32):
                    for is_panel_major in (False, True):
                        yield cls(tile.rows, tile.columns, step, block_rows, is_panel_major)

    def traits(self, workload: Workload) -> Traits:
        product = Product.of(workload)
        rows, depth, columns = product.sizes(workload)
        tile = RegisterTile(self.tile_rows, self.tile_columns)
        slice_rows = self._cut(workload).tiles * tile.rows
        tasks = -(-rows // slice_rows) * -(-columns // tile.columns)
        traits = product_traits(tile, (rows, depth, columns), self.block_rows, tasks, workload)
        cycles = traits["cycles"] * workload.typical(index.product(product.batch))
        return traits | {"cycles": cycles, "depth_step": self.tile_depth or depth}

    def _cut(self, workload: Workload) -> Cut:
        tile = RegisterTile(self.tile_rows, self.tile_columns)
        return Product.of(workload).cut(
            workload, tile, self.block_rows, is_free=not self.tile_depth
        )

    def schedule(self, workload: Workload) -> Schedule:
        product, width = Product.of(workload, copies_words=True), self.tile_columns
        panels = workload.prepared(
            pack_panels(
                product.right_batch, (product.depth,), product.columns, width, product.right
            )
        )
        k = reduce_axis(product.depth)

        def element(*i: Expr) -> Reduction:
            *batch, row, column = i
            weight = panels[
                (*broadcast_indices(product.right_batch, batch), column // width, k, column % width)
            ]
            return workload.multiplier.sum(product.left(*batch, row, k), weight, [k])

        sums = compute((*product.batch, product.rows, product.columns), element, "sums")
        output = workload.output(sums.shape, sums)
        schedule = workload.schedule(output)
        stage, tile = schedule[output], RegisterTile(self.tile_rows, width)
        cut, tail = self._cut(workload), tail_for(workload, product.rows, tile.rows)
        if self.tile_depth is None:
            rows, panel, row, column = in_tiles(stage, tile, tail)
            share_panels(stage, rows, panel, cut, is_panel_major=self.is_panel_major)
        else:
            *_, row, column = output.op.axis
            panel, column = stage.split(column, width)
            _, row = share_panels(
                stage, row, panel, cut, tile.rows, is_panel_major=self.is_panel_major
            )
        schedule_tiles(
            schedule,
            output,
            sums,
            row,
            column,
            tile.rows,
            multiplier=workload.multiplier,
            depth_step=self.tile_depth,
            panels=panels if self.is_panel_major or self.block_rows > tile.rows else None,
            panel_loop=panel,
            tail=tail,
        )
        return schedule
