"""Ends a loop where a test inside it would first fail.

for k in range(n):
    if k < reach[q]: ...       ->   for k in range(min(n, reach[q])): ...
"""

from dataclasses import replace

from tilewright.dtypes import INDEX
from tilewright.loops import index
from tilewright.loops.expr import Call, Expr
from tilewright.loops.stmt import For, If, buffers_written, parts_of

# The extent of a loop whose end comes from data, and is only such a test.
ENDLESS = 1 << 48


def with_early_stop(loop: For) -> tuple[For, Expr]:
    """The loop, without any such test, and the iteration before which it stops."""
    extent = index.of(loop.extent)
    match loop.body:
        case If(Call(function="lt", operands=(left, right)) as test, body, otherwise):
            if left.dtype != INDEX or parts_of(otherwise) or test.may_fail:
                return loop, extent
            terms, constant = index.terms_of(left - right)
            step, start = terms.pop(loop.variable, 0), index.from_terms(terms, constant)
            is_fixed = loop.variable not in start.variables
            if step > 0 and is_fixed and start.buffers.isdisjoint(buffers_written(body)):
                stop = index.minimum(extent, index.ceil_divide(-start, step))
                return replace(loop, body=body), stop
    return loop, extent
