"""Uses the instructions with which the threads of one subgroup, or warp, work together.

    row: float32[16] in warp memory         row: float32[1]
    row[lane] = x[16 * t + lane]       ->   row[0] = block_read(x[16 * t])
    y[...] = row[k]                         y[...] = shuffle(row[0], k)

All threads must take part in those, and the block must be one subgroup. Warp memory that does not
meet the conditions stays in shared memory.
"""

from collections.abc import Iterator
from dataclasses import replace

from tilewright.loops import index
from tilewright.loops.arithmetic import TRUE
from tilewright.loops.expr import Buffer, Call, Expr, Load, Var
from tilewright.loops.rewrite import guarded_loads, load_rewriter, loads_in
from tilewright.loops.stmt import (
    Allocate,
    For,
    If,
    LoopKind,
    Memory,
    Stmt,
    Store,
    children,
    map_children,
    statements_in,
)

_WORDS = ("float32", "int32", "uint32")


def keep_in_registers(body: Stmt, lane: Var) -> Stmt:
    """`lane` is the index of a thread."""
    width, together = int(lane.high) + 1, set(_lockstep_stores(body, lane))
    stores = [s for s in statements_in(body) if isinstance(s, Store)]

    def is_dealt(buffer: Buffer) -> bool:
        """Whether each thread writes every `width`th element, and all read from one such row."""
        writes = [s.element.operands[0] for s in stores if s.element.buffer is buffer]
        readers = [s for s in stores if buffer in s.value.buffers]
        reads = [e.operands[0] for s in readers for e in loads_in(s.value) if e.buffer is buffer]
        return (
            all(position % width is lane for position in writes)
            and all(p.is_movable and lane not in (p // width).variables for p in reads + writes)
            and all(p.low >= 0 and p.high < index.of(buffer.length).low for p in reads)
            and together.issuperset(readers)
        )

    rows = {
        s.buffer: Buffer(
            s.buffer.name, (index.ceil_divide(s.buffer.length, width),), s.buffer.dtype
        )
        for s in statements_in(body)
        if isinstance(s, Allocate) and s.memory is Memory.WARP
        if s.buffer.dtype in _WORDS and is_dealt(s.buffer)
    }

    def own(element: Load) -> Load:
        return Load(rows[element.buffer], (element.operands[0] // width,))

    def shuffled(load: Load) -> Expr:
        if load.buffer not in rows:
            return load
        return Call("shuffle", (own(load), load.operands[0] % width), load.dtype)

    def visit(statement: Stmt) -> Stmt:
        if isinstance(statement, Allocate) and statement.buffer in rows:
            statement = replace(statement, buffer=rows[statement.buffer], memory=Memory.STACK)
        elif isinstance(statement, Store):
            element = statement.element
            value = load_rewriter(shuffled)(statement.value)
            return Store(own(element) if element.buffer in rows else element, value)
        return map_children(statement, visit)

    return visit(body)


def read_in_blocks(body: Stmt, lane: Var) -> Stmt:
    """One instruction for the neighbouring words that the threads read from global memory."""
    together = set(_lockstep_stores(body, lane))
    temporaries = {s.buffer for s in statements_in(body) if isinstance(s, Allocate)}

    def visit(statement: Stmt) -> Stmt:
        if not isinstance(statement, Store) or statement not in together:
            return map_children(statement, visit)
        certain = {load for load, guard in guarded_loads(statement.value) if guard is TRUE}

        def in_block(load: Load) -> Expr:
            (position,) = load.operands
            if load not in certain or load.buffer in temporaries or load.dtype != "float32":
                return load
            if not position.is_movable or index.stride_of(position, lane) != 1:
                return load
            return Call("block_read", (Load(load.buffer, (position - lane,)),), load.dtype)

        return Store(statement.element, load_rewriter(in_block)(statement.value))

    return visit(body)


def _lockstep_stores(statement: Stmt, lane: Var) -> Iterator[Store]:
    if isinstance(statement, Store):
        yield statement
    elif isinstance(statement, If):
        if not statement.condition.is_movable or lane in statement.condition.variables:
            return
    elif isinstance(statement, For) and statement.kind is LoopKind.VECTOR:
        return
    for child in children(statement):
        yield from _lockstep_stores(child, lane)
