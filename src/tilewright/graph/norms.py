"""Layout rules for softmax and the norms, which would otherwise read across memory's order."""

from collections.abc import Set

from tilewright.graph.ir import Node
from tilewright.graph.moves import is_transposed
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
    if images.attributes["order"] != channels_first(x.rank) or is_transposed(x):
        return None
    if not (isinstance(channels, int) and isinstance(groups, int) and groups and channels):
        return None
    if channels % groups or leads_on.isdisjoint(rewriter.users(node)):
        return None
    flat = rewriter.apply(reshape, x, shape=(x.shape[0], index.product(x.shape[1:-1]), channels))
    normal = rewriter.apply(columns.group_norm, flat, width=channels // groups, **node.attributes)
    moved = rewriter.apply(transpose, normal, order=channels_first(3))
    return rewriter.apply(reshape, moved, shape=node.shape)


def normalise_in_place(node: Node, rewriter: Rewriter) -> Node | None:
    """norm(transpose(x)) -> transpose(down_columns(x)), if the norm's axis is not last in x."""
    if node.operator not in reductions.NORMS or (rows := node.inputs[0]).operator is not transpose:
        return None
    (x,), order = rows.inputs, rows.attributes["order"]
    axis = order[-1]
    shape = index.product(x.shape[:axis]), x.shape[axis], index.product(x.shape[axis + 1 :])
    if axis == x.rank - 1 or index.of(shape[-1]).high < _LEAST_COLUMNS or is_transposed(x):
        return None
    flat = rewriter.apply(reshape, x, shape=shape)
    normal = rewriter.apply(columns.down_columns, flat, norm=node.operator, **node.attributes)
    return rewriter.apply(transpose, rewriter.apply(reshape, normal, shape=x.shape), order=order)
