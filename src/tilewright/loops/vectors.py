"""Vectors in hand-written code, such as the body of an intrinsic.

A vector is an expression in a `Lane`, so all of the scalar arithmetic serves it, and storing it is
a vector loop over that lane.
"""

from __future__ import annotations

from functools import cache

from tilewright.errors import Error
from tilewright.loops import calls
from tilewright.loops.expr import Call, Expr, Var

# (value, lane): a scalar in every lane, or each lane of the vector that a call gives.
BROADCAST, SPREAD = "broadcast", "spread"


class Lane(Var):
    __slots__ = ()


@cache
def lane_variable(lanes: int) -> Lane:
    """All vectors of one width share a variable, so they share subexpressions too."""
    return Lane("lane", lanes)


def lanes_of(value: Expr) -> int:
    """1 for a scalar."""
    widths, seen, pending = set(), set(), [value]
    while pending:
        part = pending.pop()
        if isinstance(part, Lane):
            widths.add(int(part.high) + 1)
        elif part not in seen and any(isinstance(v, Lane) for v in part.variables):
            seen.add(part)
            if not calls.is_foreign(part):  # whose arguments have widths of their own
                pending += part.operands
    if len(widths) > 1:
        raise Error(f"{value} mixes vectors of {' and '.join(map(str, sorted(widths)))} lanes.")
    return widths.pop() if widths else 1


def spread(call: Call, lanes: int) -> Expr:
    return call if lanes == 1 else Call(SPREAD, (call, lane_variable(lanes)), call.dtype)


def broadcast(value: Expr, lanes: int) -> Expr:
    """A vector stays as it is, and so does a scalar if `lanes` is 1."""
    if lanes == 1 or (own := lanes_of(value)) == lanes:
        return value
    if own != 1:
        raise Error(f"{value} has {own} lanes, and cannot be converted to {lanes}.")
    return Call(BROADCAST, (value, lane_variable(lanes)), value.dtype)
