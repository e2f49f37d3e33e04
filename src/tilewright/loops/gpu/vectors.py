"""Gives vector loops wide loads and stores. A GPU's thread does its arithmetic one by one.

    for i in vectorized(4):            for i in vectorized(4): loaded[i] = x[4 * t + i]
        y[4 * t + i] =          ->     for i in unrolled(4):   stored[i] = f(loaded[i])
            f(x[4 * t + i])            for i in vectorized(4): y[4 * t + i] = stored[i]

Afterwards, each vector loop is one aligned copy.
"""

from collections.abc import Set

from tilewright import dtypes
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Buffer, Expr, Load, Var
from tilewright.loops.gpu.threads import private_buffers
from tilewright.loops.rewrite import guarded_loads, load_rewriter
from tilewright.loops.stmt import (
    NOTHING,
    Allocate,
    For,
    If,
    LoopKind,
    Stmt,
    Store,
    block,
    branch,
    instantiate,
    map_children,
)

VECTOR_BYTES = 16
_MOST_UNROLLED = 32


def widen_accesses(body: Stmt) -> Stmt:
    private = private_buffers(body)

    def visit(statement: Stmt) -> Stmt:
        if isinstance(statement, For) and statement.kind is LoopKind.VECTOR:
            return _vector_loop(statement, private)
        return map_children(statement, visit)

    return visit(body)


def _vector_loop(loop: For, private: Set[Buffer]) -> Stmt:
    lane, body, lanes = loop.variable, loop.body, loop.extent
    if not isinstance(lanes, int) or lanes > _MOST_UNROLLED:
        return For(lane, LoopKind.SERIAL, body)
    if isinstance(body, If) and lane not in body.condition.variables:
        return map_children(body, lambda side: _vector_loop(For(lane, loop.kind, side), private))
    if not isinstance(body, Store):
        return body if body is NOTHING else For(lane, LoopKind.UNROLLED, body)
    widest = max(dtypes.byte_width(b.dtype) for b in body.value.buffers | {body.element.buffer})
    width = VECTOR_BYTES // widest
    if lanes > width and lanes % width == 0:
        part, lane = Var("part", lanes // width), Var(lane.name, width)
        inner = For(lane, loop.kind, instantiate(loop, part * width + lane))
        return For(part, LoopKind.UNROLLED, _vector_loop(inner, private))
    return _through_registers(body, lane, private)


def _through_registers(store: Store, lane: Var, private: Set[Buffer]) -> Stmt:
    def register(name: str, dtype: str) -> Load:
        return Load(Buffer(name, (int(lane.high) + 1,), dtype), (lane,))

    guards: dict[Load, list[Expr]] = {}
    for load, guard in guarded_loads(store.value):
        guards.setdefault(load, []).append(guard)
    registers: dict[Load, Load] = {}
    steps: list[Stmt] = []
    for load, conditions in guards.items():
        guard = arithmetic.any_of(conditions)
        is_uniform = guard.is_movable and lane not in guard.variables
        if is_uniform and load.buffer not in private and _is_aligned_run(load, lane):
            held = registers[load] = register("loaded", load.dtype)
            zeros = For(lane, LoopKind.UNROLLED, Store(held, arithmetic.constant(0, load.dtype)))
            steps.append(branch(guard, For(lane, LoopKind.VECTOR, Store(held, load)), zeros))
    value = load_rewriter(lambda load: registers.get(load, load))(store.value)
    held = store.element
    if held.buffer not in private and _is_aligned_run(held, lane):
        held = register("stored", held.dtype)
    steps.append(For(lane, LoopKind.UNROLLED, Store(held, value)))
    result = block(steps)
    if held is not store.element:
        write = For(lane, LoopKind.VECTOR, Store(store.element, held))
        result = Allocate(held.buffer, block([result, write]))
    for held in registers.values():
        result = Allocate(held.buffer, result)
    return result


def _is_aligned_run(element: Load, lane: Var) -> bool:
    """A buffer may be one row of a stack, so its start is only as well aligned as its length."""
    (position,), lanes = element.operands, int(lane.high) + 1
    size = lanes * dtypes.byte_width(element.dtype)
    if not (lanes > 1 and VECTOR_BYTES % size == 0 and position.is_movable):
        return False
    if index.stride_of(position, lane) != 1:
        return False
    return index.divides(lanes, position - lane) and index.divides(lanes, element.buffer.length)
