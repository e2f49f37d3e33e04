"""Attention, one block of queries at a time, so that memory is linear in the length.

The block's queries lie along the vector lanes. Each key's scores are then one row of a register
tile, the softmax needs no sums across lanes, and keys and values are read where they are.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.kernels.few_queries import few_queries_schedule
from tilewright.kernels.pointwise import is_at_most
from tilewright.kernels.reaches import Reaches
from tilewright.kernels.scores import (
    logit_of,
    normaliser,
    relative_power,
    scores_shape,
    sharing_heads,
    sink_of,
    weighted_mean,
)
from tilewright.kernels.tasks import even_step
from tilewright.kernels.tiles import (
    best_register_tile,
    register_tiles,
    schedule_tiles,
)
from tilewright.kernels.workload import Alternative, Template, Workload
from tilewright.loops import index
from tilewright.loops.arithmetic import FALSE, cast, select
from tilewright.loops.expr import Expr
from tilewright.operators import elementwise
from tilewright.operators.attention import last_two_swapped
from tilewright.operators.movement import inverse_order, transpose
from tilewright.operators.operator import broadcast_load, replace_at
from tilewright.schedule.schedule import Schedule
from tilewright.tensors.tensor import Reduction, Tensor, compute, reduce, reduce_axis

_UNROLLED_COPIES = 8
# Keys may lie a whole way of the cache apart, and then no more than this stay in it.
_MOST_KEYS = 8
# With fewer keys than this, a block of queries costs little even if most of it is idle.
_SHORTEST_CACHE = 32


@dataclass(frozen=True)
class Attention(Template):
    block_queries: int  # queries in a task, and the width of a tile of scores
    tile_keys: int  # the height of a tile of scores
    tile_queries: int  # the height of a tile of results; it divides the block
    tile_features: int

    @classmethod
    def default(cls, workload: Workload) -> Attention:
        (queries, keys, values, *_), lanes = workload.operands, workload.lanes
        machine, count = workload.machine, queries.shape[-2]
        # The last block is computed whole, so a wide one pays only if it leaves few lanes idle.
        widths = (2, 3, 1) if isinstance(count, int) else (2,)
        block = lanes * min(
            widths, key=lambda n: -(-workload.typical(count) // (n * lanes)) * (n + 0.2)
        )
        most_keys = machine.vector_unit.tallest_tile(block // lanes)
        tile_keys = even_step(workload.typical(keys.shape[-2]), min(most_keys, _MOST_KEYS))
        results = best_register_tile(
            block, workload.typical(values.shape[-1]), lanes, machine, stride=1
        )
        height = max(n for n in range(1, results.rows + 1) if block % n == 0)
        return cls(block, tile_keys, height, results.columns)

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
        queries, keys, values, *_ = workload.operands
        keys, values = _widened(workload, keys), _widened(workload, values)
        order, width = workload.attributes["order"], self.block_queries
        *batch, length, count = scores_shape(workload)
        blocks = (*batch, index.ceil_divide(count, width))
        features, multiplier = values.shape[-1], workload.multiplier
        # Words of bfloat16 cannot be scaled, so then their products are.
        scale, is_narrow = workload.attributes["scale"], multiplier.instruction is not None
        queries, keys = workload.words(queries, -1), workload.words(keys, -1)
        if is_narrow:
            values = workload.prepared(multiplier.words(values, -2))
        values = workload.in_order(values)
        depth = keys.shape[-1]

        def scaled(*i: Expr) -> Expr:
            *outer, block, lane, feature = i
            query = index.minimum(block * width + lane, count - 1)
            value = broadcast_load(queries, (*outer, query, feature))
            return value if is_narrow else value * scale

        def score(*i: Expr) -> Reduction:
            *outer, block, key, lane = i
            k = reduce_axis(depth)
            left = broadcast_load(keys, (*outer, key, k))
            return multiplier.sum(left, panel[(*outer, block, k, lane)], [k])

        def over_keys(kind: str, source: Tensor, name: str) -> Tensor:
            key = reduce_axis(length, "key")
            return compute(
                (*blocks, width), lambda *i: reduce(kind, source[(*i[:-1], key, i[-1])], key), name
            )

        def sink(*i: Expr) -> Expr | None:
            *outer, block, lane = i
            return sink_of(workload, outer, block * width + lane)

        def power(*i: Expr) -> Expr:
            row = (*i[:-2], i[-1])
            return relative_power(logits[i], peaks[row], sink(*row))

        def mixture(*i: Expr) -> Reduction:
            *outer, query, feature = i
            key = reduce_axis(values.shape[-2], "key")
            weight = weights[(*outer, query // width, key, query % width)]
            return multiplier.sum(weight, broadcast_load(values, (*outer, key, feature)), [key])

        def result(*i: Expr) -> Expr:
            *outer, query, feature = (i[axis] for axis in inverse_order(order))
            factor = factors[(*outer, query // width, query % width)]
            return weighted_mean(workload, sums[(*outer, query, feature)], factor)

        rows = compute((*blocks, width, depth), scaled, "rows")
        panel = transpose.formula(rows, order=last_two_swapped(rows.ndim))
        scores = compute((*blocks, length, width), score, "scores")
        reaches = None if is_narrow else Reaches.of(workload, width)
        logits = _logits(workload, scores, scale if is_narrow else None, reaches)
        peaks = over_keys("max", logits, "peaks")
        powers = compute(logits.shape, power, "powers")
        weights = multiplier.words(powers, -2) if is_narrow else powers
        totals = over_keys("sum", powers, "totals")
        factors = compute(
            totals.shape, lambda *i: normaliser(totals[i], peaks[i], sink(*i)), "factors"
        )
        sums = compute((*batch, count, features), mixture, "sums")
        output = workload.output(workload.anchor.shape, result)

        schedule = workload.schedule(output)
        stage = schedule[output]
        *outer, query, feature = (output.op.axis[axis] for axis in inverse_order(order))
        tile, query = stage.split(query, self.tile_queries)
        block, tile = stage.split(tile, width // self.tile_queries, tail="mask")
        part, feature = stage.split(feature, self.tile_features)
        stage.reorder(*outer, block, part, tile, query, feature)
        task = stage.fuse(*outer, block)
        stage.parallel(task)
        schedule_tiles(
            schedule, output, sums, query, feature, self.tile_queries, multiplier=multiplier
        )
        *_, key, lane = logits.op.axis
        schedule_tiles(schedule, logits, scores, key, lane, self.tile_keys, multiplier=multiplier)
        for tensor in (rows, panel, logits, peaks, powers, weights, totals, factors):
            schedule[tensor].compute_at(stage, task)
        for tensor in (rows, peaks, powers, weights, totals, factors):
            schedule[tensor].reorder(*tensor.op.reduce_axis, tensor.op.axis[-1])
            schedule[tensor].vectorize(tensor.op.axis[-1])
        # Once the rows are in cache, copying single elements is faster than gathering them.
        copy = schedule[panel]
        copy.unroll(copy.split(panel.op.axis[-1], _UNROLLED_COPIES)[1])
        if reaches:
            reaches.arrange(schedule)
            reaches.limit(schedule[logits], logits.op.axis[:-2], key, self.tile_keys)
            reaches.limit(schedule[powers], powers.op.axis[:-2], powers.op.axis[-2])
            for tensor in (peaks, totals):
                reaches.limit(schedule[tensor], tensor.op.axis[:-1], tensor.op.reduce_axis[0])
            *outer, query, _ = sums.op.axis
            reaches.limit(schedule[sums], (*outer, query // width), sums.op.reduce_axis[0])
        return schedule


def _logits(
    workload: Workload, scores: Tensor, scale: float | None, reaches: Reaches | None
) -> Tensor:
    """The scores after their scales and masks."""
    count, width = scores_shape(workload)[-1], scores.shape[-1]

    def element(*i: Expr) -> Expr:
        *outer, block, key, lane = i
        query, score = block * width + lane, scores[i] if scale is None else scores[i] * scale
        logit = logit_of(workload, score, (*outer, key, query), lane, query < count)
        return logit + select(key < reaches[i[:-2]], 0.0, -math.inf) if reaches else logit

    return compute(scores.shape, element, "logits")


def _widened(workload: Workload, cache: Tensor) -> Tensor:
    """A cache of 16 bits is converted once, since the tiles take one element of it at a time."""
    if cache.dtype != "float16":
        return cache
    heads = cache.shape[-3] if cache.ndim > 2 else 1
    members = sharing_heads(workload, heads) if isinstance(heads, int) else 1
    if members == 1:
        return workload.prepared(elementwise.cast.formula(cache, dtype="float32"))
    axis = cache.ndim - 3

    def narrow(*i: Expr) -> Expr:
        return cast(cache[replace_at(i, axis, i[axis] * members)], "float32")

    wide = workload.prepared(
        compute(replace_at(cache.shape, axis, heads // members), narrow, "wide")
    )
    return workload.inlined(
        compute(cache.shape, lambda *i: wide[replace_at(i, axis, i[axis] // members)], "shared")
    )
