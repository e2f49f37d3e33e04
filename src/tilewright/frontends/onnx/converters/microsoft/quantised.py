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


def _through(
    name: str,
    build: Builder,
    operands: tuple[Node, Node, Node | None, Node, Node | None],
    channels_last: int = 0,
    **attributes: Any,
) -> Node:
    """`operands` are the input with its scale and zero point, and then the output's two."""
    x, x_scale, x_zero, scale, zero = operands
    real = dequantised(build, _channels_first(build, x, channels_last), x_scale, x_zero)
    y = _like(build, x, standard(name, build, real, **attributes), scale, zero)
    return build.move_axis(y, 1, -1) if channels_last else y


def _channels_first(build: Builder, x: Node, channels_last: int) -> Node:
    if channels_last and x.rank < 3:
        raise Error("its input needs a spatial axis")
    return build.move_axis(x, -1, 1) if channels_last else x


@_converts("QuantizeLinear")
def _quantise(
    build: Builder, x: Node, scale: Node, zero: Node | None = None, *, axis: int = 1
) -> Node:
    return quantised(build, x, scale, zero, axis=axis)


@_converts("DequantizeLinear")
def _dequantise(
    build: Builder, x: Node, scale: Node, zero: Node | None = None, *, axis: int = 1
) -> Node:
    return dequantised(build, x, scale, zero, axis=axis)


for _name in ("Add", "Mul"):
    _converts(f"QLinear{_name}")(partial(_binary, _name))


@_converts("QLinearSigmoid")
def _sigmoid(
    build: Builder,
    x: Node,
    x_scale: Node,
    x_zero: Node | None,
    scale: Node,
    zero: Node | None = None,
) -> Node:
    return _through("Sigmoid", build, (x, x_scale, x_zero, scale, zero))


@_converts("QLinearLeakyRelu")
def _leaky_relu(
    build: Builder,
    x: Node,
    x_scale: Node,
    x_zero: Node | None,
    scale: Node,
    zero: Node | None = None,
    *,
    alpha: float = 0.01,
) -> Node:
    return _through("LeakyRelu", build, (x, x_scale, x_zero, scale, zero), alpha=alpha)


@_converts("QLinearSoftmax")
def _softmax(
    build: Builder,
    x: Node,
    x_scale: Node,
    x_zero: Node | None,
    scale: Node,
    zero: Node | None = None,
    *,
    opset: int,
    axis: int = -1,
) -> Node:
    return _through(
        "Softmax",
        build,
        (x, x_scale, x_zero, scale, zero),
        opset=13 if opset >= 13 else 11,
        axis=axis,
    )


@_converts("QLinearReduceMean")
def _mean(
    build: Builder,
    x: Node,
    x_scale: Node,
    x_zero: Node | None,
    scale: Node,
    zero: Node | None = None,
    *,
    axes: Sequence[int],
    keepdims: int,
) -> Node:
    return _through(
        "ReduceMean",
        build,
        (x, x_scale, x_zero, scale, zero),
        opset=11,
        axes=axes,
        keepdims=keepdims,
    )


@_converts("QLinearGlobalAveragePool")
def _global_average_pool(
    build: Builder,
    x: Node,
    x_scale: Node,
    x_zero: Node | None,
    scale: Node,
    zero: Node | None = None,
    *,
    channels_last: int = 0,
) -> Node:
    return _through("GlobalAveragePool", build, (x, x_scale, x_zero, scale, zero), channels_last)


@_converts("QLinearAveragePool")
def _average_pool(
    build: Builder,
    x: Node,
    x_scale: Node,
    x_zero: Node | None,
    scale: Node,
    zero: Node | None = None,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Integers = None,
    strides: Integers = None,
) -> Node:
    return _through(
        "AveragePool",
        build,
        (x, x_scale, x_zero, scale, zero),
        channels_last,
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )


@_converts("NhwcMaxPool")
def _max_pool(
    build: Builder,
    x: Node,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Node:
    y = standard(
        "MaxPool",
        build,
        _channels_first(build, x, channels_last=1),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        dilations=dilations,
        pads=pads,
        strides=strides,
    )
    return build.move_axis(y, 1, -1)


@_converts("QLinearConv")
def _convolution(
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
    channels_last: int = 0,
    dilations: Integers = None,
    group: int = 1,
    kernel_shape: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Node:
    operands = x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, bias
    y = standard(
        "QLinearConv",
        build,
        _channels_first(build, x, channels_last),
        *operands,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return build.move_axis(y, 1, -1) if channels_last else y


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
