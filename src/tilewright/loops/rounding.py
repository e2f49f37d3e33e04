"""Rounding float32 to integers, and to the codes of quantised tensors, as plain arithmetic."""

from tilewright import dtypes
from tilewright.loops.arithmetic import cast, constant, reinterpret, select
from tilewright.loops.expr import Expr

# Adding this rounds a float to an integer, and leaves that integer in the low bits.
ROUNDER = 1.5 * 2**23


def nearest_integer(x: Expr) -> Expr:
    """For float32 below 2 ** 22 in magnitude, where this is far cheaper than a saturating cast."""
    return reinterpret(x + ROUNDER, "int32") - reinterpret(constant(ROUNDER, "float32"), "int32")


def clamped_steps(steps: Expr, zero: Expr) -> Expr:
    """To the steps that have a code. NaN gives the least, as it does in ONNX Runtime."""
    limits = (constant(limit, steps.dtype) for limit in dtypes.value_range(zero.dtype))
    least, greatest = (limit - cast(zero, steps.dtype) for limit in limits)
    steps = select(steps > least, steps, least)
    return select(steps < greatest, steps, greatest)


def nearest_code(steps: Expr, zero: Expr) -> Expr:
    """Of the zero point's type, which has 16 bits at most. It also spells out `nearest_byte`."""
    return cast(nearest_integer(clamped_steps(steps, zero)) + cast(zero, "int32"), zero.dtype)
