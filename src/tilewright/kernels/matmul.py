"""Matrix products, and the 1x1 convolutions that are nothing else."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright import dtypes
from tilewright.kernels.product import Product
from tilewright.kernels.tasks import even_step
from tilewright.kernels.tiles import (
    DEPTH_STEP,
    WANTED_TASKS,
    RegisterTile,
    best_register_tile,
    depth_step_for,
    even_steps,
    pack_panels,
    product_traits,
    register_tiles,
    schedule_tiles,
)
from tilewright.kernels.workload import Template, Traits, Workload
from tilewright.loops import index
from tilewright.loops.expr import Expr
from tilewright.operators.operator import broadcast_indices
from tilewright.schedule.schedule import Schedule
from tilewright.tensors.tensor import Reduction, compute, reduce_axis


@dataclass(frozen=True)
class Matmul(Template):
    tile_rows: int
    tile_columns: int
    tile_depth: int | None  # None sums the whole depth in registers
    block_rows: int  # a task is this many rows of one panel
    is_panel_major: bool  # whether neighbouring tasks share a panel, or else their rows

    @classmethod
    def default(cls, workload: Workload) -> Matmul:
        product, machine = Product.of(workload), workload.machine
        rows, depth, columns = map(workload.typical, (product.rows, product.depth, product.columns))
        tile = best_register_tile(
            rows,
            columns,
            workload.lanes,
            machine,
            stride=depth,
            spare=workload.multiplier.spare_registers,
        )
        element = dtypes.byte_width(workload.anchor.dtype)
        weight_bytes, panel_bytes = depth * columns * element, depth * tile.columns * element
        # What neighbouring tasks do not share is read again and again, so it should be the smaller.
        # But if the cache holds all panels, a thread does better to stay on the rows that it wrote.
        stays_on_rows = weight_bytes <= 0.6 * machine.level2_bytes and rows > 2 * tile.rows
        is_panel_major = columns > rows and not stays_on_rows
        tasks_across = -(-columns // tile.columns) * workload.typical(index.product(product.batch))
        most_rows = machine.level2_bytes // 2 // (depth * element)
        for_balance = max(rows * tasks_across // WANTED_TASKS, 4 * tile.rows)
        block_rows, step = even_step(rows, min(most_rows, for_balance), tile.rows), None
        if is_panel_major:
            step = depth_step_for(panel_bytes, machine)
        elif weight_bytes <= machine.level2_bytes // 8:
            block_rows = tile.rows  # so that memory is walked in order
        elif panel_bytes > 1.5 * machine.level1_bytes:
            step = DEPTH_STEP
        return cls(tile.rows, tile.columns, step, block_rows, is_panel_major)

    @classmethod
    def candidates(cls, workload: Workload) -> Iterator[Matmul]:
        product = Product.of(workload)
        rows, depth, columns = map(workload.typical, (product.rows, product.depth, product.columns))
        for tile in register_tiles(rows, columns, workload.lanes, workload.machine):
            for step in (None, *(step for step in (128, 256) if step < depth)):
                for block_rows in even_steps(rows, tile.rows, most=32):
                    for is_panel_major in (False, True):
                        yield cls(tile.rows, tile.columns, step, block_rows, is_panel_major)

    def traits(self, workload: Workload) -> Traits:
        product = Product.of(workload)
        rows, depth, columns = map(workload.typical, (product.rows, product.depth, product.columns))
        tasks = -(-rows // self.block_rows) * -(-columns // self.tile_columns)
        tile = RegisterTile(self.tile_rows, self.tile_columns)
        traits = product_traits(tile, (rows, depth, columns), self.block_rows, tasks, workload)
        cycles = traits["cycles"] * workload.typical(index.product(product.batch))
        return traits | {"cycles": cycles, "depth_step": self.tile_depth or depth}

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
        stage = schedule[output]
        *batch, row, column = output.op.axis
        if self.tile_depth is None:
            # A masked last block shares its code with the others.
            tile, row = stage.split(row, self.tile_rows)
            tiles = -(-self.block_rows // self.tile_rows)
            block, tile = stage.split(tile, tiles, tail="mask")
            rows = [tile, row]
        else:
            block, *rows = stage.split(row, self.block_rows)
        panel, column = stage.split(column, width)
        tasks = [*batch, panel, block] if self.is_panel_major else [*batch, block, panel]
        stage.reorder(*tasks, *rows, column)
        task = stage.fuse(*tasks)
        stage.parallel(task)
        schedule_tiles(
            schedule,
            output,
            sums,
            rows[-1],
            column,
            self.tile_rows,
            multiplier=workload.multiplier,
            depth_step=self.tile_depth,
            panels=panels if self.is_panel_major or self.block_rows > self.tile_rows else None,
            panel_loop=task,
        )
        return schedule
