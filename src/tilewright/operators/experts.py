"""The matrix products of a mixture of experts, in which each row chooses its own weights."""

from collections.abc import Callable

from tilewright.dtypes import INDEX
from tilewright.loops import arithmetic
from tilewright.loops.expr import Expr, Shape, Size
from tilewright.operators.operator import Kind, operator, require_same_type
from tilewright.tensors.tensor import Reduction, Tensor, compute, reduce, reduce_axis


def group_from(value: Expr, count: Size) -> Expr:
    return arithmetic.checked(arithmetic.cast(value, INDEX), count)


@operator(Kind.ANCHOR)
def grouped_matmul(rows: Tensor, weights: Tensor, groups: Tensor) -> Tensor:
    """Each row times each of the matrices that its row of `groups` chooses."""
    require_same_type(rows, weights)
    return _chosen_products(rows, weights, weights.shape, groups)


@operator(Kind.ANCHOR)
def grouped_coded_matmul(
    rows: Tensor,
    codes: Tensor,
    zeros: Tensor,
    scales: Tensor,
    groups: Tensor,
    *,
    block: int,
    bits: int,
) -> Tensor:
    """The same, with a stack of matrices that are coded as for `coded_matmul`."""

    def weight(group: Expr, k: Expr, column: Expr) -> Expr:
        code, place = codes[group, k, column], (group, k // block, column)
        return (arithmetic.cast(code, "float32") - zeros[place]) * scales[place]

    return _chosen_products(rows, weight, codes.shape, groups)


def _chosen_products(
    rows: Tensor, weight: Callable[..., Expr], shape: Shape, groups: Tensor
) -> Tensor:
    count, depth, columns = shape
    k = reduce_axis(depth)

    def element(row: Expr, choice: Expr, column: Expr) -> Reduction:
        group = group_from(groups[row, choice], count)
        return reduce("sum", rows[row, k] * weight(group, k, column), k)

    return compute((*groups.shape, columns), element, "grouped_matmul")
