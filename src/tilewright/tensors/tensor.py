"""Tensors defined by index formulas."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from tilewright import dtypes
from tilewright.dtypes import BOOL, INDEX
from tilewright.errors import Error
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Buffer, Call, Expr, Load, Operand, Shape, Size, Var
from tilewright.loops.rewrite import load_rewriter, loads_in, substitute


class Axis(Var):
    """A loop of a tensor's formula, or one that a schedule derived from those."""

    __slots__ = ("is_reduction",)
    is_reduction: bool

    def __new__(cls, name: str, extent: Size, start: int = 0, is_reduction: bool = False) -> Axis:
        axis = super().__new__(cls, name, extent, start)
        axis.is_reduction = is_reduction
        return axis

    @property
    def size(self) -> Size:
        assert self.extent is not None
        return index.plain(self.extent)


@dataclass(frozen=True, eq=False)
class Reduction:
    """`source` combined over `axes` with sum, prod, max or min. It is a formula's whole body.

    fmax is a max that passes over NaN, which takes x86 one instruction and not three.
    """

    kind: str
    source: Expr
    axes: tuple[Axis, ...]

    @property
    def refusal(self) -> str:
        """Why it cannot be an operand."""
        return (
            f"A {self.kind} over an axis must be the whole body of a te.compute. "
            "Compute it as one tensor, and do the further arithmetic in another."
        )

    def _refuse_arithmetic(self, *_: object) -> Any:
        raise Error(self.refusal)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _refuse_arithmetic
    __truediv__ = __rtruediv__ = __floordiv__ = __mod__ = astype = _refuse_arithmetic


def identity_of(kind: str, dtype: str) -> Expr:
    least, greatest = dtypes.value_range(dtype)
    identities = {"sum": 0, "prod": 1, "max": least, "fmax": least, "min": greatest}
    return arithmetic.constant(identities[kind], dtype)


def combine(kind: str | None, total: Expr, value: Expr) -> Expr:
    """One step of a reduction."""
    match kind:
        case "sum" if isinstance(value, Call) and value.function == "mul":
            return arithmetic.multiply_add(value.operands[0], value.operands[1], total)
        case "sum":
            return total + value
        case "prod":
            return total * value
        case "fmax":
            return arithmetic.select(total < value, value, total)
    return (arithmetic.maximum if kind == "max" else arithmetic.minimum)(total, value)


@dataclass(frozen=True, eq=False)
class Operation:
    """`tensor[axis] = body`, reduced over `reduce_axis` if `reducer` names a way."""

    tensor: Tensor
    axis: tuple[Axis, ...] = ()
    body: Expr | None = None  # None for a placeholder
    reducer: str | None = None
    reduce_axis: tuple[Axis, ...] = ()

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def input_tensors(self) -> list[Tensor]:
        loads = [] if self.body is None else loads_in(self.body)
        return list(dict.fromkeys(e.buffer for e in loads if isinstance(e.buffer, Tensor)))

    def at(self, indices: Sequence[Size]) -> Expr:
        """The formula at these indices."""
        assert self.body is not None
        return substitute(self.body, dict(zip(self.axis, indices, strict=True)))


class Tensor(Buffer):
    """A placeholder or the result of a formula. Indexing it gives one element."""

    op: Operation

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_placeholder(self) -> bool:
        return self.op.body is None

    def __getitem__(self, indices: Operand | Sequence[Operand]) -> Expr:
        positions = tuple(indices) if isinstance(indices, tuple | list) else (indices,)
        if len(positions) != self.ndim:
            raise Error(f"{self} takes {self.ndim} indices, as in A[i, j], not {len(positions)}.")
        values = [arithmetic.expression(position) for position in positions]
        if any(dtypes.is_float(value.dtype) for value in values):
            raise Error(f"An index into {self.name} is a float. Use `//`, or astype('int64').")
        return Load(self, tuple(arithmetic.cast(value, INDEX) for value in values))

    def __iter__(self) -> NoReturn:
        # Otherwise Python would index it for ever.
        raise Error(
            f"Cannot iterate over the tensor {self}. Give it an index, or put it in a list."
        )

    def __call__(self, *indices: Operand) -> Expr:
        return self[indices]

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"


def placeholder(shape: Shape, dtype: str, name: str = "placeholder") -> Tensor:
    tensor = Tensor(name, shape, dtype)
    tensor.op = Operation(tensor)
    return tensor


