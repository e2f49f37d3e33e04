"""Operators that work on one position at a time, with NumPy's broadcasting."""

import math
from collections.abc import Callable
from functools import partial

from tilewright import dtypes
from tilewright.loops import arithmetic, tiny
from tilewright.loops.arithmetic import real_function, select
from tilewright.loops.expr import Expr
from tilewright.operators.operator import Kind, Operator, broadcast_load, require_same_type
from tilewright.tensors.broadcasting import broadcast_shapes
from tilewright.tensors.tensor import Tensor, compute


def lift(name: str, scalar: Callable[..., Expr], same_type_from: int = 0) -> Operator:
    def formula(*tensors: Tensor, **attributes: object) -> Tensor:
        require_same_type(*tensors[same_type_from:])
        shape = broadcast_shapes([tensor.shape for tensor in tensors])
        return compute(
            shape, lambda *i: scalar(*(broadcast_load(t, i) for t in tensors), **attributes), name
        )

    return Operator(name, Kind.ELEMENTWISE, formula)


def _elementwise(scalar: Callable[..., Expr]) -> Operator:
    return lift(scalar.__name__, scalar)


def _real(name: str) -> Operator:
    return lift(name, partial(real_function, name))


def _bitwise(name: str) -> Operator:
    return lift(name, partial(arithmetic.bitwise, name))


add = lift("add", arithmetic.add)
subtract = lift("subtract", arithmetic.subtract)
multiply = lift("multiply", arithmetic.multiply)
divide = lift("divide", arithmetic.divide)
floor_divide = lift("floor_divide", arithmetic.floor_divide)
floor_modulo = lift("floor_modulo", arithmetic.floor_modulo)
remainder = lift("remainder", arithmetic.remainder)
minimum = lift("minimum", arithmetic.minimum)
maximum = lift("maximum", arithmetic.maximum)
negate = lift("negate", arithmetic.negate)
absolute = lift("absolute", arithmetic.absolute)

less = lift("less", arithmetic.less)
less_equal = lift("less_equal", arithmetic.less_equal)
equal = lift("equal", arithmetic.equal)
not_equal = lift("not_equal", arithmetic.not_equal)
logical_and = lift("logical_and", lambda *values: arithmetic.all_of(values))
logical_or = lift("logical_or", lambda *values: arithmetic.any_of(values))
logical_not = lift("logical_not", arithmetic.logical_not)
where = lift("where", select, same_type_from=1)
cast = lift("cast", arithmetic.cast)
cast_to_tiny = lift("cast_to_tiny", tiny.converted)

sqrt = _real("sqrt")
floor = _real("floor")
ceil = _real("ceil")
round_to_even = _real("round")
exp = _real("exp")
log = _real("log")
sin = _real("sin")
cos = _real("cos")
tanh = _real("tanh")
erf = _real("erf")
power = _real("pow")
expm1 = _real("expm1")
sigmoid = _real("sigmoid")
log1p = _real("log1p")
tan = _real("tan")
asin = _real("asin")
acos = _real("acos")
atan = _real("atan")
sinh = _real("sinh")
cosh = _real("cosh")
asinh = _real("asinh")
acosh = _real("acosh")
atanh = _real("atanh")

bit_and = _bitwise("bit_and")
bit_or = _bitwise("bit_or")
bit_xor = _bitwise("bit_xor")
shift_left = _bitwise("shift_left")
shift_right = _bitwise("shift_right")
reinterpret = lift("reinterpret", arithmetic.reinterpret)


@_elementwise
def bit_not(x: Expr) -> Expr:
    least, greatest = dtypes.value_range(x.dtype)
    return arithmetic.bitwise("bit_xor", x, -1 if least else greatest)


@_elementwise
def is_nan(x: Expr) -> Expr:
    return arithmetic.not_equal(x, x)


@_elementwise
def relu(x: Expr) -> Expr:
    return arithmetic.maximum(x, 0)


@_elementwise
def leaky_relu(x: Expr, slope: Expr) -> Expr:
    return select(x < 0, x * slope, x)


