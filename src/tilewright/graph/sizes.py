"""Folds arithmetic on shapes, so that a chain such as Shape, Gather, Mul gives symbolic sizes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilewright.dtypes import BOOL, INDEX
from tilewright.graph.ir import Node, apply, constant, instantiate
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Buffer, Call, Const, Expr, Load, Shape, Size
from tilewright.loops.rewrite import is_select, rebuild
from tilewright.operators.movement import sizes

# The types that exporters do shape arithmetic in, and more elements than any shape has.
_SIZE_TYPES = ("int32", "int64", BOOL)
_MOST_ELEMENTS = 64


class _NotSizes(Exception):
    """The formula does something that the index algebra cannot express."""


def size_values(node: Node) -> Shape | None:
    """The elements of a small integer tensor, if they are known in terms of run-time sizes."""
    if node.operator is sizes:
        return node.attributes["values"]
    if node.data is not None and node.dtype in _SIZE_TYPES and node.data.size <= _MOST_ELEMENTS:
        return tuple(node.data.ravel().tolist())
    return None


def tensor_of_sizes(values: Shape, shape: Shape, dtype: str, name: str = "") -> Node:
    values = tuple(map(index.plain, values))
    if all(isinstance(value, int) for value in values):
        dimensions: Any = shape
        return constant(np.array(values, np.int64).astype(dtype).reshape(dimensions), name)
    return apply(sizes, name=name, values=values, shape=shape, dtype=dtype)


def size_tensor(size: Size) -> Node:
    return tensor_of_sizes((size,), (), "int64")


def fold_sizes(node: Node) -> Node | None:
    """Evaluate a node on symbolic sizes, one element at a time, from its operator's formula."""
    if node.dtype not in _SIZE_TYPES or not any(n.operator is sizes for n in node.inputs):
        return None
    known = [size_values(source) for source in node.inputs]
    if any(values is None for values in known) or index.of(node.size).high > _MOST_ELEMENTS:
        return None
    result, placeholders = instantiate(node.operator, node.inputs, node.attributes)
    is_formula = result.op.body is not None and not result.op.reducer
    if not is_formula or not all(isinstance(size, int) for size in node.shape):
        return None
    elements: dict[Buffer, Any] = dict(zip(placeholders, known, strict=True))
    dimensions: Any = node.shape
    try:
        values = tuple(_as_size(result.op.at(i), elements) for i in np.ndindex(dimensions))
    except _NotSizes:
        return None
    return tensor_of_sizes(values, node.shape, node.dtype, node.name)


def _truncating(floored: Callable[[Size, Size], Expr]) -> Callable[[Expr, Expr], Expr]:
    def build(dividend: Expr, divisor: Expr) -> Expr:
        if not (index.is_nonnegative(dividend) and index.is_nonnegative(divisor)):
            raise _NotSizes
        return floored(dividend, divisor)

    return build


_ON_SIZES: dict[str, Callable[..., Expr]] = {
    "add": arithmetic.add,
    "sub": arithmetic.subtract,
    "div": _truncating(index.floor_divide),
    "rem": _truncating(index.floor_modulo),
    "le": arithmetic.less_equal,
}


def _as_size(value: Expr, elements: Mapping[Buffer, Shape]) -> Expr:
    """`value` as an index or a condition, with each load replaced by its element."""
    if value.dtype not in (INDEX, *_SIZE_TYPES):
        raise _NotSizes
    if isinstance(value, Const):
        return value if value.dtype == BOOL else index.of(value.value)
    if is_select(value) and isinstance(choice := _as_size(value.operands[0], elements), Const):
        return _as_size(value.operands[1 if choice.value else 2], elements)
    operands = [_as_size(operand, elements) for operand in value.operands]
    match value:
        case Load(buffer=buffer):
            position = index.plain(buffer.offset(operands))
            if buffer not in elements or not isinstance(position, int):
                raise _NotSizes
            return _as_type(elements[buffer][position], value.dtype)
        case Call(function="cast"):
            return _as_type(operands[0], value.dtype)
        case Call(function="checked"):
            if arithmetic.checked(operands[0], operands[1]) is not operands[0]:
                raise _NotSizes
            return operands[0]
        case Call(function=function) if function in _ON_SIZES:
            return _ON_SIZES[function](*operands)
    return rebuild(value, operands)


def _as_type(value: Size, dtype: str) -> Expr:
    size = arithmetic.expression(value)
    if dtype == BOOL:
        return size if size.dtype == BOOL else arithmetic.not_equal(size, 0)
    return arithmetic.select(size, 1, 0) if size.dtype == BOOL else size
