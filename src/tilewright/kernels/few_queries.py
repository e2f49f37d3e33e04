"""Attention for a few queries on many keys, as when a decoder writes one token.

That is bound by reading the cache. So a task takes a chunk of keys and values, and reads it once
for all the heads that share it, with features along the vector lanes. It leaves a record for each
head: the mixture of the chunk's values, the total of its powers, and the peak from which those
were measured. A second, short loop brings the records to one peak and adds them up.
"""

import math
from collections.abc import Callable, Sequence

from tilewright import dtypes
from tilewright.kernels.general import reduce_across_lanes
from tilewright.kernels.scores import (
    logit_of,
    normaliser,
    relative_power,
    scores_shape,
    sharing_heads,
    sink_of,
    weighted_mean,
)
from tilewright.kernels.tasks import share
from tilewright.kernels.workload import Workload
from tilewright.loops import arithmetic, index
from tilewright.loops.arithmetic import cast, select
from tilewright.loops.expr import Expr, Load, Size
from tilewright.operators.movement import inverse_order
from tilewright.operators.operator import broadcast_load
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.stage import Stage
from tilewright.tensors.tensor import Axis, Reduction, Tensor, compute, reduce, reduce_axis

# Long enough to repay a task's record, and short enough that its values stay in the level 1 cache.
_CHUNK_KEYS = 128
# Heads in a task. Each is written out, and with this many the arithmetic outweighs the reading.
_MOST_MEMBERS = 8
# What it takes to fetch a record and to weigh it, beside a cycle for each vector of its mixture.
_RECORD_CYCLES = 40


