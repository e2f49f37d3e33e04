"""Attention, one block of queries at a time, so that memory is linear in the length.

The block's queries lie along the vector lanes. Each key's scores are then one row of a register
tile, the softmax needs no sums across lanes, and keys and values are read where they are.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.kernels.tiles import (
    best_register_tile,
    even_step,
    register_tiles,
    schedule_tiles,
    typical,
)
from tilewright.kernels.workload import Template, Workload
from tilewright.loops import arithmetic, index
from tilewright.loops.arithmetic import real_function, select
from tilewright.loops.expr import Expr, Load, Size
from tilewright.loops.rewrite import load_rewriter
from tilewright.operators.attention import adjusted, last_two_swapped
from tilewright.operators.movement import inverse_order, transpose
from tilewright.operators.operator import broadcast_load
from tilewright.schedule.schedule import Schedule
from tilewright.tensors.tensor import (
    Reduction,
    Tensor,
    compute,
    inline,
    placeholder,
    reduce,
    reduce_axis,
)

_UNROLLED_COPIES = 8
# Keys may lie a whole way of the cache apart, and then no more than this stay in it.
_MOST_KEYS = 8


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
        block = lanes * min(widths, key=lambda n: -(-typical(count) // (n * lanes)) * (n + 0.2))
        most_keys = machine.vector_unit.tallest_tile(block // lanes)
        tile_keys = even_step(typical(keys.shape[-2]), min(most_keys, _MOST_KEYS))
        results = best_register_tile(block, values.shape[-1], lanes, machine, stride=1)
        height = max(n for n in range(1, results.rows + 1) if block % n == 0)
        return cls(block, tile_keys, height, results.columns)

    @classmethod
    def candidates(cls, workload: Workload) -> Iterator[Attention]:
        (_, keys, values, *_), lanes, machine = workload.operands, workload.lanes, workload.machine
        for vectors in (1, 2, 3, 4):
            block, most_keys = vectors * lanes, machine.vector_unit.tallest_tile(vectors)
            heights = {even_step(typical(keys.shape[-2]), min(n, most_keys)) for n in (4, 6, 8, 12)}
            for tile in register_tiles(block, typical(values.shape[-1]), lanes, machine):
                if block % tile.rows == 0:
                    yield from (cls(block, n, tile.rows, tile.columns) for n in sorted(heights))

    def schedule(self, workload: Workload) -> Schedule:
        queries, keys, values, *_ = workload.operands
        order, width = workload.attributes["order"], self.block_queries
        *batch, count, _ = (workload.anchor.shape[axis] for axis in inverse_order(order))
        blocks = (*batch, index.ceil_divide(count, width))
        length, features, multiplier = keys.shape[-2], values.shape[-1], workload.multiplier
        # Words of bfloat16 cannot be scaled, so then their products are.
        scale, is_narrow = workload.attributes["scale"], multiplier.instruction is not None
        queries, keys = workload.words(queries, -1), workload.words(keys, -1)
        values = workload.prepared(multiplier.words(values, -2)) if is_narrow else values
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
            value = sums[(*outer, query, feature)] * factor
            is_void = (value != value) & (factor != factor)
            return select(is_void & workload.attributes["zeroes_nan"], 0, value)

        rows = compute((*blocks, width, depth), scaled, "rows")
        panel = transpose.formula(rows, order=last_two_swapped(rows.ndim))
        scores = compute((*blocks, length, width), score, "scores")
        logits = _logits(workload, scores, count, scale if is_narrow else None)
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
        return schedule


def sink_of(workload: Workload, outer: Sequence[Expr], query: Expr) -> Expr | None:
    """The score of a query's sink. A query beyond the end is read as the last one."""
    if not workload.attributes.get("has_sink"):
        return None
    sinks = workload.operands[-1]
    return broadcast_load(sinks, (*outer, 0, index.minimum(query, sinks.shape[-1] - 1)))


def relative_power(logit: Expr, peak: Expr, sink: Expr | None) -> Expr:
    """Measured from the greatest score, it cannot overflow."""
    return real_function("exp", logit - (peak if sink is None else arithmetic.maximum(peak, sink)))


def normaliser(total: Expr, peak: Expr, sink: Expr | None) -> Expr:
    """What turns a query's powers, which sum to `total`, into weights."""
    if sink is not None:
        total = total + relative_power(sink, peak, sink)
    return 1 / arithmetic.maximum(total, 1)  # the greatest power is 1, so only an empty sum is less


def _logits(workload: Workload, scores: Tensor, count: Size, scale: float | None) -> Tensor:
    """The scores after their scales and masks."""
    *batch, _, length, width = scores.shape
    plain = placeholder((*batch, length, count), scores.dtype)
    steps = adjusted(plain, workload.operands[3:], workload.attributes["steps"])

    def element(*i: Expr) -> Expr:
        *outer, block, key, lane = i
        query = block * width + lane

        def locate(load: Load) -> Expr:
            if load.buffer is plain:
                return scores[i] if scale is None else scores[i] * scale
            return (
                select(query < count, load, arithmetic.constant(0, load.dtype))
                if lane in load.variables
                else load
            )

        return load_rewriter(locate)(
            inline(steps[-1][(*outer, key, query)], steps[1:].__contains__)
        )

    return compute(scores.shape, element, "logits")
