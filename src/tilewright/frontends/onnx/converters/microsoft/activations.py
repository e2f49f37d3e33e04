"""Activations, and the biases that ONNX Runtime's optimiser has joined with them."""

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.converters.activations import swish
from tilewright.frontends.onnx.converters.indexing import take
from tilewright.frontends.onnx.converters.microsoft.domain import (
    biased,
    converts_microsoft,
    refuse_for_gpus,
)
from tilewright.graph.ir import Node
from tilewright.loops import index
from tilewright.operators.elementwise import add, gelu, gelu_tanh, multiply


def halves(build: Builder, x: Node) -> tuple[Node, Node]:
    """Of the last axis."""
    if not x.rank:
        raise Error("it cannot split a scalar")
    build.require(index.equal(x.shape[-1] % 2, 0), "a last axis of even size")
    half = index.plain(x.shape[-1] // 2)
    return take(build, x, x.rank - 1, 0, half), take(build, x, x.rank - 1, half, half)


@converts_microsoft("Gelu")
def _gelu(build: Builder, x: Node) -> Node:
    return build(gelu, x)


@converts_microsoft("BiasGelu")
def _bias_gelu(build: Builder, x: Node, bias: Node) -> Node:
    return build(gelu, build(add, x, bias))


@converts_microsoft("FastGelu")
def _fast_gelu(build: Builder, x: Node, bias: Node | None = None) -> Node:
    return build(gelu_tanh, biased(build, x, bias))


@converts_microsoft("QuickGelu")
def _quick_gelu(build: Builder, x: Node, *, alpha: float = 1.702) -> Node:
    return swish(build, x, alpha)


@converts_microsoft("BiasSplitGelu")
def _bias_split_gelu(build: Builder, x: Node, bias: Node) -> Node:
    values, gates = halves(build, build(add, x, bias))
    return build(multiply, values, build(gelu, gates))


@converts_microsoft("BiasAdd")
def _bias_add(build: Builder, x: Node, bias: Node, skip: Node) -> Node:
    return build(add, build(add, x, bias), skip)


@converts_microsoft("ScaledSiLU")
def _scaled_swish(
    build: Builder, x: Node, scale: Node | None = None, *, alpha: float = 1.0
) -> Node:
    return swish(build, build(multiply, x, build.reshape(scale, ()) if scale else alpha))


@converts_microsoft("GatedAdd")
def _gated_add(
    build: Builder, x: Node, gated: Node, gate: Node, gate_weight: Node | None = None
) -> Node:
    refuse_for_gpus(gate_weight=gate_weight is not None)
    return build(add, x, build(multiply, gated, gate))
