"""The words of a formula. They check what users write, and leave the work to `tensors`."""

import builtins
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Expr, Operand, Shape, Size, Var
from tilewright.te.bounds import size_requirements, with_checked_reads
from tilewright.tensors import tensor as tensors
from tilewright.tensors.tensor import Axis, Reduction, Tensor

Axes = Axis | Iterable[Axis]

_MOST_ELEMENTS = 1 << 58


def var(name: str = "n") -> Var:
    """A size that each call takes from the shapes of its arrays."""
    return Var(name)


def const(value: float, dtype: str = "float32") -> Expr:
    return arithmetic.constant(value, dtypes.canonical(dtype))


def placeholder(shape: Any, dtype: Any = None, name: str = "placeholder") -> Tensor:
    """An input. The default type is float32."""
    return tensors.placeholder(_shape(shape), dtypes.canonical(dtype or "float32"), name)


def compute(shape: Any, fcompute: Callable[..., Any], name: str = "compute") -> Tensor:
    """The tensor whose element at each index is `fcompute(*index)`."""
    if not callable(fcompute):
        raise Error(f"The formula of {name} must be a function, as in lambda i: A[i] + 1.")
    tensor = tensors.compute(_shape(shape), fcompute, name)
    op = tensor.op
    assert op.body is not None
    for variable in op.body.variables - {*op.axis, *op.reduce_axis}:
        if not variable.is_size:
            raise Error(
                f"The formula of {name} uses the axis {variable}, which is not one of its own. "
                f"To reduce over it, write te.sum(..., axis={variable})."
            )
    size_requirements(op)  # refuses at once what no size can put right
    tensor.op = replace(op, body=with_checked_reads(op.body))
    return tensor


def reduce_axis(dom: Sequence[Any], name: str = "k") -> Axis:
    """An axis to reduce over, from `dom[0]` up to but without `dom[1]`."""
    if not isinstance(dom, Sequence) or len(dom) != 2:
        raise Error(f"reduce_axis takes a start and a stop, as in (0, {dom}).")
    start, stop = map(_integer, dom)
    if not isinstance(start, int):
        raise Error(f"A reduction must start at a constant. Add {start} to the index instead.")
    return tensors.reduce_axis(_size(stop - start), name, start)


def sum(expr: Operand, axis: Axes) -> Reduction:
    return tensors.reduce("sum", expr, axis)


def max(expr: Operand, *others: Any, axis: Axes | None = None) -> Expr | Reduction:
    """The greatest value along `axis`, or else the greatest of several values."""
    return _extreme("max", arithmetic.maximum, expr, others, axis)


def min(expr: Operand, *others: Any, axis: Axes | None = None) -> Expr | Reduction:
    """The least value along `axis`, or else the least of several values."""
    return _extreme("min", arithmetic.minimum, expr, others, axis)


def if_then_else(cond: Operand, t: Operand, f: Operand) -> Expr:
    """`t` where `cond` holds and `f` elsewhere. The side that is not chosen reads no memory."""
    return arithmetic.select(cond, t, f)


def all(*args: Operand) -> Expr:
    return arithmetic.all_of(args)


def any(*args: Operand) -> Expr:
    return arithmetic.any_of(args)


def abs(x: Operand) -> Expr:
    return arithmetic.absolute(x)


def _real(function: str) -> Callable[[Operand], Expr]:
    return lambda x: arithmetic.real_function(function, x)


ceil, erf, exp, floor, log, sqrt, tanh = map(
    _real, ("ceil", "erf", "exp", "floor", "log", "sqrt", "tanh")
)


def sigmoid(x: Operand) -> Expr:
    return 1 / (1 + exp(-x))


def _extreme(
    kind: str, pick: Callable[..., Expr], first: Operand, others: Sequence[Any], axis: Axes | None
) -> Expr | Reduction:
    # TVM also takes the axis as the second argument.
    if axis is None and len(others) == 1 and _is_reduction_axes(others[0]):
        (axis,), others = others, ()
    if (axis is None) == (not others):
        raise Error(f"te.{kind} takes either one value and axis=, or several values.")
    if axis is not None:
        return tensors.reduce(kind, first, axis)
    result = pick(first, others[0])
    for other in others[1:]:
        result = pick(result, other)
    return result


def _is_reduction_axes(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, Axis) and value.is_reduction)


def _shape(shape: Any) -> Shape:
    sizes = tuple(map(_size, shape if isinstance(shape, Iterable) else [shape]))
    if index.of(index.product(sizes)).low >= _MOST_ELEMENTS:
        raise Error(f"The shape {list(sizes)} is too large to address.")
    return sizes


def _size(value: Any) -> Size:
    size = _integer(value)
    if index.of(size).high < 0:
        raise Error(f"The size {size} is negative.")
    return size


def _integer(value: Any) -> Size:
    """Scripts write `N / 32` for an extent, so a float may stand for a whole number."""
    if isinstance(value, Expr):
        is_size = value.dtype == dtypes.INDEX and not value.buffers
        if is_size and builtins.all(variable.is_size for variable in value.variables):
            return index.plain(value)
    elif isinstance(value, Real) and float(value).is_integer():
        return int(float(value))
    raise Error(
        f"{value!r} cannot be an extent. Use a whole number, or an expression in te.var sizes; "
        "for bounds that vary, take the widest and use te.if_then_else."
    )
