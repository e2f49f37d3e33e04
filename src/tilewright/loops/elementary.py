"""float32 exp, tanh, erf and GELU as arithmetic, which vectorises where a C library call cannot.

The coefficients are weighted minimax fits. docs/accuracy.md states the error bounds.
"""

import math
from collections.abc import Callable, Sequence

from tilewright.dtypes import HALVES, TINY
from tilewright.loops.arithmetic import (
    absolute,
    constant,
    maximum,
    minimum,
    multiply_add,
    real_function,
    reinterpret,
    select,
)
from tilewright.loops.expr import Call, Expr
from tilewright.loops.halves import narrowed, widened
from tilewright.loops.rewrite import rewriter
from tilewright.loops.rounding import ROUNDER, nearest_code
from tilewright.loops.stmt import Stmt, map_expressions
from tilewright.loops.tiny import spelled_out

_LOG_2_HIGH, _LOG_2_LOW = 0.693359375, -2.12194440e-4
# Subnormal results are flushed to zero, since producing them costs x86 over a hundred cycles.
_EXP_LEAST, _EXP_MOST = -87.3365, 88.72283

_EXP = (1.0, 1.0, 0.49999994, 0.16666515, 0.041668456, 0.008369419, 0.0013813145)
_EXP2 = (1.0, 0.693147, 0.24022242, 0.055507336, 0.009671513, 0.0013264727)
_TANH_OVER_X = (1.0, -0.33333284, 0.13331491, -0.053743497, 0.020650586, -0.0057170447)
_ERF_OVER_X = (
    1.1283791, -0.37612626, 0.112835854, -0.026853813, 0.0051883277, -0.00080101937, 7.853861e-05,
)  # fmt: skip
_LOG2_ERFC_OVER_X = (
    -1.6279086, -0.9184164, -0.14848162, 0.02825368, -0.00077462953, -0.0014894416,
    0.00044550764, -4.5358596e-05,
)  # fmt: skip
_ERF_SATURATES = 4.0


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result: Expr = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, x, coefficient)
    return result


def _scale_by_power_of_two(value: Expr, rounded: Expr) -> Expr:
    exponent = reinterpret(rounded, "int32") * 2**23
    return reinterpret(reinterpret(value, "int32") + exponent, "float32")


def _exp(x: Expr) -> Expr:
    rounded = multiply_add(x, 1 / math.log(2), ROUNDER)
    whole = rounded - ROUNDER
    rest = multiply_add(whole, -_LOG_2_LOW, multiply_add(whole, -_LOG_2_HIGH, x))
    value = _scale_by_power_of_two(_polynomial(rest, _EXP), rounded)
    return select(x <= _EXP_MOST, select(x < _EXP_LEAST, 0.0, value), x + math.inf)


def _small_exp2(x: Expr) -> Expr:
    """2 ** x for x in [-100, 0]."""
    rounded = x + ROUNDER
    return _scale_by_power_of_two(_polynomial(x - (rounded - ROUNDER), _EXP2), rounded)


def exp_of_nonpositive(x: Expr) -> Expr:
    """In half the steps of `exp`, for the terms of a softmax. Its error is small beside the
    greatest term, which is exactly 1, and terms below 2 ** -125.5 are 0."""
    if x.dtype != "float32":
        return real_function("exp", x)
    # The last bits of `rounded` are the exponent field of half the power of two. At the limit that
    # is the field of 0, and the doubled series keeps every other product from being subnormal.
    limit = 126
    power = maximum(x * math.log2(math.e), -limit)
    rounded = power + (ROUNDER + limit)
    series = _polynomial(power - (rounded - (ROUNDER + limit)), [2 * c for c in _EXP2])
    return series * reinterpret(reinterpret(rounded, "int32") * 2**23, "float32")


def _odd(x: Expr, limit: float, series: Sequence[float], beyond: Expr) -> Expr:
    """An odd function: a series near zero, where `beyond` would cancel. NaN takes the series."""
    return select(
        absolute(x) >= limit, select(x < 0, -beyond, beyond), x * _polynomial(x * x, series)
    )


def _tanh(x: Expr) -> Expr:
    return _odd(x, 0.625, _TANH_OVER_X, 1 - 2 / (_exp(2 * absolute(x)) + 1))


def _erf(x: Expr) -> Expr:
    size = minimum(absolute(x), _ERF_SATURATES)
    return _odd(x, 1.0, _ERF_OVER_X, 1 - _small_exp2(size * _polynomial(size, _LOG2_ERFC_OVER_X)))


def _gelu(x: Expr) -> Expr:
    """max(x, 0) - |x| * erfc(|x| / sqrt 2) / 2, which needs no series near zero."""
    size = minimum(absolute(x), _ERF_SATURATES * math.sqrt(2))
    scaled = [c / math.sqrt(2) ** (power + 1) for power, c in enumerate(_LOG2_ERFC_OVER_X)]
    return multiply_add(-size, _small_exp2(_polynomial(size, [-1.0, *scaled])), maximum(x, 0))


_APPROXIMATIONS: dict[str, Callable[[Expr], Expr]] = {
    "exp": _exp,
    "tanh": _tanh,
    "erf": _erf,
    "gelu": _gelu,
}


def approximate_functions(
    statement: Stmt, halves: Sequence[str] = HALVES, *, packs_bytes: bool = False
) -> Stmt:
    """Also spells out the conversions that the target lacks: those of the tiny types, those of
    `halves`, which are 16-bit floats, and unless it `packs_bytes`, `nearest_byte`."""

    def approximate(value: Expr) -> Expr:
        if isinstance(value, Call) and value.function == "cast":
            (source,) = value.operands
            if source.dtype in TINY or value.dtype in TINY:
                return spelled_out(source, value.dtype)
            if source.dtype in halves:
                return widened(source)
            return narrowed(source, value.dtype) if value.dtype in halves else value
        if isinstance(value, Call) and value.function == "nearest_byte":
            return value if packs_bytes else nearest_code(*value.operands)
        if isinstance(value, Call) and value.dtype == "float32":
            if approximation := _APPROXIMATIONS.get(value.function):
                return approximation(*value.operands)
        elif isinstance(value, Call) and value.function == "gelu":
            (x,) = value.operands  # float64 uses the C library, which has no GELU
            return x * (1 + real_function("erf", x / math.sqrt(2))) / 2
        return value

    return map_expressions(statement, rewriter(approximate))
