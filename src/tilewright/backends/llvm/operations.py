"""The scalar functions of the loop IR as LLVM instructions, on scalars and vectors alike."""

from tilewright import dtypes
from tilewright.backends.llvm.text import Value, Writer, intrinsic_suffix, literal, scalar_type
from tilewright.dtypes import BOOL
from tilewright.loops.expr import Call, Const

_INTRINSICS = {
    "abs": "fabs",
    "fma": "fmuladd",
    "round": "roundeven",
    "min": "minimum",
    "max": "maximum",
    **{name: name for name in ("sqrt", "floor", "ceil", "exp", "log", "pow", "sin", "cos", "tanh")},
}
_FLOAT_OPCODES = {
    "add": "fadd",
    "sub": "fsub",
    "mul": "fmul",
    "div": "fdiv",
    "rem": "frem",
    "lt": "fcmp olt",
    "le": "fcmp ole",
    "eq": "fcmp oeq",
    "ne": "fcmp une",
}


def translate_call(writer: Writer, call: Call, operands: list[Value]) -> Value:
    """`operands` all have the same number of lanes."""
    if call.function == "cast":
        return convert(writer, operands[0], call.dtype)
    if call.function == "bitcast":
        return writer.convert("bitcast", operands[0], call.dtype)
    if dtypes.is_float(operands[0].dtype):
        return _on_floats(writer, call, operands)
    return _on_integers(writer, call, operands)


def convert(writer: Writer, value: Value, dtype: str) -> Value:
    source = value.dtype
    if dtype == BOOL:
        opcode = "fcmp une" if dtypes.is_float(source) else "icmp ne"
        return writer.binary(opcode, value, _like(value, 0))
    if scalar_type(source) == scalar_type(dtype):
        return Value(value.name, dtype, value.lanes)
    if source == "float16":
        return writer.convert("fpext", writer.convert("bitcast", value, "half"), dtype)
    if dtype == "float16":
        return writer.convert("bitcast", writer.convert("fptrunc", value, "half"), dtype)
    is_wider = source == BOOL or dtypes.byte_width(dtype) > dtypes.byte_width(source)
    if dtypes.is_float(source) and dtypes.is_float(dtype):
        return writer.convert("fpext" if is_wider else "fptrunc", value, dtype)
    if dtypes.is_float(source):
        suffixes = f"{intrinsic_suffix(dtype, value.lanes)}.{intrinsic_suffix(source, value.lanes)}"
        name = f"llvm.fpto{_sign(dtype)}i.sat.{suffixes}"
        return writer.call(name, value, dtype=dtype, lanes=value.lanes)
    if dtypes.is_float(dtype):
        return writer.convert(f"{_sign(source)}itofp", value, dtype)
    extension = "sext" if _sign(source) == "s" else "zext"
    return writer.convert(extension if is_wider else "trunc", value, dtype)


def truncate_on_x86(writer: Writer, value: Value, dtype: str) -> tuple[Value, Value]:
    """A scalar as int32 or int64, and whether that is the lowest, which overflow and NaN give."""
    bits, is_single = 8 * dtypes.byte_width(dtype), value.dtype == "float32"
    name = ("sse.cvttss2si" if is_single else "sse2.cvttsd2si") + ("64" if bits == 64 else "")
    register = writer.broadcast(value, 4 if is_single else 2)
    whole = writer.call(f"llvm.x86.{name}", register, dtype=dtype)
    return whole, writer.binary("icmp eq", whole, _like(whole, -(2 ** (bits - 1))))


def intrinsic(writer: Writer, name: str, *operands: Value, flags: str = "") -> Value:
    dtype, lanes = operands[0].dtype, operands[0].lanes
    function = f"llvm.{name}.{intrinsic_suffix(dtype, lanes)}"
    return writer.call(function, *operands, dtype=dtype, lanes=lanes, flags=flags)


def _sign(dtype: str) -> str:
    return "u" if dtype == BOOL or dtype in dtypes.UNSIGNED else "s"


def _like(value: Value, number: float) -> Value:
    return literal(number, value.dtype, value.lanes)


def _on_floats(writer: Writer, call: Call, operands: list[Value]) -> Value:
    function, first, last = call.function, operands[0], operands[-1]
    if function in _FLOAT_OPCODES:
        return writer.binary(_FLOAT_OPCODES[function], first, last)
    limit = call.operands[-1]
    match function:
        case "neg":
            return writer.let(f"fneg {first}", first.dtype, first.lanes)
        case "min" | "max" if isinstance(limit, Const) and limit.value == limit.value:
            # Only one side can be NaN, so this form is a single instruction on x86.
            passes = writer.binary("fcmp olt" if function == "max" else "fcmp ogt", first, last)
            return writer.select(passes, last, first)
        case "min" | "max":
            return intrinsic(writer, _INTRINSICS[function], *operands, flags="nsz ")
        case "floordiv":
            return _floor_quotient(writer, first, last)
        case "mod":
            rest = writer.binary("frem", first, last)
            is_off = _signs_differ(writer, rest, last)
            rest = writer.select(is_off, writer.binary("fadd", rest, last), rest)
            return intrinsic(writer, "copysign", rest, last)  # a zero, too, has the divisor's sign
    if function not in _INTRINSICS:  # the C library has it under this name
        return _lane_by_lane(writer, function + "f" * (first.dtype == "float32"), first)
    return intrinsic(writer, _INTRINSICS[function], *operands)


