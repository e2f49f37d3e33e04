"""Recognises attention, so that its scores never have to exist all at once."""

import math
from functools import partial
from itertools import pairwise

from tilewright import dtypes
from tilewright.graph.ir import Node, apply
from tilewright.graph.moves import Moves
from tilewright.graph.rewrite import Rewriter
from tilewright.loops.expr import Shape
from tilewright.operators import elementwise, movement, reductions
from tilewright.operators.attention import Adjustment, attention, last_two_swapped
from tilewright.operators.operator import Kind

_MOST_STEPS = 8
# A few scales within these bounds can be multiplied together with no fear of overflow.
_LEAST_SCALE, _MOST_SCALE = 2.0**-16, 1.0


def recognise_attention(node: Node, rewriter: Rewriter) -> Node | None:
    """softmax(f(Q @ K)) @ V, where f is elementwise and nothing else reads what lies between.

    The batch axes may be split and merged on the way, as they are around a mask for all heads.
    """
    if node.operator is not reductions.matmul or not dtypes.is_float(node.dtype):
        return None
    weights, values = node.inputs
    # Batch axes that only the values have would compute the same weights again and again.
    if not rewriter.is_private(weights) or weights.shape[:-1] != node.shape[:-1]:
        return None
    guarded = weights.inputs[0] if _regroups_batch(weights) else weights
    unguarded = _without_nan_guard(guarded, rewriter)
    if not (operands := _softmax_operands(unguarded, rewriter)) or not rewriter.is_private(guarded):
        return None
    logits, *sinks = operands
    if (path := _path_to_product(logits, rewriter, _MOST_STEPS)) is None:
        return None
    rebatched = partial(_rebatched, node.shape[:-2], rewriter)
    (queries, query_scale), (keys, key_scale) = (_unscaled(x, rewriter) for x in path[0].inputs)
    scale = query_scale * key_scale
    extras: list[Node] = []
    steps: list[Adjustment] = []
    for before, step in pairwise(path):
        others = {x: rebatched(x, step) for x in step.inputs if x is not before}
        if step.operator is movement.reshape or (
            step.operator is elementwise.add and any(map(_is_zero, others))
        ):
            continue
        is_first = Moves.behind(before, _regroups_batch).source is path[0]
        if is_first and (factor := _scale_of(step)):
            scale *= factor
            continue
        extras += [source for source in others.values() if source not in extras]
        numbers = tuple(None if x is before else extras.index(others[x]) for x in step.inputs)
        steps.append(Adjustment(step.operator, numbers, tuple(step.attributes.items())))
    extras += [rebatched(sink, logits) for sink in sinks]
    return rewriter.apply(
        attention,
        rebatched(queries, path[0]),
        rebatched(_flipped(keys, rewriter), path[0]),
        values,
        *(_flipped(extra, rewriter) for extra in extras),
        scale=scale,
        steps=tuple(steps),
        zeroes_nan=unguarded is not guarded,
        order=tuple(range(node.rank)),
        # Tuning records are found by their attributes, so the usual case does not name this one.
        **({"has_sink": True} if sinks else {}),
    )


def recognise_transposed_attention(node: Node, rewriter: Rewriter) -> Node | None:
    """V @ transpose(weights), as networks write it whose features come before their positions."""
    if node.operator is not reductions.matmul or node.inputs[1].operator is not movement.transpose:
        return None
    values, flipped = node.inputs
    is_flip = flipped.attributes["order"] == last_two_swapped(flipped.rank)
    if not is_flip or not rewriter.is_private(flipped):
        return None
    rows = apply(movement.transpose, values, order=last_two_swapped(values.rank))
    result = recognise_attention(apply(reductions.matmul, *flipped.inputs, rows), rewriter)
    return result and _flipped(result, rewriter)


def transpose_inside_attention(node: Node, rewriter: Rewriter) -> Node | None:
    """The kernel can write its heads side by side at no cost."""
    if node.operator is not movement.transpose or node.inputs[0].operator is not attention:
        return None
    (inner,), order = node.inputs, node.attributes["order"]
    if order[-1] != node.rank - 1 or not rewriter.is_private(inner):
        return None
    merged = tuple(inner.attributes["order"][axis] for axis in order)
    return rewriter.apply(attention, *inner.inputs, **{**inner.attributes, "order": merged})


