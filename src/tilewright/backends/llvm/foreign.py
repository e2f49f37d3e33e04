"""Translates the calls of `loops/calls.py`."""

import json
from collections.abc import Callable, Sequence

from tilewright import dtypes
from tilewright.backends.llvm.operations import convert
from tilewright.backends.llvm.text import Value, Writer, literal, string_constant
from tilewright.dtypes import BOOL, INDEX
from tilewright.errors import Error
from tilewright.loops import calls
from tilewright.loops.expr import Call, Expr
from tilewright.runtime.abi import Command

_NUMBERS = {
    "i1": BOOL, "i8": "int8", "i16": "int16", "i32": "int32", "i64": "int64",
    "float": "float32", "double": "float64",
}  # fmt: skip
# Elsewhere, a 16-bit float is its bits.
_HALVES = {"float16": "half", "bfloat16": "bfloat"}


def call_native(
    writer: Writer, call: Call, arguments: Sequence[Value], result: Expr | None
) -> Value:
    """`result` is where the value will go, if it is wanted."""
    name = calls.callee_of(call).name
    lanes = int(result.operands[1].low) if result is not None and calls.is_place(result) else None
    if name == calls.BITCAST:
        return _bitcast(writer, arguments[0], Value("", call.dtype, lanes))
    arguments = [_as_float(writer, argument) for argument in arguments]
    dtype: str | None = _HALVES.get(call.dtype, call.dtype)
    is_intrinsic = name.startswith("llvm.")
    if signature := writer.module.imported.get(name):
        if len(arguments) != len(signature.parameters):
            raise Error(
                f"{name} takes {len(signature.parameters)} arguments, not {len(arguments)}."
            )
        pairs = zip(arguments, signature.parameters, strict=True)
        arguments = [_passed(writer, name, *pair) for pair in pairs]
        if result is None and signature.result in ("void", *_NUMBERS):
            dtype = _NUMBERS.get(signature.result)
        elif signature.result != Value("", dtype or "", lanes).type:
            raise Error(f"{name} gives {signature.result}, but is called for {call.dtype}.")
    else:
        # As in TVM, a size or a plain integer is an `int`.
        arguments = [convert(writer, x, "int32") if x.dtype == INDEX else x for x in arguments]
        dtype = None if is_intrinsic and result is None else dtype
    value = writer.call(name, *arguments, dtype=dtype, lanes=lanes, is_declared=not is_intrinsic)
    return value if dtype in (None, call.dtype) or result is None else _as_bits(writer, value, call)


def call_on_lanes(writer: Writer, call: Call, arguments: Sequence[Value]) -> Value:
    """A function of scalars, for each lane in turn."""
    if (lanes := arguments[0].lanes if arguments else None) is None:
        return call_native(writer, call, arguments, call)
    result = Value("poison", call.dtype, lanes)
    for lane in range(lanes):
        own = [writer.let(f"extractelement {x}, i64 {lane}", x.dtype) for x in arguments]
        element = call_native(writer, call, own, call)
        result = writer.let(f"insertelement {result}, {element}, i64 {lane}", call.dtype, lanes)
    return result


def _bitcast(writer: Writer, value: Value, like: Value) -> Value:
    return writer.let(f"bitcast {value} to {like.type}", like.dtype, like.lanes)


def _as_float(writer: Writer, value: Value) -> Value:
    half = _HALVES.get(value.dtype)
    return _bitcast(writer, value, value._replace(dtype=half)) if half else value


def _as_bits(writer: Writer, value: Value, call: Call) -> Value:
    return _bitcast(writer, value, value._replace(dtype=call.dtype))


def _passed(writer: Writer, name: str, value: Value, wanted: str) -> Value:
    """A number is converted to its parameter's type, as in C."""
    if value.type == wanted:
        return value
    if value.type not in _NUMBERS or wanted not in _NUMBERS:
        raise Error(f"{name} takes {wanted} where it is given {value.type}. Correct the call.")
    return convert(writer, value, _NUMBERS[wanted])


def python_words(writer: Writer, call: Call, value_of: Callable[[Expr], Value]) -> list[Value]:
    """The command that `runtime/callbacks.py` describes."""
    kinds: list[Sequence[object]] = []
    words: list[Value] = []
    for operand in call.operands:
        if calls.is_text(operand):
            kinds.append(("text", calls.text_of(operand)))
        elif calls.is_place(operand):
            dtype, sizes = calls.start_of(operand).dtype, operand.operands[1:]
            kinds.append(("array", dtype, len(sizes) // 2, operand.function == calls.ARRAY))
            words += map(value_of, (operand, *sizes))
        else:
            wide = "uint64" if operand.dtype in dtypes.UNSIGNED else "int64"
            wide = "float64" if dtypes.is_float(operand.dtype) else wide
            kinds.append(("number", BOOL if operand.dtype == BOOL else wide))
            words.append(convert(writer, value_of(operand), wide))
    convention, name = calls.callee_of(call)
    description = json.dumps([name, convention is calls.Convention.BACKEND, kinds])
    symbol = f"@description{len(writer.module.declarations)}"
    writer.module.declarations[string_constant(symbol, description)] = None
    return [literal(Command.CALL), Value(symbol, "ptr"), *words]