def few_queries_schedule(workload: Workload) -> Schedule:
    chunks = _Chunks(workload)
    order = inverse_order(workload.attributes["order"])
    *batch, _, count = scores_shape(workload)
    rows, features = (*batch, count), chunks.features

    def over_chunks(kind: str, term: Callable[[Expr], Expr]) -> Reduction:
        chunk = reduce_axis(chunks.count, "chunk")
        return reduce(kind, term(chunk), chunk)

    def peak(*row: Expr) -> Reduction:
        return over_chunks("max", lambda chunk: chunks.record(row, chunk, features + 1))

    def weight(*i: Expr) -> Expr:
        *row, chunk = i
        own, sink = chunks.record(row, chunk, features + 1), sink_of(workload, row[:-1], row[-1])
        return relative_power(own, peaks[row], sink)

    def weighted(*i: Size) -> Reduction:
        *row, slot = i
        return over_chunks("sum", lambda n: weights[(*row, n)] * chunks.record(row, n, slot))

    def factor(*row: Expr) -> Expr:
        return normaliser(totals[row], peaks[row], sink_of(workload, row[:-1], row[-1]))

    def result(*i: Expr) -> Expr:
        *row, feature = (i[axis] for axis in order)
        return weighted_mean(workload, mixtures[(*row, feature)], factors[row])

    peaks = compute(rows, peak, "peaks")
    weights = compute((*rows, chunks.count), weight, "weights")
    totals = compute(rows, lambda *row: weighted(*row, features), "totals")
    factors = compute(rows, factor, "factors")
    mixtures = compute((*rows, features), weighted, "mixtures")
    output = workload.output(workload.anchor.shape, result)

    schedule = workload.schedule(output)
    chunks.arrange(schedule)
    stage = schedule[output]
    *row, feature = (output.op.axis[axis] for axis in order)
    stage.reorder(*row, feature)
    cycles = index.product([*rows, chunks.count]) * (_RECORD_CYCLES + features // workload.lanes)
    task = share(stage, *row, cycles=cycles)
    stage.vectorize(feature)
    for tensor in (peaks, weights, totals, factors, mixtures):
        schedule[tensor].compute_at(stage, task)
    schedule[mixtures].reorder(*mixtures.op.reduce_axis, mixtures.op.axis[-1])
    schedule[mixtures].vectorize(mixtures.op.axis[-1])
    return schedule


class _Chunks:
    """The first loop. Its tensors begin with the axes of a task, and then a member of its group.

    Those axes are the batch, with groups of heads in place of heads, the query and the chunk.
    """

    def __init__(self, workload: Workload) -> None:
        self._workload, self._lanes = workload, workload.lanes
        *batch, self._length, queries = scores_shape(workload)
        *outer, heads = batch or [1]
        self.count = index.ceil_divide(self._length, _CHUNK_KEYS)
        self.features = workload.operands[2].shape[-1]
        self._members = sharing_heads(workload, _MOST_MEMBERS)
        self._rank = len(batch)
        self._shape = (*outer, index.plain(heads // self._members), queries, self.count)
        self._shape += (self._members,)
        self._define_scores()
        self._define_records()

    def record(self, row: Sequence[Size], chunk: Expr, slot: Size) -> Expr:
        *batch, query = row
        *outer, head = batch or [0]
        group, member = head // self._members, head % self._members
        return self._records[(*outer, group, query, chunk, member, slot)]

    def _place(self, i: Sequence[Expr]) -> tuple[list[Expr], Expr, Expr]:
        """The position in the batch, the query, and the chunk's first key."""
        *outer, group, query, chunk, member = i[: len(self._shape)]
        batch = [*outer, group * self._members + member]
        return batch[: self._rank], query, chunk * _CHUNK_KEYS

    def _define_scores(self) -> None:
        """A key's products lie in the lanes of a vector. Adding neighbours, again and again, turns
        a tile of as many keys as there are lanes into one vector of scores."""
        queries, keys, *_ = self._workload.operands
        lanes, depth, dtype = self._lanes, keys.shape[-1], self._workload.anchor.dtype
        tiles = (*self._shape, _CHUNK_KEYS // lanes)

        def scaled(*i: Expr) -> Expr:
            batch, query, _ = self._place(i)
            value = broadcast_load(queries, (*batch, query, i[-1]))
            return select(i[-1] < depth, value * self._workload.attributes["scale"], 0)

        def product(*i: Expr) -> Reduction:
            (batch, _, first), (*head, tile, key, lane) = self._place(i), i
            step = reduce_axis(index.ceil_divide(depth, lanes), "step")
            # A key beyond the end is read as the last one, which needs no branch.
            start, k = first + tile * lanes, step * lanes + lane
            key = start + index.minimum(key, index.maximum(self._length - 1 - start, 0))
            value = select(k < depth, cast(broadcast_load(keys, (*batch, key, k)), dtype), 0)
            return reduce("sum", self._queries[(*head, k)] * value, step)

        def halved(element: Callable[..., Expr], size: int) -> Tensor:
            def pair(*i: Expr) -> Expr:
                return element(*i[:-1], 2 * i[-1]) + element(*i[:-1], 2 * i[-1] + 1)

            return compute((*tiles, size // 2), pair, "pairs")

        def logit(*i: Expr) -> Expr:
            batch, query, first = self._place(i)
            key = first + i[-2] * lanes + i[-1]
            exists, place = key < self._length, (*batch, key, query)
            value = logit_of(self._workload, self._levels[-1][i], place, i[-1], exists)
            return select(exists, value, -math.inf)

        self._queries = compute((*self._shape, index.round_up(depth, lanes)), scaled, "queries")
        self._products = products = compute((*tiles, lanes, lanes), product, "products")
        self._levels = [
            halved(lambda *i: products[(*i[:-1], i[-1] // lanes, i[-1] % lanes)], lanes**2)
        ]
        while (size := lanes**2 >> len(self._levels)) > lanes:
            self._levels.append(halved(self._levels[-1], size))
        self._logits = compute((*tiles, lanes), logit, "logits")

    def _define_records(self) -> None:
        values, dtype = self._workload.operands[2], self._workload.anchor.dtype
        lanes, features = self._lanes, self.features

        def power(*i: Expr) -> Expr:
            # A chunk in which every key is hidden must not make NaN.
            peak = arithmetic.maximum(self._peaks[-1][i[:-2]], dtypes.finite_range(dtype)[0])
            return relative_power(self._logits[i], peak, None)

        def mixture(*i: Expr) -> Reduction:
            (batch, _, first), key = self._place(i), reduce_axis(_CHUNK_KEYS, "key")
            value = cast(broadcast_load(values, (*batch, first + key, i[-1])), dtype)
            return reduce("sum", self._powers[(*i[:-1], key // lanes, key % lanes)] * value, key)

        def record(*i: Expr) -> Expr:
            *head, slot = i
            ends = select(slot < features + 1, self._totals[-1][head], self._peaks[-1][head])
            return select(slot < features, self._mixtures[i], ends)

        self._peaks = self._over_keys("max", self._logits, "peaks")
        self._powers = compute(self._logits.shape, power, "powers")
        self._totals = self._over_keys("sum", self._powers, "totals")
        self._sums = compute((*self._shape, features), mixture, "sums")
        self._mixtures = compute(self._sums.shape, self._sums, "mixtures")
        self._records = compute((*self._shape, features + 2), record, "records")

    def _over_keys(self, kind: str, source: Tensor, name: str) -> tuple[Tensor, Tensor]:
        """For each lane, and then for all."""
        tile, lane = reduce_axis(source.shape[-2], "tile"), reduce_axis(self._lanes, "lane")
        shape = (*self._shape, self._lanes)
        each = compute(shape, lambda *i: reduce(kind, source[(*i[:-1], tile, i[-1])], tile), name)
        return each, compute(self._shape, lambda *i: reduce(kind, each[(*i, lane)], lane), name)

    def arrange(self, schedule: Schedule) -> None:
        stage, lanes = schedule[self._records], self._lanes
        *outer, _, slot = self._records.op.axis
        task = share(stage, *outer)
        stage.vectorize(slot)
        schedule[self._queries].compute_at(stage, task)
        schedule[self._queries].vectorize(self._queries.op.axis[-1])
        (lane_peaks, peaks), (lane_totals, totals) = self._peaks, self._totals
        for tensor in (self._logits, lane_peaks, self._powers, lane_totals):
            tile = tensor.op.reduce_axis[0] if tensor.op.reducer else tensor.op.axis[-2]
            self._for_all_members(schedule[tensor], stage, task, tile)
            self._stop_at_last_key(schedule[tensor], tile * lanes)
        for tensor in (peaks, totals):
            reduce_across_lanes(schedule, tensor, lanes // 2, stage, task)

        vectors = self._tile_vectors()
        logits, tile = schedule[self._logits], self._logits.op.axis[-2]
        for level in self._levels[1:]:
            self._for_all_members(schedule[level], logits, tile)
        pairs = schedule[self._levels[0]]
        keys, _ = pairs.split(pairs.op.axis[-1], vectors * lanes // 2)
        self._for_all_members(pairs, logits, tile, keys)
        products = schedule[self._products]
        self._for_all_members(products, pairs, keys, *products.op.reduce_axis, products.op.axis[-2])
        for axis in (*products.op.reduce_axis, products.op.axis[-2]):
            products.unroll(axis)

        mixtures, sums = schedule[self._mixtures], schedule[self._sums]
        part, _ = mixtures.split(mixtures.op.axis[-1], vectors * lanes)
        self._for_all_members(mixtures, stage, task, part)
        self._for_all_members(sums, mixtures, part, *sums.op.reduce_axis)
        self._stop_at_last_key(sums, *sums.op.reduce_axis)

        # The memory is never idle: values arrive while keys are used, and the next keys after.
        operands, (key,) = self._workload.operands, sums.op.reduce_axis
        for operand, ahead, loop in (operands[2], 0, keys), (operands[1], 1, key):
            if source := self._dense_source(operand):
                stage.prefetch(source, task, ahead, spread=loop)

    def _dense_source(self, operand: Tensor) -> Tensor | None:
        """The array that holds keys or values, if a chunk is one stretch of it."""
        axes = [Axis("axis", size) for size in operand.shape]
        match self._workload.expanded(operand[axes]):
            case Load(buffer=Tensor() as source, operands=place):
                strides = [index.stride_of(source.offset(place), axis) for axis in axes[-2:]]
                return source if strides == [operand.shape[-1], 1] else None
        return None

    def _tile_vectors(self) -> int:
        """The width of a register tile that has a row for each member."""
        unit = self._workload.machine.vector_unit
        fitting = (
            n for n in (8, 4, 2) if n <= self._lanes and unit.tallest_tile(n) >= self._members
        )
        return next(fitting, 1)

    def _for_all_members(self, stage: Stage, parent: Stage, at: Axis, *loops: Axis) -> None:
        """Inside the loops, members are written out, so that they share what they load."""
        member = stage.op.axis[len(self._shape) - 1]
        lane = [leaf for leaf in stage.leaves if not leaf.is_reduction][-1]
        stage.compute_at(parent, at)
        stage.reorder(*loops, member, lane)
        stage.unroll(member)
        stage.vectorize(lane)

    def _stop_at_last_key(self, stage: Stage, key: Expr) -> None:
        *_, first = self._place(stage.op.axis)
        stage.needed_where(first + key < self._length)
