"""Attention, one block of queries at a time, so that memory is linear in the length."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.kernels.few_queries import few_queries_schedule
from tilewright.kernels.pointwise import is_at_most
from tilewright.kernels.query_blocks import QueryBlocks
from tilewright.kernels.reaches import Reaches
from tilewright.kernels.scores import scores_shape
from tilewright.kernels.tasks import MOST_TASKS, even_step, share
from tilewright.kernels.tiles import best_register_tile, register_tiles, schedule_tiles
from tilewright.kernels.workload import Alternative, Template, Workload
from tilewright.loops import index
from tilewright.loops.arithmetic import FALSE
from tilewright.operators.movement import inverse_order
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.stage import Stage
from tilewright.tensors.tensor import Axis

# Keys may lie a whole way of the cache apart, and then no more than this stay in it.
_MOST_KEYS = 8
# With fewer keys than this, a block of queries costs little even if most of it is idle.
_SHORTEST_CACHE = 32
# A copy of a head's keys can be fetched ahead. It takes this many queries to repay it.
_QUERIES_FOR_COPY = 320
# Steps of a tile of scores that are written out where keys are many, to save their loop's upkeep.
_UNROLLED_STEPS = 8
# Values are packed for this many keys at a time, which repays finding their head.
_PACKED_KEYS = 32


@dataclass(frozen=True)
class Attention(Template):
    block_queries: int  # queries in a task, and the width of a tile of scores
    tile_keys: int  # the height of a tile of scores
    tile_queries: int  # the height of a tile of results; it divides the block
    tile_features: int  # its width, and that of a panel of values

    @classmethod
    def default(cls, workload: Workload) -> Attention:
        (_, keys, values, *_), lanes, machine = workload.operands, workload.lanes, workload.machine
        vectors, features = _block_vectors(workload), workload.typical(values.shape[-1])
        block, most_keys = vectors * lanes, machine.vector_unit.tallest_tile(vectors)
        tile_keys = even_step(workload.typical(keys.shape[-2]), min(most_keys, _MOST_KEYS))
        best = best_register_tile(block, features, lanes, machine, stride=1)
        height = max(n for n in range(1, best.rows + 1) if block % n == 0)
        return cls(block, tile_keys, height, best.columns)

    @classmethod
    def candidates(cls, workload: Workload) -> Iterator[Attention]:
        (_, keys, values, *_), lanes, machine = workload.operands, workload.lanes, workload.machine
        for vectors in (1, 2, 3, 4):
            block, most_keys = vectors * lanes, machine.vector_unit.tallest_tile(vectors)
            heights = {
                even_step(workload.typical(keys.shape[-2]), min(n, most_keys))
                for n in (4, 6, 8, 12)
            }
            for tile in register_tiles(block, workload.typical(values.shape[-1]), lanes, machine):
                if block % tile.rows == 0:
                    yield from (cls(block, n, tile.rows, tile.columns) for n in sorted(heights))

    def alternative(self, workload: Workload) -> Alternative | None:
        (*_, length, count), (queries, _, values, *_) = scores_shape(workload), workload.operands
        are_few = index.less(count, workload.lanes // 2 + 1)
        has_cache = count != length and not is_at_most(length, _SHORTEST_CACHE - 1)
        has_widths = isinstance(queries.shape[-1], int) and isinstance(values.shape[-1], int)
        if are_few is FALSE or not (has_cache and has_widths) or queries.dtype != "float32":
            return None
        return Alternative(are_few, few_queries_schedule(workload))

    def schedule(self, workload: Workload) -> Schedule:
        is_long = workload.typical(scores_shape(workload)[-1]) >= _QUERIES_FOR_COPY
        blocks = QueryBlocks(workload, self.block_queries, self.tile_features, copies_keys=is_long)
        schedule = workload.schedule(blocks.output)
        task = self._arrange_results(schedule, blocks, workload)
        _arrange_block(schedule, blocks, task)
        self._arrange_scores(schedule, blocks, workload, is_long)
        _arrange_values(schedule[blocks.values], workload.lanes)
        if blocks.reaches:
            self._skip_hidden_keys(schedule, blocks, blocks.reaches)
        return schedule

    def _arrange_results(self, schedule: Schedule, blocks: QueryBlocks, workload: Workload) -> Axis:
        """Gives the loop over blocks. Neighbours have one head, and so the same keys and values."""
        output, height, multiplier = blocks.output, self.tile_queries, workload.multiplier
        stage, order = schedule[output], inverse_order(workload.attributes["order"])
        *outer, query, feature = (output.op.axis[axis] for axis in order)
        tile, query = stage.split(query, height, tail="mask")
        block, tile = stage.split(tile, self.block_queries // height, tail="mask")
        panel, feature = stage.split(feature, self.tile_features)
        stage.reorder(*outer, block, panel, tile, query, feature)
        task = share(stage, *outer, block)
        schedule_tiles(schedule, output, blocks.sums, query, feature, height, multiplier=multiplier)
        return task

    def _arrange_scores(
        self, schedule: Schedule, blocks: QueryBlocks, workload: Workload, is_long: bool
    ) -> None:
        logits, scores, height = blocks.logits, blocks.scores, self.tile_keys
        peaks, (*_, key, lane) = schedule[blocks.peaks], logits.op.axis
        # The peaks are taken while a tile is still in registers. The totals keep a pass of their
        # own, since the powers leave no registers for them.
        tile, row = peaks.split(blocks.peaks.op.reduce_axis[0], height)
        peaks.unroll(row)
        schedule[logits].compute_at(peaks, tile)
        schedule_tiles(schedule, logits, scores, key, lane, height, multiplier=workload.multiplier)
        if is_long:
            peaks.prefetch(blocks.keys, tile, 1)
            depth = scores.op.reduce_axis[0]
            if index.divides(_UNROLLED_STEPS, depth.size):
                schedule[scores].unroll(schedule[scores].split(depth, _UNROLLED_STEPS)[1])

    def _skip_hidden_keys(self, schedule: Schedule, blocks: QueryBlocks, reaches: Reaches) -> None:
        reaches.arrange(schedule)
        schedule[blocks.values].needed_where(blocks.values.op.axis[-2] < reaches.furthest)
        passes = (blocks.logits, blocks.peaks, self.tile_keys), (blocks.powers, blocks.totals, 1)
        for terms, reduced, tile in passes:
            reaches.limit(schedule[terms], terms.op.axis[:-2], terms.op.axis[-2], tile)
            reaches.limit(schedule[reduced], reduced.op.axis[:-1], reduced.op.reduce_axis[0], tile)
        (*outer, query, _), (key,) = blocks.sums.op.axis, blocks.sums.op.reduce_axis
        reaches.limit(schedule[blocks.sums], (*outer, query // self.block_queries), key)


def _block_vectors(workload: Workload) -> int:
    """How many vectors of queries a block has. One has too few sums, unless it holds them all."""
    *batch, _, count = scores_shape(workload)
    if not isinstance(count, int):
        return 2
    if count <= workload.lanes:
        return 1
    narrow, wide = (-(-count // (vectors * workload.lanes)) for vectors in (2, 3))
    # The last block is computed whole, and reading the keys costs each a fifth of a vector's work.
    is_faster = wide * 3.2 < narrow * 2.2
    has_tasks = wide * workload.typical(index.product(batch)) >= MOST_TASKS // 2
    return 3 if is_faster and (has_tasks or wide == 1) else 2


def _arrange_block(schedule: Schedule, blocks: QueryBlocks, task: Axis) -> None:
    """What a task computes for its whole block, before the tiles of results."""
    softmax = blocks.peaks, blocks.powers, blocks.weights, blocks.totals, blocks.factors
    for tensor in (blocks.rows, blocks.panel, *softmax):
        schedule[tensor].compute_at(schedule[blocks.output], task)
    for tensor in (blocks.rows, *softmax):
        schedule[tensor].reorder(*tensor.op.reduce_axis, tensor.op.axis[-1])
        schedule[tensor].vectorize(tensor.op.axis[-1])
    panel = schedule[blocks.panel]
    run, lane = panel.split(blocks.panel.op.axis[-1], blocks.filled_lanes)
    panel.unroll(run)
    panel.vectorize(lane)


def _arrange_values(stage: Stage, lanes: int) -> None:
    """Each key's features are read in order, and dealt to the panels."""
    *outer, panel, key, column = stage.op.axis
    part, key = stage.split(key, _PACKED_KEYS, tail="mask")
    stage.reorder(part, key, panel, column)
    # A vector from the level 2 cache or beyond takes about four cycles to copy.
    share(stage, *outer, part, cycles=index.product(stage.op.tensor.shape) * 4 // lanes)
    stage.vectorize(column)
