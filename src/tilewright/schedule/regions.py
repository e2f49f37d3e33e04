"""Region inference: which part of a tensor the body of a loop reads.

A region is a box. Each side starts at an expression in the open loops, and has an extent that
depends on size variables alone.
"""

from __future__ import annotations

import math
from collections.abc import Sequence, Set
from dataclasses import dataclass

from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Const, Expr, Load, Shape, Size, Var
from tilewright.loops.rewrite import substitute


@dataclass(frozen=True, eq=False)
class Span:
    """[start, start + extent). If it may overshoot, only the part within all `limits` counts."""

    start: Expr
    extent: Size
    limits: tuple[Span, ...] = ()

    def contains(self, position: Expr) -> Expr:
        """Whether a position in the span is within its limits."""
        return arithmetic.all_of(
            test
            for limit in self.limits
            for test in (position >= limit.start, position < limit.start + limit.extent)
        )


Box = tuple[Span, ...]


def whole(shape: Shape) -> Box:
    return tuple(Span(index.of(0), size) for size in shape)


@dataclass(frozen=True, eq=False)
class Access:
    """A load that happens for each value of the `free` variables for which `guard` holds."""

    load: Load
    guard: Expr
    free: Set[Var]

    def by_any_of(self, threads: Set[Var]) -> Access:
        """The load as all threads make it. Some may be masked out, by a guard that is not known."""
        return Access(self.load, arithmetic.FALSE, self.free | threads)


def covering_box(accesses: Sequence[Access], enclosing: Sequence[Box]) -> Box:
    """The box around all accesses to a tensor. `enclosing` holds the whole tensor first, and then
    its regions at outer loops, beyond which its own inputs may not have been computed."""
    return tuple(
        _covering_span(accesses, dimension, limits)
        for dimension, limits in enumerate(zip(*enclosing, strict=True))
    )


def _covering_span(accesses: Sequence[Access], dimension: int, limits: tuple[Span, ...]) -> Span:
    everything = Span(limits[0].start, limits[0].extent, limits[1:])
    # The many loads of a stencil share a few positions along each dimension.
    positions = {(a.load.operands[dimension].serial, frozenset(a.free)): a for a in accesses}
    ranges = [range_of(a.load.operands[dimension], a.free) for a in positions.values()]
    if any(found is None for found in ranges):
        return everything
    lows, highs, are_affine = zip(*filter(None, ranges), strict=True)
    if not all(isinstance(index.subtract(low, lows[0]), Const) for low in lows):
        return everything
    start = min(lows, key=lambda low: index.subtract(low, lows[0]).low)
    extent: Expr = index.of(0)
    for high in highs:
        extent = index.maximum(extent, high - start + 1)
    if all(are_affine) and all(_reaches_both_ends(access, dimension) for access in accesses):
        return Span(start, index.plain(extent))
    if any(index.is_nonnegative(high - start + 1 - everything.extent) for high in highs):
        return everything
    return Span(start, index.plain(extent), limits)


def range_of(position: Expr, free: Set[Var]) -> tuple[Expr, Expr, bool] | None:
    """The least and greatest value over the free variables, and whether both are attained."""
    terms, constant = index.terms_of(position)
    low = high = index.of(constant)
    is_affine = True
    for term, scale in terms.items():
        moving = term.variables & free
        if not moving and term.is_movable:
            ends: tuple[Size, Size] = (term, term)
        elif term.is_movable and len(moving) == 1 and _scales_by_sizes(term, *moving):
            (variable,) = moving
            assert variable.extent is not None
            first, last = variable.start, variable.start + variable.extent - 1
            ends = (substitute(term, {variable: first}), substitute(term, {variable: last}))
        elif math.isfinite(term.low) and math.isfinite(term.high):
            ends, is_affine = (int(term.low), int(term.high)), False
        else:
            return None
        least, greatest = ends if scale > 0 else ends[::-1]
        low, high = low + least * scale, high + greatest * scale
    return low, high, is_affine


def _scales_by_sizes(term: Expr, variable: Var) -> bool:
    stride = index.stride_of(term, variable)
    if stride is None:
        return False
    return index.of(stride).low >= 0 and all(v.is_size for v in index.of(stride).variables)


def _reaches_both_ends(access: Access, dimension: int) -> bool:
    """Whether the guard lets this index take every value. Then they all lie within the tensor."""
    if access.guard is arithmetic.TRUE:
        return True
    others = access.free - access.load.operands[dimension].variables
    return substitute(access.guard, dict.fromkeys(others, 0)) is arithmetic.TRUE
