"""Matrix products."""

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.converters.shapes import squeeze, unsqueeze
from tilewright.frontends.onnx.registry import converts
from tilewright.graph.ir import Node
from tilewright.operators import experts, movement, reductions
from tilewright.operators.elementwise import add, multiply
from tilewright.operators.operator import replace_at


@converts("MatMul")
def _matmul(build: Builder, left: Node, right: Node) -> Node:
    return matmul(build, left, right)


def matmul(build: Builder, left: Node, right: Node, **widening: str) -> Node:
    if not left.rank or not right.rank:
        raise Error("it cannot multiply scalars")
    if right.rank == 1:
        column = unsqueeze(build, right, axes=(1,))
        return squeeze(build, matmul(build, left, column, **widening), axes=[-1])
    if left.rank == 1:
        row = unsqueeze(build, left, axes=(0,))
        return squeeze(build, matmul(build, row, right, **widening), axes=[-2])
    depth = right.shape[-2] if isinstance(right.shape[-2], int) else left.shape[-1]
    left = build.assume_shape(left, replace_at(left.shape, left.rank - 1, depth))
    right = build.assume_shape(right, replace_at(right.shape, right.rank - 2, depth))
    return build(reductions.matmul, *build.broadcastable([left, right], skipped=2), **widening)


@converts("Gemm")
def _gemm(
    build: Builder,
    left: Node,
    right: Node,
    bias: Node | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    if right.rank != 2:
        raise Error("its second input must be a matrix")
    if not dtypes.is_float(left.dtype) and (alpha % 1 or beta % 1):
        raise Error("integers cannot be scaled by a fraction")
    left, right = (
        build.move_axis(x, -1, -2) if flip else x for x, flip in ((left, transA), (right, transB))
    )
    result = matmul(build, left, right)
    if alpha != 1:
        result = build(multiply, result, alpha)
    if bias is None or beta == 0:
        return result
    return build(add, result, bias if beta == 1 else build(multiply, bias, beta))


@converts("GroupedMatMul", since=29)
def _grouped_matmul(
    build: Builder,
    rows: Node,
    weights: Node,
    groups: Node,
    bias: Node | None = None,
    *,
    transB: int = 0,
) -> Node:
    """ONNX's own definition would copy a whole matrix for every row."""
    if (rows.rank, weights.rank, groups.rank) != (2, 3, 2) or not dtypes.is_integer(groups.dtype):
        raise Error("it needs a matrix, a stack of matrices, and a matrix of integers")
    weights = build.transpose(weights, (0, 2, 1)) if transB else weights
    count, depth, columns = weights.shape
    rows = build.assume_shape(rows, (groups.shape[0], depth))
    result = build(experts.grouped_matmul, rows, weights, groups)
    if bias is None:
        return result
    chosen = build(movement.gather, build.assume_shape(bias, (count, columns)), groups, axis=0)
    return build(add, result, chosen)
