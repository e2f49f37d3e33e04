"""Leaves sums of open sizes to the host, so that a kernel takes fewer arguments.

x[row * a + row * b + row * c + a + b + i]   ->   x[row * total0 + total1 + i]
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import replace

from tilewright.loops import index
from tilewright.loops.expr import Buffer, Call, Expr, Load, Size, Sum, Var
from tilewright.loops.rewrite import rewriter
from tilewright.loops.stmt import Function, map_expressions, size_variables_in


def with_totals(function: Function, kept: Iterable[Expr]) -> tuple[Function, Mapping[Var, Expr]]:
    """Also gives the formula of each new size. The sizes that `kept` mentions stay."""
    given, needed = set(function.sizes), {size for value in kept for size in value.variables}
    totals: dict[Expr, Var] = {}
    buffers: dict[Buffer, Buffer] = {}

    def named(parts: list[Size]) -> Expr:
        total = index.total(parts)
        if len(parts) == 1 or not math.isfinite(total.low):
            return total
        return totals.setdefault(total, Var("total", start=int(total.low)))

    def shortened(value: Expr) -> Expr:
        if isinstance(value, Load) and value.buffer in buffers:
            buffer = buffers[value.buffer]
            if value.may_fail:  # then the kernel tests whether the buffer is empty
                needed.update(index.of(buffer.length).variables)
            return Load(buffer, value.operands)
        if not isinstance(value, Sum):
            return value
        alike: dict[tuple[Size, int], list[Size]] = defaultdict(list)
        for term, scale in zip(value.operands, value.coefficients, strict=True):
            sizes, rest = _factored(term, given)
            alike[rest, scale].append(sizes)
        terms = (
            (index.multiply(named(parts), rest), scale) for (rest, scale), parts in alike.items()
        )
        return index.combine(terms, value.constant)

    shorten = rewriter(shortened)
    for old in function.buffers:
        buffers[old] = Buffer(old.name, (index.plain(shorten(index.of(old.length))),), old.dtype)
    body = map_expressions(function.body, shorten)
    needed |= size_variables_in(body)
    sizes = tuple(size for size in (*function.sizes, *totals.values()) if size in needed)
    formulas = {size: formula for formula, size in totals.items()}
    return replace(function, buffers=tuple(buffers.values()), sizes=sizes, body=body), formulas


def _factored(term: Expr, sizes: Set[Var]) -> tuple[Size, Size]:
    """The product of the term's factors that are among the sizes, and that of the others."""
    own: list[Expr] = []
    others: list[Expr] = []
    pending = [term]
    while pending:
        factor = pending.pop()
        if isinstance(factor, Call) and factor.function == "mul":
            pending += factor.operands
        else:
            (own if factor in sizes else others).append(factor)
    return index.product(own), index.product(others)
