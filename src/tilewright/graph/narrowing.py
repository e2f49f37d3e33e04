"""Gives products the narrow factors that the machine's dot-product instructions take.

These passes come last, so that the others see the same graph on every machine.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from tilewright import dtypes
from tilewright.graph.fold import fold_constant, merge_common_subexpressions
from tilewright.graph.ir import Graph, Node, constant
from tilewright.graph.moves import Moves
from tilewright.graph.rewrite import Rewriter, rewrite
from tilewright.hardware.instructions import DotProduct
from tilewright.operators.attention import attention
from tilewright.operators.elementwise import add, cast, multiply, subtract
from tilewright.operators.movement import concatenate, gather
from tilewright.operators.quantisation import BYTES, centre, coded_matmul, flip_sign
from tilewright.operators.reductions import matmul
from tilewright.operators.windows import convolution, is_depthwise
from tilewright.tensors.evaluate import Array

# As a share of a matrix's rows. With more, the instruction for 16-bit factors is as fast.
_MOST_ADDED_ROWS = 0.2


def narrow_to_bytes(graph: Graph, products: Iterable[DotProduct]) -> Graph:
    if not any(node.attributes.get("total") == "int32" for node in graph.nodes):
        return graph
    instructions = [p for p in products if p.left in BYTES and not p.reach]
    if instructions:
        graph = rewrite(graph, fold_constant, partial(match_sign, instructions[0].left))
        graph = merge_common_subexpressions(graph)
    graph = rewrite(graph, fold_constant, partial(multiply_bytes, instructions))
    return merge_common_subexpressions(graph)


def match_sign(dtype: str, node: Node, rewriter: Rewriter) -> Node | None:
    """All readers of the codes change alike, so their producer can write the other type."""
    if node.operator is not centre or node.dtype != "int16" or node.inputs[0].dtype == dtype:
        return None
    return rewriter.apply(centre, *(rewriter.apply(flip_sign, x) for x in node.inputs))


def multiply_bytes(instructions: list[DotProduct], node: Node, rewriter: Rewriter) -> Node | None:
    """(x - z) @ w  ->  x @ (w - m) + (x @ 1) * m - z * (1 @ w)

    Each column of the constant w has its own m, which is 0 if w fits the instruction as it is.
    """
    if node.attributes.get("total") != "int32":
        return None
    moves, weights = Moves.behind(node.inputs[0]), node.inputs[1].data
    if moves.source.operator is not centre or weights is None or not weights.size:
        return None
    codes, zero = moves.source.inputs
    attributes = dict(node.attributes)
    is_padded = node.operator is convolution and attributes["window"].is_padded
    if zero.size != 1 or (is_padded and zero.scalar is None):
        return None
    if is_padded:
        attributes["fill"] = zero.scalar
    depth = (-2,) if node.operator is matmul else tuple(range(1, weights.ndim))

    def by_column(values: Array) -> Node:
        shaped = values if node.operator is matmul else values.ravel()
        return constant(shaped.astype(np.int32))

    def product(left: Node, right: Array, bound: int | None = None) -> Node:
        promise = {"bound": bound} if bound else {}
        factor = constant(right, node.inputs[1].name)
        return rewriter.apply(node.operator, left, factor, **attributes, **promise)

    def product_by(instruction: DotProduct, left: Node) -> Node | None:
        bound, may_shift = instruction.bound, attributes.get("groups", 1) == 1
        if (shift := _shifts_into(instruction, weights, depth, may_shift)) is not None:
            sums = product(left, (weights - shift).astype(instruction.right), bound)
            if not shift.any():
                return sums
            column = weights[..., :1] if node.operator is matmul else weights[:1]
            totals = product(left, np.ones_like(column, instruction.right), bound)
            return rewriter.apply(add, sums, rewriter.apply(multiply, totals, by_column(shift)))
        if node.operator is not matmul or not (spread := _outliers_apart(instruction, weights)):
            return None
        right, repeated = spread
        if repeated.size:
            again = rewriter.apply(gather, left, constant(repeated), axis=left.rank - 1)
            left = rewriter.apply(concatenate, left, again, axis=left.rank - 1)
        return product(left, right, bound)

    left = moves.repeat_on(codes, rewriter)
    if node.operator is convolution and is_depthwise(weights.shape, attributes["groups"]):
        sums: Node | None = product(left, weights)
    else:
        sums = next(filter(None, (product_by(each, left) for each in instructions)), None)
    if sums is None or zero.scalar == 0:
        return sums
    totals = by_column(weights.sum(depth, np.int32, keepdims=True))
    offset = rewriter.apply(multiply, totals, rewriter.apply(cast, zero, dtype="int32"))
    return rewriter.apply(subtract, sums, offset)


def _shifts_into(
    instruction: DotProduct, weights: Array, depth: tuple[int, ...], may_shift: bool
) -> Array | None:
    """The least that each column must lose for the instruction to be exact, if anything will do."""
    bound = instruction.bound
    least, greatest = (-bound, bound) if bound else dtypes.value_range(instruction.right)
    low, high = weights.min(depth, keepdims=True), weights.max(depth, keepdims=True)
    shifts = np.maximum(high - greatest, np.minimum(low - least, 0))
    fits = (low - shifts >= least).all() and (may_shift or not shifts.any())
    return shifts if fits else None


def _outliers_apart(instruction: DotProduct, weights: Array) -> tuple[Array, Array] | None:
    """A taller matrix on which the instruction is exact, and the rows that its new ones came from.

    Under one scale for a whole matrix, few weights are large. Where two neighbours are too large
    together, the first moves to a new row, which multiplies a copy of the same input.
    """
    if not (bound := instruction.bound) or weights.ndim != 2:
        return None
    if ((right := weights.astype(instruction.right)) != weights).any():
        return None
    origins = np.arange(depth := len(weights))
    while len(right) <= depth * (1 + _MOST_ADDED_ROWS):
        firsts, seconds = right[:-1:2], right[1::2]
        is_outlier = abs(firsts.astype(np.int16) + seconds) > 2 * bound
        if not (pairs := np.flatnonzero(is_outlier.any(axis=1))).size:
            filling = (0, -len(right) % instruction.depth if len(right) > depth else 0)
            return np.pad(right, (filling, (0, 0))), np.pad(origins[depth:], filling)
        moved = firsts[pairs] * is_outlier[pairs]
        firsts[is_outlier] = 0
        right, origins = np.concatenate([right, moved]), np.append(origins, origins[2 * pairs])
    return None


def narrow_to_bfloat16(graph: Graph, is_faster_as_it_is: Callable[[Node], bool]) -> Graph:
    def narrow(node: Node, rewriter: Rewriter) -> Node | None:
        if node.operator not in (matmul, convolution, attention):
            return None
        if node.inputs[0].dtype != "float32" or is_faster_as_it_is(node):
            return None
        count, total = (3, {}) if node.operator is attention else (2, {"total": "float32"})
        # Rounding comes before any movement, where it can be fused with the producer.
        factors = (
            moves.repeat_on(rewriter.apply(cast, moves.source, dtype="bfloat16"), rewriter)
            for moves in map(Moves.behind, node.inputs[:count])
        )
        operands = *factors, *node.inputs[count:]
        return rewriter.apply(node.operator, *operands, **node.attributes, **total)

    return merge_common_subexpressions(rewrite(graph, fold_constant, narrow))


def shorten_tables(node: Node, _: Rewriter) -> Node | None:
    """A coded product's zero points and scales, in as few bytes as hold them exactly."""
    if node.operator is not coded_matmul or "may_round" not in node.attributes:
        return None
    left, codes, zeros, scales = node.inputs
    if zeros.rank and zeros.data is not None and (zeros.data == zeros.data.flat[0]).all():
        zeros = constant(zeros.data.flat[0], zeros.name)
    inputs = left, codes, _in_half_the_bytes(zeros), _in_half_the_bytes(scales)
    return None if inputs == node.inputs else replace(node, inputs=inputs)


def _in_half_the_bytes(table: Node) -> Node:
    if table.data is None or table.scalar is not None:
        return table
    with np.errstate(over="ignore"):
        halves = (table.data.astype(dtypes.to_numpy(half)) for half in ("float16", "bfloat16"))
        exact = next((x for x in halves if np.array_equal(x.astype(np.float32), table.data)), None)
    return table if exact is None else constant(exact, table.name)
