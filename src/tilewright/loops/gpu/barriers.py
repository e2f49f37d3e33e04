"""Puts a barrier wherever one thread could overtake another in shared memory.

A scheduled statement that allocates no shared memory needs none inside: there, a thread updates
only its own elements, and reads only finished tensors. Hand-written loops promise no such thing.
"""

from collections.abc import Set
from dataclasses import dataclass, replace

from tilewright.loops.expr import Buffer, Var
from tilewright.loops.gpu.threads import is_shared
from tilewright.loops.stmt import (
    Allocate,
    Barrier,
    Block,
    For,
    If,
    Stmt,
    block,
    buffers_in,
    buffers_written,
    own_expressions,
    statements_in,
)
from tilewright.loops.stops import ENDLESS


@dataclass(frozen=True)
class _Pending:
    """The shared buffers that have been touched since the last barrier."""

    used: Set[Buffer] = frozenset()
    written: Set[Buffer] = frozenset()

    def __or__(self, other: "_Pending") -> "_Pending":
        return _Pending(self.used | other.used, self.written | other.written)


def insert_barriers(body: Stmt, threads: Set[Var]) -> Stmt:
    allocations = [s for s in statements_in(body) if isinstance(s, Allocate) and is_shared(s)]
    shared = {allocation.buffer for allocation in allocations}
    hand_written = {allocation.buffer for allocation in allocations if allocation.scope}

    def visit(statement: Stmt, pending: _Pending) -> tuple[Stmt, _Pending]:
        is_compound = any(is_shared(s) or isinstance(s, Barrier) for s in statements_in(statement))
        is_endless = isinstance(statement, For) and statement.extent == ENDLESS
        if hand_written and not is_endless and hand_written & buffers_written(statement):
            # Only where all threads take the same way can they meet.
            tests = own_expressions(statement)
            is_compound |= all(x.is_movable and threads.isdisjoint(x.variables) for x in tests)
        match statement:
            case Barrier():
                return statement, _Pending()
            case Block():
                parts = []
                for child in statement.statements:
                    part, pending = visit(child, pending)
                    parts.append(part)
                return block(parts), pending
            case Allocate():
                inner, pending = visit(statement.body, pending)
                return replace(statement, body=inner), pending
            case For() if is_compound:
                inner, after = visit(statement.body, pending)
                inner, after = visit(inner, pending | after)  # as the next iteration meets it
                return replace(statement, body=inner), pending | after
            case If() if is_compound:
                (first, one), (second, other) = (
                    visit(side, pending) for side in (statement.body, statement.otherwise)
                )
                return If(statement.condition, first, second), one | other
        own = _Pending(buffers_in(statement) & shared, buffers_written(statement) & shared)
        if own.used & pending.written or own.written & pending.used:
            return block([Barrier(), statement]), own
        return statement, pending | own

    return visit(body, _Pending())[0]
