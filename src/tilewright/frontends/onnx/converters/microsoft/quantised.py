"""The operators of ONNX Runtime's own domain that its quantisers write."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.converters.microsoft.domain import (
    Integers,
    converts_microsoft,
    standard,
)
from tilewright.frontends.onnx.converters.quantisation import (
    dequantised,
    integer_matmul,
    quantised,
    requantised,
)
from tilewright.graph.ir import Node
from tilewright.operators.elementwise import add, multiply
from tilewright.operators.quantisation import dequantise

_converts = partial(converts_microsoft, keeps_types=True)


def _like(build: Builder, x: Node, real: Node, scale: Node, zero: Node | None = None) -> Node:
    """Quantised to the type of `x`."""
    return quantised(build, real, scale, zero or build.scalar(0, x.dtype))


def _binary(
    name: str,
    build: Builder,
    left: Node,
    left_scale: Node,
    left_zero: Node | None,
    right: Node,
    right_scale: Node,
    right_zero: Node | None,
    scale: Node,
    zero: Node | None = None,
) -> Node:
    first = dequantised(build, left, left_scale, left_zero)
    real = standard(name, build, first, dequantised(build, right, right_scale, right_zero))
    return _like(build, left, real, scale, zero)


def _through(name: str, build: Builder, operands: Sequence[Node], **attributes: Any) -> Node:
    """`operands` are the input with its scale and zero point, and then the output's two."""
    if len(operands) not in (4, 5):
        raise Error(f"it needs 4 or 5 inputs, not {len(operands)}")
    x, x_scale, x_zero, scale, *zero = operands
    real = standard(name, build, dequantised(build, x, x_scale, x_zero), **attributes)
    return _like(build, x, real, scale, *zero)


for _name in ("Add", "Mul"):
    _converts(f"QLinear{_name}")(partial(_binary, _name))


@_converts("QLinearSigmoid")
def _sigmoid(build: Builder, *operands: Node) -> Node:
    return _through("Sigmoid", build, operands)


@_converts("QLinearLeakyRelu")
def _leaky_relu(build: Builder, *operands: Node, alpha: float = 0.01) -> Node:
    return _through("LeakyRelu", build, operands, alpha=alpha)


@_converts("QLinearSoftmax")
def _softmax(build: Builder, *operands: Node, opset: int, axis: int = -1) -> Node:
    return _through("Softmax", build, operands, opset=13 if opset >= 13 else 11, axis=axis)


@_converts("QLinearGlobalAveragePool")
def _global_average_pool(build: Builder, *operands: Node, channels_last: int = 0) -> Node:
    _refuse_channels_last(channels_last)
    return _through("GlobalAveragePool", build, operands)


@_converts("QLinearAveragePool")
def _average_pool(
    build: Builder,
    *operands: Node,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Integers = None,
    strides: Integers = None,
) -> Node:
    _refuse_channels_last(channels_last)
    return _through(
        "AveragePool",
        build,
        operands,
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )


def _refuse_channels_last(channels_last: int) -> None:
    if channels_last:
        raise Error("ONNX Runtime has optimised it for one CPU. Use the model from before that")


@_converts("QLinearConcat")
def _concatenate(build: Builder, scale: Node, zero: Node, *parts: Node, axis: int) -> Node:
    if not parts or len(parts) % 3:
        raise Error("each of its tensors needs a scale and a zero point")
    reals = (dequantised(build, *parts[start : start + 3]) for start in range(0, len(parts), 3))
    return quantised(build, standard("Concat", build, *reals, axis=axis), scale, zero)


@_converts("QLinearWhere")
def _where(build: Builder, condition: Node, *operands: Node) -> Node:
    if len(operands) != 8:
        raise Error(f"it needs 9 inputs, not {len(operands) + 1}")
    sides = dequantised(build, *operands[:3]), dequantised(build, *operands[3:6])
    return quantised(build, standard("Where", build, condition, *sides), *operands[6:])


@_converts("QGemm")
def _gemm(
    build: Builder,
    left: Node,
    left_scale: Node,
    left_zero: Node | None,
    right: Node,
    right_scale: Node,
    right_zero: Node | None,
    bias: Node | None = None,
    scale: Node | None = None,
    zero: Node | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    if (left.rank, right.rank) != (2, 2):
        raise Error("it needs two matrices")
    left, right = (
        build.transpose(x, (1, 0)) if flip else x for x, flip in ((left, transA), (right, transB))
    )
    sums = integer_matmul(build, left, right, left_zero, right_zero)
    sums = sums if bias is None else build(add, sums, bias)
    factor = build(multiply, build(multiply, left_scale, alpha), right_scale)
    if scale is None:
        return build(dequantise, sums, factor)
    return requantised(build, sums, factor, scale, zero or build.scalar(0, left.dtype))
