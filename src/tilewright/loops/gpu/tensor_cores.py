"""Deals the elements of NVIDIA's 16x8x8 matrix instruction among the threads of a warp.

    for k in tensorized(8):
        for i in unrolled(2):
            for j in unrolled(2):
                sums[i, j] += float32(left[row(group, i), k]) * float32(right[column(member, j), k])

A warp is eight groups of four threads. If a thread's rows depend only on its group, and its
columns only on its place in that, the instruction gives each thread the sums that these loops do.
"""

from collections.abc import Callable

from tilewright.errors import ScheduleError
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Expr, Load, Size, Var
from tilewright.loops.rewrite import loads_in, substitute
from tilewright.loops.stmt import (
    For,
    If,
    LoopKind,
    MatrixStep,
    Stmt,
    Store,
    map_children,
    statements_in,
)

NAME = "mma.m16n8k8"
SHAPE = (8, 2, 2)
_WARP, _GROUP = 32, 4


def marked_loops(
    total: Callable[..., Load], left: Callable[..., Expr], right: Callable[..., Expr]
) -> Stmt:
    """The loops above. They stay until threads and addresses are known, and on OpenCL for good."""
    k, i, j = map(Var, "kij", SHAPE)
    step = Store(total(i, j), arithmetic.multiply_add(left(i, k), right(j, k), total(i, j)))
    return For(k, LoopKind.TENSOR_CORE, For(i, LoopKind.UNROLLED, For(j, LoopKind.UNROLLED, step)))


def use_tensor_cores(statement: Stmt, thread: Var, is_masked: bool = False) -> Stmt:
    if isinstance(statement, For) and statement.kind is LoopKind.TENSOR_CORE:
        if is_masked or (thread.high + 1) % _WARP:
            raise _misfit("all threads of a warp must run it")
        return _matrix_step(statement, thread)
    is_masked |= isinstance(statement, If) and thread in statement.condition.variables
    return map_children(statement, lambda child: use_tensor_cores(child, thread, is_masked))


def _matrix_step(loop: For, thread: Var) -> MatrixStep:
    *loops, step = statements_in(loop)
    assert isinstance(step, Store)
    k, i, j = (each.variable for each in loops if isinstance(each, For))
    total, (left, right) = step.element, (loads_in(x)[0] for x in step.value.operands[:2])
    warp, group, member = (
        Var("warp", int(thread.high) // _WARP + 1),
        Var("group", 8),
        Var("member", 4),
    )
    parts: dict[Var, Size] = {thread: warp * _WARP + group * _GROUP + member}
    left, right = (_at(factor, parts) for factor in (left, right))
    if member in left.variables or group in right.variables:
        raise _misfit(
            "rows may depend only on a thread's group, and columns only on its place there"
        )
    for factor in (left, right):
        (position,) = factor.operands
        if index.stride_of(position, k) != 1 or not index.divides(2, position - k):
            raise _misfit("both factors must run along the reduction, from an even position")
    own_group, own_member = thread % _WARP // _GROUP, thread % _GROUP
    pair: dict[Var, Size] = {warp: thread // _WARP, k: 2 * own_member}
    return MatrixStep(
        tuple(_at(total, {i: row, j: column}) for row in range(2) for column in range(2)),
        tuple(_at(left, {**pair, group: own_group, i: row}) for row in range(2)),
        # A thread supplies the column that has its group's number.
        (_at(right, {**pair, member: own_group // 2, j: own_group % 2}),),
    )


def _at(element: Load, values: dict[Var, Size]) -> Load:
    return Load(element.buffer, (substitute(element.operands[0], values),))


def _misfit(reason: str) -> ScheduleError:
    return ScheduleError(f"A loop does not fit the instruction {NAME}: {reason}.")
