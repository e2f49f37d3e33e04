"""Products of floats that are quantised in each run, by their own range, with weights in bytes."""

from collections.abc import Sequence

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.converters.control import row_at
from tilewright.frontends.onnx.converters.microsoft.domain import (
    biased,
    converts_microsoft,
    standard_results,
)
from tilewright.frontends.onnx.converters.quantisation import integer_matmul
from tilewright.frontends.onnx.converters.recurrent import Product, lstm
from tilewright.graph.ir import Node
from tilewright.operators.elementwise import multiply
from tilewright.operators.quantisation import dequantise


@converts_microsoft("MatMulIntegerToFloat")
def _matmul_to_floats(
    build: Builder,
    left: Node,
    right: Node,
    left_scale: Node,
    right_scale: Node,
    left_zero: Node | None = None,
    right_zero: Node | None = None,
    bias: Node | None = None,
) -> Node:
    sums = integer_matmul(build, left, right, left_zero, right_zero)
    factor = build(multiply, left_scale, right_scale)
    factor = build.reshape(factor, ()) if factor.size == 1 else factor
    return biased(build, build(dequantise, sums, factor), bias)


@converts_microsoft("DynamicQuantizeMatMul")
def _matmul(
    build: Builder,
    x: Node,
    weights: Node,
    scale: Node,
    zero: Node | None = None,
    bias: Node | None = None,
) -> Node:
    codes, own_scale, own_zero = standard_results("DynamicQuantizeLinear", build, x)
    return _matmul_to_floats(build, codes, weights, own_scale, scale, own_zero, zero, bias)


@converts_microsoft("DynamicQuantizeLSTM")
def _lstm(
    build: Builder,
    x: Node,
    weights: Node,
    recurrence: Node,
    bias: Node | None,
    lengths: Node | None,
    initial_hidden: Node | None,
    initial_memory: Node | None,
    peepholes: Node | None,
    weight_scales: Node,
    weight_zeros: Node,
    recurrence_scales: Node,
    recurrence_zeros: Node,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> list[Node]:
    """The input has one range for all steps, and the hidden state one for each."""
    if (weights.rank, recurrence.rank) != (3, 3):
        raise Error("its weights need 3 axes")

    def product(*tables: Node) -> Product:
        scales, zeros = (build.assume_shape(t, (weights.shape[0], *t.shape[1:])) for t in tables)
        return lambda rows, matrix, way: _matmul(
            build, rows, matrix, row_at(build, scales, way), row_at(build, zeros, way)
        )

    return lstm(
        build,
        x,
        build.transpose(weights, (0, 2, 1)),
        build.transpose(recurrence, (0, 2, 1)),
        bias,
        lengths,
        initial_hidden,
        initial_memory,
        peepholes,
        project=product(weight_scales, weight_zeros),
        feed_back=product(recurrence_scales, recurrence_zeros),
        activations=activations,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        clip=clip,
        direction=direction,
        hidden_size=hidden_size,
        input_forget=input_forget,
    )
