"""Layout choice.

Convolutions and pools work with their channels last, so a front end wraps each in transposes.
This pass moves transposes downstream, where they meet and cancel:

    conv -> transpose -> relu -> transpose -> conv   becomes   conv -> relu -> conv
"""

from collections.abc import Callable, Set
from functools import partial

from tilewright.graph.fold import fold_constant
from tilewright.graph.ir import Graph, Node, apply
from tilewright.graph.norms import normalise_channels_last, normalise_in_place, restore_pixels
from tilewright.graph.rewrite import Rewriter, rewrite
from tilewright.graph.simplify import SIMPLIFICATIONS
from tilewright.operators.movement import (
    channels_first,
    concatenate,
    inverse_order,
    reshape,
    transpose,
)
from tilewright.operators.operator import Attributes, Kind


def _suits_any_layout(node: Node) -> bool:
    operator = node.operator
    has_axes = operator.axis_attributes or operator.per_axis_attributes
    return operator.kind is Kind.ELEMENTWISE or bool(has_axes)


def sink_transpose(may_cancel: Set[Node | None], node: Node, rewriter: Rewriter) -> Node | None:
    """f(transpose(x), y) -> transpose(f(x, y transposed back))."""
    operator = node.operator
    is_elementwise = operator.kind is Kind.ELEMENTWISE
    if not _suits_any_layout(node):
        return None
    # A transposed operand that is broadcast is too small to be worth following.
    large = [n for n in node.inputs if n.shape == node.shape or not is_elementwise]
    leader = next((source for source in large if source.operator is transpose), None)
    if leader is None:
        return None
    order = leader.attributes["order"]
    orders = {source.attributes["order"] for source in large if source.operator is transpose}
    if len(orders) > 1:
        return None
    # New transposes on other operands pay only if the moved one can cancel further on.
    if any(n.operator is not transpose and not n.is_constant for n in large):
        if may_cancel.isdisjoint(rewriter.users(node)):
            return None
    inputs = [_untransposed(source, order, rewriter) for source in node.inputs]
    # The rules are not tried on it again, or it would follow the transposes just put on its inputs.
    moved = apply(operator, *inputs, name=node.name, **_untransposed_attributes(node, order))
    return rewriter.apply(transpose, moved, order=order)


def join_flattened_images(node: Node, rewriter: Rewriter) -> Node | None:
    """Images whose pixels are flattened and joined, as in a detector, keep their channels last."""
    if node.operator is not concatenate or not all(map(_is_flattened_image, node.inputs)):
        return None

    def flattened_first(part: Node) -> Node:
        (batch, channels, pixels), (image,) = part.shape, part.inputs[0].inputs
        flat = rewriter.apply(reshape, image, shape=(batch, pixels, channels))
        return rewriter.apply(transpose, flat, order=(0, 2, 1))

    return rewriter.apply(concatenate, *map(flattened_first, node.inputs), **node.attributes)


def _is_flattened_image(node: Node) -> bool:
    if node.operator is not reshape or (image := node.inputs[0]).operator is not transpose:
        return False
    return (
        image.attributes["order"] == channels_first(image.rank)
        and node.shape[:-1] == image.shape[:2]
    )


def _untransposed(node: Node, order: tuple[int, ...], rewriter: Rewriter) -> Node:
    if node.size == 1:
        return node
    full_rank = rewriter.apply(reshape, node, shape=(1,) * (len(order) - node.rank) + node.shape)
    return rewriter.apply(transpose, full_rank, order=inverse_order(order))


def _untransposed_attributes(node: Node, order: tuple[int, ...]) -> Attributes:
    attributes = dict(node.attributes)
    for key in node.operator.axis_attributes:
        value = attributes[key]
        attributes[key] = order[value] if isinstance(value, int) else tuple(order[a] for a in value)
    for key in node.operator.per_axis_attributes:
        attributes[key] = tuple(attributes[key][place] for place in inverse_order(order))
    return attributes


def _leading_to_transposes(graph: Graph, through: Callable[[Node], bool]) -> set[Node | None]:
    """Transposes, and the nodes that lead on to one."""
    found: set[Node | None] = set()
    for node in reversed(graph.nodes):
        leads_on = through(node) and not found.isdisjoint(graph.users[node])
        if leads_on or node.operator is transpose:
            found.add(node)
    return found


def choose_layouts(graph: Graph) -> Graph:
    may_cancel = _leading_to_transposes(graph, _suits_any_layout)
    leads_on = _leading_to_transposes(
        graph, lambda n: n.operator is reshape or _suits_any_layout(n)
    )
    return rewrite(
        graph,
        fold_constant,
        *SIMPLIFICATIONS,
        partial(sink_transpose, may_cancel),
        join_flattened_images,
        partial(normalise_channels_last, leads_on),
        restore_pixels,
        normalise_in_place,
    )
