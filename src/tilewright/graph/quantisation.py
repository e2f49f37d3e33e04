"""Turns the float work between a model's dequantising and quantising into work on its codes."""

import numpy as np

from tilewright.graph.fold import fold_constant
from tilewright.graph.ir import Graph, Node, apply, constant
from tilewright.graph.moves import Moves, only_rearranges
from tilewright.graph.rewrite import Rewriter, rewrite
from tilewright.loops import index
from tilewright.operators.elementwise import add, divide, multiply, relu
from tilewright.operators.movement import reshape, transpose
from tilewright.operators.operator import Kind
from tilewright.operators.quantisation import (
    BYTES,
    centre,
    coded_matmul,
    dequantise,
    quantise,
    repeat_for_blocks,
    whole_steps,
)
from tilewright.operators.reductions import matmul
from tilewright.operators.windows import convolution, pool
from tilewright.tensors.evaluate import Array

# No sum of this many products of centred bytes overflows int32.
_MOST_DEPTH = 2**31 // 255**2
# Scales in this range neither overflow nor underflow with a byte, or with each other.
_LEAST_SCALE, _MOST_SCALE = 2.0**-60, 2.0**60
# A kernel subtracts the zero points once for each block, which cancels more in a longer one.
_WHOLE_COLUMN_BLOCK = 128
_MOST_SCALED_STEPS = 4


def fold_all_but_codes(node: Node, _: Rewriter) -> Node | None:
    is_decoding = node.operator in (centre, dequantise, repeat_for_blocks)
    return None if is_decoding else fold_constant(node)


def multiply_codes(node: Node, rewriter: Rewriter) -> Node | None:
    """(a * s) @ (b * t) -> (a @ b) * (s * t), and likewise for a convolution."""
    if node.operator not in (matmul, convolution) or node.dtype != "float32":
        return None
    first, second = (_steps_and_scale(operand, rewriter) for operand in node.inputs)
    if first is None or second is None:
        return None
    (left, left_scale), (right, right_scale) = first, second
    if node.operator is matmul:
        depth, spans = left.shape[-1], (*left_scale.shape[-1:], *right_scale.shape[-2:-1])
    else:
        depth, spans = index.product(right.shape[1:]), (left_scale.size, *right_scale.shape[1:])
    if index.of(depth).high > _MOST_DEPTH or any(span != 1 for span in spans):
        return None
    if node.operator is convolution:
        right_scale = rewriter.apply(reshape, right_scale, shape=(right_scale.size,))
    sums = rewriter.apply(node.operator, left, right, **node.attributes, total="int32")
    return rewriter.apply(dequantise, sums, rewriter.apply(multiply, left_scale, right_scale))


def _steps_and_scale(node: Node, rewriter: Rewriter) -> tuple[Node, Node] | None:
    """Centred bytes, and their scale: a single one, or with all of their axes."""
    moves = Moves.behind(node)
    if moves.source.operator is not dequantise or moves.source.inputs[0].dtype != "int16":
        return None
    steps, scale = moves.source.inputs
    if scale.size == 1:
        scale = rewriter.apply(reshape, scale, shape=())
    elif all(step.operator is transpose for step in moves.steps):
        shape = (1,) * (steps.rank - scale.rank) + scale.shape
        scale = moves.repeat_on(rewriter.apply(reshape, scale, shape=shape), rewriter)
    else:
        return None
    return moves.repeat_on(steps, rewriter), scale


