"""Operators that work on one position at a time, with NumPy's broadcasting."""

import math
from collections.abc import Callable
from functools import partial

from tilewright import dtypes
from tilewright.loops import arithmetic
from tilewright.loops.arithmetic import real_function, select
from tilewright.loops.expr import Expr
from tilewright.operators.operator import (
    Kind,
    Operator,
    broadcast_load,
    broadcast_shapes,
    require_same_type,
)
from tilewright.tensors.tensor import Tensor, compute


def _lift(name: str, scalar: Callable[..., Expr], same_type_from: int = 0) -> Operator:
    def formula(*tensors: Tensor, **attributes: object) -> Tensor:
        require_same_type(*tensors[same_type_from:])
        shape = broadcast_shapes([tensor.shape for tensor in tensors])
        return compute(
            shape, lambda *i: scalar(*(broadcast_load(t, i) for t in tensors), **attributes), name
        )

    return Operator(name, Kind.ELEMENTWISE, formula)


def _elementwise(scalar: Callable[..., Expr]) -> Operator:
    return _lift(scalar.__name__, scalar)


def _real(name: str) -> Operator:
    return _lift(name, partial(real_function, name))


add = _lift("add", arithmetic.add)
subtract = _lift("subtract", arithmetic.subtract)
multiply = _lift("multiply", arithmetic.multiply)
divide = _lift("divide", arithmetic.divide)
floor_modulo = _lift("floor_modulo", arithmetic.floor_modulo)
remainder = _lift("remainder", arithmetic.remainder)
minimum = _lift("minimum", arithmetic.minimum)
maximum = _lift("maximum", arithmetic.maximum)
negate = _lift("negate", arithmetic.negate)
absolute = _lift("absolute", arithmetic.absolute)

less = _lift("less", arithmetic.less)
less_equal = _lift("less_equal", arithmetic.less_equal)
equal = _lift("equal", arithmetic.equal)
not_equal = _lift("not_equal", arithmetic.not_equal)
logical_and = _lift("logical_and", lambda *values: arithmetic.all_of(values))
logical_or = _lift("logical_or", lambda *values: arithmetic.any_of(values))
logical_not = _lift("logical_not", arithmetic.logical_not)
where = _lift("where", select, same_type_from=1)
cast = _lift("cast", arithmetic.cast)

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
def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + real_function("exp", -x))


@_elementwise
def gelu(x: Expr) -> Expr:
    if x.dtype == "float32":
        return real_function("gelu", x)
    return 0.5 * x * (1 + real_function("erf", x / math.sqrt(2)))


@_elementwise
def gelu_tanh(x: Expr) -> Expr:
    # (1 + tanh(u)) / 2 is 1 / (1 + exp(-2u)), which neither cancels nor needs a tanh.
    scale = -2 * math.sqrt(2 / math.pi)
    return x / (
        1 + real_function("exp", x * arithmetic.multiply_add(x * x, 0.044715 * scale, scale))
    )


@_elementwise
def integer_power(x: Expr, *, exponent: int) -> Expr:
    """By repeated squaring, for an exponent of at least 1."""
    result = x
    for digit in f"{exponent:b}"[1:]:
        result = result * result * x if digit == "1" else result * result
    return result


@_elementwise
def sign(x: Expr) -> Expr:
    negative = x if x.dtype in dtypes.UNSIGNED else select(x < 0, -1, x)
    return select(x > 0, 1, negative)
