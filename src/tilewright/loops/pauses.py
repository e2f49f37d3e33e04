"""Chooses the loops in which a run looks whether it has been interrupted."""

import math

from tilewright.loops import index
from tilewright.loops.stmt import For, LoopKind, Stmt, Store, While, children

# In stores. This many take from a tenth of a millisecond to a tenth of a second.
_STRETCH = 1 << 18
# A loop with a shorter body may be the heart of a register tile, where a call would cost spills.
_LEAST_BODY = 256
_MOST_HOT_ITERATIONS = 1 << 22


def iterations_between_pauses(loop: For) -> int | None:
    """None for a loop that runs through. That is short, or one pass along an axis of open size."""
    count, body = index.of(loop.extent).high, _most_stores(loop.body)
    if not body or count * body <= _STRETCH:
        return None
    is_hot = body < _LEAST_BODY and loop.kind is not LoopKind.PARALLEL
    if is_hot and not _MOST_HOT_ITERATIONS < count < math.inf:
        return None
    return max(1, int(_STRETCH / body))


def _most_stores(statement: Stmt) -> float:
    if isinstance(statement, Store | While):
        return 1 if isinstance(statement, Store) else math.inf
    inside = sum(map(_most_stores, children(statement)))
    if inside and isinstance(statement, For) and statement.kind is not LoopKind.VECTOR:
        return inside * max(index.of(statement.extent).high, 1)
    return inside