def read_halves_in_attention(node: Node, rewriter: Rewriter) -> Node | None:
    """The kernel widens a float16 cache as it reads it, so no wide copy is needed."""
    if node.operator is not attention or node.inputs[0].dtype != "float32":
        return None

    def narrow(cache: Node) -> Node:
        source = (moves := Moves.behind(cache)).source
        is_widened = source.operator is elementwise.cast and source.inputs[0].dtype == "float16"
        return moves.repeat_on(source.inputs[0], rewriter) if is_widened else cache

    queries, keys, values, *extras = node.inputs
    inputs = queries, narrow(keys), narrow(values), *extras
    return None if inputs == node.inputs else rewriter.apply(attention, *inputs, **node.attributes)


def _without_nan_guard(node: Node, rewriter: Rewriter) -> Node:
    """x, if the node is where(is_nan(x), 0, x) and nothing else reads x."""
    if node.operator is elementwise.where:
        test, zero, x = node.inputs
        is_guard = test.operator is elementwise.is_nan and test.inputs[0] is x and zero.scalar == 0
        if is_guard and x.shape == node.shape and len(rewriter.users(x)) == 2:
            return x if rewriter.is_private(test) else node
    return node


def _softmax_operands(node: Node, rewriter: Rewriter) -> tuple[Node, ...]:
    """x, if the node is softmax(x), and also the sink if it is softmax([x, sink])[..., :-1]."""
    if node.operator is reductions.softmax:
        return node.inputs
    if node.operator is not movement.slice_ or node.inputs[0].operator is not reductions.softmax:
        return ()
    (softmax,), attributes = node.inputs, node.attributes
    (joined,) = softmax.inputs
    if joined.operator is not movement.concatenate or joined.attributes["axis"] != node.rank - 1:
        return ()
    logits, *others = joined.inputs
    is_prefix = set(attributes["starts"]) == {0} and set(attributes["steps"]) == {1}
    fits = is_prefix and logits.shape == node.shape and [x.shape[-1] for x in others] == [1]
    return joined.inputs if fits and all(map(rewriter.is_private, (softmax, joined))) else ()


def _path_to_product(node: Node, rewriter: Rewriter, most_steps: int) -> list[Node] | None:
    """A matrix product, and the elementwise steps and reshapes that lead from it to the node."""
    if not rewriter.is_private(node):
        return None
    if node.operator is reductions.matmul:
        return [node]
    if _regroups_batch(node):
        path = _path_to_product(node.inputs[0], rewriter, most_steps)
        return path and [*path, node]
    if node.operator.kind is not Kind.ELEMENTWISE or not most_steps:
        return None
    for source in node.inputs:
        if (source.shape, source.dtype) == (node.shape, node.dtype):
            if path := _path_to_product(source, rewriter, most_steps - 1):
                return [*path, node]
    return None


def _regroups_batch(node: Node) -> bool:
    is_reshape = node.operator is movement.reshape and node.rank >= 2
    return is_reshape and node.shape[-2:] == node.inputs[0].shape[-2:]


def _rebatched(batch: Shape, rewriter: Rewriter, operand: Node, step: Node) -> Node:
    """An operand of a step whose own batch axes are those of `batch`, split or merged."""
    if step.shape[:-2] == batch:
        return operand
    matrix = (1, 1, *operand.shape)[-2:]
    if set(operand.shape[:-2]) <= {1}:
        return rewriter.apply(movement.reshape, operand, shape=(*[1] * len(batch), *matrix))
    repeated = rewriter.apply(movement.broadcast, operand, shape=(*step.shape[:-2], *matrix))
    return rewriter.apply(movement.reshape, repeated, shape=(*batch, *matrix))


def _unscaled(node: Node, rewriter: Rewriter) -> tuple[Node, float]:
    """x and c, if the node is x * c, perhaps rearranged."""
    moves = Moves.behind(node)
    if (scale := _scale_of(moves.source)) is None:
        return node, 1.0
    return moves.repeat_on(moves.source.inputs[0], rewriter), scale


def _scale_of(node: Node) -> float | None:
    """c, if the node is x * c and c can be applied anywhere in the product."""
    if node.operator not in (elementwise.multiply, elementwise.divide):
        return None
    x, number = node.inputs[0], node.inputs[1].scalar or math.nan
    scale = number if node.operator is elementwise.multiply else 1 / number
    return scale if x.shape == node.shape and _LEAST_SCALE <= scale <= _MOST_SCALE else None


def _flipped(node: Node, rewriter: Rewriter) -> Node:
    if node.rank < 2:
        node = rewriter.apply(movement.reshape, node, shape=(1, node.size))
    return rewriter.apply(movement.transpose, node, order=last_two_swapped(node.rank))


def _is_zero(node: Node) -> bool:
    return node.data is not None and not node.data.any()
