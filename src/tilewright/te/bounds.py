"""Keeps a user's formula from reading outside its tensors.

An affine index is checked through its two ends, once in each call. Any other index that is not
known to fit is checked for each element. A read inside `if_then_else` is left to its condition,
unless its index comes from data.
"""

from collections.abc import Iterator

from tilewright.errors import Error
from tilewright.graph.ir import Requirement
from tilewright.loops import arithmetic
from tilewright.loops.expr import Expr, Load, Size
from tilewright.loops.rewrite import guarded_loads, load_rewriter
from tilewright.schedule.regions import range_of
from tilewright.tensors.tensor import Operation


def size_requirements(op: Operation) -> list[Requirement]:
    """What the run-time sizes must satisfy. A read that is outside at any size is refused."""
    assert op.body is not None
    is_empty = arithmetic.any_of(axis.size <= 0 for axis in (*op.axis, *op.reduce_axis))
    requirements = []
    for load in _unconditional_loads(op.body):
        for position, size in zip(load.operands, load.buffer.shape, strict=True):
            if (ends := _affine_ends(position)) is None:
                continue
            fits = arithmetic.any_of([is_empty, arithmetic.all_of([ends[0] >= 0, ends[1] < size])])
            message = (
                f"{op.name} reads {load} outside {load.buffer}: {position} runs from {ends[0]} to "
                f"{ends[1]}. Correct the shapes, or guard the read with te.if_then_else."
            )
            if fits is arithmetic.FALSE:
                raise Error(message)
            if fits is not arithmetic.TRUE:
                requirements.append(Requirement(fits, message))
    return requirements


def with_checked_reads(formula: Expr) -> Expr:
    unconditional = set(_unconditional_loads(formula))

    def check(load: Load) -> Load:
        def checked(position: Expr, size: Size) -> Expr:
            is_irregular = load in unconditional and _affine_ends(position) is None
            needs_check = is_irregular or position.buffers
            return arithmetic.checked(position, size) if needs_check else position

        return Load(load.buffer, tuple(map(checked, load.operands, load.buffer.shape)))

    return load_rewriter(check)(formula)


def _unconditional_loads(formula: Expr) -> Iterator[Load]:
    return (load for load, guard in guarded_loads(formula) if guard is arithmetic.TRUE)


def _affine_ends(position: Expr) -> tuple[Expr, Expr] | None:
    found = range_of(position, {axis for axis in position.variables if not axis.is_size})
    return found[:2] if found and found[2] else None
