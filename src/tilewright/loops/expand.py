"""Unrolls loops, and cuts vector loops to the machine's width.

for j in vectorized(40):        for lane in vectorized(16): y[lane] = ...
    y[j] = ...             ->   for lane in vectorized(16): y[lane + 16] = ...
                                for lane in vectorized(8):  y[lane + 32] = ...
"""

from itertools import pairwise

from tilewright.dtypes import BOOL, INDEX
from tilewright.loops import index
from tilewright.loops.expr import Buffer, Call, Load, Size, Var
from tilewright.loops.rewrite import load_rewriter, subexpressions
from tilewright.loops.stmt import (
    Allocate,
    For,
    If,
    LoopKind,
    Stmt,
    Store,
    allocating,
    block,
    branch,
    buffers_written,
    instantiate,
    map_children,
    map_expressions,
    own_expressions,
    statements_in,
)
from tilewright.loops.vectors import lane_variable
from tilewright.target import Machine

# Longer vector loops stay loops; shorter ones are most likely rows of a register tile.
_MOST_UNROLLED_VECTORS = 8
# A back end spreads a wider vector over several registers. That takes less code, and interleaves
# their instructions, so that a long chain in one does not stall the others.
_MOST_GROUPED_VECTORS = 4
_MOST_PIECES = 32


def expand_loops(statement: Stmt, machine: Machine) -> Stmt:
    if isinstance(statement, For) and statement.kind in (LoopKind.INDEPENDENT, LoopKind.VIRTUAL):
        statement = For(statement.variable, LoopKind.SERIAL, statement.body)
    if not isinstance(statement, For) or statement.kind in (LoopKind.SERIAL, LoopKind.PARALLEL):
        return map_children(statement, lambda child: expand_loops(child, machine))
    loop = For(statement.variable, statement.kind, expand_loops(statement.body, machine))
    if loop.kind is LoopKind.UNROLLED:
        return _unroll(loop)
    loop = For(loop.variable, loop.kind, _with_lasting_masks(loop.body))
    return block(_strip_mine(piece, machine) for piece in _pieces(loop))


def _with_lasting_masks(statement: Stmt) -> Stmt:
    """A mask is computed anew for each store, so one that those stores could change is saved."""
    if isinstance(statement, Store):
        return statement
    statement = map_children(statement, _with_lasting_masks)
    if isinstance(statement, If) and statement.condition.buffers & buffers_written(statement):
        mask = Load(Buffer("mask", (1,), BOOL), (index.of(0),))
        sides = If(mask, statement.body, statement.otherwise)
        return Allocate(mask.buffer, block([Store(mask, statement.condition), sides]))
    return statement


def _vector_loop(lane: Var, body: Stmt) -> Stmt:
    """Each lane gets its own copy of any temporary."""
    width = int(lane.high) + 1
    own = (statement.buffer for statement in statements_in(body) if isinstance(statement, Allocate))
    wide = {buffer: Buffer(buffer.name, (buffer.length * width,), buffer.dtype) for buffer in own}

    def spread(load: Load) -> Load:
        if load.buffer not in wide:
            return load
        return Load(wide[load.buffer], (load.operands[0] * width + lane,))

    def without_allocations(statement: Stmt) -> Stmt:
        statement = map_children(statement, without_allocations)
        return statement.body if isinstance(statement, Allocate) else statement

    if wide:
        body = map_expressions(without_allocations(body), load_rewriter(spread))
    return allocating(wide.values(), For(lane, LoopKind.VECTOR, body))


def _unroll(loop: For) -> Stmt:
    most = int(index.of(loop.extent).high)
    return block(branch(index.less(i, loop.extent), instantiate(loop, i)) for i in range(most))


def _pieces(loop: For) -> list[For]:
    """Cut the loop wherever a test on its variable alone changes, so that no mask is needed."""
    variable, extent = loop.variable, loop.extent
    if not isinstance(extent, int):
        return [loop]
    values = (
        value for statement in statements_in(loop.body) for value in own_expressions(statement)
    )
    cuts = set()
    for test in (test for value in values for test in subexpressions(value)):
        if isinstance(test, Call) and test.function == "lt" and test.operands[0].dtype == INDEX:
            terms, constant = index.terms_of(test.operands[0])
            if terms.keys() == {variable}:
                scale = terms[variable]
                cuts.add(-(constant // scale) if scale > 0 else constant // -scale + 1)
    ends = sorted({0, extent, *(cut for cut in cuts if 0 < cut < extent)})
    if not 2 < len(ends) <= _MOST_PIECES + 1:
        return [loop]
    parts = [(Var(variable.name, stop - start), start) for start, stop in pairwise(ends)]
    return [For(part, loop.kind, instantiate(loop, part + start)) for part, start in parts]


def _strip_mine(loop: For, machine: Machine) -> Stmt:
    stored = [s.element.dtype for s in statements_in(loop.body) if isinstance(s, Store)]
    lanes = min(map(machine.lanes, [*stored, "float32"]))

    def vector(start: Size, width: int, limit: Size | None = None) -> Stmt:
        lane = lane_variable(width)
        body = instantiate(loop, start + lane)
        if limit is not None:
            body = branch(index.less(lane, limit), body)
        return _vector_loop(lane, body)

    count, rest = index.plain(loop.extent // lanes), index.plain(loop.extent % lanes)
    if isinstance(count, int) and count <= _MOST_UNROLLED_VECTORS:
        parts, done = [], 0
        while done < count:
            group = min(_MOST_GROUPED_VECTORS, 1 << (count - done).bit_length() - 1)
            parts.append(vector(done * lanes, group * lanes))
            done += group
    else:
        strip = Var(loop.variable.name, count)
        parts = [For(strip, LoopKind.SERIAL, vector(strip * lanes, lanes))]
    if not isinstance(rest, int):
        parts.append(branch(index.less(0, rest), vector(count * lanes, lanes, limit=rest)))
    elif rest:
        parts.append(vector(count * lanes, rest))
    return block(parts)
