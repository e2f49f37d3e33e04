"""Intrinsics, and the matcher that puts one in place of a tensorized loop.

    for k in tensorized(4):
        for j in vectorized(16):
            sums[j] += int32(x[k]) * int32(w[j, k])

    for j in vectorized(16):
        sums[j] = vpdpbusd(sums[j], word(x[0], ..., x[3]), word(w[j, 0], ..., w[j, 3]))

For one of our own instructions, the tensorized loop stands for the formula's first reduction axis,
and the innermost loops for its other axes, of which one of open size fits any loop. Loops between
them stay, around the intrinsic. One that has a `body`, as a user's has, takes all the loops.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, permutations
from typing import Generic, TypeVar, cast

from tilewright.errors import ScheduleError
from tilewright.loops import index
from tilewright.loops.arithmetic import FALSE, TRUE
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
    branch,
    buffers_in,
    instantiate,
    map_children,
)
from tilewright.target import Machine
from tilewright.tensors.tensor import Axis, Tensor

_Element = TypeVar("_Element", bound=Expr)
_MOST_PAIRINGS = 720  # all those of six loops


@dataclass(frozen=True, eq=False)
class Fragment(Generic[_Element]):
    """What a kernel has in place of one of a formula's tensors. Calling it gives an element."""

    element: _Element
    variables: tuple[Var, ...]  # the loops that stand for the tensor's indices

    def __call__(self, *indices: Size) -> _Element:
        values = dict(zip(self.variables, indices, strict=True))
        return cast(_Element, substitute(self.element, values))


# It gets the fragment of the formula's result, and then one for each of its inputs.
Code = Callable[..., Stmt]


@dataclass(frozen=True, eq=False)
class Intrinsic:
    """A small formula, and the code that does it at once."""

    name: str
    total: Tensor  # the formula, which reads only placeholders
    update: Code | None  # adds to the totals
    runs_on: Callable[[Machine], bool]
    # These tensors must be elements in such memory. The other inputs may be any expressions.
    scopes: Mapping[Tensor, tuple[str, ...]] = field(default_factory=dict)
    read: Callable[[Load], Expr] | None = None  # a total's value, if it is kept in another form
    body: Code | None = None  # gives the result, whatever was there
    reset: Code | None = None  # takes only the totals. Without it, `body` takes their first terms.

    @property
    def axes(self) -> tuple[Axis, ...]:
        return *self.total.op.reduce_axis, *self.total.op.axis

    @property
    def step(self) -> Store:
        """What the formula does at each position of its axes."""
        op = self.total.op
        assert op.body is not None
        element = Load(self.total, op.axis)
        return Store(element, *op.combined([element], [op.body]))

    @property
    def loops(self) -> Stmt:
        nest: Stmt = self.step
        for axis in reversed(self.axes):
            nest = For(axis, LoopKind.SERIAL, nest)
        return nest


class Mismatch(ScheduleError):
    pass


def is_too_short(loop: Stmt, intrinsic: Intrinsic) -> bool:
    """As a split's tail may be, which is then left as it is."""
    if not isinstance(loop, For):
        return True
    extent, depth = index.of(loop.extent), intrinsic.axes[0].high + 1
    return extent.low < depth and extent.high <= depth


def with_step(
    loops: Stmt, intrinsic: Intrinsic, scopes: Mapping[Buffer, str], is_first: Expr = FALSE
) -> Stmt:
    """The intrinsic, in place of the loops. Where `is_first`, no totals are there yet."""
    is_first = is_first if intrinsic.total.op.reducer else TRUE

    def code(variables: Sequence[Var], store: Stmt) -> Stmt:
        fragments = _match(intrinsic, intrinsic.axes, intrinsic.step.value, variables, store)
        _check_scopes(intrinsic, fragments, scopes)
        operands = [fragments[t] for t in (intrinsic.total, *intrinsic.total.op.input_tensors)]

        def part(code: Code | None) -> Stmt:
            if code is None:
                raise Mismatch("the reduction goes on outside it, so it needs an update too")
            return code(*operands)

        if is_first is TRUE or is_first is FALSE:
            return part(intrinsic.body if is_first else intrinsic.update)
        return branch(is_first, part(intrinsic.body), part(intrinsic.update))

    def around(statement: Stmt) -> Stmt:
        assert isinstance(loops, For)
        variables, core = _nest(statement)
        if isinstance(core, Store) and 1 + len(variables) == len(intrinsic.axes):
            return code([loops.variable, *variables], core)
        match statement:
            case For() | Block():
                return map_children(statement, around)
            case If(condition) if loops.variable not in condition.variables:
                return map_children(statement, around)
        return code(variables, core)  # which refuses

    try:
        return (
            around(loops.body)
            if isinstance(loops, For) and not intrinsic.body
            else code(*_nest(loops))
        )
    except Mismatch as reason:
        raise Mismatch(
            f"A loop does not fit the instruction {intrinsic.name}: {reason}.\n"
            f"{_listing(intrinsic.name, intrinsic.loops)}\n{_listing('scheduled', loops)}"
        ) from None


def with_reset(loops: Stmt, intrinsic: Intrinsic, scopes: Mapping[Buffer, str]) -> Stmt:
    """In place of loops that start the totals."""
    op = intrinsic.total.op
    if intrinsic.reset is None or op.reducer is None:
        return loops
    start = op.identities[0].astype(intrinsic.total.dtype)
    fragments = _match(intrinsic, op.axis, start, *_nest(loops))
    _check_scopes(intrinsic, fragments, scopes)
    return intrinsic.reset(fragments[intrinsic.total])


