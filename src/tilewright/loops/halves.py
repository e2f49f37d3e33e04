"""Conversions between float32 and the 16-bit floats, as integer arithmetic that any target has."""

from tilewright.loops.arithmetic import bitwise, cast, reinterpret, select
from tilewright.loops.expr import Expr

INFINITY = 0x7F800000
SIGN = 0x80000000
_EXPONENT_GAP = (127 - 15) << 23  # between the biases of float32 and float16
_DROPPED_BITS = 13


def widened(half: Expr) -> Expr:
    bits = cast(reinterpret(half, "uint16"), "uint32") * 2**16
    if half.dtype == "bfloat16":
        return reinterpret(bits, "float32")
    size = bitwise("bit_and", bits, SIGN - 1) // 2**3
    subnormal = reinterpret(size + (_EXPONENT_GAP + 2**23), "float32") - 2.0**-14
    normal = select(size >= 31 << 23, size + 2 * _EXPONENT_GAP, size + _EXPONENT_GAP)
    size = select(size < 2**23, reinterpret(subnormal, "uint32"), normal)
    return reinterpret(size + bitwise("bit_and", bits, SIGN), "float32")


def narrowed(value: Expr, dtype: str) -> Expr:
    """Rounds to the nearest, and ties to even."""
    bits = reinterpret(value, "uint32")
    size = bitwise("bit_and", bits, SIGN - 1)
    if dtype == "bfloat16":
        result = select(size > INFINITY, 0x7FC0, without_low_bits(size, 16))
    else:
        # Adding 0.5 makes the hardware round at the place where subnormals end.
        subnormal = reinterpret(reinterpret(size, "float32") + 0.5, "uint32") - (126 << 23)
        normal = without_low_bits(size - _EXPONENT_GAP, _DROPPED_BITS)
        finite = select(size < _EXPONENT_GAP + 2**23, subnormal, normal)
        beyond = select(size > INFINITY, cast(0x7E00, "uint32"), 0x7C00)
        result = select(size >= (127 + 16) << 23, beyond, finite)
    return reinterpret(cast(result + bitwise("bit_and", bits, SIGN) // 2**16, "uint16"), dtype)


def without_low_bits(bits: Expr, count: int) -> Expr:
    return (bits + (2 ** (count - 1) - 1) + bits // 2**count % 2) // 2**count