@_elementwise
def gelu(x: Expr) -> Expr:
    if x.dtype == "float32":
        return real_function("gelu", x)
    return 0.5 * x * (1 + real_function("erf", x / math.sqrt(2)))


@_elementwise
def gelu_tanh(x: Expr) -> Expr:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel.
    scale = 2 * math.sqrt(2 / math.pi)
    return x * real_function("sigmoid", x * arithmetic.multiply_add(x * x, 0.044715 * scale, scale))


@_elementwise
def integer_power(x: Expr, *, exponent: int) -> Expr:
    """By repeated squaring, for an exponent of at least 1."""
    result = x
    for digit in f"{exponent:b}"[1:]:
        result = result * result * x if digit == "1" else result * result
    return result


def _is_odd(whole: Expr) -> Expr:
    return arithmetic.not_equal(arithmetic.bitwise("bit_and", whole, 1), 0)


def _wrapping_power(x: Expr, exponent: Expr) -> Expr:
    """Exact for integers. A negative exponent gives 1 / x ** n, rounded towards zero."""
    one = arithmetic.constant(1, x.dtype)
    result, square = select(_is_odd(exponent), x, one), x
    for bit in range(1, int(dtypes.value_range(exponent.dtype)[1]).bit_length()):
        square = square * square
        is_set = arithmetic.not_equal(arithmetic.bitwise("bit_and", exponent, 1 << bit), 0)
        result = result * select(is_set, square, one)
    is_fraction = arithmetic.all_of([exponent < 0, arithmetic.not_equal(arithmetic.absolute(x), 1)])
    return select(is_fraction, 0, result)


def _mixed_power(x: Expr, exponent: Expr) -> Expr:
    """Of the type of `x`, whatever the type of the exponent."""
    if not dtypes.is_float(x.dtype) and not dtypes.is_float(exponent.dtype):
        return _wrapping_power(x, exponent)
    wide = real_function("pow", arithmetic.cast(x, "float64"), arithmetic.cast(exponent, "float64"))
    real = arithmetic.cast(wide, x.dtype)
    if not dtypes.is_float(x.dtype):
        whole = arithmetic.cast(exponent, "int32")
        is_whole = arithmetic.equal(
            arithmetic.cast(whole, "float64"), arithmetic.cast(exponent, "float64")
        )
        return select(is_whole, _wrapping_power(x, whole), real)
    if dtypes.is_float(exponent.dtype):
        return real
    # As a float, a huge odd exponent becomes even.
    return select(arithmetic.all_of([x < 0, _is_odd(exponent)]), -arithmetic.absolute(real), real)


mixed_power = lift("mixed_power", _mixed_power, same_type_from=1)


@_elementwise
def exponential_linear(x: Expr, *, scale: float, width: float = 1.0) -> Expr:
    """x above zero, and scale * (exp(x / width) - 1) below."""
    scaled = x if width == 1 else x / width
    return select(x < 0, scale * real_function("expm1", scaled), x)


@_elementwise
def softplus(x: Expr) -> Expr:
    small = real_function("exp", -arithmetic.absolute(x))
    if x.dtype != "float32":
        return arithmetic.maximum(x, 0) + real_function("log1p", small)
    # log(1 + e) is 2 atanh(e / (2 + e)), whose series vectorises and gains a digit with each term.
    ratio = small / (2 + small)
    series: Expr = arithmetic.constant(2 / 15, x.dtype)
    for degree in range(13, 0, -2):
        series = arithmetic.multiply_add(series, ratio * ratio, 2 / degree)
    return arithmetic.multiply_add(series, ratio, arithmetic.maximum(x, 0))


@_elementwise
def mish(x: Expr) -> Expr:
    # tanh(log(1 + e)) is n / (n + 2) for n = e (e + 2). From x = 20 on, that rounds to 1.
    growth = real_function("exp", arithmetic.minimum(x, 20))
    numerator = growth * (growth + 2)
    return x * (numerator / (numerator + 2))


@_elementwise
def sign(x: Expr) -> Expr:
    negative = x if x.dtype in dtypes.UNSIGNED else select(x < 0, -1, x)
    return select(x > 0, 1, negative)
