"""Applies a stage's primitives to hand-written loops.

They act on bands: runs of loops that each hold nothing but the next. A loop whose iterations may
depend on each other counts as a reduction.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Expr, Size, Var
from tilewright.loops.rewrite import substitution
from tilewright.loops.stmt import (
    BOUND_KINDS,
    Allocate,
    Block,
    Evaluate,
    For,
    Grid,
    If,
    LoopKind,
    Pragma,
    Stmt,
    While,
    branch,
    map_children,
    map_expressions,
    own_expressions,
    statements_in,
)
from tilewright.loops.stops import ENDLESS
from tilewright.schedule.nest import AxisTree
from tilewright.schedule.stage import MOST_UNROLLED, Fuse, Stage, split_step
from tilewright.tensors.tensor import Axis, Routine

_MOST_LANE_ELEMENTS = 64  # of a temporary that each lane has


def band_at(statement: Stmt) -> tuple[list[Axis], Stmt]:
    """Its loops, and what the last of them holds."""
    axes = []
    while isinstance(statement, For) and isinstance(statement.variable, Axis):
        axes.append(statement.variable)
        statement = statement.body
    return axes, statement


def fits_in_lanes(body: Stmt) -> bool:
    for statement in statements_in(body):
        match statement:
            case For(kind=kind) if kind in (LoopKind.SERIAL, LoopKind.UNROLLED):
                fits = bool(statement.extent != ENDLESS)
            case Allocate():
                fits = index.of(statement.buffer.length).high <= _MOST_LANE_ELEMENTS
            case Evaluate(value):
                fits = value.may_fail and not value.buffers  # a failed check, and no call
            case _:
                fits = not isinstance(statement, For | While)
        if not fits:
            return False
    return True


def scheduled_loops(stage: Stage) -> Stmt:
    assert isinstance(stage.op, Routine)
    tree, waiting = AxisTree(stage), deque(enumerate(stage.leaves))

    def visit(statement: Stmt, around: frozenset[LoopKind]) -> Stmt:
        axes, body = band_at(statement)
        if not axes:
            return map_children(statement, lambda child: visit(child, around))
        places = frozenset().union(*(tree.positions[axis] for axis in axes))
        leaves = [waiting.popleft()[1] for _ in places if waiting and waiting[0][0] in places]
        if len(leaves) < len(places):
            stage.refuse("reorder or fuse", "they need loops that hold nothing but each other")
        kinds = [stage.kinds.get(leaf, LoopKind.SERIAL) for leaf in leaves]
        values, guards = _positions(axes, tree)
        body = map_expressions(visit(body, around.union(kinds)), substitution(values))
        for depth, (leaf, kind) in reversed(list(enumerate(zip(leaves, kinds, strict=True)))):
            tests = (test for axis, test in guards if stage.leaves[tree.last(axis)] is leaf)
            loop = For(leaf, kind, branch(arithmetic.all_of(tests), body))
            _check_kind(stage, loop, around.union(kinds[:depth]))
            body = loop
            for name, value in stage.pragmas.get(leaf, {}).items():
                body = Pragma(name, value, body)
        # Only a plain loop runs no iteration when its extent is negative.
        return branch(arithmetic.all_of(axis.size >= 0 for axis in axes), body)

    return visit(stage.op.statement, frozenset())


def _positions(
    band: Sequence[Axis], tree: AxisTree
) -> tuple[dict[Var, Size], list[tuple[Axis, Expr]]]:
    """The band's variables in terms of the leaves, and the tests that keep split loops in range."""
    guards: dict[Axis, Expr] = {}

    def value(axis: Axis) -> Expr:
        if (step := tree.used_by.get(axis)) is None:
            return axis
        if isinstance(step, Fuse):
            sizes = step.outer.size, step.inner.size
            return index.unravel(value(step.fused), sizes)[axis is step.inner]
        stride = split_step(axis.size, step.factor, step.parts, step.tail)
        position = value(step.outer) * stride + value(step.inner)
        guards[axis] = position < axis.size
        return position

    return {axis: value(axis) for axis in band}, list(guards.items())


def _check_kind(stage: Stage, loop: For, around: frozenset[LoopKind]) -> None:
    request = f"The {loop.kind.value} loop {loop.variable}"
    if loop.kind in around and loop.kind in (LoopKind.PARALLEL, *BOUND_KINDS):
        stage.refuse(request, "it lies inside another. Keep one of the two, or fuse them")
    if loop.kind is LoopKind.VECTOR and not fits_in_lanes(loop.body):
        stage.refuse(request, "it holds a call, a large array or a loop that lanes cannot share")
    if loop.kind is LoopKind.UNROLLED and index.of(loop.extent).high > MOST_UNROLLED:
        stage.refuse(request, f"its extent, {loop.extent}, may exceed {MOST_UNROLLED}")


def as_launches(statement: Stmt) -> Stmt:
    """For a GPU. Each nest of bound loops is one launch, and so is what lies between them."""
    is_bound = any(isinstance(s, For) and s.kind in BOUND_KINDS for s in statements_in(statement))
    match statement:
        case Block() | If() | For(kind=LoopKind.SERIAL) | Allocate(scope="global" | "") if is_bound:
            if all(value.is_movable for value in own_expressions(statement)):
                return map_children(statement, as_launches)
        case Allocate(scope="global"):
            return replace(statement, body=as_launches(statement.body))
        case Block(()):
            return statement
    return Grid(statement)
