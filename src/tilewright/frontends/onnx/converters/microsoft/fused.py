"""Products that ONNX Runtime's optimiser has joined with the work around them."""

from collections.abc import Sequence

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.converters.activations import named_activation
from tilewright.frontends.onnx.converters.microsoft.domain import (
    Integers,
    biased,
    converts_microsoft,
    standard,
)
from tilewright.frontends.onnx.converters.products import matmul
from tilewright.frontends.onnx.converters.windows import convolve
from tilewright.graph.ir import Node
from tilewright.operators.elementwise import multiply


@converts_microsoft("FusedConv")
def _convolution(
    build: Builder,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    residual: Node | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Integers = None,
    group: int = 1,
    kernel_shape: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Node:
    geometry = auto_pad, dilations, group, kernel_shape, pads, strides
    y = biased(build, convolve(build, x, weight, bias, *geometry), residual)
    return named_activation(build, activation, *activation_params)(y) if activation else y


@converts_microsoft("NhwcConv")
def _channels_last_convolution(
    build: Builder,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = None,
    group: int = 1,
    kernel_shape: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Node:
    """The weights have their channels last too."""
    if min(x.rank, weight.rank) < 3:
        raise Error("its input and its weights need a spatial axis")
    x, weight = (build.move_axis(operand, -1, 1) for operand in (x, weight))
    geometry = auto_pad, dilations, group, kernel_shape, pads, strides
    return build.move_axis(convolve(build, x, weight, bias, *geometry), 1, -1)


@converts_microsoft("FusedGemm")
def _gemm(
    build: Builder,
    left: Node,
    right: Node,
    bias: Node | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    y = standard(
        "Gemm", build, left, right, bias, alpha=alpha, beta=beta, transA=transA, transB=transB
    )
    second = activation_gamma if activation == "Selu" else activation_beta
    return named_activation(build, activation, activation_alpha, second)(y) if activation else y


@converts_microsoft("FusedMatMul", "TransposeMatMul")
def _matmul(
    build: Builder,
    left: Node,
    right: Node,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Node:
    def arranged(x: Node, has_rows_first: int, is_flipped: int) -> Node:
        if x.rank < 2:
            return x
        *batch, row = (*range(1, x.rank - 1), 0) if has_rows_first else range(x.rank - 1)
        column = x.rank - 1
        return build.transpose(x, (*batch, column, row) if is_flipped else (*batch, row, column))

    y = matmul(build, arranged(left, transBatchA, transA), arranged(right, transBatchB, transB))
    return y if alpha == 1 else build(multiply, y, alpha)
