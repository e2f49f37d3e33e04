"""Between real numbers and the integer codes that stand for them: real = (code - zero) * scale."""

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.loops import arithmetic, index
from tilewright.loops.arithmetic import bitwise, cast
from tilewright.loops.expr import Call, Expr, Size
from tilewright.loops.rounding import ROUNDER, clamped_steps, nearest_code
from tilewright.operators.elementwise import lift
from tilewright.operators.operator import Kind, broadcast_load, operator, replace_at
from tilewright.operators.reductions import matmul
from tilewright.tensors.tensor import Tensor, compute

BYTES = ("int8", "uint8")


def _centre(codes: Expr, zero: Expr) -> Expr:
    """In the narrowest type that holds any difference."""
    dtype = f"int{min(64, 16 * dtypes.byte_width(codes.dtype))}"
    return cast(codes, dtype) - cast(zero, dtype)


def _dequantise(steps: Expr, scale: Expr) -> Expr:
    return cast(steps, scale.dtype) * scale


def _quantise(steps: Expr, zero: Expr) -> Expr:
    """Rounding comes before the zero point, whose parity would otherwise decide the ties."""
    if steps.dtype == "float32" and zero.dtype in BYTES:
        return Call("nearest_byte", (steps, zero), zero.dtype)
    if steps.dtype == "float32" and dtypes.byte_width(zero.dtype) == 2:
        return nearest_code(steps, zero)
    whole = arithmetic.real_function("round", steps)
    return cast(whole + cast(zero, steps.dtype), zero.dtype)


def _whole_steps(steps: Expr, zero: Expr) -> Expr:
    """What quantising to bytes and centring leave of float32, without leaving that type."""
    return clamped_steps(steps, zero) + ROUNDER - ROUNDER


def _flip_sign(codes: Expr) -> Expr:
    """int8 + 128 as uint8, or uint8 - 128 as int8."""
    flipped = bitwise("bit_xor", cast(codes, "uint8"), 128)
    return cast(flipped, "int8") if codes.dtype == "uint8" else flipped


centre = lift("centre", _centre, same_type_from=2)
dequantise = lift("dequantise", _dequantise, same_type_from=2)
quantise = lift("quantise", _quantise, same_type_from=2)
whole_steps = lift("whole_steps", _whole_steps, same_type_from=2)
flip_sign = lift("flip_sign", _flip_sign)


@operator(Kind.MOVEMENT, axes=("axis",))
def repeat_for_blocks(x: Tensor, *, axis: int, block: int, size: Size) -> Tensor:
    """Each element `block` times along the axis. The last block may be short."""
    shape = replace_at(x.shape, axis, size)
    return compute(shape, lambda *i: x[replace_at(i, axis, i[axis] // block)], "repeated")


@operator(Kind.SELECTION)
def unpack_codes(packed: Tensor, *, bits: int) -> Tensor:
    """Each byte as a last axis of its codes, from the lowest bits on."""

    def code(*i: Expr) -> Expr:
        shifted = bitwise("shift_right", packed[i[:-1]], cast(i[-1] * bits, "uint8"))
        return bitwise("bit_and", shifted, 2**bits - 1)

    return compute((*packed.shape, 8 // bits), code, "codes")


def decoded_weights(codes: Tensor, zeros: Tensor, scales: Tensor, block: int) -> Tensor:
    def element(k: Expr, n: Expr) -> Expr:
        zero = broadcast_load(zeros, (k // block, n))
        return (cast(codes[k, n], "float32") - zero) * scales[k // block, n]

    return compute(codes.shape, element, "decoded")


@operator(Kind.ANCHOR)
def coded_matmul(
    left: Tensor,
    codes: Tensor,
    zeros: Tensor,
    scales: Tensor,
    *,
    block: int,
    bits: int,
    may_round: bool = False,
) -> Tensor:
    """A product with weights that stay as uint8 codes, each below 2 ** `bits`.

    A column of weights has a zero point and a scale for each `block` of rows, unless one zero point
    serves all. With `may_round`, a kernel may round each block of the left factor to 8 bits.
    """
    blocks = (index.ceil_divide(codes.shape[0], block), codes.shape[1])
    if scales.shape != blocks or zeros.shape not in (blocks, ()):
        raise Error(f"its scales and zero points must have the shape {list(blocks)}")
    return matmul.formula(left, decoded_weights(codes, zeros, scales, block))
