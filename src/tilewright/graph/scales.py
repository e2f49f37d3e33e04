"""Moves per-channel scales, such as those of batch normalisation, into weights.

Backwards:  (conv(x, w) + b) * s + t   ->  conv(x, w * s) + (b * s + t)
Forwards:   conv(relu(x * s + t), w)   ->  conv(relu(x + t / s), w * s),  if s > 0

The second serves pre-activation networks, where the normalisation follows a residual sum.
"""

import numpy as np

from tilewright import dtypes
from tilewright.graph.fold import fold_constant
from tilewright.graph.ir import Graph, Node, constant
from tilewright.graph.rewrite import Rewriter, rewrite
from tilewright.graph.simplify import SIMPLIFICATIONS
from tilewright.operators.elementwise import add, multiply, relu
from tilewright.operators.operator import Operator
from tilewright.operators.reductions import matmul
from tilewright.operators.windows import convolution
from tilewright.tensors.evaluate import Array


def _channel_constant(node: Node, operator: Operator) -> Array | None:
    """c, if the node is `operator(x, c)` with one finite value of c for each channel of x."""
    if node.operator is not operator or not dtypes.is_float(node.dtype) or not node.shape:
        return None
    x, values = node.inputs[0], node.inputs[1].data
    if values is None or x.shape != node.shape or any(size != 1 for size in values.shape[:-1]):
        return None
    channels = node.shape[-1]
    if not isinstance(channels, int) or not np.isfinite(values).all():
        return None
    return np.broadcast_to(values.reshape(-1), channels)


def _has_own_weights(node: Node, rewriter: Rewriter) -> bool:
    is_product = node.operator in (convolution, matmul)
    return is_product and node.inputs[1].is_constant and rewriter.is_private(node)


def _scaled(weight: Node, scale: Array, rewriter: Rewriter) -> Node | None:
    assert weight.data is not None
    if not rewriter.makes_room(weight.data.nbytes, [weight]):
        return None
    with np.errstate(all="ignore"):
        scaled = weight.data * scale
    return constant(scaled, weight.name) if np.isfinite(scaled).all() else None


def scale_into_producer(node: Node, rewriter: Rewriter) -> Node | None:
    """conv(x, w) * s -> conv(x, w * s), and likewise for matmul."""
    scale = _channel_constant(node, multiply)
    if scale is None or not _has_own_weights(product := node.inputs[0], rewriter):
        return None
    data, weight = product.inputs
    if product.operator is convolution:
        scale = scale.reshape(-1, *[1] * (weight.rank - 1))
    scaled = _scaled(weight, scale, rewriter)
    return scaled and rewriter.apply(product.operator, data, scaled, **product.attributes)


def move_before_bias(node: Node, rewriter: Rewriter) -> Node | None:
    """(p + b) * s -> p * s + b * s, and (p + b) + t -> p + (b + t), where p has weights."""
    if node.operator not in (add, multiply) or _channel_constant(node, node.operator) is None:
        return None
    biased, operand = node.inputs
    if _channel_constant(biased, add) is None or not rewriter.is_private(biased):
        return None
    product, bias = biased.inputs
    if not _has_own_weights(product, rewriter):
        return None
    if node.operator is multiply:
        product = rewriter.apply(multiply, product, operand)
    return rewriter.apply(add, product, rewriter.apply(node.operator, bias, operand))


def scale_past_relu(node: Node, rewriter: Rewriter) -> Node | None:
    """relu(x * s + t) -> relu(x + t / s) * s, if s > 0 and only convolutions read the result."""
    readers = rewriter.users(node)
    if node.operator is not relu or not readers:
        return None
    if not all(r and r.operator is convolution and r.inputs[1].is_constant for r in readers):
        return None
    shifted = node.inputs[0]
    if (shift := _channel_constant(shifted, add)) is None:
        return None
    scaled = shifted.inputs[0]
    if (scale := _channel_constant(scaled, multiply)) is None:
        return None
    with np.errstate(all="ignore"):
        offset = shift / scale
    if not ((scale > 0).all() and np.isfinite(offset).all()):
        return None
    activated = rewriter.apply(relu, rewriter.apply(add, scaled.inputs[0], constant(offset)))
    return rewriter.apply(multiply, activated, scaled.inputs[1])


def scale_into_consumer(node: Node, rewriter: Rewriter) -> Node | None:
    """conv(x * s, w) -> conv(x, w * s). Zero padding is the same on either side of a scale."""
    if node.operator is not convolution or not node.inputs[1].is_constant:
        return None
    data, weight = node.inputs
    if (scale := _channel_constant(data, multiply)) is None:
        return None
    groups = node.attributes["groups"]
    assert weight.data is not None
    per_filter = np.repeat(scale.reshape(groups, -1), len(weight.data) // groups, axis=0)
    per_filter = per_filter.reshape(*per_filter.shape, *[1] * (weight.rank - 2))
    scaled = _scaled(weight, per_filter, rewriter)
    return scaled and rewriter.apply(convolution, data.inputs[0], scaled, **node.attributes)


def fold_scales(graph: Graph) -> Graph:
    rules = (scale_into_producer, move_before_bias, scale_past_relu, scale_into_consumer)
    return rewrite(graph, fold_constant, *SIMPLIFICATIONS, *rules)
