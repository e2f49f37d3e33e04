"""Intrinsics, and the matcher that puts one in place of a tensorized loop.

    for k in tensorized(4):
        for j in vectorized(16):
            sums[j] += int32(x[k]) * int32(w[j, k])

    for j in vectorized(16):
        sums[j] = vpdpbusd(sums[j], word(x[0], ..., x[3]), word(w[j, 0], ..., w[j, 3]))

The tensorized loop stands for the formula's first reduction axis, and the innermost loops for its
other axes, of which one of open size fits any loop. Loops between them stay, around the intrinsic.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar, cast

from tilewright.errors import ScheduleError
from tilewright.loops import index
from tilewright.loops.expr import Buffer, Expr, Load, Size, Var
from tilewright.loops.printer import format_function
from tilewright.loops.rewrite import load_rewriter, substitute
from tilewright.loops.stmt import (
    BOUND_KINDS,
    Block,
    For,
    Function,
    If,
    LoopKind,
    Stmt,
    Store,
    buffers_in,
    map_children,
)
from tilewright.target import Machine
from tilewright.tensors.tensor import Axis, Tensor, combine

_Element = TypeVar("_Element", bound=Expr)


@dataclass(frozen=True, eq=False)
class Fragment(Generic[_Element]):
    """What a kernel has in place of one of a formula's tensors. Calling it gives an element."""

    element: _Element
    variables: tuple[Var, ...]  # the loops that stand for the tensor's indices

    def __call__(self, *indices: Size) -> _Element:
        values = dict(zip(self.variables, indices, strict=True))
        return cast(_Element, substitute(self.element, values))


@dataclass(frozen=True, eq=False)
class Intrinsic:
    """A small reduction, and the code that does it at once. Its totals start as any others do."""

    name: str
    total: Tensor  # its formula reads each placeholder, at least once, at plain axes
    # Adds to the totals. It gets their fragment, and then one for each of the formula's inputs.
    update: Callable[..., Stmt]
    runs_on: Callable[[Machine], bool]
    # These tensors must be elements in such memory. The other inputs may be any expressions.
    scopes: Mapping[Tensor, tuple[str, ...]] = field(default_factory=dict)
    read: Callable[[Load], Expr] | None = None  # a total's value, if it is kept in another form

    @property
    def axes(self) -> tuple[Axis, ...]:
        return *self.total.op.reduce_axis, *self.total.op.axis

    @property
    def step(self) -> Store:
        """What the formula does at each position of its axes."""
        op = self.total.op
        assert op.body is not None
        element = Load(self.total, op.axis)
        return Store(element, combine(op.reducer, element, op.body))

    @property
    def loops(self) -> Stmt:
        nest: Stmt = self.step
        for axis in reversed(self.axes):
            nest = For(axis, LoopKind.SERIAL, nest)
        return nest


class _Mismatch(Exception):
    pass


def tensorized(loop: For, intrinsic: Intrinsic, scopes: Mapping[Buffer, str]) -> Stmt:
    """A loop that is too short for the intrinsic, as a split's tail may be, is left as it is."""
    extent, depth = index.of(loop.extent), intrinsic.axes[0].high + 1
    if extent.low < depth and extent.high <= depth:
        return loop

    def visit(statement: Stmt) -> Stmt:
        variables, core = [loop.variable], statement
        while isinstance(core, For) and core.kind not in BOUND_KINDS:
            variables, core = [*variables, core.variable], core.body
        if isinstance(core, Store) and len(variables) == len(intrinsic.axes):
            fragments = _match(intrinsic, variables, core)
            _check_scopes(intrinsic, fragments, scopes)
            operands = intrinsic.total, *intrinsic.total.op.input_tensors
            return intrinsic.update(*(fragments[tensor] for tensor in operands))
        match statement:
            case For() | Block():
                return map_children(statement, visit)
            case If(condition) if loop.variable not in condition.variables:
                return map_children(statement, visit)
        raise _Mismatch("it must hold the formula's loops, whole, and nothing but their one step")

    try:
        return visit(loop.body)
    except _Mismatch as reason:
        raise ScheduleError(
            f"A loop does not fit the instruction {intrinsic.name}: {reason}.\n"
            f"{_listing(intrinsic.name, intrinsic.loops)}\n{_listing('scheduled', loop)}"
        ) from None


def _match(
    intrinsic: Intrinsic, variables: Sequence[Var], store: Store
) -> dict[Buffer, Fragment[Expr]]:
    """Reads the fragments off the store, and then checks that the formula makes it from them."""
    loops: dict[Var, Var] = dict(zip(intrinsic.axes, variables, strict=True))
    for axis, variable in loops.items():
        if math.isfinite(axis.high) and variable.extent is not axis.extent:
            raise _Mismatch(f"{variable} must have the extent {axis.extent}. Split it")
    total, step = intrinsic.total, substitute(intrinsic.step.value, loops)
    spatial = tuple(loops[axis] for axis in total.op.axis)
    fragments: dict[Buffer, Fragment[Expr]] = dict(_counterparts(step, store.value))
    fragments[total] = Fragment(store.element, spatial)
    in_kernel = load_rewriter(lambda load: fragments[load.buffer](*load.operands))
    if fragments.keys() != step.buffers or in_kernel(step) is not store.value:
        raise _Mismatch("it must have the same formula, on the same types")
    for tensor, fragment in fragments.items():
        moves_with = fragment.element.variables.intersection(variables)
        if moves_with - set(fragment.variables) or (tensor is total and moves_with != set(spatial)):
            raise _Mismatch(f"{fragment.element} must follow the same loops as {tensor.name}")
    return fragments


def _counterparts(pattern: Expr, value: Expr) -> Iterator[tuple[Buffer, Fragment[Expr]]]:
    """What `value` has wherever `pattern` reads a tensor at plain axes."""
    if isinstance(pattern, Load):
        variables = tuple(i for i in pattern.operands if isinstance(i, Var))
        if len(variables) == len(pattern.operands) and value.dtype == pattern.dtype:
            yield pattern.buffer, Fragment(value, variables)
    else:
        for operands in zip(pattern.operands, value.operands, strict=False):
            yield from _counterparts(*operands)


def _check_scopes(
    intrinsic: Intrinsic, fragments: Mapping[Buffer, Fragment[Expr]], scopes: Mapping[Buffer, str]
) -> None:
    for tensor, allowed in intrinsic.scopes.items():
        element = fragments[tensor].element
        if not (isinstance(element, Load) and scopes[element.buffer] in allowed):
            raise _Mismatch(f"{element} must be an element in {' or '.join(allowed)} memory")


def _listing(name: str, loops: Stmt) -> str:
    buffers = sorted(buffers_in(loops), key=lambda buffer: buffer.name)
    return format_function(Function(name, tuple(buffers), (), loops))
