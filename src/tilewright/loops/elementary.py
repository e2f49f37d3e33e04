"""Elementary functions of float32 as arithmetic, which vectorises where a C library call cannot.

The coefficients are weighted minimax fits. docs/accuracy.md states the error bounds.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

from tilewright.dtypes import HALVES, TINY
from tilewright.loops.arithmetic import (
    absolute,
    bitwise,
    cast,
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
# Below the first, exp is lost beside 1. The second is past the range, but still reduces to n = 128.
_EXP_VANISHES, _EXP_OVERFLOWS = -20.0, 89.0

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
_ERF_SATURATES, _TANH_SATURATES = 4.0, 10.0
# Its last term is rounded up, so that the peaks reach 1 with or without a fused multiply-add.
_SIN_OVER_X = (1.0, -0.1666666, 0.008333062, -0.00019809275, 2.6054e-06)
_ATAN_OVER_X = (
    1.0, -0.33333153, 0.19993773, -0.14211053, 0.10665996, -0.07552192, 0.043211572, -0.016367735,
    0.00292064,
)  # fmt: skip
_LOG1P_OVER_X = (
    1.0, -0.49999937, 0.33333197, -0.2500782, 0.2001117, -0.16415945, 0.13995792, -0.1538864,
    0.14026439,
)  # fmt: skip
# They sum to pi. Each but the last has so few bits that its product with a number of half turns
# is exact, with or without a fused multiply-add, for angles up to the limit.
_PI_PARTS = (3.140625, 0.0009670257568359375, 6.2771141529083252e-07, 1.2154201256553421e-10)
_MOST_REDUCED_ANGLE = 2.0**15
_LEAST_NORMAL = 2.0**-126


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result: Expr = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, x, coefficient)
    return result


def _shallow_polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """By pairs of terms. That takes one more step, but halves the chain that must wait in turn."""
    pairs = [_polynomial(x, coefficients[n : n + 2]) for n in range(0, len(coefficients), 2)]
    return reduce(lambda higher, pair: multiply_add(higher, x * x, pair), reversed(pairs))


def _scale_by_power_of_two(value: Expr, rounded: Expr) -> Expr:
    exponent = reinterpret(rounded, "int32") * 2**23
    return reinterpret(reinterpret(value, "int32") + exponent, "float32")


def _reduced(x: Expr) -> tuple[Expr, Expr]:
    """x as n * log(2) + rest. The first result has n in its last bits."""
    rounded = multiply_add(x, 1 / math.log(2), ROUNDER)
    whole = rounded - ROUNDER
    return rounded, multiply_add(whole, -_LOG_2_LOW, multiply_add(whole, -_LOG_2_HIGH, x))


def _normal_exp(x: Expr) -> Expr:
    """Where the result is a normal number."""
    rounded, rest = _reduced(x)
    return _scale_by_power_of_two(_polynomial(rest, _EXP), rounded)


def _exp(x: Expr) -> Expr:
    return select(x <= _EXP_MOST, select(x < _EXP_LEAST, 0.0, _normal_exp(x)), x + math.inf)


def _expm1(x: Expr) -> Expr:
    """2 ** n * expm1(rest) + 2 ** n - 1, in halves, so that n may be 128."""
    rounded, rest = _reduced(minimum(maximum(x, _EXP_VANISHES), _EXP_OVERFLOWS))
    half = _scale_by_power_of_two(constant(0.5, "float32"), rounded)
    series = multiply_add(rest * rest, _shallow_polynomial(rest, _EXP[2:]), rest)
    return 2 * multiply_add(half, series, half - 0.5)


def _sigmoid(x: Expr) -> Expr:
    """It needs no tests, since 2 ** 128 comes out as infinity."""
    rounded, rest = _reduced(minimum(maximum(-x, _EXP_VANISHES), _EXP_OVERFLOWS))
    power = _scale_by_power_of_two(constant(1, "float32"), rounded)
    return 1 / multiply_add(_shallow_polynomial(rest, _EXP), power, 1)


def _small_exp2(x: Expr) -> Expr:
    """2 ** x for x in [-100, 0]."""
    rounded = x + ROUNDER
    return _scale_by_power_of_two(_shallow_polynomial(x - (rounded - ROUNDER), _EXP2), rounded)


def exp_of_nonpositive(x: Expr) -> Expr:
    """In half the steps of `exp`, for the terms of a softmax. Its error is small beside the
    greatest term, which is exactly 1, and terms below 2 ** -125.5 are 0."""
    if x.dtype != "float32":
        return real_function("exp", x)
    # The last bits of `rounded` are the exponent field of half the power of two. At the limit that
    # is the field of 0, and the doubled series keeps every other product from being subnormal.
    limit, scale = 126, math.log2(math.e)
    x = maximum(x, -limit / scale)
    rounded = multiply_add(x, scale, ROUNDER + limit)
    series = _polynomial(multiply_add(x, scale, ROUNDER + limit - rounded), [2 * c for c in _EXP2])
    return series * reinterpret(reinterpret(rounded, "int32") * 2**23, "float32")


def _odd(x: Expr, limit: float, series: Sequence[float], beyond: Expr) -> Expr:
    """An odd function: a series near zero, where `beyond` would cancel. NaN takes the series."""
    return select(
        absolute(x) >= limit, select(x < 0, -beyond, beyond), x * _polynomial(x * x, series)
    )


def _tanh(x: Expr) -> Expr:
    growth = _normal_exp(2 * minimum(absolute(x), _TANH_SATURATES))
    return _odd(x, 0.625, _TANH_OVER_X, 1 - 2 / (growth + 1))


def _erf(x: Expr) -> Expr:
    size = minimum(absolute(x), _ERF_SATURATES)
    return _odd(x, 1.0, _ERF_OVER_X, 1 - _small_exp2(size * _polynomial(size, _LOG2_ERFC_OVER_X)))


def _gelu(x: Expr) -> Expr:
    """max(x, 0) - |x| * erfc(|x| / sqrt 2) / 2, which needs no series near zero."""
    size = minimum(absolute(x), _ERF_SATURATES * math.sqrt(2))
    scaled = [c / math.sqrt(2) ** (power + 1) for power, c in enumerate(_LOG2_ERFC_OVER_X)]
    half_erfc = _small_exp2(_shallow_polynomial(size, [-1.0, *scaled]))
    return multiply_add(-size, half_erfc, maximum(x, 0))


def _unless(is_usual: Expr, estimate: Expr, function: str, *operands: Expr) -> Expr:
    """The estimate, or in the rare lanes where that does not hold, the C library's result."""
    return Call("usually", (is_usual, estimate, real_function(function, *operands)), "float32")