def _nest(statement: Stmt) -> tuple[list[Var], Stmt]:
    """The variables of the loops that hold nothing but each other, and what the last one holds."""
    variables = []
    while isinstance(statement, For) and statement.kind not in BOUND_KINDS:
        variables.append(statement.variable)
        statement = statement.body
    return variables, statement


def _match(
    intrinsic: Intrinsic, axes: Sequence[Axis], step: Expr, variables: Sequence[Var], store: Stmt
) -> dict[Buffer, Fragment[Expr]]:
    """The fragments, under the first way to pair the axes with the loops that fits."""
    if not isinstance(store, Store) or not (intrinsic.body or len(variables) == len(axes)):
        raise Mismatch("it must hold the formula's loops, whole, and nothing but their one step")
    if not intrinsic.body:
        return _paired(intrinsic, dict(zip(axes, variables, strict=True)), step, store)
    # Loops of one iteration come and go, so they take no part.
    for variable in (variable for variable in variables if variable.high == 0):
        store = instantiate(For(variable, LoopKind.SERIAL, store), 0)
    assert isinstance(store, Store)
    loops = [variable for variable in variables if variable.high != 0]
    loops.sort(key=lambda variable: variable in store.element.variables)  # as the axes are
    long_axes = [axis for axis in axes if axis.size != 1]
    if len(loops) > len(long_axes):
        raise Mismatch(f"it has {len(loops)} loops, but the formula has {len(long_axes)}")
    loops += [Var("once", 1) for _ in long_axes[len(loops) :]]
    units = {axis: Var(axis.name, 1) for axis in axes if axis.size == 1}
    reasons = []
    for order in islice(permutations(loops), _MOST_PAIRINGS):
        try:
            return _paired(intrinsic, dict(zip(long_axes, order, strict=True)) | units, step, store)
        except Mismatch as reason:
            reasons.append(reason)
    raise reasons[0]


def _paired(
    intrinsic: Intrinsic, loops: Mapping[Axis, Var], step: Expr, store: Store
) -> dict[Buffer, Fragment[Expr]]:
    """Reads the fragments off the store, and then checks that the formula makes it from them."""
    for axis, variable in loops.items():
        if math.isfinite(axis.high) and variable.extent is not axis.extent:
            raise Mismatch(f"{variable} must have the extent {axis.extent}. Split it")
    total = intrinsic.total
    step = substitute(step, {axis: variable + axis.start for axis, variable in loops.items()})
    spatial = tuple(loops[axis] for axis in total.op.axis)
    fragments: dict[Buffer, Fragment[Expr]] = dict(_counterparts(step, store.value))
    fragments[total] = Fragment(store.element, spatial)
    in_kernel = load_rewriter(lambda load: fragments[load.buffer](*load.operands))
    if not fragments.keys() >= step.buffers or in_kernel(step) is not store.value:
        raise Mismatch("it must have the same formula, on the same types")
    for tensor, fragment in fragments.items():
        moves_with = fragment.element.variables.intersection(loops.values())
        needed = {variable for variable in spatial if variable.high > 0 and tensor is total}
        if not needed <= moves_with <= set(fragment.variables):
            raise Mismatch(f"{fragment.element} must follow the same loops as {tensor.name}")
    return fragments


def _counterparts(pattern: Expr, value: Expr) -> Iterator[tuple[Buffer, Fragment[Expr]]]:
    """What `value` has wherever `pattern` reads a tensor."""
    if not isinstance(pattern, Load):
        for operands in zip(pattern.operands, value.operands, strict=False):
            yield from _counterparts(*operands)
    elif value.dtype == pattern.dtype:
        variables = tuple(dict.fromkeys(i for i in pattern.operands if isinstance(i, Var)))
        if len(variables) == len(pattern.operands):
            yield pattern.buffer, Fragment(value, variables)
        elif isinstance(value, Load) and len(value.operands) >= len(pattern.operands):
            yield pattern.buffer, _window(pattern, value)


def _window(pattern: Load, value: Load) -> Fragment[Expr]:
    """For a read such as x[i + k]: its indices are the last ones of `value`, from some corner."""
    variables = tuple(Var("place", size) for size in pattern.buffer.shape)
    lead = len(value.operands) - len(variables)
    triples = zip(value.operands[lead:], pattern.operands, variables, strict=True)
    indices = (position - own + variable for position, own, variable in triples)
    return Fragment(Load(value.buffer, (*value.operands[:lead], *indices)), variables)


def _check_scopes(
    intrinsic: Intrinsic, fragments: Mapping[Buffer, Fragment[Expr]], scopes: Mapping[Buffer, str]
) -> None:
    for tensor, allowed in intrinsic.scopes.items():
        element = fragments[tensor].element if tensor in fragments else None
        if element is not None and not (
            isinstance(element, Load) and scopes[element.buffer] in allowed
        ):
            raise Mismatch(f"{element} must be an element in {' or '.join(allowed)} memory")


def _listing(name: str, loops: Stmt) -> str:
    buffers = sorted(buffers_in(loops), key=lambda buffer: buffer.name)
    return format_function(Function(name, tuple(buffers), (), loops))
