"""Conversions of the types of 8 bits or fewer, as arithmetic that any target has.

An element is the low bits of a byte. The other bits are written as zeros, and ignored when read.
"""

from dataclasses import dataclass

from tilewright import dtypes
from tilewright.loops.arithmetic import (
    absolute,
    bitwise,
    cast,
    constant,
    equal,
    float32_for_rounding,
    maximum,
    minimum,
    real_function,
    reinterpret,
    select,
)
from tilewright.loops.expr import Expr
from tilewright.loops.halves import INFINITY, SIGN, without_low_bits

# Powers of two, as the exponent of a float32. They have no sign and no zero.
POWERS = "float8_e8m0fnu"
# What is added to a float32's fraction before it is cut off. A tie goes up.
ROUNDINGS = {"down": 0, "nearest": 2**22, "up": 2**23 - 1}

_NAN = 0x7FC00000
_LEAST_POWER, _GREATEST_POWER = 1 << 22, 254 << 23  # the first is subnormal


@dataclass(frozen=True)
class _Format:
    fraction_bits: int
    bias: int
    greatest: int  # the code of the greatest finite value
    nan: int | None = None  # where this is the sign bit, it stands in place of -0
    infinity: int | None = None

    @property
    def dropped_bits(self) -> int:
        return 23 - self.fraction_bits

    @property
    def exponent_gap(self) -> int:
        return (127 - self.bias) << 23

    @property
    def least_step(self) -> float:
        return 2.0 ** (1 - self.bias - self.fraction_bits)


_FORMATS = {
    "float8_e4m3fn": _Format(3, 7, 0x7E, nan=0x7F),
    "float8_e4m3fnuz": _Format(3, 8, 0x7F, nan=0x80),
    "float8_e5m2": _Format(2, 15, 0x7B, nan=0x7E, infinity=0x7C),
    "float8_e5m2fnuz": _Format(2, 16, 0x7F, nan=0x80),
    "float6_e2m3fn": _Format(3, 1, 0x1F),
    "float6_e3m2fn": _Format(2, 3, 0x1F),
    "float4_e2m1fn": _Format(1, 1, 0x7),
}


def spelled_out(value: Expr, dtype: str) -> Expr:
    """A cast between a tiny type and its `dtypes.working_type`, in either direction."""
    if dtype in dtypes.TINY_INTEGERS:
        return reinterpret(_low_bits(value, dtypes.TINY[dtype]), dtype)
    if dtype in dtypes.TINY_FLOATS:
        bits = reinterpret(value, "uint32")
        code = _power_code(bits) if dtype == POWERS else _float_code(bits, dtype)
        return reinterpret(cast(code, "uint8"), dtype)
    width = dtypes.TINY[value.dtype]
    code = _low_bits(value, width)
    if value.dtype in dtypes.TINY_INTEGERS:
        sign = 2 ** (width - 1)
        return cast(bitwise("bit_xor", code, sign) - sign, dtype) if dtype == "int8" else code
    code = cast(code, "uint32")
    bits = _power_bits(code) if value.dtype == POWERS else _float_bits(code, value.dtype)
    return reinterpret(bits, dtype)


def converted(value: Expr, *, dtype: str, saturate: bool, rounding: str = "up") -> Expr:
    """ONNX's Cast to a tiny type. Only `POWERS` have a choice of `rounding`."""
    if dtype in dtypes.TINY_INTEGERS:
        is_float = dtypes.is_float(dtypes.working_type(value.dtype))
        return cast(_whole(value, dtype) if is_float else value, dtype)
    single = float32_for_rounding(value)
    if dtype == POWERS:
        return cast(_power(single, saturate, rounding), dtype)
    least, greatest = dtypes.finite_range(dtype)
    return cast(minimum(maximum(single, least), greatest) if saturate else single, dtype)


def _whole(value: Expr, dtype: str) -> Expr:
    """Ties go away from zero, as in ONNX Runtime. What does not fit is 0, as in ONNX's tests."""
    value = cast(value, dtypes.working_type(value.dtype))
    size = real_function("floor", absolute(value))
    size = select(absolute(value) - size >= 0.5, size + 1, size)
    whole, (least, greatest) = select(value < 0, -size, size), dtypes.value_range(dtype)
    return select((whole >= least) & (whole <= greatest), whole, 0)


def _power(value: Expr, saturate: bool, rounding: str) -> Expr:
    """On the bits, since a GPU may take the least power for zero."""
    bits = reinterpret(value, "uint32")
    inside = minimum(maximum(select(bits >= SIGN, 0, bits), _LEAST_POWER), _GREATEST_POWER)
    # The least power has one bit of fraction fewer than the others.
    raised = select(inside < 2**23, 2 * inside - 2**23, inside) + ROUNDINGS[rounding]
    power = _power_bits(raised // 2**23)
    is_kept = bitwise("bit_and", bits, SIGN - 1) <= INFINITY if saturate else equal(inside, bits)
    return reinterpret(select(is_kept, power, _NAN), "float32")


def _low_bits(byte: Expr, count: int) -> Expr:
    return bitwise("bit_and", reinterpret(byte, "uint8"), 2**count - 1)


def _power_bits(code: Expr) -> Expr:
    return select(equal(code, 255), _NAN, maximum(code * 2**23, _LEAST_POWER))


def _power_code(bits: Expr) -> Expr:
    """The nearest. What is not positive, or too great, is NaN."""
    code = select(bits < 3 << 21, 0, (bits + ROUNDINGS["nearest"]) // 2**23)
    return select(equal(bits, 0) | (bits >= INFINITY), 255, code)


def _float_bits(code: Expr, dtype: str) -> Expr:
    form, sign = _FORMATS[dtype], 2 ** (dtypes.TINY[dtype] - 1)
    size = bitwise("bit_and", code, sign - 1)
    subnormal = reinterpret(cast(cast(size, "int32"), "float32") * form.least_step, "uint32")
    normal = size * 2**form.dropped_bits + form.exponent_gap
    bits = select(size < 2**form.fraction_bits, subnormal, normal)
    if form.nan is not None:
        bits = select(equal(code, sign) if form.nan == sign else size > form.greatest, _NAN, bits)
    if form.infinity is not None:
        bits = select(equal(size, form.infinity), INFINITY, bits)
    return bits + code // sign * SIGN


def _float_code(bits: Expr, dtype: str) -> Expr:
    """The nearest, and ties to even. What is too great is infinity, NaN or else the greatest."""
    form, sign = _FORMATS[dtype], 2 ** (dtypes.TINY[dtype] - 1)
    size = bitwise("bit_and", bits, SIGN - 1)
    # Adding this makes the hardware round to whole steps, and leaves their count in the low bits.
    rounder = constant(2**23 * form.least_step, "float32")
    steps = reinterpret(reinterpret(size, "float32") + rounder, "uint32")
    subnormal = steps - reinterpret(rounder, "uint32")
    normal = without_low_bits(size - form.exponent_gap, form.dropped_bits)
    code = select(size < form.exponent_gap + 2**23, subnormal, normal)
    code = minimum(code, form.infinity or form.nan or form.greatest)
    code = select(size > INFINITY, form.nan or 0, code)
    signed = bitwise("bit_or", code, bits // SIGN * sign)
    return select(equal(code, 0), 0, signed) if form.nan == sign else signed
