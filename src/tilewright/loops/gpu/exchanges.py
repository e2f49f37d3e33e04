"""Combines the totals of a block's threads, along a tree in shared memory.

                                        held[t] = total
combine(total) across threadIdx.x  ->   if t < 2: held[t] = held[t] + held[t + 2]
                                        if t < 1: held[t] = held[t] + held[t + 1]
                                        total = held[0]
"""

from tilewright.loops import index
from tilewright.loops.expr import Buffer, Expr, Load, Size
from tilewright.loops.gpu.threads import Indices
from tilewright.loops.rewrite import substitute
from tilewright.loops.stmt import (
    THREAD_KINDS,
    Allocate,
    Exchange,
    Memory,
    Stmt,
    Store,
    assignment,
    block,
    branch,
    map_children,
)


def through_shared_memory(statement: Stmt, indices: Indices) -> Stmt:
    if not isinstance(statement, Exchange):
        return map_children(statement, lambda child: through_shared_memory(child, indices))
    if (own := indices.get(statement.kind)) is None:  # its loop had one iteration
        return block([])
    threads = [indices[kind] for kind in reversed(THREAD_KINDS) if kind in indices]
    shape, count = tuple(int(thread.high) + 1 for thread in threads), int(own.high) + 1
    place: Expr = index.ravel(threads, shape)
    buffers = [Buffer("held", (index.product(shape),), total.dtype) for total in statement.totals]

    def held(thread: Size) -> list[Load]:
        return [Load(buffer, (substitute(place, {own: thread}),)) for buffer in buffers]

    steps: list[Stmt] = [*map(Store, held(own), statement.totals)]
    while count > 1:
        kept = -(-count // 2)
        step = assignment(held(own), statement.combine(held(own), held(own + kept)))
        steps.append(branch(own < count - kept, step))
        count = kept
    result = block([*steps, *map(Store, statement.totals, held(0))])
    for buffer in buffers:
        result = Allocate(buffer, result, Memory.BLOCK)
    return result
