"""Keeps a user's formula from reading outside its tensors.

An affine index is checked through its two ends, once in each call, or inside `if_then_else`
against the condition. Any other index that is not known to fit is checked for each element.
"""

from collections.abc import Iterator

from tilewright.dtypes import INDEX
from tilewright.errors import Error
from tilewright.graph.ir import Requirement
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Call, Expr, Load, Size
from tilewright.loops.rewrite import guarded_loads, load_rewriter
from tilewright.schedule.regions import range_of
from tilewright.tensors.tensor import Operation


def size_requirements(op: Operation) -> list[Requirement]:
    """What the run-time sizes must satisfy. A read that is outside at any size is refused."""
    assert op.body is not None
    is_empty = arithmetic.any_of(axis.size <= 0 for axis in (*op.axis, *op.reduce_axis))
    requirements = [
        Requirement(fits, f"The extent {axis.size} in {op.name} is negative. Use larger arrays.")
        for axis in (*op.axis, *op.reduce_axis)
        if (fits := arithmetic.less_equal(0, axis.size)) is not arithmetic.TRUE
    ]
    for load in _unconditional_loads(op.body):
        for position, size in zip(load.operands, load.buffer.shape, strict=True):
            if (ends := _affine_ends(position)) is None:
                # A failed check reads at position 0, so that must exist.
                is_inside, cause = index.less(0, size), "it is empty"
            else:
                is_inside = arithmetic.all_of([ends[0] >= 0, ends[1] < size])
                cause = f"{position} runs from {ends[0]} to {ends[1]}"
            fits = arithmetic.any_of([is_empty, is_inside])
            message = (
                f"{op.name} reads {load} outside {load.buffer}: {cause}. "
                "Correct the shapes, or guard the read with te.if_then_else."
            )
            if fits is arithmetic.FALSE:
                raise Error(message)
            if fits is not arithmetic.TRUE:
                requirements.append(Requirement(fits, message))
    return requirements


def with_checked_reads(formula: Expr) -> Expr:
    guards: dict[Load, list[Expr]] = {}
    for load, guard in guarded_loads(formula):
        guards.setdefault(load, []).append(guard)

    def check(load: Load) -> Load:
        def checked(position: Expr, size: Size) -> Expr:
            # A load is not among the guarded ones once its index holds a checked read.
            is_safe = load in guards and all(_is_safe(position, size, g) for g in guards[load])
            return position if is_safe else arithmetic.checked(position, size)

        return Load(load.buffer, tuple(map(checked, load.operands, load.buffer.shape)))

    return load_rewriter(check)(formula)


def _is_safe(position: Expr, size: Size, guard: Expr) -> bool:
    if guard is arithmetic.TRUE:
        return _affine_ends(position) is not None
    facts = [index.of(0), *_known_nonnegative(guard)]
    return not position.buffers and all(
        any(index.is_nonnegative(margin - fact) for fact in facts)
        for margin in (position, size - 1 - position)
    )


def _known_nonnegative(condition: Expr) -> Iterator[Expr]:
    """Indices that are at least zero wherever the condition holds."""
    match condition:
        case Call(function="and"):
            for part in condition.operands:
                yield from _known_nonnegative(part)
        case Call(function="not", operands=(Call(function="or", operands=parts),)):
            for part in parts:
                yield from _known_nonnegative(arithmetic.logical_not(part))
        case Call(function="lt", operands=(left, right)) if left.dtype == INDEX:
            yield right - left - 1
        case Call(function="ne", operands=(left, right)) if left.dtype == INDEX:
            yield from (
                gap - 1 for gap in (left - right, right - left) if index.is_nonnegative(gap)
            )


def _unconditional_loads(formula: Expr) -> Iterator[Load]:
    return (load for load, guard in guarded_loads(formula) if guard is arithmetic.TRUE)


def _affine_ends(position: Expr) -> tuple[Expr, Expr] | None:
    found = range_of(position, {axis for axis in position.variables if not axis.is_size})
    return found[:2] if found and found[2] else None