def keep_weights_coded(node: Node, rewriter: Rewriter) -> Node | None:
    """x @ dequantise(constant codes), for an x that is not quantised."""
    if node.operator is not matmul or node.inputs[1].rank != 2:
        return None
    moves = Moves.behind(node.inputs[1], lambda step: step.operator is transpose)
    if moves.source.operator is not dequantise or moves.source.inputs[0].operator is not centre:
        return None
    steps, scale = moves.source.inputs
    codes, zero = steps.inputs
    if codes.data is None or codes.dtype not in BYTES or not codes.data.size:
        return None
    is_flipped = sum(step.attributes["order"] == (1, 0) for step in moves.steps) % 2
    found = [_by_block(values, is_flipped) for values in (zero, scale)]
    if found[0] is None or found[1] is None:
        return None
    (zeros, zeros_block), (scales, block) = found[0], found[1]
    if zeros_block not in (None, block := block or _WHOLE_COLUMN_BLOCK):
        return None
    data = codes.data.T if is_flipped else codes.data
    least, shape = data.min(), (-(-len(data) // block), data.shape[1])
    unsigned = (data - least).view(np.uint8)
    tables = (np.broadcast_to(table, shape) for table in (zeros - np.float32(least), scales))
    operands = (constant(array, codes.name) for array in (unsigned, *tables))
    bits = 4 if unsigned.max() < 16 else 8
    return rewriter.apply(coded_matmul, node.inputs[0], *operands, block=block, bits=bits)


def _by_block(values: Node, is_flipped: int) -> tuple[Array, int | None] | None:
    """A row for each block of the weights' rows, and its length if there are several."""
    block = None
    if values.operator is repeat_for_blocks and values.attributes["axis"] == is_flipped:
        values, block = values.inputs[0], values.attributes["block"]
    if values.data is None:
        return None
    table = np.atleast_2d(values.data).astype(np.float32)
    table = table.T if is_flipped else table
    return (table, block) if block or len(table) == 1 else None


def move_codes(node: Node, rewriter: Rewriter) -> Node | None:
    """quantise(f(dequantise(x))) -> f(x), where f only picks elements, and both use one scale."""
    if node.operator is not quantise or node.inputs[0].operator is not divide:
        return None
    (real, scale), zero = node.inputs[0].inputs, node.inputs[1]
    moves = Moves.behind(real, _only_picks)
    if moves.source.operator is not dequantise or moves.source.inputs[0].operator is not centre:
        return None
    steps, old_scale = moves.source.inputs
    codes, old_zero = steps.inputs
    is_same = (old_scale.scalar, old_zero.scalar) == (scale.scalar, zero.scalar)
    if not (is_same and _is_tame(scale) and zero.scalar is not None):
        return None
    return moves.repeat_on(codes, rewriter) if codes.dtype == node.dtype in BYTES else None


def _only_picks(node: Node) -> bool:
    # A window that holds only padding gives the least code either way.
    return only_rearranges(node) or (node.operator is pool and node.attributes["reducer"] == "max")


def _is_tame(scale: Node) -> bool:
    return scale.scalar is not None and _LEAST_SCALE <= scale.scalar <= _MOST_SCALE


def round_in_place(node: Node, rewriter: Rewriter) -> Node | None:
    """Bytes that are dequantised at once, and read nowhere else, need never be made.

    Fusion takes only the last operand's producer into this node's kernel, so the others stay bytes.
    """
    if node.operator.kind is not Kind.ELEMENTWISE:
        return None
    for number, operand in reversed(list(enumerate(node.inputs))):
        if rounded := _without_bytes(operand, rewriter):
            inputs = (*node.inputs[:number], rounded, *node.inputs[number + 1 :])
            return apply(node.operator, *inputs, name=node.name, **node.attributes)
    return None


def _without_bytes(node: Node, rewriter: Rewriter) -> Node | None:
    if node.operator is not dequantise or node.inputs[0].operator is not centre:
        return None
    centred, scale = node.inputs
    codes, zero = centred.inputs
    if codes.operator is not quantise or codes.dtype not in BYTES or zero.scalar is None:
        return None
    steps, own_zero = codes.inputs
    is_private = all(map(rewriter.is_private, (node, centred, codes)))
    if not is_private or steps.dtype != "float32" or own_zero.scalar != zero.scalar:
        return None
    return rewriter.apply(dequantise, rewriter.apply(whole_steps, steps, own_zero), scale)


def merge_scales(node: Node, rewriter: Rewriter) -> Node | None:
    """quantise((a * s + b) / t) -> quantise(a * (s / t) + b / t), which spares a division."""
    if node.operator is not quantise or node.inputs[0].operator is not divide:
        return None
    real, scale = node.inputs[0].inputs
    steps = _divided(real, scale, rewriter, _MOST_SCALED_STEPS) if _is_tame(scale) else None
    return steps and rewriter.apply(quantise, steps, node.inputs[1])


def _divided(node: Node, scale: Node, rewriter: Rewriter, most_steps: int) -> Node | None:
    if node.is_constant:
        return rewriter.apply(divide, node, scale)
    if node.operator is dequantise and node.inputs[1].is_constant:
        steps, own = node.inputs
        return rewriter.apply(dequantise, steps, rewriter.apply(divide, own, scale))
    if node.operator not in (add, relu) or not most_steps or not rewriter.is_private(node):
        return None
    terms = [t for x in node.inputs if (t := _divided(x, scale, rewriter, most_steps - 1))]
    return rewriter.apply(node.operator, *terms) if len(terms) == len(node.inputs) else None


def compute_on_codes(graph: Graph) -> Graph:
    if not any(node.operator is dequantise for node in graph.nodes):
        return graph
    return rewrite(graph, fold_all_but_codes, multiply_codes, keep_weights_coded, move_codes)


def shorten_requantising(graph: Graph) -> Graph:
    if not any(node.operator is quantise for node in graph.nodes):
        return graph
    return rewrite(rewrite(graph, fold_constant, merge_scales), round_in_place)
