"""Direct convolution, plain or grouped: a matrix product whose rows are output pixels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from tilewright import dtypes
from tilewright.kernels.padding import share_of_taps, skipping_axes, tests_for_data
from tilewright.kernels.pointwise import is_at_most
from tilewright.kernels.stacking import gains_by_stacking, stacked_rows
from tilewright.kernels.tasks import even_step
from tilewright.kernels.tiles import (
    TYPICAL_BATCH,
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
from tilewright.loops.expr import Expr, Size
from tilewright.operators.movement import transpose
from tilewright.operators.windows import Window
from tilewright.schedule.schedule import Schedule
from tilewright.tensors.tensor import Reduction, compute, reduce_axis


@dataclass(frozen=True)
class DirectConvolution(Template):
    tile_ic: int | None  # input channels summed in registers at a time; None is all
    tile_oc: int  # output channels in a register tile
    tile_ow: int  # pixels in a register tile, which may run on into the next row
    tile_oh: int  # output rows in a task's band
    unroll_kw: bool
    is_panel_major: bool  # whether neighbouring tasks share weights, or else pixels

    @classmethod
    def default(cls, workload: Workload) -> DirectConvolution:
        batch, *sizes, channels = workload.anchor.shape
        *layers, height, width = 1, *sizes
        groups, window = workload.attributes["groups"], workload.attributes["window"]
        outputs, inputs = workload.typical(channels) // groups, _input_words(workload)
        is_open = isinstance(batch, Expr)
        planes = TYPICAL_BATCH if is_open else workload.typical(index.product([batch, *layers]))
        is_panel_major = outputs > workload.typical(index.product([planes, height, width]))
        rows = 1
        if isinstance(width, int):
            panels = -(-outputs // (4 * workload.lanes))
            for_balance = (
                workload.typical(height)
                * planes
                * groups
                * (panels if is_panel_major else 1)
                // WANTED_TASKS
            )
            rows = even_step(
                workload.typical(height), max(for_balance, -(-48 // workload.typical(width)))
            )
        run, depth = workload.typical(width) if rows > 1 else None, inputs * math.prod(window.shape)
        stride = groups * inputs * window.strides[-1]
        tile = best_register_tile(
            rows * workload.typical(width),
            outputs,
            workload.lanes,
            workload.machine,
            stride=stride,
            run=run,
            depth=depth,
            spare=workload.multiplier.spare_registers,
            share=lambda pixels: share_of_taps(workload, pixels, rows),
        )
        unroll_kw = inputs * window.shape[-1] <= 32
        panel_bytes = depth * tile.columns * dtypes.byte_width(workload.anchor.dtype)
        step = depth_step_for(panel_bytes, workload.machine) if is_panel_major else None
        return cls(step, tile.columns, tile.rows, rows, unroll_kw, is_panel_major)

    @classmethod
    def candidates(cls, workload: Workload) -> Iterator[DirectConvolution]:
        *_, height, width, channels = 1, *workload.anchor.shape[1:]
        groups, window = workload.attributes["groups"], workload.attributes["window"]
        outputs, inputs = workload.typical(channels) // groups, _input_words(workload)
        steps = (None, 128) if inputs > 128 else (None,)
        unrolling = (False, True) if inputs * window.shape[-1] <= 96 else (False,)
        for rows in (
            even_steps(workload.typical(height), most=16) if isinstance(width, int) else (1,)
        ):
            tiles = register_tiles(
                rows * workload.typical(width), outputs, workload.lanes, workload.machine
            )
            for step, tile, *choices in product(steps, tiles, unrolling, (False, True)):
                yield cls(step, tile.columns, tile.rows, rows, *choices)

    def traits(self, workload: Workload) -> Traits:
        batch, *sizes, channels = map(workload.typical, workload.anchor.shape)
        outputs, inputs = channels // workload.attributes["groups"], _input_words(workload)
        depth = inputs * math.prod(workload.attributes["window"].shape)
        rows, band = batch * math.prod(sizes), self.tile_oh * sizes[-1]
        tasks = -(-rows // band) * (-(-channels // self.tile_oc) if self.is_panel_major else 1)
        tile = RegisterTile(self.tile_ow, self.tile_oc)
        traits = product_traits(tile, (rows, depth, max(outputs, 1)), band, tasks, workload)
        return traits | {
            "cycles": traits["cycles"] * share_of_taps(workload, self.tile_ow, self.tile_oh),
            "depth_step": self.tile_ic or depth,
            "straddles_rows": 1 + (self.tile_oh > 1 and sizes[-1] % self.tile_ow > 0),
        }

    def schedule(self, workload: Workload) -> Schedule:
        (source, weight), multiplier = workload.operands, workload.multiplier
        window: Window = workload.attributes["window"]
        # A few channels, as in an image, are copied plane by plane, so that the copy is vectorised.
        is_planar = is_at_most(source.shape[-1], workload.lanes // 2)
        skipped = skipping_axes(workload, self.tile_ow, self.tile_oh)
        if is_planar and gains_by_stacking(workload):
            (source, weight, window), skipped = stacked_rows(workload), 0
        groups, rank = workload.attributes["groups"], len(window.shape)
        data, weight = workload.words(source, -1, groups), workload.words(weight, 1)
        batch, *sizes, channels = workload.anchor.shape
        # A 1-D convolution has a single row, and a 3-D one has layers of rows.
        *layers, height, width = [1] * (rank == 1) + sizes
        outputs, inputs = index.plain(channels // groups), weight.shape[1]
        band_rows, panel_width = self.tile_oh, self.tile_oc

        panels = workload.prepared(
            pack_panels(
                (groups,),
                (*window.shape, inputs),
                outputs,
                panel_width,
                lambda group, *i: weight[(group * outputs + i[-1], i[-2], *i[:-2])],
            )
        )
        padded = window.padded(data, multiplier.repeated(workload.attributes.get("fill", 0)))
        order = (0, rank + 1, *range(1, rank + 1)) if is_planar else tuple(range(rank + 2))
        staged = transpose.formula(padded, order=order)
        taps, channel = window.taps(), reduce_axis(inputs, "ic")

        def tapped(*i: Expr) -> list[Size]:
            *layer, band, _, pixel, _ = i
            row, x = index.unravel(pixel, (band_rows, width))
            return window.source([*layer, band * band_rows + row, x][-rank:], taps)

        def element(image: Expr, *i: Expr) -> Reduction:
            *_, group, _, column = i
            place = (image, *tapped(*i), group * inputs + channel)
            factor = panels[(group, column // panel_width, *taps, channel, column % panel_width)]
            return multiplier.sum(staged[[place[axis] for axis in order]], factor, [*taps, channel])

        bands = index.ceil_divide(height, band_rows)
        sums = compute((batch, *layers, bands, groups, band_rows * width, outputs), element, "sums")

        def result(*i: Expr) -> Expr:
            *outer, y, x, group, column = i
            return sums[(*outer, y // band_rows, group, y % band_rows * width + x, column)]

        output = workload.output((batch, *layers, height, width, groups, outputs), result)
        schedule = workload.schedule(output)
        stage = schedule[output]
        *outer, y, x, group, column = output.op.axis
        band, y = stage.split(y, band_rows)
        panel, column = stage.split(column, panel_width)
        pixels, weights = [*outer, band], [group, panel]
        stage.reorder(
            *(weights + pixels if self.is_panel_major else pixels + weights), y, x, column
        )
        band_count = workload.typical(index.product(axis.size for axis in pixels))
        stages_each_band = not self.is_panel_major and band_count >= WANTED_TASKS // 2
        if stages_each_band:
            task = stage.fuse(*pixels)
        else:
            task = stage.fuse(*stage.leaves[: len(pixels) + 2])
        stage.parallel(task)
        schedule_tiles(
            schedule,
            output,
            sums,
            stage.fuse(y, x),
            column,
            self.tile_ow,
            multiplier=multiplier,
            depth_step=self.tile_ic,
            panels=panels if self.is_panel_major else None,
            panel_loop=task,
            unrolled=[taps[-1]] if self.unroll_kw or skipped == rank else [],
        )
        schedule[sums].needed_where(*tests_for_data(workload, tapped(*sums.op.axis[1:])[:skipped]))

        schedule[padded].compute_inline()
        copy = schedule[staged]
        is_in_place = source.is_placeholder and workload.has_whole_words(source, groups)
        if is_in_place and not window.is_padded:
            copy.compute_inline()
        elif stages_each_band:
            copy.compute_at(stage, task)
            copy.vectorize(staged.op.axis[-1])
        else:
            copy.parallel(copy.fuse(*staged.op.axis[:2]))
            copy.vectorize(staged.op.axis[-1])
        return schedule


def _input_words(workload: Workload) -> int:
    """In one group, at one tap."""
    return -(-workload.typical(workload.operands[1].shape[1]) // workload.multiplier.depth)
