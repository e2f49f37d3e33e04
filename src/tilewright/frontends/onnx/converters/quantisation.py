"""Quantisation. Products are summed in int32, so they are exact."""

import math
from collections.abc import Sequence

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.frontends.builder import Builder, normal_axis
from tilewright.frontends.onnx.converters.elementwise import cast, converted, widened
from tilewright.frontends.onnx.converters.products import matmul
from tilewright.frontends.onnx.converters.reductions import reduce
from tilewright.frontends.onnx.converters.windows import convolve
from tilewright.frontends.onnx.registry import converts
from tilewright.frontends.onnx.tensors import dtype_name
from tilewright.graph.ir import Node, apply
from tilewright.loops import index
from tilewright.operators.elementwise import (
    add,
    divide,
    equal,
    maximum,
    minimum,
    multiply,
    negate,
    subtract,
    where,
)
from tilewright.operators.gguf import BLOCK_FORMATS, decode_blocks
from tilewright.operators.operator import replace_at
from tilewright.operators.quantisation import BYTES, centre, dequantise, quantise, repeat_for_blocks

Integers = Sequence[int] | None


def _spread(build: Builder, values: Node, x: Node, axis: int, block_size: int = 0) -> Node:
    """Scales or zero points for all of `x`, for an axis or for blocks, shaped to broadcast."""
    if block_size < 0:
        raise Error(f"its block_size, {block_size}, is negative")
    if values.size == 1 and (values.rank <= 1 or not block_size):
        return build.reshape(values, ())
    axis = normal_axis(axis, x.rank)
    size = x.shape[axis]
    if not block_size:
        values = build.assume_shape(values, (size,))
        return build.reshape(values, (size, *[1] * (x.rank - 1 - axis)))
    blocks = replace_at(x.shape, axis, index.ceil_divide(size, block_size))
    values = build.assume_shape(values, blocks)
    return build(repeat_for_blocks, values, axis=axis, block=block_size, size=size)


def _rounded_to(build: Builder, x: Node, dtype: str) -> Node:
    """With the precision of `dtype`, in a type that has arithmetic."""
    return cast(build, cast(build, x, dtype), "float64" if dtype == "float64" else "float32")


def _saturated(build: Builder, steps: Node, zero: Node | None, dtype: str) -> Node:
    if not dtypes.is_integer(dtypes.working_type(dtype)):
        raise Error(f"it cannot quantise to {dtype}")
    codes = build(quantise, steps, zero or build.scalar(0, dtypes.working_type(dtype)))
    if dtype in dtypes.TINY_INTEGERS:
        least, greatest = dtypes.value_range(dtype)
        codes = build(minimum, build(maximum, codes, least), greatest)
    return cast(build, codes, dtype)


def _centred(build: Builder, x: Node, zero: Node | None) -> Node:
    if not dtypes.is_integer(x.dtype):
        raise Error(f"quantised data must be integers, not {x.dtype}")
    if zero and zero.dtype != x.dtype:
        raise Error(f"its zero point is {zero.dtype}, but its data is {x.dtype}")
    return build(centre, x, zero or build.scalar(0, x.dtype))


def _centred_bytes(build: Builder, x: Node, zero: Node | None) -> Node:
    if x.dtype not in BYTES:
        raise Error(f"its factors must be int8 or uint8, not {x.dtype}")
    return _centred(build, x, zero)


