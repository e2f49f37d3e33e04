"""What attention computes for each block of queries, whatever the order of its loops.

The block's queries lie along the vector lanes. Each key's scores are then one row of a register
tile, and the softmax needs no sums across lanes.
"""

import math

from tilewright.kernels.reaches import Reaches
from tilewright.kernels.scores import (
    logit_of,
    normaliser,
    relative_logit,
    scores_shape,
    sharing_heads,
    sink_of,
    weighted_mean,
)
from tilewright.kernels.tiles import pack_panels
from tilewright.kernels.workload import Workload
from tilewright.loops import index
from tilewright.loops.arithmetic import cast, choose, select
from tilewright.loops.elementary import exp_of_nonpositive
from tilewright.loops.expr import Expr
from tilewright.operators.movement import inverse_order
from tilewright.operators.operator import broadcast_load, replace_at
from tilewright.tensors.tensor import Reduction, Tensor, compute, reduce, reduce_axis

# Filling this many lanes one by one, and storing them at once, takes half the time of a gather or
# of single copies. More would cross the halves of an x86 register.
_FILLED_LANES = 4


class QueryBlocks:
    """Its tensors begin with the batch axes. In most, a block's number follows, and a lane ends."""

    def __init__(self, workload: Workload, width: int, columns: int, *, copies_keys: bool) -> None:
        """A block has `width` queries, and a panel of values has `columns` features."""
        self._workload, self._width, self._multiplier = workload, width, workload.multiplier
        *self._batch, self._length, self._count = scores_shape(workload)
        self._blocks = (*self._batch, index.ceil_divide(self._count, width))
        self._is_narrow = self._multiplier.instruction is not None
        self.reaches = None if self._is_narrow else Reaches.of(workload, width)
        self._define_panel()
        self._define_logits(copies_keys)
        self._define_softmax()
        self._define_values(columns)
        self._define_output()

    def _define_panel(self) -> None:
        """The block's queries as rows, and then transposed."""
        queries, width = self._workload.words(self._workload.operands[0], -1), self._width
        self.filled_lanes = run = math.gcd(width, _FILLED_LANES)

        def scaled(*i: Expr) -> Expr:
            *outer, block, lane, feature = i
            query = index.minimum(block * width + lane, self._count - 1)
            value = broadcast_load(queries, (*outer, query, feature))
            return value if self._is_narrow else value * self._workload.attributes["scale"]

        def transposed(*i: Expr) -> Expr:
            *block, feature, lane = i
            first = lane // run * run
            return choose(lane % run, [self.rows[(*block, first + n, feature)] for n in range(run)])

        depth = queries.shape[-1]
        self.rows = compute((*self._blocks, width, depth), scaled, "rows")
        self.panel = compute((*self._blocks, depth, width), transposed, "panel")

    def _define_logits(self, copies_keys: bool) -> None:
        """The scores, and the same after their scales and masks."""
        workload, reaches = self._workload, self.reaches
        keys, members = workload.words(workload.operands[1], -1), 1
        if copies_keys or keys.dtype == "float16":
            keys, members = _distinct_heads(workload, keys)
            keys = workload.copied(keys)
        self.keys = keys

        def score(*i: Expr) -> Reduction:
            *outer, block, key, lane = i
            k = reduce_axis(keys.shape[-1])
            left = broadcast_load(keys, (*_group_of(outer, members), key, k))
            return self._multiplier.sum(left, self.panel[(*outer, block, k, lane)], [k])

        def logit(*i: Expr) -> Expr:
            *outer, block, key, lane = i
            query, value = block * self._width + lane, self.scores[i]
            if self._is_narrow:  # words of bfloat16 cannot be scaled, so their products are
                value = value * workload.attributes["scale"]
            value = logit_of(workload, value, (*outer, key, query), lane, query < self._count)
            return value + select(key < reaches[i[:-2]], 0.0, -math.inf) if reaches else value

        self.scores = compute((*self._blocks, self._length, self._width), score, "scores")
        self.logits = compute(self.scores.shape, logit, "logits")

    def _define_softmax(self) -> None:
        def over_keys(kind: str, source: Tensor, name: str) -> Tensor:
            key, shape = reduce_axis(self._length, "key"), (*self._blocks, self._width)
            return compute(shape, lambda *i: reduce(kind, source[(*i[:-1], key, i[-1])], key), name)

        def sink(*i: Expr) -> Expr | None:
            *outer, block, lane = i
            return sink_of(self._workload, outer, block * self._width + lane)

        def power(*i: Expr) -> Expr:
            row = (*i[:-2], i[-1])
            return exp_of_nonpositive(relative_logit(self.logits[i], self.peaks[row], sink(*row)))

        def factor(*i: Expr) -> Expr:
            return normaliser(self.totals[i], self.peaks[i], sink(*i))

        # A NaN that the peak passes over still reaches the result, through its own power.
        self.peaks = over_keys("fmax", self.logits, "peaks")
        self.powers = compute(self.logits.shape, power, "powers")
        self.weights = self._multiplier.words(self.powers, -2) if self._is_narrow else self.powers
        self.totals = over_keys("sum", self.powers, "totals")
        self.factors = compute(self.totals.shape, factor, "factors")

    def _define_values(self, columns: int) -> None:
        """In panels, since a tile takes a few features of every key. Where they lie, those would
        compete for a few sets of the caches."""
        workload, reaches = self._workload, self.reaches
        values, self._members = _distinct_heads(workload, workload.words(workload.operands[2], -2))

        def value(*i: Expr) -> Expr:
            return select(i[-2] < reaches.furthest, values[i], 0) if reaches else values[i]

        *outer, length, features = values.shape
        self.values = pack_panels(tuple(outer), (length,), features, columns, value)

    def _define_output(self) -> None:
        workload, width = self._workload, self._width
        *_, length, columns = self.values.shape

        def mixture(*i: Expr) -> Reduction:
            *outer, query, feature = i
            key = reduce_axis(length, "key")
            weight = self.weights[(*outer, query // width, key, query % width)]
            place = (*_group_of(outer, self._members), feature // columns, key, feature % columns)
            return self._multiplier.sum(weight, broadcast_load(self.values, place), [key])

        def result(*i: Expr) -> Expr:
            *outer, query, feature = (i[n] for n in inverse_order(workload.attributes["order"]))
            factor = self.factors[(*outer, query // width, query % width)]
            return weighted_mean(workload, self.sums[(*outer, query, feature)], factor)

        # With sums for all of the last block, its last tile needs no code of its own.
        shape = (*self._batch, index.round_up(self._count, width), workload.operands[2].shape[-1])
        self.sums = compute(shape, mixture, "sums")
        self.output = workload.output(workload.anchor.shape, result)


def _distinct_heads(workload: Workload, cache: Tensor) -> tuple[Tensor, int]:
    """What to copy of keys or values: each head once, and never in 16 bits, which the tiles would
    convert again and again. Also gives the number of heads that share each."""
    heads = cache.shape[-3] if cache.ndim > 2 else 1
    members = sharing_heads(workload, heads) if isinstance(heads, int) else 1
    dtype, axis = "float32" if cache.dtype == "float16" else cache.dtype, cache.ndim - 3

    def element(*i: Expr) -> Expr:
        return cast(cache[replace_at(i, axis, i[axis] * members) if members > 1 else i], dtype)

    shape = replace_at(cache.shape, axis, heads // members) if members > 1 else cache.shape
    return workload.inlined(compute(shape, element, "distinct")), members


def _group_of(batch: list[Expr], members: int) -> list[Expr]:
    """A position in the batch, with a group of heads in place of the head."""
    return [*batch[:-1], batch[-1] // members] if batch else batch