def _sine(x: Expr, function: str) -> Expr:
    """Either function, from the sine of the distance to the nearest zero."""
    if function == "sin":
        rounded = multiply_add(x, 1 / math.pi, ROUNDER)
        half_turns = rounded - ROUNDER
    else:
        rounded = multiply_add(x, 1 / math.pi, 0.5) + ROUNDER
        half_turns = rounded - ROUNDER - 0.5
    rest = x
    for part in _PI_PARTS:
        rest = multiply_add(half_turns, -part, rest)
    flip = bitwise("shift_left", reinterpret(rounded, "int32"), 31)
    signed = reinterpret(bitwise("bit_xor", reinterpret(rest, "int32"), flip), "float32")
    estimate = signed * _polynomial(rest * rest, _SIN_OVER_X)
    estimate = maximum(minimum(estimate, 1), -1)
    return _unless(absolute(x) < _MOST_REDUCED_ANGLE, estimate, function, x)


def _atan(x: Expr) -> Expr:
    is_steep = absolute(x) > 1
    slope = select(is_steep, -1 / x, x)
    angle = slope * _polynomial(slope * slope, _ATAN_OVER_X)
    right = constant(math.pi / 2, x.dtype)
    return select(is_steep, angle + select(x < 0, -right, right), angle)


def _split(x: Expr) -> tuple[Expr, Expr, Expr]:
    """Whether x is positive and normal, and the e and f of 2 ** e * (1 + f), with |f| <= 1/3."""
    bits = reinterpret(x, "int32")
    exponent = bitwise("shift_right", bits - reinterpret(constant(2 / 3, x.dtype), "int32"), 23)
    fraction = reinterpret(bits - exponent * 2**23, x.dtype) - 1
    return (x >= _LEAST_NORMAL) & (x < math.inf), cast(exponent, x.dtype), fraction


def _log(x: Expr) -> Expr:
    is_normal, exponent, f = _split(x)
    near = multiply_add(f * f, _polynomial(f, _LOG1P_OVER_X[1:]), f)
    estimate = multiply_add(exponent, _LOG_2_HIGH, multiply_add(exponent, _LOG_2_LOW, near))
    return _unless(is_normal, estimate, "log", x)


def _pow(x: Expr, y: Expr) -> Expr:
    """2 ** (y log2 x). In float64, so that a result which float32 can hold comes out exactly."""
    is_normal, exponent, fraction = _split(x)
    f = cast(fraction, "float64")
    ratio = f / (2 + f)  # log(1 + f) is 2 atanh(ratio), whose terms shrink by 25 or more
    series = _polynomial(ratio * ratio, [2 / math.log(2) / n for n in range(1, 14, 2)])
    power = multiply_add(ratio, series, cast(exponent, f.dtype)) * cast(y, f.dtype)
    rounded = cast(power, x.dtype) + ROUNDER
    whole = rounded - ROUNDER
    taylor = [math.log(2) ** n / math.factorial(n) for n in range(9)]
    rest = cast(_polynomial(power - cast(whole, f.dtype), taylor), x.dtype)
    estimate = _scale_by_power_of_two(rest, rounded)
    return _unless(is_normal & (absolute(whole) < 126), estimate, "pow", x, y)


_APPROXIMATIONS: dict[str, Callable[..., Expr]] = {
    "exp": _exp,
    "expm1": _expm1,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "erf": _erf,
    "gelu": _gelu,
}
# A GPU has these itself.
_CPU_APPROXIMATIONS: dict[str, Callable[..., Expr]] = {
    **_APPROXIMATIONS,
    "sin": partial(_sine, function="sin"),
    "cos": partial(_sine, function="cos"),
    "atan": _atan,
    "log": _log,
    "pow": _pow,
}


def approximate_functions(
    statement: Stmt,
    halves: Sequence[str] = HALVES,
    *,
    on_gpu: bool = False,
    packs_bytes: bool = False,
) -> Stmt:
    """Also spells out the conversions that the target lacks: those of the tiny types, those of
    `halves`, which are 16-bit floats, and unless it `packs_bytes`, `nearest_byte`."""
    approximations = _APPROXIMATIONS if on_gpu else _CPU_APPROXIMATIONS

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
            if approximation := approximations.get(value.function):
                return approximation(*value.operands)
        elif isinstance(value, Call) and value.function == "gelu":
            (x,) = value.operands  # float64 uses the C library, which has no GELU
            return x * (1 + real_function("erf", x / math.sqrt(2))) / 2
        elif isinstance(value, Call) and value.function == "sigmoid":
            return 1 / (1 + real_function("exp", -value.operands[0]))
        return value

    return map_expressions(statement, rewriter(approximate))
