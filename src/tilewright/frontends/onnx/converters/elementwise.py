"""Arithmetic, comparisons, activations and casts."""

import math
from functools import partial, reduce

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.registry import converts
from tilewright.frontends.onnx.tensors import dtype_name
from tilewright.graph.ir import Node
from tilewright.loops.tiny import ROUNDINGS
from tilewright.operators import elementwise, movement
from tilewright.operators.elementwise import (
    add,
    divide,
    maximum,
    minimum,
    multiply,
    subtract,
    where,
)
from tilewright.operators.operator import Operator

# Beyond this, repeated squaring loses more accuracy than a call of pow.
_MOST_SQUARED_EXPONENT = 16

_DIRECT = {
    "Abs": elementwise.absolute,
    "Acos": elementwise.acos,
    "Acosh": elementwise.acosh,
    "Add": add,
    "And": elementwise.logical_and,
    "Asin": elementwise.asin,
    "Asinh": elementwise.asinh,
    "Atan": elementwise.atan,
    "Atanh": elementwise.atanh,
    "BitwiseAnd": elementwise.bit_and,
    "BitwiseNot": elementwise.bit_not,
    "BitwiseOr": elementwise.bit_or,
    "BitwiseXor": elementwise.bit_xor,
    "Ceil": elementwise.ceil,
    "Cos": elementwise.cos,
    "Cosh": elementwise.cosh,
    "Div": divide,
    "Equal": elementwise.equal,
    "Erf": elementwise.erf,
    "Exp": elementwise.exp,
    "Expm1": elementwise.expm1,
    "Floor": elementwise.floor,
    "Less": elementwise.less,
    "LessOrEqual": elementwise.less_equal,
    "Log": elementwise.log,
    "Log1p": elementwise.log1p,
    "Mish": elementwise.mish,
    "Mul": multiply,
    "Neg": elementwise.negate,
    "Not": elementwise.logical_not,
    "Or": elementwise.logical_or,
    "PRelu": elementwise.leaky_relu,
    "Relu": elementwise.relu,
    "Round": elementwise.round_to_even,
    "Sigmoid": elementwise.sigmoid,
    "Sign": elementwise.sign,
    "Sin": elementwise.sin,
    "Sinh": elementwise.sinh,
    "Softplus": elementwise.softplus,
    "Sqrt": elementwise.sqrt,
    "Sub": subtract,
    "Tan": elementwise.tan,
    "Tanh": elementwise.tanh,
    "Where": where,
    "Xor": elementwise.not_equal,
}


def _direct(operator: Operator, build: Builder, *inputs: Node) -> Node:
    return build(operator, *inputs)


def _variadic(operator: Operator, build: Builder, *inputs: Node) -> Node:
    return reduce(partial(build, operator), inputs)


for _name, _operator in _DIRECT.items():
    converts(_name)(partial(_direct, _operator))
for _name, _operator in {"Max": maximum, "Min": minimum, "Sum": add}.items():
    converts(_name)(partial(_variadic, _operator))


def cast(build: Builder, x: Node, dtype: str) -> Node:
    return x if x.dtype == dtype else build(elementwise.cast, x, dtype=dtypes.canonical(dtype))


def converted(build: Builder, x: Node, dtype: str, saturate: int, round_mode: str = "up") -> Node:
    """A cast by ONNX's rules for the tiny types."""
    if dtype not in dtypes.TINY or x.dtype == dtype:
        return cast(build, x, dtype)
    if round_mode not in ROUNDINGS:
        raise Error(f"round_mode={round_mode!r} is not among {', '.join(ROUNDINGS)}")
    rules = {"saturate": bool(saturate), "rounding": round_mode}
    return build(elementwise.cast_to_tiny, x, dtype=dtype, **rules)


def widened(build: Builder, x: Node) -> Node:
    """The same values, in a type that has arithmetic."""
    return cast(build, x, dtypes.working_type(x.dtype))


@converts("Cast", keeps_types=True)
def _cast(build: Builder, x: Node, *, to: int, saturate: int = 1, round_mode: str = "up") -> Node:
    return converted(build, x, dtype_name(to), saturate, round_mode)


@converts("CastLike", keeps_types=True)
def _cast_like(
    build: Builder, x: Node, like: Node, *, saturate: int = 1, round_mode: str = "up"
) -> Node:
    return converted(build, x, like.dtype, saturate, round_mode)


@converts("Greater")
def _greater(build: Builder, left: Node, right: Node) -> Node:
    return build(elementwise.less, right, left)


@converts("GreaterOrEqual")
def _greater_or_equal(build: Builder, left: Node, right: Node) -> Node:
    return build(elementwise.less_equal, right, left)


@converts("Mean")
def _mean(build: Builder, *inputs: Node) -> Node:
    return build(divide, _variadic(add, build, *inputs), len(inputs))


