"""Direct convolution, plain or grouped: a matrix product whose rows are output pixels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from tilewright import dtypes
from tilewright.kernels.padding import share_of_taps, skipping_axes, tests_for_data
from tilewright.kernels.pointwise import is_at_most
from tilewright.kernels.product import Product
from tilewright.kernels.stacking import gains_by_stacking, stacked_rows
from tilewright.kernels.tasks import COSTLY_TASKS, MOST_THREADS, Cut, even_step, share
from tilewright.kernels.tiles import (
    RegisterTile,
    best_register_tile,
    depth_step_for,
    even_steps,
    pack_panels,
    product_traits,
    register_tiles,
    schedule_tiles,
    tail_for,
)
from tilewright.kernels.workload import Template, Traits, Workload
from tilewright.loops import index
from tilewright.loops.expr import Expr, Shape, Size
from tilewright.operators.movement import transpose
from tilewright.operators.windows import Window
from tilewright.schedule.schedule import Schedule
from tilewright.tensors.tensor import Axis, Reduction, compute, reduce_axis

# Enough for several register tiles, so that a band's remainder counts for little.
_LEAST_BAND_PIXELS = 48
# A band of a 1-D convolution. With its padding and any usual number of channels, it stays cached.
_MOST_BAND_PIXELS = 192


@dataclass(frozen=True)
class DirectConvolution(Template):
    tile_ic: int | None  # input channels summed in registers at a time; None is all
    tile_oc: int  # output channels in a register tile
    tile_ow: int  # pixels in a register tile, which may run on into the next row
    tile_oh: int  # output rows in a task's band; a 1-D convolution's bands follow from its size
    unroll_kw: bool
    is_panel_major: bool  # whether neighbouring tasks share weights, or else pixels

    @classmethod
    def default(cls, workload: Workload) -> DirectConvolution:
        *_, width = _rows_of_pixels(workload)
        *outer, height, pixels = map(workload.typical, _rows_of_pixels(workload))
        groups, window = workload.attributes["groups"], workload.attributes["window"]
        outputs, inputs = _group_channels(workload)
        is_panel_major = outputs > math.prod(outer) * height * pixels
        rows = 1
        if isinstance(width, int):
            panels = -(-outputs // (4 * workload.lanes)) if is_panel_major else 1
            for_balance = -(-height * math.prod(outer) * panels // MOST_THREADS)
            rows = even_step(height, max(for_balance, -(-_LEAST_BAND_PIXELS // pixels)))
        run, depth = pixels if min(rows, pixels) > 1 else None, inputs * math.prod(window.shape)
        stride = groups * inputs * window.strides[-1]
        tile = best_register_tile(
            rows * pixels,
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
        rows = rows if len(window.shape) > 1 else 1
        return cls(step, tile.columns, tile.rows, rows, unroll_kw, is_panel_major)

    @classmethod
    def candidates(cls, workload: Workload) -> Iterator[DirectConvolution]:
        *_, height, width, _ = 1, *workload.anchor.shape[1:]
        window = workload.attributes["window"]
        outputs, inputs = _group_channels(workload)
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
        outputs, inputs = _group_channels(workload)
        depth = inputs * math.prod(workload.attributes["window"].shape)
        rows = batch * math.prod(sizes)
        band = self._band_rows(workload) * workload.typical(_rows_of_pixels(workload)[-1])
        tasks = -(-rows // band) * (-(-channels // self.tile_oc) if self.is_panel_major else 1)
        tile = RegisterTile(self.tile_ow, self.tile_oc)
        traits = product_traits(tile, (rows, depth, max(outputs, 1)), band, tasks, workload)
        return traits | {
            "cycles": traits["cycles"] * share_of_taps(workload, self.tile_ow, self.tile_oh),
            "depth_step": self.tile_ic or depth,
            "straddles_rows": 1 + (self.tile_oh > 1 and sizes[-1] % self.tile_ow > 0),
        }

    def schedule(self, workload: Workload) -> Schedule:
        skipped = skipping_axes(workload, self.tile_ow, self.tile_oh)
        sums = _Sums(workload, self._band_rows(workload), self.tile_oc)
        skipped = 0 if sums.is_stacked else skipped
        schedule = workload.schedule(sums.output)
        stage = schedule[sums.output]
        *outer, y, x, group, column = sums.output.op.axis
        band, y = stage.split(y, sums.band_rows)
        panel, column = stage.split(column, self.tile_oc)
        pixels, weights = [*outer, band], [group, panel]
        loops = weights + pixels if self.is_panel_major else pixels + weights
        stage.reorder(*loops, y, x, column)
        bands = workload.typical(index.product(axis.size for axis in pixels))
        # Then a task copies its own band, with the padding, and takes it through all panels.
        owns_band = not self.is_panel_major and bands >= COSTLY_TASKS // 2
        task = share(stage, *(pixels if owns_band else loops))
        *_, tap, _ = sums.total.op.reduce_axis[: len(sums.window.shape) + 1]
        schedule_tiles(
            schedule,
            sums.output,
            sums.total,
            stage.fuse(y, x),
            column,
            self.tile_ow,
            multiplier=workload.multiplier,
            depth_step=self.tile_ic,
            panels=sums.panels if self.is_panel_major else None,
            panel_loop=task,
            unrolled=[tap] if self.unroll_kw or skipped == len(sums.window.shape) else [],
            tail=tail_for(workload, x.size, self.tile_ow),
        )
        place = sums.tapped(*sums.total.op.axis[1:])
        schedule[sums.total].needed_where(*tests_for_data(workload, place[:skipped]))
        sums.arrange_input(schedule, task if owns_band else None)
        return schedule

    def _band_rows(self, workload: Workload) -> int:
        if len(workload.attributes["window"].shape) > 1:
            return self.tile_oh
        batch, length, channels = map(workload.typical, workload.anchor.shape)
        tiles, most = (-(-count // self.tile_ow) for count in (length, _MOST_BAND_PIXELS))
        across = batch * (-(-channels // self.tile_oc) if self.is_panel_major else 1)
        return (
            self.tile_ow
            * Cut.of(
                tiles, most, across, Product.of(workload).cycles(workload), is_free=False
            ).tiles
        )


class _Sums:
    """`total` is [image, *layers, band, group, pixel, output channel]."""

    def __init__(self, workload: Workload, band_rows: int, panel_width: int) -> None:
        (source, weight), multiplier = workload.operands, workload.multiplier
        window, groups = workload.attributes["window"], workload.attributes["groups"]
        # A few channels, as in an image, are copied plane by plane, so that the copy is vectorised.
        is_planar = is_at_most(source.shape[-1], workload.lanes // 2)
        self.is_stacked = is_planar and gains_by_stacking(workload)
        if self.is_stacked:
            source, weight, window = stacked_rows(workload)
        elif not is_planar:
            source = workload.in_order(source)
        self.window: Window = window
        self.band_rows, self._taps, rank = band_rows, window.taps(), len(window.shape)
        self._is_in_place = (
            source.is_placeholder
            and workload.has_whole_words(source, groups)
            and not window.is_padded
        )
        data, weight = workload.words(source, -1, groups), workload.words(weight, 1)
        *outer, height, self._width = _rows_of_pixels(workload)
        outputs, inputs = index.plain(workload.anchor.shape[-1] // groups), weight.shape[1]

        def factor(group: Expr, *i: Expr) -> Expr:
            return weight[(group * outputs + i[-1], i[-2], *i[:-2])]

        layout = (*window.shape, inputs)
        self.panels = workload.prepared(
            pack_panels((groups,), layout, outputs, panel_width, factor)
        )
        fill = multiplier.repeated(workload.attributes.get("fill", 0))
        order = (0, rank + 1, *range(1, rank + 1)) if is_planar else tuple(range(rank + 2))
        self._staged = transpose.formula(workload.inlined(window.padded(data, fill)), order=order)
        channel = reduce_axis(inputs, "ic")

        def element(image: Expr, *i: Expr) -> Reduction:
            *_, group, _, column = i
            place = (image, *self.tapped(*i), group * inputs + channel)
            terms = [*self._taps, channel]
            factor = self.panels[(group, column // panel_width, *terms, column % panel_width)]
            return multiplier.sum(self._staged[[place[axis] for axis in order]], factor, terms)

        def result(*i: Expr) -> Expr:
            *outer, y, x, group, column = i
            return self.total[
                (*outer, y // band_rows, group, y % band_rows * self._width + x, column)
            ]

        bands = index.ceil_divide(height, band_rows)
        self.total = compute(
            (*outer, bands, groups, band_rows * self._width, outputs), element, "sums"
        )
        self.output = workload.output((*outer, height, self._width, groups, outputs), result)

    def tapped(self, *i: Expr) -> list[Size]:
        """Where an element of `total`, given without its image, reads the padded input."""
        *layers, band, _, pixel, _ = i
        row, x = index.unravel(pixel, (self.band_rows, self._width))
        position = [*layers, band * self.band_rows + row, x]
        return self.window.source(position[: len(self._taps)], self._taps)

    def arrange_input(self, schedule: Schedule, band: Axis | None) -> None:
        """It is padded for each `band`, or else beforehand."""
        copy = schedule[self._staged]
        if self._is_in_place:
            copy.compute_inline()
            return
        if band is None:
            share(copy, *copy.op.axis[:2])
        else:
            copy.compute_at(schedule[self.output], band)
        copy.vectorize(copy.op.axis[-1])


def _rows_of_pixels(workload: Workload) -> Shape:
    """(image, *layers, row, pixel). A 1-D convolution has rows of one pixel."""
    *sizes, _ = workload.anchor.shape
    return (*sizes, 1) if len(sizes) == 2 else tuple(sizes)


def _group_channels(workload: Workload) -> tuple[int, int]:
    """The outputs of one group, and its words of input at one tap."""
    outputs, inputs = map(workload.typical, workload.operands[1].shape[:2])
    return outputs // workload.attributes["groups"], -(-inputs // workload.multiplier.depth)