def define(name: str, axes: Sequence[Axis], formula: Operand | Reduction) -> Tensor:
    """The tensor that has `formula` at each position of `axes`."""
    reduction = formula if isinstance(formula, Reduction) else None
    body = formula.source if isinstance(formula, Reduction) else arithmetic.expression(formula)
    if body.dtype == INDEX or (
        body.dtype == BOOL and reduction and reduction.kind in ("sum", "prod")
    ):
        body = arithmetic.cast(body, "int32")
    if reduction:
        arithmetic.refuse_tiny(body.dtype)
    tensor = Tensor(name, tuple(axis.size for axis in axes), body.dtype)
    reducer, reduce_axes = (reduction.kind, reduction.axes) if reduction else (None, ())
    reducer = reducer if reduce_axes else None
    tensor.op = Operation(tensor, tuple(axes), body, reducer, reduce_axes)
    return tensor


def compute(
    shape: Iterable[Size], formula: Callable[..., Operand | Reduction], name: str = "compute"
) -> Tensor:
    """The tensor whose element at each index is `formula(*index)`."""
    sizes = tuple(shape)
    names = _axis_names(formula, len(sizes))
    axes = [Axis(axis_name, size) for axis_name, size in zip(names, sizes, strict=True)]
    return define(name, axes, formula(*axes))


def _axis_names(formula: Callable[..., object], count: int) -> list[str]:
    parameters = inspect.signature(formula).parameters.values()
    named = [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    takes_more = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    if len(named) > count or (len(named) < count and not takes_more):
        raise Error(f"The formula takes {len(named)} indices, but the shape has {count} axes.")
    return named + [f"i{position}" for position in range(len(named), count)]


def reduce_axis(extent: Size, name: str = "k", start: int = 0) -> Axis:
    return Axis(name, extent, start, is_reduction=True)


def reduce(kind: str, source: Operand, axes: Axis | Iterable[Axis]) -> Reduction:
    chosen = tuple(axes) if isinstance(axes, Iterable) else (axes,)
    for axis in chosen:
        if not (isinstance(axis, Axis) and axis.is_reduction):
            raise Error(f"Cannot take a {kind} over {axis}. Make the axis with te.reduce_axis.")
    if len(set(chosen)) < len(chosen):
        raise Error(f"The {kind} over {list(chosen)} names an axis twice.")
    return Reduction(kind, arithmetic.unify(source)[0], chosen)


def in_dependency_order(outputs: Iterable[Tensor]) -> list[Tensor]:
    """The outputs and all that they read, each after its inputs."""
    ordered: dict[Tensor, None] = {}
    pending = [(tensor, False) for tensor in reversed(list(outputs))]
    while pending:
        tensor, is_ready = pending.pop()
        if is_ready:
            ordered[tensor] = None
        elif tensor not in ordered:
            pending.append((tensor, True))
            pending.extend((source, False) for source in reversed(tensor.op.input_tensors))
    return list(ordered)


def between(inputs: Iterable[Tensor], result: Tensor) -> list[Tensor]:
    """The tensors that lead from `inputs` to `result`, in order, and without either."""
    given = set(in_dependency_order(inputs))
    return [tensor for tensor in in_dependency_order([result])[:-1] if tensor not in given]


def size_variables(tensors: Iterable[Tensor]) -> list[Var]:
    """The run-time sizes that these tensors' shapes and formulas mention, oldest first."""
    found: set[Var] = set()
    for tensor in tensors:
        op = tensor.op
        values = [*tensor.shape, *(axis.size for axis in op.reduce_axis), op.body]
        found.update(*(value.variables for value in values if isinstance(value, Expr)))
    return sorted((variable for variable in found if variable.is_size), key=lambda v: v.serial)


def operation_count(result: Tensor, inputs: Iterable[Tensor]) -> Size:
    """How many terms lead from `inputs` to `result`, with multiply-adds counted twice."""
    counts = []
    for op in (tensor.op for tensor in (*between(inputs, result), result)):
        is_product = op.reducer and isinstance(op.body, Call) and op.body.function == "mul"
        if op.reducer or op.tensor is result:
            sizes = [axis.size for axis in (*op.axis, *op.reduce_axis)]
            counts.append(index.product([2 if is_product else 1, *sizes]))
    return index.plain(index.total(counts))


def inline(value: Expr, chosen: Callable[[Tensor], bool]) -> Expr:
    """Replace each load of a chosen tensor with that tensor's formula."""

    def expand(load: Load) -> Expr:
        if isinstance(load.buffer, Tensor) and chosen(load.buffer):
            return load.buffer.op.at(load.operands)
        return load

    return load_rewriter(expand, repeats=True)(value)


def format_tensors(outputs: Iterable[Tensor]) -> str:
    """Each formula behind the outputs, one to a line."""
    lines = []
    for tensor in in_dependency_order(outputs):
        op = tensor.op
        if op.body is None:
            lines.append(str(tensor))
            continue
        loops = "".join(f" for {axis} in range({axis.size})" for axis in op.reduce_axis)
        formula = f"{op.reducer}({op.body}{loops})" if op.reducer else op.body
        lines.append(f"{tensor}\n    {tensor[op.axis]} = {formula}")
    return "\n".join(lines)