def _floor_quotient(writer: Writer, dividend: Value, divisor: Value) -> Value:
    """As in Python, it goes by the exact remainder: 1 // 0.1 is 9, though 1 / 0.1 rounds to 10."""
    rest, one = writer.binary("frem", dividend, divisor), _like(divisor, 1)
    near = writer.binary("fdiv", writer.binary("fsub", dividend, rest), divisor)
    is_off = _signs_differ(writer, rest, divisor)
    near = writer.select(is_off, writer.binary("fsub", near, one), near)
    whole = intrinsic(writer, "floor", near)
    is_short = writer.binary("fcmp ogt", writer.binary("fsub", near, whole), _like(one, 0.5))
    whole = writer.select(is_short, writer.binary("fadd", whole, one), whole)
    is_zero = writer.binary("fcmp oeq", divisor, _like(one, 0))
    return writer.select(is_zero, writer.binary("fdiv", dividend, divisor), whole)


def _lane_by_lane(writer: Writer, function: str, value: Value) -> Value:
    if value.lanes is None:
        return writer.call(function, value, dtype=value.dtype)
    for lane in range(value.lanes):
        element = writer.let(f"extractelement {value}, i64 {lane}", value.dtype)
        result = _lane_by_lane(writer, function, element)
        value = writer.let(f"insertelement {value}, {result}, i64 {lane}", value.dtype, value.lanes)
    return value


def _on_integers(writer: Writer, call: Call, operands: list[Value]) -> Value:
    function, first, last = call.function, operands[0], operands[-1]
    sign = _sign(first.dtype)
    match function:
        case "add" | "sub" | "mul" | "and" | "or":
            for operand in operands[1:]:
                first = writer.binary(function, first, operand)
            return first
        case "not":
            return writer.binary("xor", first, _like(first, 1))
        case "lt" | "le":
            return writer.binary(f"icmp {sign}{function}", first, last)
        case "eq" | "ne":
            return writer.binary(f"icmp {function}", first, last)
        case "min" | "max":
            return intrinsic(writer, sign + function, first, last)
        case "bit_and" | "bit_or" | "bit_xor":
            return writer.binary(function.removeprefix("bit_"), first, last)
        case "shift_left" | "shift_right":
            top = _like(last, 8 * dtypes.byte_width(last.dtype) - 1)
            opcode = "shl" if function == "shift_left" else "ashr" if sign == "s" else "lshr"
            shifted = writer.binary(opcode, first, intrinsic(writer, "umin", last, top))
            is_beyond = writer.binary("icmp ugt", last, top)
            return writer.select(is_beyond, writer.binary(opcode, shifted, _like(last, 1)), shifted)
    return _divide(writer, call, first, last)


def _divide(writer: Writer, call: Call, dividend: Value, divisor: Value) -> Value:
    """Never traps: x / 0 and x % 0 are 0, and the least integer over -1 wraps around."""
    wants_quotient = call.function in ("div", "floordiv")
    is_natural = _sign(dividend.dtype) == "u" or all(side.low >= 0 for side in call.operands)
    zero, one = _like(divisor, 0), _like(divisor, 1)
    opcode = ("u" if is_natural else "s") + ("div" if wants_quotient else "rem")
    known = call.operands[1]
    if is_natural and (known.low > 0 or (isinstance(known, Const) and known.value > 0)):
        return writer.binary(opcode, dividend, divisor)
    is_special = writer.binary("icmp eq", divisor, zero)
    if not is_natural:
        is_special = writer.binary(
            "or", is_special, writer.binary("icmp eq", divisor, _like(one, -1))
        )
    safe = writer.select(is_special, one, divisor)
    result = writer.binary(opcode, dividend, safe)
    if not is_natural and call.function in ("floordiv", "mod"):
        is_off = _signs_differ(writer, writer.binary("srem", dividend, safe), safe)
        floored = (
            writer.binary("sub", result, one)
            if wants_quotient
            else writer.binary("add", result, safe)
        )
        result = writer.select(is_off, floored, result)
    if wants_quotient:
        return writer.select(is_special, writer.binary("mul", dividend, divisor), result)
    return result


def _signs_differ(writer: Writer, rest: Value, divisor: Value) -> Value:
    """Whether a truncated remainder is not zero and has the other sign than its divisor."""
    less, differs = (
        ("fcmp olt", "fcmp une") if dtypes.is_float(rest.dtype) else ("icmp slt", "icmp ne")
    )
    zero = _like(rest, 0)
    opposite = writer.binary(
        "xor", writer.binary(less, rest, zero), writer.binary(less, divisor, zero)
    )
    return writer.binary("and", opposite, writer.binary(differs, rest, zero))
