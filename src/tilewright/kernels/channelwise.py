"""Depthwise convolution and pooling: windows that keep channels apart, one to each lane."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright import dtypes
from tilewright.kernels.pointwise import is_at_most
from tilewright.kernels.taps import Totals, pool_totals, window_output, window_totals
from tilewright.kernels.tasks import block_size, even_step, share
from tilewright.kernels.workload import Template, Workload
from tilewright.loops import index
from tilewright.loops.expr import Size
from tilewright.operators import windows
from tilewright.operators.windows import Window
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.stage import Stage
from tilewright.tensors.tensor import Axis, compute

# Up to this many taps, a window waits for memory and not for arithmetic.
_FEW_TAPS = 9
# Unrolled taps share their loads. More than these would overflow the cache of decoded instructions.
_MOST_UNROLLED_TAPS = 64
_STREAMED_PIXELS = 4
# A task reads at least two cache lines of each pixel, as the hardware fetches them in pairs.
_LEAST_VECTORS = 4
# Neighbouring tasks both pool one window's reach of columns, which should be a small part of each.
_LEAST_REACHES = 4
# More pixels in a tile gain nothing, and each adds a copy of it for a row of open width.
_MOST_PIXELS = 8


@dataclass(frozen=True)
class Channelwise(Template):
    tile_ow: int  # pixels in a register tile; neighbours share most of their loads
    unroll_kw: bool

    @classmethod
    def default(cls, workload: Workload) -> Channelwise:
        window, data = workload.attributes["window"], workload.operands[0]
        # Each pixel takes a register for its sum and one for its input, and the weight takes one.
        most = min((workload.machine.vector_unit.registers - 1) // 2, _MOST_PIXELS)
        size = workload.typical(data.length) * dtypes.byte_width(data.dtype)
        if size > workload.machine.level2_bytes and math.prod(window.shape) <= _FEW_TAPS:
            # A narrow tile reads nearly in order, which the hardware's prefetcher can follow.
            most = max(1, _STREAMED_PIXELS // window.strides[-1])
        width = workload.typical(workload.anchor.shape[-2])
        return cls(even_step(width, most), window.shape[-1] <= _MOST_UNROLLED_TAPS)

    @classmethod
    def candidates(cls, workload: Workload) -> Iterator[Channelwise]:
        width = workload.typical(workload.anchor.shape[-2])
        limits = range(1, workload.machine.vector_unit.registers // 2 + 1)
        for tile_ow in sorted({even_step(width, most) for most in limits}):
            yield cls(tile_ow, False)
            if workload.attributes["window"].shape[-1] <= _MOST_UNROLLED_TAPS:
                yield cls(tile_ow, True)

    def schedule(self, workload: Workload) -> Schedule:
        if halves := _split_window(workload):
            return self._in_two_passes(workload, *halves)
        totals = window_totals(workload, workload.lanes, skips_rows=True)
        schedule = workload.schedule(window_output(workload, totals.tensor))
        self._in_tasks(workload, schedule, totals, _terms(totals), least_tiles=1)
        return schedule

    def _in_two_passes(self, workload: Workload, down: Window, along: Window) -> Schedule:
        """A task pools the columns that it needs into a line, and then pools along that."""
        columns = pool_totals(workload, workload.in_order(workload.operands[0]), down)
        line = compute(columns.tensor.shape, columns.tensor, "line")
        totals = pool_totals(workload, line, along)
        schedule = workload.schedule(window_output(workload, totals.tensor))
        least = -(-_LEAST_REACHES * along.reaches[-1] // self.tile_ow)
        terms = index.plain(_terms(columns) + _terms(totals))
        task = self._in_tasks(workload, schedule, totals, terms, least)
        schedule[line].compute_at(schedule[schedule.outputs[0]], task)
        _, vector = self._tiles(schedule[line], workload.lanes)
        self._in_registers(schedule, columns, schedule[line], vector)
        return schedule

    def _in_tasks(
        self, workload: Workload, schedule: Schedule, totals: Totals, terms: Size, least_tiles: int
    ) -> Axis:
        stage, lanes = schedule[schedule.outputs[0]], workload.lanes
        cycles = index.plain(terms // lanes)  # about one for each vector
        task, tile, vector = _share(
            workload, stage, *self._tiles(stage, lanes), cycles, least_tiles
        )
        stage.partition(tile)
        self._in_registers(schedule, totals, stage, vector)
        return task

    def _tiles(self, stage: Stage, lanes: int) -> tuple[Axis, Axis]:
        """Gives the loops over tiles of pixels and over vectors of channels."""
        *_, x, channel = stage.op.axis
        tile, x = stage.split(x, self.tile_ow, tail="halve")
        vector, channel = stage.split(channel, lanes)
        stage.reorder(tile, vector, x, channel)
        stage.unroll(x)
        stage.vectorize(channel)
        return tile, vector

    def _in_registers(self, schedule: Schedule, totals: Totals, reader: Stage, loop: Axis) -> None:
        stage = schedule[totals.tensor]
        *rows, x, channel = stage.op.axis
        taps = stage.op.reduce_axis
        stage.compute_at(reader, loop)
        stage.needed_where(*totals.needs)
        stage.reorder(*rows, *taps, x, channel)
        # A row of open width has further copies of the tile for its remainder.
        most = _MOST_UNROLLED_TAPS if isinstance(x.size, int) else _FEW_TAPS
        is_small = is_at_most(index.product(tap.size for tap in taps), most)
        for tap in (taps if is_small else taps[-1:]) if self.unroll_kw else ():
            stage.unroll(tap)
        stage.unroll(x)
        stage.vectorize(channel)


def _terms(totals: Totals) -> Size:
    op = totals.tensor.op
    return index.product(axis.size for axis in (*op.axis, *op.reduce_axis))


def _share(
    workload: Workload, stage: Stage, tile: Axis, vector: Axis, cycles: Size, least_tiles: int
) -> tuple[Axis, Axis, Axis]:
    """Gives the loops over tasks, and over one task's tiles and vectors of channels.

    A task is a row of pixels or, if that gives too few, a part of one, and then some channels.
    """

    def split(loop: Axis, outer: list[Axis], least: int) -> tuple[Axis, Axis]:
        across = workload.typical(index.product(axis.size for axis in outer))
        extent = workload.typical(loop.size)
        size = block_size(extent, workload.typical(cycles), most=extent, least=least, across=across)
        # An open extent may be longer than is typical, and its blocks must still be efficient.
        return stage.split(loop, max(size, least), tail="mask")

    rows = list(stage.op.axis[:-2])
    part, tile = split(tile, rows, least_tiles)
    block, vector = split(vector, [*rows, part], _LEAST_VECTORS)
    stage.reorder(part, block, tile, vector)
    # Grouping by open sizes would lengthen the indices in each of the tile's many copies.
    task = share(stage, *rows, part, block, cycles=cycles if isinstance(cycles, int) else None)
    return task, tile, vector


def _split_window(workload: Workload) -> tuple[Window, Window] | None:
    """For a pool, one window down the columns and one along a row, if that halves the terms."""
    window: Window = workload.attributes["window"]
    if workload.operator is not windows.pool:
        return None
    inputs = workload.typical(workload.operands[0].shape[-2])
    outputs = workload.typical(workload.anchor.shape[-2])
    height, width = math.prod(window.shape[:-1]), window.shape[-1]
    if 2 * (inputs * height + outputs * width) > outputs * height * width:
        return None
    last = len(window.shape) - 1
    return window.along(range(last)), window.along([last])
