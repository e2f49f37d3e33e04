"""`tvm.te` and `tvm.tir`: `tilewright.te`, with the arguments that only TVM has."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilewright import dtypes, te
from tilewright import tir as own_tir
from tilewright.errors import Error
from tilewright.loops import arithmetic
from tilewright.loops.expr import Expr, Var
from tilewright.loops.stmt import Barrier
from tilewright.schedule.stage import ThreadAxis
from tilewright.te import (
    abs,
    all,
    any,
    ceil,
    comm_reducer,
    create_schedule,
    decl_tensor_intrin,
    erf,
    exp,
    floor,
    if_then_else,
    log,
    max,
    min,
    placeholder,
    popcount,
    reinterpret,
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
) -> Any:
    """`tag` and `attrs` are labels."""
    return te.compute(shape, fcompute, name)


def extern(*arguments: Any, tag: str = "", attrs: Any = None, **keywords: Any) -> Any:
    return te.extern(*arguments, **keywords)


def scan(*arguments: Any, tag: str = "", attrs: Any = None, **keywords: Any) -> Any:
    return te.scan(*arguments, **keywords)


def call_intrin(dtype: str, func_name: str, *args: Any) -> Expr | Barrier:
    """One of this module's functions, by the name that TVM gives it."""
    name = func_name.removeprefix("tir.")
    if name == "tvm_storage_sync":
        return Barrier()
    if name not in _INTRINSICS:
        raise Error(
            f"Tilewright has no intrinsic {func_name!r}. It has tir.{', tir.'.join(_INTRINSICS)}."
        )
    return (
        reinterpret(dtype, *args) if name == "reinterpret" else globals()[name](*args).astype(dtype)
    )


def decl_buffer(*arguments: Any, elem_offset: Any = None, **keywords: Any) -> Any:
    """A variable as the offset only allows any, which ours always do."""
    if not (elem_offset is None or isinstance(elem_offset, Var) or elem_offset == 0):
        raise Error("A buffer's elem_offset must be a variable. Add a constant to its indices.")
    return own_tir.decl_buffer(*arguments, **keywords)


def reduce_axis(dom: Sequence[Any], name: str = "rv") -> Axis:
    return te.reduce_axis(dom, name)


def thread_axis(dom: Any = None, tag: str = "", name: str = "") -> ThreadAxis:
    """The extent is that of the loop which is bound, so `dom` only repeats it."""
    return te.thread_axis(dom if isinstance(dom, str) else tag)


hybrid = namespace("te.hybrid", **{name: getattr(te.hybrid, name) for name in te.hybrid.__all__})
shift_left, shift_right = arithmetic.shift_left, arithmetic.shift_right
bitwise_and, bitwise_or, bitwise_xor = arithmetic.bit_and, arithmetic.bit_or, arithmetic.bit_xor
bitwise_not = arithmetic.invert

_INTRINSICS = (
    "reinterpret", "popcount", "shift_left", "shift_right", "bitwise_and", "bitwise_or",
    "bitwise_xor", "bitwise_not", "if_then_else", "ceil", "cos", "erf", "exp", "floor", "log",
    "sigmoid", "sin", "sqrt", "tanh",
)  # fmt: skip
_FOR_TENSORS = (
    "Tensor", "compute", "create_schedule", "decl_tensor_intrin", "extern", "hybrid", "placeholder",
    "reduce_axis", "scan", "thread_axis",
)  # fmt: skip
__all__ = [
    "Tensor", "abs", "all", "any", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor",
    "ceil", "comm_reducer", "compute", "const", "cos", "create_schedule", "decl_tensor_intrin",
    "div", "erf", "exp", "extern", "floor", "floordiv", "floormod", "hybrid", "if_then_else",
    "indexdiv", "indexmod", "log", "max", "max_value", "min", "min_value", "placeholder",
    "popcount", "power", "reduce_axis", "reinterpret", "scan", "shift_left", "shift_right",
    "sigmoid", "sin", "size_var", "sqrt", "sum", "tanh", "thread_axis", "truncdiv", "truncmod",
    "var",
]  # fmt: skip

tir = namespace(
    "tir",
    **{name: globals()[name] for name in __all__ if name not in _FOR_TENSORS},
    **{name: getattr(own_tir, name) for name in own_tir.__all__ if name.startswith("call_")},
    call_intrin=call_intrin,
    decl_buffer=decl_buffer,
    ir_builder=namespace("tir.ir_builder", create=own_tir.ir_builder.create),
    likely=lambda condition: condition,
    IntImm=lambda dtype, value: const(value, dtype),
    FloatImm=lambda dtype, value: const(value, dtype),
    Select=if_then_else,
    Cast=lambda dtype, value: arithmetic.cast(value, dtypes.canonical(dtype)),
)
