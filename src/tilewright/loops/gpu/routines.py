"""Runs hand-written loops on a GPU, where they allow it: one thread for each independent task."""

from tilewright import dtypes
from tilewright.loops import index
from tilewright.loops.expr import Size, Var
from tilewright.loops.stmt import (
    Allocate,
    For,
    Grid,
    LoopKind,
    Stmt,
    While,
    block,
    branch,
    instantiate,
    parts_of,
    statements_in,
)

# Tasks are long, so small blocks spread them over more of the device.
_THREADS = 32
_MOST_ARRAY_BYTES = 2048


def as_grids(body: Stmt, most_threads: int) -> Stmt | None:
    """None for work that is serial, or whose length depends on the data. A CPU does that better."""
    loops = [
        part
        for part in parts_of(body)
        if isinstance(part, For) and part.kind in (LoopKind.PARALLEL, LoopKind.INDEPENDENT)
    ]
    if len(loops) < len(parts_of(body)) or not all(map(_suits_a_thread, statements_in(body))):
        return None
    return block(Grid(_spread(loop, min(_THREADS, most_threads))) for loop in loops)


def _suits_a_thread(statement: Stmt) -> bool:
    if isinstance(statement, Allocate):
        size: Size = statement.buffer.length * dtypes.byte_width(statement.buffer.dtype)
        return isinstance(size, int) and size <= _MOST_ARRAY_BYTES
    return not isinstance(statement, While)


def _spread(loop: For, threads: int) -> Stmt:
    group, thread = Var("block", index.ceil_divide(loop.extent, threads)), Var("thread", threads)
    task = group * threads + thread
    body = branch(task < loop.extent, instantiate(loop, task))
    return For(group, LoopKind.BLOCK_X, For(thread, LoopKind.THREAD_X, body))
