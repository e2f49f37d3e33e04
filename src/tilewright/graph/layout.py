"""Layout choice.

Convolutions and pools work with their channels last, so a front end wraps each in transposes.
This pass moves transposes downstream, where they meet and cancel:

    conv -> transpose -> relu -> transpose -> conv   becomes   conv -> relu -> conv

They pass reshapes too, such as those that turn an image into a sequence of tokens.
"""

from collections.abc import Set
from functools import partial

from tilewright.graph.fold import fold_constant
from tilewright.graph.ir import Graph, Node, apply
from tilewright.graph.moves import is_transposed
from tilewright.graph.norms import normalise_channels_last, normalise_in_place
from tilewright.graph.rewrite import Rewriter, rewrite
from tilewright.graph.simplify import SIMPLIFICATIONS, transpose_as_reshape
from tilewright.loops import index
from tilewright.loops.expr import Shape
from tilewright.operators.movement import inverse_order, reshape, transpose
from tilewright.operators.operator import Attributes, Kind
from tilewright.operators.reductions import NORMS
from tilewright.operators.resize import resample


def _suits_any_layout(node: Node) -> bool:
    operator = node.operator
    has_axes = operator.axis_attributes or operator.per_axis_attributes
    return operator.kind is Kind.ELEMENTWISE or bool(has_axes)


def _lets_transposes_by(node: Node) -> bool:
    return node.operator in (transpose, reshape, *NORMS) or _suits_any_layout(node)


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
    # More work for transposes pays only if the moved one can cancel further on.
    adds_transposes = any(n.operator is not transpose and not n.is_constant for n in large)
    if (adds_transposes or _adds_rows(node)) and may_cancel.isdisjoint(rewriter.users(node)):
        return None
    inputs = [_untransposed(source, order, rewriter) for source in node.inputs]
    # The rules are not tried on it again, or it would follow the transposes just put on its inputs.
    moved = apply(operator, *inputs, name=node.name, **_untransposed_attributes(node, order))
    return rewriter.apply(transpose, moved, order=order)


def _adds_rows(node: Node) -> bool:
    """Whether it enlarges an image by mixing whole rows, which is fast in this layout too."""
    if node.operator is not resample or (axis := node.attributes["axis"]) == node.rank - 1:
        return False
    return index.of(node.shape[axis] - node.inputs[0].shape[axis]).low > 0


def sink_past_reshape(node: Node, rewriter: Rewriter) -> Node | None:
    """reshape(transpose(x)) -> transpose(reshape(x)), where the channels of x stay last.

    Its other axes may have to change places first, but that moves whole rows.
    """
    if node.operator is not reshape or (moved := node.inputs[0]).operator is not transpose:
        return None
    (x,), order, readers = moved.inputs, moved.attributes["order"], rewriter.users(node)
    is_stuck = readers and not any(reader and _lets_transposes_by(reader) for reader in readers)
    if is_stuck or is_transposed(x):
        return None
    long = [axis for axis in order if x.shape[axis] != 1]
    runs = _matching_runs(tuple(x.shape[axis] for axis in long), node.shape)
    for old, new in runs[:-1]:
        channels = long[old.start : old.stop]
        # This run ends with the last axis in memory, or else has all the last ones.
        if channels[-1] == max(long) or set(channels) == set(sorted(long)[-len(channels) :]):
            others = [axis for axis in order if axis not in channels]
            rows = rewriter.apply(transpose, x, order=(*others, *channels))
            if rows.operator is transpose:
                rows = transpose_as_reshape(rows, rewriter) or rows
            layout = (*(axis for axis in range(node.rank) if axis not in new), *new)
            result = rewriter.apply(reshape, rows, shape=tuple(node.shape[a] for a in layout))
            return rewriter.apply(transpose, result, order=inverse_order(layout))
    return None


def _matching_runs(before: Shape, after: Shape) -> list[tuple[range, range]]:
    """The shortest runs of axes that a reshape turns into each other. None starts or ends with an
    axis of size 1, of which `before` has none."""
    runs, first, start = [], 0, 0
    for stop in range(1, len(after) + 1):
        if (count := index.product(after[start:stop])) == 1:
            start = stop
        ends = range(first + 1, len(before) + 1)
        if end := next((end for end in ends if index.product(before[first:end]) == count), None):
            runs.append((range(first, end), range(start, stop)))
            first, start = end, stop
    return runs if first == len(before) else []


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


def choose_layouts(graph: Graph) -> Graph:
    may_cancel: set[Node | None] = set()  # transposes, and the nodes that lead on to one
    for node in reversed(graph.nodes):
        leads_on = _lets_transposes_by(node) and not may_cancel.isdisjoint(graph.users[node])
        if leads_on or node.operator is transpose:
            may_cancel.add(node)
    return rewrite(
        graph,
        fold_constant,
        *SIMPLIFICATIONS,
        partial(sink_transpose, may_cancel),
        sink_past_reshape,
        partial(normalise_channels_last, may_cancel),
        normalise_in_place,
    )
