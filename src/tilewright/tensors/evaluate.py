"""Evaluates tensor expressions with NumPy, to fold constants and pack weights.

Each axis of a formula is one dimension of a broadcast array, so a formula is evaluated once and
not per element. Loads at affine indices are strided views.
"""

import math
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from copy import copy
from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.loops import index
from tilewright.loops.expr import Call, Const, Expr, Load, Sum
from tilewright.loops.rewrite import is_select, loads_in, substitution
from tilewright.loops.rounding import nearest_code
from tilewright.loops.tiny import spelled_out
from tilewright.tensors.tensor import Axis, Operation, Tensor, identity_of, in_dependency_order

Array = NDArray[Any]

# A formula is evaluated in slabs of about this many elements, to bound its temporaries.
_SLAB = 1 << 20
# The BLAS in NumPy's wheel for Windows corrupts memory when two threads call it at once.
_BLAS_TURN = threading.Lock() if os.name == "nt" else nullcontext()


def _truncated_quotient(left: Array, right: Array) -> Any:
    return left / right if left.dtype.kind == "f" else (left - np.fmod(left, right)) // right


def _erf(x: Array) -> Any:
    return np.vectorize(math.erf, otypes=[np.float64])(x)


def _convert(x: Array, dtype: str) -> Array:
    if x.dtype.kind != "f" or dtypes.to_numpy(dtype).kind not in "iu":
        return x.astype(dtypes.to_numpy(dtype))
    least, greatest = np.array(dtypes.value_range(dtype), dtypes.to_numpy(dtype))
    inside = np.where((x > least) & (x < greatest), x, 0).astype(least.dtype)
    return np.where(x >= greatest, greatest, np.where(x <= least, least, inside))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": lambda *factors: reduce(np.multiply, factors),
    "div": _truncated_quotient,
    "rem": np.fmod,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "min": np.minimum,
    "max": np.maximum,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "select": np.where,
    "neg": np.negative,
    "abs": np.abs,
    "fma": lambda left, right, addend: left * right + addend,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "exp": np.exp,
    "log": np.log,
    "pow": np.power,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    **{name: getattr(np, name) for name in ("tan", "sinh", "cosh", "expm1", "log1p")},
    **{name: getattr(np, name) for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
    "erf": _erf,
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
}
_REDUCERS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def evaluate(output: Tensor, inputs: Mapping[Tensor, Array], out: Array | None = None) -> Array:
    """The value of `output`, whose shape and those of its inputs are constant."""
    arrays = dict(inputs)
    with np.errstate(all="ignore"):
        for tensor in in_dependency_order([output]):
            if tensor in arrays:
                continue
            shape: Any = tensor.shape
            destination = out if tensor is output else None
            if destination is None and isinstance(tensor.op.body, Load) and not tensor.op.reducer:
                # A transposed or sliced weight stays a view, and takes no memory.
                arrays[tensor] = np.broadcast_to(
                    _Grid(tensor.op.axis, arrays).value(tensor.op.body), shape
                )
            else:
                arrays[tensor] = (
                    np.empty(shape, dtypes.to_numpy(tensor.dtype))
                    if destination is None
                    else destination
                )
                _fill(tensor.op, arrays)
    return arrays[output]


