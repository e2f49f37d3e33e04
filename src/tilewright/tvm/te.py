"""`tvm.te` and `tvm.tir`: `tilewright.te`, with the arguments that only TVM has."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilewright import dtypes, te
from tilewright.loops import arithmetic
from tilewright.loops.expr import Expr
from tilewright.schedule.stage import ThreadAxis
from tilewright.te import (
    abs,
    all,
    any,
    ceil,
    create_schedule,
    erf,
    exp,
    floor,
    if_then_else,
    log,
    max,
    min,
    placeholder,
    sigmoid,
    sqrt,
    sum,
    tanh,
)
from tilewright.tensors.tensor import Axis, Tensor
from tilewright.tvm.imports import namespace

indexdiv = floordiv = arithmetic.floor_divide
indexmod = floormod = arithmetic.floor_modulo
truncdiv = div = arithmetic.divide
truncmod = arithmetic.remainder
sin, cos, power = (partial(arithmetic.real_function, name) for name in ("sin", "cos", "pow"))


def var(name: str = "tindex", dtype: str = "int32") -> Expr:
    """An integer is a size, and so cannot be negative."""
    return te.var(name, None if dtypes.is_integer(dtypes.canonical(dtype)) else dtype)


size_var = var


def const(value: float, dtype: str | None = None) -> Expr:
    usual = "bool" if isinstance(value, bool) else "int32" if isinstance(value, int) else "float32"
    return te.const(value, dtype or usual)


def min_value(dtype: str) -> Expr:
    return te.const(dtypes.finite_range(dtypes.canonical(dtype))[0], dtype)


def max_value(dtype: str) -> Expr:
    return te.const(dtypes.finite_range(dtypes.canonical(dtype))[1], dtype)


def compute(
    shape: Any,
    fcompute: Callable[..., Any],
    name: str = "compute",
    tag: str = "",
    attrs: Any = None,
) -> Tensor:
    """`tag` and `attrs` are labels."""
    return te.compute(shape, fcompute, name)


def reduce_axis(dom: Sequence[Any], name: str = "rv") -> Axis:
    return te.reduce_axis(dom, name)


def thread_axis(dom: Any = None, tag: str = "", name: str = "") -> ThreadAxis:
    """The extent is that of the loop which is bound, so `dom` only repeats it."""
    return te.thread_axis(dom if isinstance(dom, str) else tag)


_FOR_TENSORS = ("Tensor", "compute", "create_schedule", "placeholder", "reduce_axis", "thread_axis")
__all__ = [
    "Tensor", "abs", "all", "any", "ceil", "compute", "const", "cos", "create_schedule", "div",
    "erf", "exp", "floor", "floordiv", "floormod", "if_then_else", "indexdiv", "indexmod", "log",
    "max", "max_value", "min", "min_value", "placeholder", "power", "reduce_axis", "sigmoid", "sin",
    "size_var", "sqrt", "sum", "tanh", "thread_axis", "truncdiv", "truncmod", "var",
]  # fmt: skip

tir = namespace(
    "tir",
    **{name: globals()[name] for name in __all__ if name not in _FOR_TENSORS},
    Select=if_then_else,
    Cast=lambda dtype, value: arithmetic.cast(value, dtypes.canonical(dtype)),
)
