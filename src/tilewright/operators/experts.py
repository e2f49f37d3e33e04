"""The matrix product of a mixture of experts."""

from tilewright.dtypes import INDEX
from tilewright.loops import arithmetic
from tilewright.loops.expr import Expr
from tilewright.operators.operator import Kind, operator, require_same_type
from tilewright.tensors.tensor import Reduction, Tensor, compute, reduce, reduce_axis


@operator(Kind.ANCHOR)
def grouped_matmul(rows: Tensor, weights: Tensor, groups: Tensor) -> Tensor:
    """Each row times each of the matrices that its row of `groups` chooses."""
    require_same_type(rows, weights)
    k = reduce_axis(rows.shape[1])

    def element(row: Expr, choice: Expr, column: Expr) -> Reduction:
        group = arithmetic.checked(arithmetic.cast(groups[row, choice], INDEX), weights.shape[0])
        return reduce("sum", rows[row, k] * weights[group, k, column], k)

    return compute((*groups.shape, weights.shape[2]), element, "grouped_matmul")