def _fill(op: Operation, arrays: dict[Tensor, Array]) -> None:
    assert op.body is not None
    result = arrays[op.tensor]
    if result.size == 0:
        return
    if result.size <= _SLAB:
        result[...] = _Grid(op.axis + op.reduce_axis, arrays).reduced(op, op.body)
        return
    # Along the first axis that indexes every load, so that no slab repeats another's reading.
    candidates = [position for position, size in enumerate(result.shape) if size > 1]
    loads = loads_in(op.body)
    sliced = min(candidates, key=lambda n: any(op.axis[n] not in e.variables for e in loads))
    length = result.shape[sliced]
    step = max(1, _SLAB * length // result.size)
    for start in range(0, length, step):
        part = Axis("part", min(step, length - start))
        axes = (*op.axis[:sliced], part, *op.axis[sliced + 1 :], *op.reduce_axis)
        body = substitution({op.axis[sliced]: part + start})(op.body)
        slab = (slice(None),) * sliced + (slice(start, start + step),)
        result[slab] = _Grid(axes, arrays).reduced(op, body)


class _Grid:
    """Evaluates expressions at every position of some axes."""

    def __init__(self, axes: tuple[Axis, ...], arrays: Mapping[Any, Array]) -> None:
        self.axes, self.arrays = axes, arrays
        self.shape: Any = tuple(axis.size for axis in axes)
        self.is_wanted: Any = True
        positions = np.indices(self.shape, dtype=np.int64, sparse=True)
        self.values: dict[Expr, Array] = {
            axis: position + axis.start for axis, position in zip(axes, positions, strict=True)
        }

    def reduced(self, op: Operation, body: Expr) -> Any:
        if op.reducer is None:
            return self.value(body)
        kept, every = list(range(len(op.axis))), list(range(len(self.axes)))
        identity = self.value(identity_of(op.reducer, body.dtype))
        if 0 in self.shape:
            return identity
        is_product = isinstance(body, Call) and body.function == "mul"
        if op.reducer == "sum" and is_product and body.variables >= set(op.reduce_axis):
            # Contracting the factors directly never builds their broadcast product.
            left, right = (self.value(factor) for factor in body.operands)
            left, right = (x.reshape(x.shape or (1,) * len(every)) for x in (left, right))
            with _BLAS_TURN:
                return np.einsum(left, every, right, every, kept, optimize=True)
        values = np.broadcast_to(self.value(body), self.shape)
        return _REDUCERS[op.reducer].reduce(values, tuple(every[len(kept) :]), values.dtype)

    def value(self, expression: Expr) -> Array:
        if expression not in self.values:
            dtype = dtypes.to_numpy(expression.dtype)
            self.values[expression] = np.asarray(self._compute(expression), dtype)
        return self.values[expression]

    def _compute(self, expression: Expr) -> Any:
        if isinstance(expression, Const):
            return expression.value
        if isinstance(expression, Load):
            return self._load(expression)
        if is_select(expression) and expression.may_fail:
            return self._select(*expression.operands)
        operands = [self.value(operand) for operand in expression.operands]
        if isinstance(expression, Sum):
            return sum(map(np.multiply, operands, expression.coefficients), expression.constant)
        assert isinstance(expression, Call)
        if expression.function == "cast":
            (source,) = expression.operands
            if source.dtype in dtypes.TINY or expression.dtype in dtypes.TINY:
                return self.value(spelled_out(source, expression.dtype))
            return _convert(operands[0], expression.dtype)
        if expression.function == "checked":
            position, size, _ = operands
            if np.any(self.is_wanted & ((position < 0) | (position >= size))):
                raise Error(f"an index is out of range for an axis of size {size}")
            return position
        if expression.function == "nearest_byte":
            return self.value(nearest_code(*expression.operands))
        if expression.function == "bitcast":
            return operands[0].view(dtypes.to_numpy(expression.dtype))
        return _FUNCTIONS[expression.function](*operands)

    def _select(self, condition: Expr, *sides: Expr) -> Any:
        """A position is checked only where its side is chosen."""
        test, results = self.value(condition), []
        for side, is_chosen in zip(sides, (test, ~test), strict=True):
            grid = copy(self)
            grid.values, grid.is_wanted = dict(self.values), self.is_wanted & is_chosen
            results.append(grid.value(side))
        return np.where(test, *results)

    def _load(self, load: Load) -> Any:
        array = self.arrays[load.buffer]
        if array.size == 0:
            return 0
        steps: Any = [[index.stride_of(i, axis) for i in load.operands] for axis in self.axes]
        bounded = zip(load.operands, array.shape, strict=True)
        is_inside = all(i.low >= 0 and i.high < size for i, size in bounded)
        if is_inside and not any(i.buffers for i in load.operands):
            if all(isinstance(step, int) for row in steps for step in row):
                first = substitution({axis: axis.start for axis in self.axes})
                starts: Any = (*(slice(int(first(i).low), None) for i in load.operands), ...)
                corner = array[starts].view(f"u{array.itemsize}")  # as_strided fails on float8_e5m2
                shape = [
                    size if any(row) else 1 for size, row in zip(self.shape, steps, strict=True)
                ]
                strides = [sum(map(int.__mul__, row, array.strides)) for row in steps]
                return as_strided(corner, shape, strides, writeable=False).view(array.dtype)
        # Positions outside the array lie on the side of a select that is not chosen.
        bounded = zip(load.operands, array.shape, strict=True)
        return array[tuple(np.clip(self.value(i), 0, size - 1) for i, size in bounded)]
