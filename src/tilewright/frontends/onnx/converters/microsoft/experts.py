"""Mixtures of experts. A token meets only the weights of the experts that it chooses."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.converters.activations import clip, swish
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.converters.indexing import take
from tilewright.frontends.onnx.converters.microsoft.activations import halves
from tilewright.frontends.onnx.converters.microsoft.coded import unpacked
from tilewright.frontends.onnx.converters.microsoft.domain import (
    biased,
    converts_microsoft,
    refuse_for_gpus,
)
from tilewright.frontends.onnx.converters.reductions import total
from tilewright.frontends.onnx.converters.sorting import top
from tilewright.graph.ir import Node, constant
from tilewright.loops import index
from tilewright.loops.expr import Shape
from tilewright.operators import elementwise, movement, reductions
from tilewright.operators.elementwise import add, divide, less, minimum, multiply, relu, where
from tilewright.operators.experts import grouped_coded_matmul, grouped_matmul

# From rows, and the experts that each one chooses, to a result for each row and choice.
Layer = Callable[[Node, Node], Node]

_INTERLEAVED, _HALVES = 1, 2
# A column with one scale is still cut into blocks, since zero points cancel more in a longer one.
_WHOLE_COLUMN_BLOCK = 128


@dataclass(frozen=True)
class _Activation:
    name: str
    alpha: float
    beta: float
    fusion: int
    limit: float | None

    def __call__(self, build: Builder, x: Node, linear: Node | None) -> Node:
        """`linear` is the third layer's result."""
        if self.name != "swiglu":
            y = self._plain(build, x)
            return y if linear is None else build(multiply, y, linear)
        gate, linear = self._split(build, x) if linear is None else (x, linear)
        if self.limit is not None:
            gate = build(minimum, gate, self.limit)
            linear = clip(build, linear, -self.limit, self.limit)
        return build(multiply, swish(build, gate, self.alpha), build(add, linear, self.beta))

    def _plain(self, build: Builder, x: Node) -> Node:
        match self.name:
            case "identity":
                return x
            case "relu":
                return build(relu, x)
            case "gelu":
                return build(elementwise.gelu_tanh, x)
            case "silu":
                return swish(build, x)
        raise Error(f"its activation {self.name!r} is not relu, gelu, silu, swiglu or identity")

    def _split(self, build: Builder, x: Node) -> tuple[Node, Node]:
        if self.fusion == _HALVES:
            return halves(build, x)
        if self.fusion != _INTERLEAVED:
            raise Error("its SwiGLU needs a third layer, or a swiglu_fusion of 1 or 2")
        half = index.plain(x.shape[-1] // 2)
        build.require_equal(x.shape[-1], 2 * half)
        return take(build, x, 2, 0, half, step=2), take(build, x, 2, 1, half, step=2)


@converts_microsoft("MoE")
def _mixture(
    build: Builder,
    x: Node,
    logits: Node,
    first: Node,
    first_bias: Node | None,
    second: Node,
    second_bias: Node | None = None,
    third: Node | None = None,
    third_bias: Node | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    k: int = 1,
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float | None = None,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,  # which ONNX Runtime heeds only on a GPU
) -> Node:
    refuse_for_gpus(swiglu_limit_after_activation=swiglu_limit_after_activation)

    def product(weights: Node, rows: Node, choices: Node) -> Node:
        matrices = _stack(build, weights, logits, build.fixed(rows.shape[1], "rows' length"))
        return build(grouped_matmul, rows, build.transpose(matrices, (0, 2, 1)), choices)

    choices = _choices(build, logits, k)
    if normalize_routing_weights:
        shares = build(reductions.softmax, _picked(build, logits, choices))
    else:
        shares = _picked(build, build(reductions.softmax, logits), choices)
    pairs = (first, first_bias), (second, second_bias), (third, third_bias)
    layers = [_with_bias(build, partial(product, w), bias) for w, bias in pairs if w]
    activation = _Activation(
        activation_type, activation_alpha, activation_beta, swiglu_fusion, swiglu_limit
    )
    return _mixed(build, x, choices, shares, activation, *layers)


@converts_microsoft("QMoE")
def _coded_mixture(
    build: Builder,
    x: Node,
    logits: Node,
    first: Node,
    first_scales: Node | None,
    first_bias: Node | None,
    second: Node,
    second_scales: Node | None = None,
    second_bias: Node | None = None,
    third: Node | None = None,
    third_scales: Node | None = None,
    third_bias: Node | None = None,
    first_zeros: Node | None = None,
    second_zeros: Node | None = None,
    third_zeros: Node | None = None,
    router_weights: Node | None = None,
    # These six serve only the types of weights that are refused.
    first_global_scale: Node | None = None,
    second_global_scale: Node | None = None,
    first_row_scale: Node | None = None,
    second_row_scale: Node | None = None,
    first_row_block_scales: Node | None = None,
    second_row_block_scales: Node | None = None,
    *,
    accuracy_level: int = 0,  # the least precision that it allows, and float32 is the most
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    k: int = 1,
    normalize_routing_weights: int = 0,
    quant_type: str = "int",
    swiglu_fusion: int = 0,
    swiglu_limit: float | None = None,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,  # which ONNX Runtime heeds only on a GPU
    weights_prepacked: int = -1,
) -> Node:
    refuse_for_gpus(
        swiglu_limit_after_activation=swiglu_limit_after_activation,
        quant_type=quant_type != "int",
        weights_prepacked=weights_prepacked > 0,
    )
    choices = _choices(build, logits, k)
    if router_weights is None:  # as in ONNX Runtime, whatever normalize_routing_weights says
        shares = build(reductions.softmax, _picked(build, logits, choices))
    else:
        shares = _picked(build, build.assume_shape(router_weights, logits.shape), choices)
        if normalize_routing_weights:
            shares = build(divide, shares, total(build, shares, (1,)))
        shares = build(where, build(less, 0, shares), shares, 0)
    parts = (
        (first, first_scales, first_zeros, first_bias, fc1_expert_weight_bits),
        (second, second_scales, second_zeros, second_bias, fc2_expert_weight_bits),
        (third, third_scales, third_zeros, third_bias, fc3_expert_weight_bits),
    )
    layers = []
    for packed, scales, zeros, bias, bits in parts:
        if packed is not None:
            coding = packed, scales, zeros, bits or expert_weight_bits, block_size
            layers.append(_with_bias(build, partial(_coded_product, build, logits, *coding), bias))
    activation = _Activation(
        activation_type, activation_alpha, activation_beta, swiglu_fusion, swiglu_limit
    )
    return _mixed(build, x, choices, shares, activation, *layers)


def _choices(build: Builder, logits: Node, k: int) -> Node:
    """Among equals, ONNX Runtime chooses the last expert, where TopK takes the first."""
    if logits.rank != 2 or k < 1:
        raise Error("its router_probs must be a matrix, and its k positive")
    count = build.fixed(logits.shape[1], "number of experts")
    _, places = top(build, take(build, logits, 1, count - 1, count, step=-1), k, 1, largest=True)
    return build(elementwise.subtract, count - 1, places)


def _picked(build: Builder, values: Node, choices: Node) -> Node:
    return build(movement.gather_elements, values, choices, axis=1)


def _stack(build: Builder, weights: Node, logits: Node, length: int) -> Node:
    """With rows of `length`. Older files declare the two sizes of a matrix the other way round."""
    count = build.fixed(logits.shape[1], "number of experts")
    size = build.fixed(weights.size, "weights' size")
    if weights.rank != 3 or weights.shape[0] != count or not size or size % (count * length or 1):
        raise Error(f"the weights {list(weights.shape)} do not suit its experts and their input")
    return build.reshape(weights, (count, size // (count * length or 1), length))


def _coded_product(
    build: Builder,
    logits: Node,
    packed: Node,
    scales: Node | None,
    zeros: Node | None,
    bits: int,
    block_size: int,
    rows: Node,
    choices: Node,
) -> Node:
    depth = build.fixed(rows.shape[1], "rows' length")
    if scales is None or bits not in (2, 4, 8) or depth * bits % 8:
        raise Error("its weights need scales, and rows of whole bytes with codes of 2, 4 or 8 bits")
    codes = unpacked(build, _stack(build, packed, logits, depth * bits // 8), bits, depth)
    count, columns, _ = codes.shape
    has_blocks = block_size > 0 and scales.rank == 3
    block = block_size if has_blocks else _WHOLE_COLUMN_BLOCK
    shape = (count, columns, -(-depth // block))
    stored = shape if has_blocks else shape[:2]
    if zeros is None:
        zeros = _repeated(build, build.scalar(2 ** (bits - 1), "float32"), stored)
    else:
        zeros = build.reshape(zeros, (*stored[:-1], index.ceil_divide(stored[-1] * bits, 8)))
        zeros = cast(build, unpacked(build, zeros, bits, stored[-1]), "float32")
    tables = (build.reshape(t, (*stored, 1)[:3]) for t in (zeros, scales))
    weights = codes, *(_repeated(build, table, shape) for table in tables)
    operands = (build.transpose(table, (0, 2, 1)) for table in weights)
    return build(grouped_coded_matmul, rows, *operands, choices, block=block, bits=max(bits, 4))


def _repeated(build: Builder, table: Node, shape: Shape) -> Node:
    """A constant stays one, which folding would not allow for so large a result."""
    if (data := build.folded(table)) is None:
        return build(movement.broadcast, table, shape=shape)
    return constant(np.broadcast_to(data, [build.fixed(size, "weights' size") for size in shape]))


def _with_bias(build: Builder, product: Layer, bias: Node | None) -> Layer:
    def layer(rows: Node, choices: Node) -> Node:
        y = product(rows, choices)
        table = bias and build.assume_shape(bias, (index.product(bias.shape[:1]), y.shape[2]))
        return biased(build, y, table and build(movement.gather, table, choices, axis=0))

    return layer


def _mixed(
    build: Builder,
    x: Node,
    choices: Node,
    shares: Node,
    activation: _Activation,
    first: Layer,
    second: Layer,
    third: Layer | None = None,
) -> Node:
    if x.rank not in (2, 3):
        raise Error("its input needs 2 or 3 axes")
    tokens, k, width = index.product(x.shape[:-1]), choices.shape[1], x.shape[-1]
    choices, shares = (build.assume_shape(table, (tokens, k)) for table in (choices, shares))
    rows, routes = build.reshape(x, (tokens, width)), index.product([tokens, k])
    inner = activation(build, first(rows, choices), third and third(rows, choices))
    y = second(build.reshape(inner, (routes, inner.shape[2])), build.reshape(choices, (routes, 1)))
    y = build.reshape(build.assume_shape(y, (routes, 1, width)), (tokens, k, width))
    y = total(build, build(multiply, y, build.reshape(shares, (tokens, k, 1))), (1,))
    return build.reshape(y, x.shape)
