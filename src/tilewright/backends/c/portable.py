"""Spells out the operations whose meaning C leaves undefined, or gives otherwise than the IR.

In the result, every integer division has a safe divisor, and a quotient rounds towards zero.
"""

from tilewright import dtypes
from tilewright.dtypes import BOOL, INDEX
from tilewright.loops.arithmetic import (
    cast,
    constant,
    divide,
    equal,
    not_equal,
    real_function,
    remainder,
    select,
)
from tilewright.loops.expr import Call, Const, Expr
from tilewright.loops.rewrite import Rewrite, rewriter

_DIVISIONS = ("div", "rem", "floordiv", "mod")


def in_terms_of_c() -> Rewrite:
    return rewriter(_spelled_out)


def _spelled_out(value: Expr) -> Expr:
    if not isinstance(value, Call) or not value.operands:
        return value
    function, first, last = value.function, value.operands[0], value.operands[-1]
    if dtypes.is_float(first.dtype):
        match function:
            case "cast" if dtypes.is_integer(value.dtype) or value.dtype == INDEX:
                return _saturated(value, first)
            case "floordiv":
                return _floor_quotient(first, last)
            case "mod":
                rest = remainder(first, last)
                rest = select(_signs_differ(rest, last), rest + last, rest)
                return real_function("copysign", rest, last)
    elif function in _DIVISIONS:
        return _integer_division(function, first, last)
    elif function in ("shift_left", "shift_right"):
        return _shift(function, first, last)
    return value


def _saturated(conversion: Call, source: Expr) -> Expr:
    least, greatest = dtypes.value_range(conversion.dtype)
    ends = [constant(end, conversion.dtype) for end in (least, greatest)]
    inside = select(not_equal(source, source), constant(0, conversion.dtype), conversion)
    return select(
        source <= float(least), ends[0], select(source >= float(greatest), ends[1], inside)
    )


def _signs_differ(rest: Expr, divisor: Expr) -> Expr:
    return ((rest < 0) & (divisor > 0)) | ((rest > 0) & (divisor < 0))


def _floor_quotient(dividend: Expr, divisor: Expr) -> Expr:
    """As in Python, it goes by the exact remainder: 1 // 0.1 is 9, though 1 / 0.1 rounds to 10."""
    rest = remainder(dividend, divisor)
    near = (dividend - rest) / divisor
    near = select(_signs_differ(rest, divisor), near - 1, near)
    whole = real_function("floor", near)
    whole = select(near - whole > 0.5, whole + 1, whole)
    return select(equal(divisor, 0), dividend / divisor, whole)


def _integer_division(function: str, dividend: Expr, divisor: Expr) -> Expr:
    """x / 0 and x % 0 are 0, and the least integer over -1 wraps around."""
    dtype, wants_quotient = dividend.dtype, function in ("div", "floordiv")
    is_natural = dtype in dtypes.UNSIGNED or min(dividend.low, divisor.low) >= 0
    is_special = equal(divisor, 0) if is_natural else equal(divisor, 0) | equal(divisor, -1)
    if isinstance(divisor, Const) and divisor.value > 0:
        is_special = Const(False, BOOL)
    safe = select(is_special, constant(1, dtype), divisor)
    quotient, rest = divide(dividend, safe), remainder(dividend, safe)
    if not is_natural and function in ("floordiv", "mod"):
        is_off = _signs_differ(rest, safe)
        quotient, rest = select(is_off, quotient - 1, quotient), select(is_off, rest + safe, rest)
    if not wants_quotient:
        return rest
    return select(is_special, 0 if is_natural else dividend * divisor, quotient)


def _shift(function: str, value: Expr, amount: Expr) -> Expr:
    top = 8 * dtypes.byte_width(value.dtype) - 1
    is_beyond = cast(amount, "uint64") > top
    shifted = Call(function, (value, select(is_beyond, top, amount)), value.dtype)
    return select(
        is_beyond, Call(function, (shifted, constant(1, value.dtype)), value.dtype), shifted
    )
