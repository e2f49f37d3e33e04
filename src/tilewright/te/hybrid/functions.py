"""What a script's operators and functions mean when it is compiled.

Python's numbers stay as they are for as long as they meet only each other.
"""

import ast
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from tilewright import dtypes
from tilewright.dtypes import INDEX
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Buffer, Call, Expr
from tilewright.te import formulas
from tilewright.te.hybrid.python import MOST_THREADS


def _add(left: Any, right: Any) -> Any:
    """A product is rounded only with the sum, as in C and in `te.sum`."""
    for term, other in ((right, left), (left, right)):
        if isinstance(term, Call) and term.function == "mul" and dtypes.is_float(term.dtype):
            if (left + right).dtype == term.dtype:
                return arithmetic.multiply_add(term.operands[0], term.operands[1], other)
    return left + right


def _power(base: Any, exponent: Any) -> Any:
    if not isinstance(base, Expr) and not isinstance(exponent, Expr):
        return base**exponent
    if isinstance(exponent, int) and 0 < exponent <= 4:
        return reduce(operator.mul, [base] * exponent)
    return _real("pow", base, exponent)


def _real(function: str, *values: Any) -> Expr:
    """As in NumPy, integers become floats."""
    has_floats = any("float" in arithmetic.expression(value).dtype for value in values)
    return arithmetic.real_function(
        function, *(v if has_floats else arithmetic.cast(v, "float32") for v in values)
    )


def _extreme(
    is_better: Callable[[Any, Any], Any], on_indices: Callable[..., Expr], *values: Any
) -> Any:
    """As in Python, the first wins a tie, and also any comparison with NaN."""

    def pick(first: Any, second: Any) -> Any:
        if not isinstance(test := is_better(second, first), Expr):
            return second if test else first
        if all(arithmetic.expression(value).dtype == INDEX for value in (first, second)):
            return on_indices(first, second)
        return arithmetic.select(test, second, first)

    return reduce(pick, values)


def _limit(end: int, dtype: str) -> Expr:
    return formulas.const(dtypes.value_range(dtypes.canonical(dtype))[end], dtype)


def _length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Buffer) else len(value)


def _converted(python: Callable[[Any], Any], dtype: str, value: Any) -> Any:
    return arithmetic.cast(value, dtype) if isinstance(value, Expr) else python(value)


def _cast(dtype: str, value: Any) -> Expr:
    if isinstance(value, int) and dtypes.is_integer(dtype):  # it wraps around, like data
        value = index.of(value) if -(2**63) <= value < 2**63 else value
    return arithmetic.cast(value, dtype)


OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: _add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: _power,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor,
    ast.LShift: operator.lshift, ast.RShift: operator.rshift,
    ast.USub: operator.neg, ast.UAdd: lambda value: value, ast.Invert: operator.invert,
    ast.Not: lambda value: arithmetic.logical_not(value) if isinstance(value, Expr) else not value,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Is: operator.is_, ast.IsNot: operator.is_not,
}  # fmt: skip

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(_real, name) for name in ("sqrt", "log", "exp", "tanh", "sigmoid")},
    **{name: partial(_real, name) for name in ("round", "floor", "ceil")},
    "rsqrt": lambda value: 1 / _real("sqrt", value),
    "power": _power,
    "popcount": formulas.popcount,
    "abs": abs,
    "min": partial(_extreme, operator.lt, index.minimum),
    "max": partial(_extreme, operator.gt, index.maximum),
    "len": _length,
    "ceil_div": lambda dividend, divisor: (dividend + divisor - 1) // divisor,
    "likely": lambda condition: condition,
    "max_num_threads": lambda allow_none=True: MOST_THREADS,
    "inf": partial(_limit, 1),
    "ninf": partial(_limit, 0),
    "int": partial(_converted, int, "int64"),
    "float": partial(_converted, float, "float64"),
    **{dtype: partial(_cast, dtype) for dtype in dtypes.ORDINARY},
}
