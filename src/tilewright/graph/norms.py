"""Layout rules for softmax and the norms, which would otherwise read across memory's order."""

from collections.abc import Set

from tilewright.graph.ir import Node
from tilewright.graph.moves import Moves
from tilewright.graph.rewrite import Rewriter
from tilewright.loops import index
from tilewright.operators import columns, reductions
from tilewright.operators.movement import channels_first, reshape, transpose

# Fewer columns than this leave most lanes of a vector idle.
_LEAST_COLUMNS = 4


def normalise_channels_last(
    leads_on: Set[Node | None], node: Node, rewriter: Rewriter
) -> Node | None:
    """layer_norm(groups(channels_first(x))) -> groups(channels_first(group_norm(x))).

    Instance and group norms arrive like this. `leads_on` holds the nodes that lead to a transpose.
    """
    if node.operator is not reductions.layer_norm or node.rank != 3:
        return None
    (rows,) = node.inputs
    images = rows.inputs[0] if rows.operator is reshape else rows
    if images.operator is not transpose or images.rank < 3 or images.shape[0] != node.shape[0]:
        return None
    (x,), groups, channels = images.inputs, node.shape[1], images.shape[1]
    if images.attributes["order"] != channels_first(x.rank) or _is_transposed(x):
        return None
    if not (isinstance(channels, int) and isinstance(groups, int) and groups and channels):
        return None
    if channels % groups or leads_on.isdisjoint(rewriter.users(node)):
        return None
    flat = rewriter.apply(reshape, x, shape=(x.shape[0], index.product(x.shape[1:-1]), channels))
    normal = rewriter.apply(columns.group_norm, flat, width=channels // groups, **node.attributes)
    moved = rewriter.apply(transpose, normal, order=channels_first(3))
    return rewriter.apply(reshape, moved, shape=node.shape)


def restore_pixels(node: Node, rewriter: Rewriter) -> Node | None:
    """reshape(channels_first(group_norm(x))) -> channels_first(reshape(group_norm(x)))."""
    if node.operator is not reshape or (moved := node.inputs[0]).operator is not transpose:
        return None
    (normal,) = moved.inputs
    if normal.operator is not columns.group_norm or moved.attributes["order"] != channels_first(3):
        return None
    if node.shape[:2] != moved.shape[:2]:
        return None
    batch, channels, *sizes = node.shape
    pixels = rewriter.apply(reshape, normal, shape=(batch, *sizes, channels))
    return rewriter.apply(transpose, pixels, order=channels_first(node.rank))


def normalise_in_place(node: Node, rewriter: Rewriter) -> Node | None:
    """transpose(norm(transpose(x))) -> down_columns(x), if the last axis of x stays last."""
    if node.operator is not transpose or (norm := node.inputs[0]).operator not in reductions.NORMS:
        return None
    (rows,) = norm.inputs
    if rows.operator is not transpose or not rewriter.is_private(norm):
        return None
    (x,), axis = rows.inputs, rows.attributes["order"][-1]
    order = tuple(rows.attributes["order"][place] for place in node.attributes["order"])
    shape = index.product(x.shape[:axis]), x.shape[axis], index.product(x.shape[axis + 1 :])
    if order[-1] != x.rank - 1 or index.of(shape[-1]).high < _LEAST_COLUMNS or _is_transposed(x):
        return None
    flat = rewriter.apply(reshape, x, shape=shape)
    normal = rewriter.apply(columns.down_columns, flat, norm=norm.operator, **norm.attributes)
    return rewriter.apply(transpose, rewriter.apply(reshape, normal, shape=x.shape), order=order)


def _is_transposed(node: Node) -> bool:
    """Whether its last axis may not be the last in memory."""
    return any(step.operator is transpose for step in Moves.behind(node).steps)
