"""Finds which hand-written loops have independent iterations, and may so run in any order.

A loop's iterations are independent if each keeps to its own slice of every array that the loop
writes. Where that cannot be shown, they are taken to depend on each other.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence, Set

from tilewright.loops import index
from tilewright.loops.expr import Buffer, Expr, Load, Var
from tilewright.loops.rewrite import loads_in
from tilewright.loops.stmt import (
    Allocate,
    For,
    If,
    Stmt,
    Store,
    buffers_written,
    children,
    own_expressions,
    statements_in,
)
from tilewright.schedule.regions import range_of
from tilewright.te.script import source_of


def is_independent(loop: For, moving: Iterable[Var] = ()) -> bool:
    """The loops around it stand still, but for those that are `moving`."""
    statements = list(statements_in(loop.body))
    free = {*moving, *(s.variable for s in statements if isinstance(s, For))}
    own = {s.buffer for s in statements if isinstance(s, Allocate)}
    written = set(map(source_of, buffers_written(loop.body))) - own
    accesses: dict[Buffer, dict[Load, None]] = defaultdict(dict)
    for value in (value for statement in statements for value in own_expressions(statement)):
        for load in loads_in(value):
            accesses[source_of(load.buffer)][load] = None
    return bool(loop.extent == 1) or all(
        any(
            _keeps_to_slice(positions, loop.variable, free)
            for positions in _axes_of(list(accesses[buffer]))
        )
        for buffer in written
    )


def _axes_of(elements: Sequence[Load]) -> list[Sequence[Expr]]:
    """The elements' positions in memory and, unless some are flat, along each axis."""
    offsets = [element.buffer.offset(element.operands) for element in elements]
    if len({element.buffer for element in elements}) > 1:
        return [offsets]
    return [*zip(*(element.operands for element in elements), strict=True), offsets]


def _keeps_to_slice(positions: Sequence[Expr], variable: Var, free: Set[Var]) -> bool:
    strides = {index.stride_of(position, variable) for position in positions}
    if len(strides) > 1 or (stride := strides.pop()) is None or index.of(stride).variables & free:
        return False
    rests = dict.fromkeys(position - variable * stride for position in positions)
    ranges = [range_of(rest, free) for rest in rests]
    ends = [found[:2] for found in ranges if found]
    width = index.of(stride) * (-1 if index.of(stride).high < 0 else 1)
    return len(ends) == len(ranges) and all(
        index.is_nonnegative(width - 1 - (high - low)) for low, _ in ends for _, high in ends
    )


def contested_store(loop: For) -> Store | None:
    """One that every iteration makes to the same element, from what that element held."""

    def search(statement: Stmt, own: frozenset[Buffer]) -> Store | None:
        match statement:
            case Store(element, value) if source_of(element.buffer) not in own:
                is_fixed = loop.variable not in element.variables and element.buffers == {
                    element.buffer
                }
                return statement if is_fixed and element in set(loads_in(value)) else None
            case If(test) if loop.variable in test.variables or test.buffers:
                return None
            case Allocate(buffer):
                own |= {buffer}
        return next(filter(None, (search(child, own) for child in children(statement))), None)

    return None if loop.extent == 1 else search(loop.body, frozenset())
