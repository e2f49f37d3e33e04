"""Finds, from the masks themselves, the last key that each block of queries can see.

So a causal mask halves the work, and padding costs none, however the model spells them.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.dtypes import INDEX
from tilewright.kernels.pointwise import is_at_most
from tilewright.kernels.scores import logit_of, masking_steps, scores_shape
from tilewright.kernels.tasks import share
from tilewright.kernels.workload import Workload
from tilewright.loops import arithmetic, index
from tilewright.loops.arithmetic import cast, select
from tilewright.loops.expr import Expr, Var
from tilewright.operators.operator import broadcast_load
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.stage import Stage
from tilewright.tensors.tensor import Reduction, compute, reduce, reduce_axis

# A key that a mask lowers this far gets a weight of exactly zero, beside any key that it does not.
_HIDDEN = -1e30
# With fewer keys, looking costs about what it saves.
_LEAST_KEYS = 64
_MOST_KEYS = 2**31 - 1


class Reaches:
    def __init__(self, workload: Workload, width: int) -> None:
        """A block has `width` queries."""
        *batch, length, count = scores_shape(workload)

        def masked(outer: Sequence[Expr], key: Expr, block: Expr, lane: Expr) -> Expr:
            zero, query = arithmetic.constant(0, workload.anchor.dtype), block * width + lane
            place, steps = (*outer, key, query), masking_steps(workload)
            return logit_of(workload, zero, place, lane, query < count, steps)

        def of_query(*i: Expr) -> Reduction:
            key = reduce_axis(length, "key")
            is_hidden = masked(i[:-2], key, *i[-2:]) <= _HIDDEN
            return reduce("max", select(is_hidden, 0, cast(key + 1, "int32")), key)

        def of_block(*i: Expr) -> Reduction:
            """A query that sees no key weighs all of them, or gives NaN."""
            lane = reduce_axis(width, "lane")
            own = cast(self._of_queries[(*i, lane)], "int64")
            own = select((own > 0) & (length <= _MOST_KEYS), own, cast(length, "int64"))
            return reduce("max", select(i[-1] * width + lane < count, own, 0), lane)

        # Heads mostly share their masks, and then one search serves them all.
        *outer, key, block, lane = (Var("place", size) for size in (*batch, length, count, width))
        read = workload.expanded(masked(outer, key, block, lane)).variables
        shape = [size if axis in read else 1 for axis, size in zip(outer, batch, strict=True)]
        shape.append(index.ceil_divide(count, width))
        self._of_queries = compute((*shape, width), of_query, "query_reaches")
        self._of_blocks = compute(shape, of_block, "reaches")
        blocks = [reduce_axis(size, "block") for size in shape]
        furthest = compute((), lambda: reduce("max", self._of_blocks[blocks], blocks), "furthest")
        self.furthest = cast(furthest[()], INDEX)  # how many keys count for any block
        # A vector of queries takes about two cycles to test a key.
        self._cycles = index.product([*shape, width, length]) * 2 // workload.lanes

    @classmethod
    def of(cls, workload: Workload, width: int) -> Reaches | None:
        length = scores_shape(workload)[-2]
        pays = masking_steps(workload) and not is_at_most(length, _LEAST_KEYS - 1)
        return cls(workload, width) if pays else None

    def __getitem__(self, block: Sequence[Expr]) -> Expr:
        """How many keys count, given the position in the batch and the block's number."""
        return cast(broadcast_load(self._of_blocks, block), INDEX)

    def limit(self, stage: Stage, block: Sequence[Expr], key: Expr, tile: int = 1) -> None:
        """Has the stage skip the keys that do not count, in whole tiles."""
        stage.needed_where(key // tile * tile < self[block])

    def arrange(self, schedule: Schedule) -> None:
        blocks, queries = schedule[self._of_blocks], schedule[self._of_queries]
        queries.compute_at(blocks, share(blocks, *blocks.op.axis, cycles=self._cycles))
        queries.reorder(*queries.op.reduce_axis, queries.op.axis[-1])
        queries.vectorize(queries.op.axis[-1])
