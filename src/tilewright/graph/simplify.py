"""Rewrites that remove work and leave every value as it was."""

from dataclasses import replace

from tilewright.graph.ir import Graph, Node, constant
from tilewright.graph.rewrite import Rewriter, rewrite
from tilewright.loops import index
from tilewright.operators import elementwise, movement, windows
from tilewright.operators.operator import Kind


def drop_no_op(node: Node, _: Rewriter) -> Node | None:
    """A reshape, cast, slice or pad that changes nothing, and x * 1."""
    if not node.inputs or (node.shape, node.dtype) != (node.inputs[0].shape, node.inputs[0].dtype):
        return None
    attributes = node.attributes
    match node.operator:
        case movement.reshape | movement.assume_shape | movement.broadcast | elementwise.cast:
            is_no_op = True
        case movement.transpose:
            is_no_op = attributes["order"] == tuple(range(node.rank))
        case movement.slice_:
            is_no_op = all(step == 1 for step in attributes["steps"])
        case movement.pad | movement.extend:
            is_no_op = all(pair == (0, 0) for pair in attributes["padding"])
        case movement.concatenate:
            is_no_op = len(node.inputs) == 1
        case elementwise.multiply | elementwise.divide:
            is_no_op = node.inputs[1].scalar == 1
        case _:
            is_no_op = False
    return node.inputs[0] if is_no_op else None


def merge_transposes(node: Node, rewriter: Rewriter) -> Node | None:
    if node.operator is not movement.transpose or node.inputs[0].operator is not movement.transpose:
        return None
    (inner,) = node.inputs
    order = tuple(inner.attributes["order"][axis] for axis in node.attributes["order"])
    return rewriter.apply(movement.transpose, *inner.inputs, order=order)


def merge_reshapes(node: Node, rewriter: Rewriter) -> Node | None:
    if node.operator is not movement.reshape or node.inputs[0].operator is not movement.reshape:
        return None
    return rewriter.apply(movement.reshape, *node.inputs[0].inputs, shape=node.shape)


def put_constant_last(node: Node, rewriter: Rewriter) -> Node | None:
    """c + x -> x + c, so that other rules need to know one form only."""
    if node.operator not in (elementwise.add, elementwise.multiply):
        return None
    left, right = node.inputs
    return (
        rewriter.apply(node.operator, right, left) if left.is_constant > right.is_constant else None
    )


def drop_implied_broadcast(node: Node, rewriter: Rewriter) -> Node | None:
    """f(broadcast(x), y) -> broadcast(f(x, y)), which does f no more often than it must."""
    if node.operator.kind is not Kind.ELEMENTWISE:
        return None
    inputs = [n.inputs[0] if n.operator is movement.broadcast else n for n in node.inputs]
    if tuple(inputs) == node.inputs:
        return None
    result = rewriter.apply(node.operator, *inputs, **node.attributes)
    return rewriter.apply(movement.broadcast, result, shape=node.shape)


def pad_inside_convolution(node: Node, rewriter: Rewriter) -> Node | None:
    """convolution(pad(x, 0)) -> a convolution with more padding. A pool's padding is not zeros."""
    if node.operator is not windows.convolution or node.inputs[0].operator is not movement.pad:
        return None
    padded, weight = node.inputs
    batch, *spatial, channels = padded.attributes["padding"]
    cuts = any(index.of(amount).low < 0 for pair in spatial for amount in pair)
    if padded.attributes["fill"] != 0 or cuts or (*batch, *channels) != (0, 0, 0, 0):
        return None
    window = node.attributes["window"]
    pairs = zip(window.padding, spatial, strict=True)
    window = replace(window, padding=tuple((a + c, b + d) for (a, b), (c, d) in pairs))
    return rewriter.apply(
        node.operator, *padded.inputs, weight, **{**node.attributes, "window": window}
    )


def drop_idle_taps(node: Node, rewriter: Rewriter) -> Node | None:
    """Cuts off the taps that meet only zero padding, as dilated filters have on small images."""
    if node.operator is not windows.convolution or node.attributes.get("fill", 0):
        return None
    (data, weight), window = node.inputs, node.attributes["window"]
    idle = [window.idle_taps(axis, size) for axis, size in enumerate(data.shape[1:-1])]
    kept = [range(first, n - last) for n, (first, last) in zip(window.shape, idle, strict=True)]
    if weight.data is None or not all(kept) or tuple(map(len, kept)) == window.shape:
        return None
    filters = weight.data[:, :, *(slice(taps.start, taps.stop) for taps in kept)].copy()
    sides = zip(window.padding, idle, window.dilations, strict=True)
    padding = tuple((a - first * step, b - last * step) for (a, b), (first, last), step in sides)
    window = replace(window, shape=filters.shape[2:], padding=padding)
    attributes = {**node.attributes, "window": window}
    return rewriter.apply(node.operator, data, constant(filters, weight.name), **attributes)


def transpose_as_reshape(node: Node, rewriter: Rewriter) -> Node | None:
    """A transpose that moves only axes of size 1 moves no data."""
    if node.operator is not movement.transpose:
        return None
    moved = [axis for axis in node.attributes["order"] if node.inputs[0].shape[axis] != 1]
    return (
        rewriter.apply(movement.reshape, *node.inputs, shape=node.shape)
        if moved == sorted(moved)
        else None
    )


SIMPLIFICATIONS = (
    drop_no_op,
    merge_transposes,
    merge_reshapes,
    put_constant_last,
    drop_implied_broadcast,
    pad_inside_convolution,
    drop_idle_taps,
)


def simplify(graph: Graph) -> Graph:
    return rewrite(graph, *SIMPLIFICATIONS)


def simplify_views(graph: Graph) -> Graph:
    return rewrite(graph, *SIMPLIFICATIONS, transpose_as_reshape)
