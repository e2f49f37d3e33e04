"""Makes buffers one-dimensional, and decides where each temporary lives."""

from dataclasses import replace
from functools import cache, reduce

from tilewright import dtypes
from tilewright.loops import index
from tilewright.loops.expr import Buffer, Load, Size
from tilewright.loops.rewrite import load_rewriter
from tilewright.loops.stmt import (
    Allocate,
    For,
    Function,
    LoopKind,
    Memory,
    Stmt,
    map_children,
    map_expressions,
)

CACHE_LINE = 64
# Rows that lie a multiple of one way apart compete for the same few lines of the level 1 cache.
CACHE_WAY_BYTES = 4096
# Enough for any register tile, and small beside the least stack that a thread is given.
_MOST_STACK_BYTES = 4096


def aligned_bytes(length: Size, dtype: str) -> Size:
    """The bytes that `length` elements take, in whole cache lines."""
    return index.plain(
        index.ceil_divide(length * dtypes.byte_width(dtype), CACHE_LINE) * CACHE_LINE
    )


def flatten_buffers(function: Function) -> Function:
    @cache
    def flat(buffer: Buffer) -> Buffer:
        return Buffer(buffer.name, (buffer.length,), buffer.dtype)

    def reallocate(statement: Stmt) -> Stmt:
        statement = map_children(statement, reallocate)
        if isinstance(statement, Allocate):
            return replace(statement, buffer=flat(statement.buffer))
        return statement

    flatten = load_rewriter(lambda e: Load(flat(e.buffer), (e.buffer.offset(e.operands),)))
    body = reallocate(map_expressions(function.body, flatten))
    return replace(function, buffers=tuple(map(flat, function.buffers)), body=body)


def place_temporaries(function: Function) -> Function:
    """Small buffers go on the stack. The others are stacked up in the runtime's scratch areas."""
    peaks: dict[Memory, list[Size]] = {Memory.SHARED: [0], Memory.THREAD: [0]}

    def visit(statement: Stmt, memory: Memory, offset: Size) -> Stmt:
        if isinstance(statement, For) and statement.kind is LoopKind.PARALLEL:
            memory, offset = Memory.THREAD, 0
        elif isinstance(statement, Allocate):
            size = aligned_bytes(statement.buffer.length, statement.buffer.dtype)
            if not isinstance(size, int) or size > _MOST_STACK_BYTES:
                statement = replace(statement, memory=memory, offset=offset)
                offset = index.plain(offset + size)
                peaks[memory].append(offset)
            elif statement.memory is not Memory.STACK:  # hand-written loops may ask for a GPU's
                statement = replace(statement, memory=Memory.STACK)
        return map_children(statement, lambda child: visit(child, memory, offset))

    body = visit(function.body, Memory.SHARED, 0)
    shared, thread = (index.plain(reduce(index.maximum, sizes)) for sizes in peaks.values())
    if thread != 0:  # cores fetch lines in pairs, so an unused one lies between two threads'
        thread = index.plain(thread + CACHE_LINE)
    return replace(function, body=body, shared_scratch=shared, thread_scratch=thread)
