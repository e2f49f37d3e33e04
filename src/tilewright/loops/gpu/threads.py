"""Replaces bound loops with the hardware's indices.

    for t in threadIdx.x(64):               tile: shared
        if t < n:                           if threadIdx.x < 32: tile[threadIdx.x] = ...
            tile: shared               ->   if threadIdx.x < n: y[threadIdx.x] = tile[...]
            for u in threadIdx.x(32):
                tile[u] = ...
            y[t] = tile[...]

A test that threads answer differently moves inwards, past shared memory: every thread helps to
fill that, and every thread must reach its barriers.
"""

from collections.abc import Mapping, Set
from dataclasses import replace
from functools import reduce

from tilewright.errors import ScheduleError
from tilewright.loops import arithmetic, index
from tilewright.loops.arithmetic import TRUE
from tilewright.loops.expr import Buffer, Expr, Var
from tilewright.loops.stmt import (
    BLOCK_KINDS,
    BOUND_KINDS,
    NOTHING,
    THREAD_KINDS,
    Allocate,
    Barrier,
    Block,
    Exchange,
    For,
    If,
    LoopKind,
    Memory,
    Stmt,
    Store,
    block,
    branch,
    buffers_written,
    instantiate,
    map_children,
    statements_in,
)
from tilewright.runtime.program import MOST_BLOCKS

Indices = Mapping[LoopKind, Var]


def is_shared(statement: Stmt) -> bool:
    return isinstance(statement, Allocate) and statement.memory in (Memory.BLOCK, Memory.WARP)


def holds_shared(root: Stmt) -> bool:
    """Or anything else that every thread must reach."""
    return any(is_shared(s) or isinstance(s, Barrier | Exchange) for s in statements_in(root))


def private_buffers(root: Stmt) -> set[Buffer]:
    return {s.buffer for s in statements_in(root) if isinstance(s, Allocate) and not is_shared(s)}


def hardware_indices(body: Stmt) -> Indices:
    """A variable for each index that is in use, whose range covers all loops bound to it."""
    loops = [s for s in statements_in(body) if isinstance(s, For) and s.kind in BOUND_KINDS]
    for loop in loops:
        if loop.kind in THREAD_KINDS and not isinstance(loop.extent, int):
            raise ScheduleError(
                f"The loop {loop.variable} has the extent {loop.extent}, but the number of a "
                "block's threads must be constant. Split it, and bind the inner part."
            )
    return {
        kind: Var(kind.value, reduce(index.maximum, extents))
        for kind in BOUND_KINDS
        if (extents := [loop.extent for loop in loops if loop.kind is kind])
    }


def within_grid_limits(indices: Indices) -> tuple[Indices, Mapping[Var, Expr]]:
    """Where y or z may pass its limit, x numbers all the blocks, in the order that they had.

    Gives the indices that are left, and the formula of each that is gone. NVIDIA's OpenCL has the
    same limits as its CUDA, and no way to ask for them.
    """
    limits = dict(zip(BLOCK_KINDS[1:], MOST_BLOCKS[1:], strict=True))
    if all(indices[kind].high < most for kind, most in limits.items() if kind in indices):
        return indices, {}
    blocks = [indices[kind] for kind in reversed(BLOCK_KINDS) if kind in indices]
    extents = tuple(index.plain(index.maximum(b.extent, 0)) for b in blocks if b.extent is not None)
    number = Var("block", index.product(extents))
    threads = {kind: indices[kind] for kind in THREAD_KINDS if kind in indices}
    coordinates = dict(zip(blocks, index.unravel(number, extents), strict=True))
    return {LoopKind.BLOCK_X: number, **threads}, coordinates


def map_to_threads(body: Stmt, indices: Indices) -> Stmt:
    threads = {kind: indices[kind] for kind in THREAD_KINDS if kind in indices}
    private = private_buffers(body)

    def visit(statement: Stmt, mask: Expr, bound: Set[LoopKind], opened: Set[Buffer]) -> Stmt:
        """`opened` has the shared buffers that are allocated right around the statement."""
        if not isinstance(statement, Block | Allocate) and opened:
            if opened & buffers_written(statement):
                mask, bound = TRUE, set()
            opened = set()
        if mask is not TRUE and not opened and not holds_shared(statement):
            return branch(mask, visit(statement, TRUE, bound, opened))
        match statement:
            case For(kind=kind) if kind in BOUND_KINDS:
                inner = instantiate(statement, indices[kind])
                inner = branch(index.less(indices[kind], statement.extent), inner)
                return visit(inner, mask, bound | {kind}, opened)
            case If(condition=test) if test.variables & set(threads.values()):
                if holds_shared(statement):
                    sides = (statement.body, test), (statement.otherwise, ~test)
                    return block(visit(side, mask & c, bound, opened) for side, c in sides)
            case Allocate(scope="") if is_shared(statement):  # hand-written loops say who fills it
                inner = visit(statement.body, mask, bound, opened | {statement.buffer})
                return replace(statement, body=inner)
            case Store() if statement.element.buffer not in private:
                # Where threads would repeat each other's work, only the first does it.
                firsts = (index.equal(threads[kind], 0) for kind in threads if kind not in bound)
                return branch(arithmetic.all_of(firsts), statement)
        return _test_first(map_children(statement, lambda child: visit(child, mask, bound, opened)))

    return visit(body, TRUE, set(), set())


def _test_first(statement: Stmt) -> Stmt:
    """Idle threads skip a loop whole. Within it, a driver's compiler would hoist their loads."""
    match statement:
        case For(variable, kind, If(test, body, Block(()))):
            if test.is_movable and variable not in test.variables:
                return If(test, For(variable, kind, body), NOTHING)
    return statement
