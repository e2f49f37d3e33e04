"""Statements, buffers and calls for `te.extern` and intrinsics, spelled as in TVM's `tir`.

See docs/te-low-level.md.
"""

import re
from typing import Any

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.loops import arithmetic, calls, vectors
from tilewright.loops.calls import Callee, Convention
from tilewright.loops.expr import Const, Expr
from tilewright.te import ir_builder
from tilewright.te.buffers import Buffer, decl_buffer

__all__ = [
    "call_extern",
    "call_llvm_intrin",
    "call_llvm_pure_intrin",
    "call_packed",
    "call_pure_extern",
    "decl_buffer",
    "ir_builder",
]


def call_extern(dtype: str, func_name: str, *args: Any) -> Expr:
    """Calls a function of imported C or LLVM text, or of the C library. A buffer is a pointer."""
    return _native(Convention.EXTERN, dtype, func_name, args)


def call_pure_extern(dtype: str, func_name: str, *args: Any) -> Expr:
    """The same for one without effects, which may be called early, once for many uses, or never."""
    return _native(Convention.PURE, dtype, func_name, args)


def call_llvm_intrin(dtype: str, name: str, *args: Any) -> Expr:
    """TVM's first argument, a uint32 that counts the others, may be left out."""
    return _native(Convention.EXTERN, dtype, name, _without_count(name, args))


def call_llvm_pure_intrin(dtype: str, name: str, *args: Any) -> Expr:
    return _native(Convention.PURE, dtype, name, _without_count(name, args))


def call_packed(name: str, *args: Any) -> Expr:
    """Calls a function of `te.register_func` on buffers, numbers and strings. Gives an int32."""

    def argument(value: Any) -> Expr:
        if isinstance(value := _unwrapped(value), Buffer):
            return value._whole()
        if isinstance(value, str):
            return calls.text(value)
        number = arithmetic.constant(value, "float64") if isinstance(value, float) else value
        number = arithmetic.expression(number)
        if calls.is_place(number) or vectors.lanes_of(number) > 1:
            raise Error(f"{name} cannot be given a pointer or a vector. Pass the buffer.")
        return arithmetic.cast(number, dtypes.working_type(number.dtype))

    return Callee(Convention.PYTHON, str(name))(list(map(argument, args)), "int32")


def _native(convention: Convention, dtype: str, name: str, args: tuple[Any, ...]) -> Expr:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*|llvm(\.\w+)+", name, re.ASCII):
        raise Error(f"{name!r} is not the name of a function in C, or of one of LLVM's intrinsics.")

    def argument(value: Any) -> Expr:
        if isinstance(value := _unwrapped(value), Buffer):
            return value.data
        number = arithmetic.expression(value)
        return arithmetic.cast(number, number.dtype)

    element, lanes = dtypes.with_lanes("int32" if dtype in ("", "void", "handle") else dtype)
    return vectors.spread(Callee(convention, name)(list(map(argument, args)), element), lanes)


def _unwrapped(value: Any) -> Any:
    return value.asobject() if isinstance(value, ir_builder.Pointer) else value


def _without_count(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    if not str(name).startswith("llvm."):
        raise Error(f"{name!r} is not one of LLVM's intrinsics, whose names start with 'llvm.'.")
    return args[1:] if args and isinstance(args[0], Const) and args[0].dtype == "uint32" else args