@converts("Mod")
def _mod(build: Builder, left: Node, right: Node, *, fmod: int = 0) -> Node:
    if fmod not in (0, 1):
        raise Error(f"fmod={fmod} is neither 0 nor 1")
    return build(elementwise.remainder if fmod else elementwise.floor_modulo, left, right)


@converts("Reciprocal")
def _reciprocal(build: Builder, x: Node) -> Node:
    return build(divide, 1, x)


@converts("Pow")
def _power(build: Builder, x: Node, exponent: Node) -> Node:
    if exponent.rank <= x.rank and exponent.scalar in range(1, _MOST_SQUARED_EXPONENT + 1):
        return build(elementwise.integer_power, x, exponent=int(exponent.scalar))
    is_plain = dtypes.is_float(x.dtype) and x.dtype == exponent.dtype
    return build(elementwise.power if is_plain else elementwise.mixed_power, x, exponent)


@converts("IsNaN")
def _is_nan(build: Builder, x: Node) -> Node:
    return build(elementwise.is_nan, widened(build, x))


@converts("IsInf")
def _is_infinite(
    build: Builder, x: Node, *, detect_negative: int = 1, detect_positive: int = 1
) -> Node:
    x = widened(build, x)
    if not dtypes.is_float(x.dtype):
        raise Error(f"it needs floats, not {x.dtype}")
    if detect_negative and detect_positive:
        return build(elementwise.equal, build(elementwise.absolute, x), math.inf)
    if detect_negative or detect_positive:
        return build(elementwise.equal, x, math.inf if detect_positive else -math.inf)
    return _filled_like(build, x, False, dtypes.BOOL)


def _filled_like(build: Builder, x: Node, value: float, dtype: str) -> Node:
    return build(movement.broadcast, build.scalar(value, dtype), shape=x.shape)


@converts("BitShift")
def _bit_shift(build: Builder, x: Node, amount: Node, *, direction: str) -> Node:
    if direction not in ("LEFT", "RIGHT"):
        raise Error(f"direction={direction!r} is unknown")
    shift = elementwise.shift_left if direction == "LEFT" else elementwise.shift_right
    return build(shift, x, amount)


@converts("BitCast", keeps_types=True)
def _bit_cast(build: Builder, x: Node, *, to: int) -> Node:
    dtype = dtypes.canonical(dtype_name(to))
    if dtypes.bit_width(dtype) != dtypes.bit_width(x.dtype):
        raise Error(f"{x.dtype} and {dtype} differ in width")
    x = cast(build, x, "uint8") if x.dtype == dtypes.BOOL else x
    if dtype == dtypes.BOOL:  # which holds only 0 or 1
        return cast(build, build(elementwise.reinterpret, x, dtype="uint8"), dtype)
    return x if dtype == x.dtype else build(elementwise.reinterpret, x, dtype=dtype)


@converts("Clip")
def _clip_by_attributes(
    build: Builder, x: Node, *, min: float = -3.4028235e38, max: float = 3.4028235e38
) -> Node:
    return build(minimum, build(maximum, x, min), max)


@converts("Clip", since=11)
def _clip(build: Builder, x: Node, low: Node | None = None, high: Node | None = None) -> Node:
    x = x if low is None else build(maximum, x, build.reshape(low, ()))
    return x if high is None else build(minimum, x, build.reshape(high, ()))


@converts("LeakyRelu")
def _leaky_relu(build: Builder, x: Node, *, alpha: float = 0.01) -> Node:
    return build(elementwise.leaky_relu, x, alpha)


@converts("Elu")
def _elu(build: Builder, x: Node, *, alpha: float = 1.0) -> Node:
    return build(elementwise.exponential_linear, x, scale=alpha)


@converts("Selu")
def _selu(
    build: Builder, x: Node, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Node:
    return build(multiply, _elu(build, x, alpha=alpha), gamma)


@converts("Celu")
def _celu(build: Builder, x: Node, *, alpha: float = 1.0) -> Node:
    if alpha == 0:
        raise Error("its alpha, which it divides by, is 0")
    return build(elementwise.exponential_linear, x, scale=alpha, width=alpha)


@converts("HardSigmoid")
def _hard_sigmoid(build: Builder, x: Node, *, alpha: float = 0.2, beta: float = 0.5) -> Node:
    return build(minimum, build(maximum, build(add, build(multiply, x, alpha), beta), 0), 1)


@converts("HardSwish")
def _hard_swish(build: Builder, x: Node) -> Node:
    return build(multiply, x, _hard_sigmoid(build, x, alpha=1 / 6))


@converts("Gelu")
def _gelu(build: Builder, x: Node, *, approximate: str = "none") -> Node:
    if approximate not in ("none", "tanh"):
        raise Error(f"approximate={approximate!r} is unknown")
    return build(elementwise.gelu if approximate == "none" else elementwise.gelu_tanh, x)
