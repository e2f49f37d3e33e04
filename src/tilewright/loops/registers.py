"""Keeps accumulators in registers across the loop that updates them.

    for k in range(K):              total = c[i]
        c[i] = c[i] + a[k]     ->   for k in range(K): total = total + a[k]
                                    c[i] = total

It runs on flat, unrolled code, where a register tile is a set of constant offsets from one base.
"""

from itertools import pairwise

from tilewright.loops import index
from tilewright.loops.expr import Buffer, Expr, Load, Var
from tilewright.loops.rewrite import load_rewriter, loads_in
from tilewright.loops.stmt import (
    Allocate,
    Block,
    For,
    LoopKind,
    Memory,
    Prefetch,
    Stmt,
    Store,
    block,
    map_children,
    map_expressions,
    own_expressions,
    statements_in,
)

_MOST_ACCUMULATORS = 64


def promote_accumulators(statement: Stmt, tiles: frozenset[Buffer] = frozenset()) -> Stmt:
    """`tiles` are the buffers that a back end keeps in registers as they are."""
    if isinstance(statement, Allocate) and _has_fixed_places(statement):
        tiles |= {statement.buffer}
    if isinstance(statement, For) and statement.kind is LoopKind.VECTOR:
        return statement
    if isinstance(statement, For) and statement.kind is LoopKind.SERIAL:
        is_done = all(
            s.element.buffer in tiles for s in statements_in(statement) if isinstance(s, Store)
        )
        if not is_done and (tile := _register_tile(statement)):
            return _promote(statement, tile)
    return map_children(statement, lambda child: promote_accumulators(child, tiles))


def _has_fixed_places(allocation: Allocate) -> bool:
    """Whether the buffer is on the stack, and no loop counter takes part in its indices."""
    if allocation.memory is not Memory.STACK:
        return False
    inside = list(statements_in(allocation.body))
    lanes = {s.variable for s in inside if isinstance(s, For) and s.kind is LoopKind.VECTOR}
    values = (value for statement in inside for value in own_expressions(statement))
    return all(
        load.variables <= lanes
        for value in values
        if allocation.buffer in value.buffers
        for load in loads_in(value)
        if load.buffer is allocation.buffer
    )


def _register_tile(loop: For) -> dict[Load, Var | None] | None:
    """The elements that every iteration updates, each with its lane variable, if that is all."""
    stores: list[Store] = []
    lanes: set[Var] = set()
    counters: set[Var] = set()
    for statement in statements_in(loop):
        if isinstance(statement, Store):
            stores.append(statement)
        elif isinstance(statement, For):
            (lanes if statement.kind is LoopKind.VECTOR else counters).add(statement.variable)
            if statement.kind is LoopKind.PARALLEL:
                return None
        elif not isinstance(statement, Block | Prefetch):
            return None
    elements = dict.fromkeys(store.element for store in stores)
    written = {element.buffer for element in elements}
    if len(written) != 1 or len(elements) > _MOST_ACCUMULATORS:
        return None
    if any(element.variables & counters or element.buffers != written for element in elements):
        return None
    for store in stores:
        if any(
            load.buffer in written and load is not store.element for load in loads_in(store.value)
        ):
            return None
    tile = {element: next(iter(element.variables & lanes), None) for element in elements}
    return tile if _are_disjoint_runs(tile) else None


def _are_disjoint_runs(tile: dict[Load, Var | None]) -> bool:
    bases: set[Expr] = set()
    runs = []
    for element, lane in tile.items():
        (position,) = element.operands
        if lane is not None and index.stride_of(position, lane) != 1:
            return False
        terms, start = index.terms_of(position if lane is None else position - lane)
        bases.add(index.from_terms(terms))
        runs.append((start, start + (0 if lane is None else lane.high)))
    return len(bases) == 1 and all(left[1] < right[0] for left, right in pairwise(sorted(runs)))


def _promote(loop: For, tile: dict[Load, Var | None]) -> Stmt:
    def copy(destination: Load, source: Load, lane: Var | None) -> Stmt:
        store = Store(destination, source)
        return store if lane is None else For(lane, LoopKind.VECTOR, store)

    registers: dict[Load, Load] = {}
    for element, lane in tile.items():
        position = index.of(0) if lane is None else lane
        buffer = Buffer("register", (int(position.high) + 1,), element.dtype)
        registers[element] = Load(buffer, (position,))
    result = block(
        [
            *(copy(registers[element], element, lane) for element, lane in tile.items()),
            map_expressions(loop, load_rewriter(lambda load: registers.get(load, load))),
            *(copy(element, registers[element], lane) for element, lane in tile.items()),
        ]
    )
    for register in registers.values():
        result = Allocate(register.buffer, result)
    return result
