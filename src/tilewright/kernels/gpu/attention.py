"""Attention in one launch, with memory linear in the length.

A block takes a few queries through the keys twice, tile by tile: first for each query's greatest
score, and then for the powers and the values that they weigh.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product, starmap

from tilewright import dtypes
from tilewright.kernels.gpu.binding import BLOCK_X, THREAD, VECTOR, keep_in_registers, share
from tilewright.kernels.scores import logit_of, normaliser, relative_power, sink_of
from tilewright.kernels.workload import Template, Workload
from tilewright.loops import index
from tilewright.loops.arithmetic import TRUE, select
from tilewright.loops.expr import Expr, Size
from tilewright.operators.movement import inverse_order
from tilewright.operators.operator import broadcast_load
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.stage import Stage
from tilewright.tensors.tensor import (
    Axis,
    Reduction,
    Tensor,
    compute,
    reduce,
    reduce_axis,
)


@dataclass(frozen=True)
class Attention(Template):
    threads: int = 128
    tile_queries: int = 16
    tile_keys: int = 32
    tile_depth: int = 32
    tile_features: int = 64

    @classmethod
    def default(cls, workload: Workload) -> Attention | None:
        """None if the tiles do not fit the device."""
        tiles = cls(
            tile_features=64 if workload.typical(workload.operands[2].shape[-1]) > 32 else 32
        )
        return tiles if tiles._fits(workload) else None

    @classmethod
    def candidates(cls, workload: Workload) -> Iterator[Attention]:
        settings = product((64, 128, 256), (8, 16, 32), (16, 32, 64), (16, 32), (32, 64))
        return (tiles for tiles in starmap(cls, settings) if tiles._fits(workload))

    def _fits(self, workload: Workload) -> bool:
        factors = 2 * (self.tile_queries + self.tile_keys) * (self.tile_depth + VECTOR)
        others = (3 * self.tile_queries + self.tile_features) * self.tile_keys
        size = (factors + others) * dtypes.byte_width(workload.anchor.dtype)
        # Each thread must get some of every tile.
        shares = self.tile_queries * min(self.tile_keys, self.tile_features // VECTOR)
        gpu = workload.gpu
        return self.threads <= min(gpu.most_threads, shares) and size <= gpu.shared_bytes

    def schedule(self, workload: Workload) -> Schedule:
        values, order = workload.operands[2], workload.attributes["order"]
        *batch, count, features = (workload.anchor.shape[axis] for axis in inverse_order(order))
        length, lanes = values.shape[-2], self.tile_keys
        rows, keys = (
            (*batch, index.round_up(count, self.tile_queries)),
            index.round_up(length, lanes),
        )
        columns = index.round_up(features, self.tile_features)
        first, second = (self._scores(workload, (*rows, keys)) for _ in range(2))

        def logit(scores: Tensor, *i: Expr) -> Expr:
            *outer, query, key = i
            inside = (*outer, index.minimum(key, length - 1), index.minimum(query, count - 1))
            return logit_of(workload, scores[i], inside, key, TRUE)

        def lane_peak(*i: Expr) -> Reduction:
            tile = reduce_axis(index.ceil_divide(length, lanes), "tile")
            # A key beyond the end is read as the last one, which leaves the maximum as it is.
            return reduce("max", logit(first, *i[:-1], tile * lanes + i[-1]), tile)

        def peak(*i: Expr) -> Reduction:
            lane = reduce_axis(lanes, "lane")
            return reduce("max", lane_peaks[(*i, lane)], lane)

        def power(*i: Expr) -> Expr:
            sink = sink_of(workload, i[:-2], i[-2])
            exact = relative_power(logit(second, *i), peaks[i[:-1]], sink)
            return select(i[-1] < length, exact, 0)

        def value(*i: Expr) -> Expr:
            return select((i[-2] < length) & (i[-1] < features), broadcast_load(values, i), 0)

        def mixture(*i: Expr) -> Reduction:
            """Beside its features, each thread sums a column of ones, for the powers' total."""
            *outer, query, group, column = i
            key = reduce_axis(keys, "key")
            feature = padded[(*outer, key, group * VECTOR + index.minimum(column, VECTOR - 1))]
            factor = select(column < VECTOR, feature, 1)
            return reduce("sum", powers[(*outer, query, key)] * factor, key)

        def result(*i: Expr) -> Expr:
            *row, feature = (i[axis] for axis in inverse_order(order))
            total = sums[(*row, feature // VECTOR, VECTOR)]
            factor = normaliser(total, peaks[tuple(row)], sink_of(workload, row[:-1], row[-1]))
            mean = sums[(*row, feature // VECTOR, feature % VECTOR)] * factor
            return select((total != total) & workload.attributes["zeroes_nan"], 0, mean)

        lane_peaks = compute((*rows, lanes), lane_peak, "lane_peaks")
        peaks = compute(rows, peak, "peaks")
        powers = compute((*rows, keys), power, "powers")
        padded = compute((*batch, keys, columns), value, "values")
        sums = compute((*rows, index.plain(columns // VECTOR), VECTOR + 1), mixture, "sums")
        output = workload.output(workload.anchor.shape, result)

        schedule = workload.schedule(output)
        stage = schedule[output]
        *outer, query, feature = (output.op.axis[axis] for axis in inverse_order(order))
        tile, query = stage.split(query, self.tile_queries, tail="pad")
        part, feature = stage.split(feature, self.tile_features, tail="pad")
        stage.reorder(*outer, tile, part, query, feature)
        stage.bind(block := stage.fuse(*outer, tile, part), BLOCK_X)
        thread = self._deal(stage, query, feature, self.tile_features, VECTOR)

        own_peaks = schedule[schedule.cache_write(lane_peaks, "local")]
        keep_in_registers(own_peaks, *self._share_scores(schedule[lane_peaks], stage, block))
        self._schedule_scores(schedule, first, own_peaks, own_peaks.op.reduce_axis[0])
        share(schedule, peaks, stage, block, self.threads)

        mixing = schedule[sums]
        step, key = mixing.split(sums.op.reduce_axis[0], lanes)
        keep_in_registers(mixing, stage, thread)
        mixing.unroll(key)
        share(schedule, padded, mixing, step, self.threads, VECTOR)
        self._schedule_scores(schedule, second, *self._share_scores(schedule[powers], mixing, step))
        return schedule

    def _scores(self, workload: Workload, shape: tuple[Size, ...]) -> Tensor:
        """Each query times each key, from factors of their own that are padded to whole tiles."""
        *batch, rows, columns = shape
        queries, keys, *_ = workload.operands
        depth = index.round_up(keys.shape[-1], self.tile_depth)

        def padded(source: Tensor, lines: Size, scale: float, name: str) -> Tensor:
            def element(*i: Expr) -> Expr:
                line = index.minimum(i[-2], source.shape[-2] - 1)
                value = broadcast_load(source, (*i[:-2], line, i[-1]))
                return select(i[-1] < source.shape[-1], value * scale, 0)

            return compute((*batch, lines, depth), element, name)

        left = padded(queries, rows, workload.attributes["scale"], "queries")
        right, k = padded(keys, columns, 1, "keys"), reduce_axis(depth)
        return compute(
            shape,
            lambda *i: reduce("sum", left[(*i[:-1], k)] * right[(*i[:-2], i[-1], k)], k),
            "scores",
        )

    def _deal(self, stage: Stage, row: Axis, column: Axis, width: int, vector: int) -> Axis:
        """Gives each thread a few rows of one vector, in a tile of `width` columns."""
        thread_row, row = stage.split(row, self.tile_queries * width // (vector * self.threads))
        thread_column, column = stage.split(column, vector)
        stage.reorder(thread_row, thread_column, row, column)
        stage.bind(thread := stage.fuse(thread_row, thread_column), THREAD)
        stage.unroll(row)
        stage.vectorize(column)
        return thread

    def _share_scores(self, stage: Stage, parent: Stage, loop: Axis) -> tuple[Stage, Axis]:
        stage.set_scope("shared")
        stage.compute_at(parent, loop)
        *_, query, key = stage.op.axis
        return stage, self._deal(stage, query, key, self.tile_keys, 1)

    def _schedule_scores(
        self, schedule: Schedule, scores: Tensor, parent: Stage, loop: Axis
    ) -> None:
        stage = schedule[scores]
        step, k = stage.split(scores.op.reduce_axis[0], self.tile_depth)
        keep_in_registers(stage, parent, loop)
        stage.unroll(k)
        for factor in scores.op.input_tensors:
            shared = share(schedule, factor, stage, step, self.threads, VECTOR)
            shared.storage_align(factor.op.axis[-2], self.tile_depth, VECTOR)