@converts("QuantizeLinear", keeps_types=True)
def quantised(
    build: Builder,
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Node:
    dtype = dtype_name(output_dtype) if output_dtype else zero.dtype if zero else "uint8"
    if zero and zero.dtype != dtype:
        raise Error(f"its zero point is {zero.dtype}, but its output_dtype is {dtype}")
    scale = widened(build, scale) if scale.dtype in dtypes.TINY else scale
    working = dtype_name(precision) if precision else scale.dtype
    working = "float64" if dtypes.is_integer(working) else working
    scale = _spread(build, _rounded_to(build, scale, working), x, axis, block_size)
    steps = _rounded_to(build, build(divide, _rounded_to(build, x, working), scale), working)
    zero = zero and _spread(build, widened(build, zero), x, axis, block_size)
    if dtype not in dtypes.TINY_FLOATS:
        return _saturated(build, steps, zero, dtype)
    if zero:  # adding 0 would turn -0 into 0, which subtracting it does not
        steps = build(subtract, steps, build(subtract, 0, cast(build, zero, steps.dtype)))
    return converted(build, steps, dtype, saturate)


@converts("DequantizeLinear", keeps_types=True)
def dequantised(
    build: Builder,
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    dtype = dtype_name(output_dtype) if output_dtype else scale.dtype
    if dtype in dtypes.TINY:
        raise Error(f"its result cannot be {dtype}. Give it another type with output_dtype")
    # Before they are spread, so that constants fold to the bytes that the passes look for.
    codes, zero = widened(build, x), zero and widened(build, zero)
    zero = zero and _spread(build, zero, x, axis, block_size)
    if x.dtype in dtypes.TINY_FLOATS:
        steps = build(subtract, codes, zero) if zero else codes
    else:
        steps = _centred(build, codes, zero)
    factor = _spread(build, cast(build, scale, "float32"), x, axis, block_size)
    # Not through the builder, which would fold small weights to floats before a pass saw them.
    result = apply(dequantise, *build.broadcastable([steps, factor]), name=build.name)
    return cast(build, result, dtype)


@converts("DynamicQuantizeLinear")
def _quantise_dynamically(build: Builder, x: Node) -> list[Node]:
    def extreme(reducer: str) -> Node:
        # Row by row first, which the threads can share.
        rows = reduce(reducer, build, x, (x.rank - 1,)) if x.rank > 1 else x
        return build.reshape(reduce(reducer, build, rows, tuple(range(x.rank))), ())

    least, greatest = build(minimum, extreme("min"), 0), build(maximum, extreme("max"), 0)
    extent = build(subtract, greatest, least)
    scale = build(where, build(equal, extent, 0), 1, build(divide, extent, 255))
    zero = _saturated(build, build(divide, build(negate, least), scale), None, "uint8")
    return [quantised(build, x, scale, zero), scale, zero]


def _per_row(build: Builder, values: Node) -> Node:
    """Scales or zero points of a left matrix. Those of a right one broadcast as they are."""
    values = _single(build, values)
    return build.reshape(values, (values.size, 1)) if values.rank == 1 else values


def _single(build: Builder, values: Node) -> Node:
    return build.reshape(values, ()) if values.size == 1 else values


@converts("MatMulInteger")
def integer_matmul(
    build: Builder,
    left: Node,
    right: Node,
    left_zero: Node | None = None,
    right_zero: Node | None = None,
) -> Node:
    left = _centred_bytes(build, left, left_zero and _per_row(build, left_zero))
    right = _centred_bytes(build, right, right_zero and _single(build, right_zero))
    return matmul(build, left, right, total="int32")


def requantised(build: Builder, sums: Node, factor: Node, scale: Node, zero: Node) -> Node:
    steps = build(multiply, cast(build, sums, factor.dtype), build(divide, factor, scale))
    return _saturated(build, steps, zero, zero.dtype)


@converts("QLinearMatMul")
def _quantised_matmul(
    build: Builder,
    left: Node,
    left_scale: Node,
    left_zero: Node,
    right: Node,
    right_scale: Node,
    right_zero: Node,
    scale: Node,
    zero: Node,
) -> Node:
    sums = integer_matmul(build, left, right, left_zero, right_zero)
    factor = build(multiply, _per_row(build, left_scale), _single(build, right_scale))
    if min(left.rank, right.rank) == 1 and factor.rank > (1 if right.rank > 1 else 0):
        raise Error("with a vector for an operand, its scales can vary only by column")
    return requantised(build, sums, factor, _per_row(build, scale), _per_row(build, zero))


@converts("ConvInteger")
def _integer_convolution(
    build: Builder,
    x: Node,
    weight: Node,
    x_zero: Node | None = None,
    weight_zero: Node | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = None,
    group: int = 1,
    kernel_shape: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Node:
    # Centred first, so that the padding stands for the zero point.
    x = _centred_bytes(build, x, x_zero and build.reshape(x_zero, ()))
    weight = _centred_bytes(build, weight, weight_zero and _spread(build, weight_zero, weight, 0))
    geometry = auto_pad, dilations, group, kernel_shape, pads, strides
    return convolve(build, x, weight, None, *geometry, total="int32")


@converts("QLinearConv")
def _quantised_convolution(
    build: Builder,
    x: Node,
    x_scale: Node,
    x_zero: Node,
    weight: Node,
    weight_scale: Node,
    weight_zero: Node,
    scale: Node,
    zero: Node,
    bias: Node | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = None,
    group: int = 1,
    kernel_shape: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Node:
    sums = _integer_convolution(
        build,
        x,
        weight,
        x_zero,
        weight_zero,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    if bias is not None:
        sums = build(add, sums, _spread(build, bias, sums, 1))
    factor = build(multiply, build.reshape(x_scale, ()), _spread(build, weight_scale, sums, 1))
    return requantised(build, sums, factor, build.reshape(scale, ()), build.reshape(zero, ()))


@converts("DequantizePacked")
def _dequantise_packed(
    build: Builder, x: Node, *, format: str, shape: Sequence[int], output_dtype: int = 1
) -> Node:
    if (layout := BLOCK_FORMATS.get(format)) is None:
        raise Error(f"the format {format!r} is not among {', '.join(BLOCK_FORMATS)}")
    if x.dtype != "uint8":
        raise Error(f"it needs bytes, not {x.dtype}")
    if not shape or min(shape) < 0 or shape[-1] % layout.element_count:
        raise Error(f"the shape {list(shape)} is not whole blocks of {layout.element_count}")
    count = math.prod(shape) // layout.element_count
    x = build.assume_shape(x, (count * layout.byte_count,))
    values = build(decode_blocks, build.reshape(x, (count, layout.byte_count)), format=format)
    return cast(build, build.reshape(values, shape), dtype_name(output_dtype))
