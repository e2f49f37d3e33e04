"""The hardware's instructions, as intrinsics."""

from functools import cache

from tilewright.hardware.instructions import DOT_PRODUCTS, SUM_OF_HALVES, DotProduct
from tilewright.loops.expr import Call, Expr, Load
from tilewright.loops.gpu import tensor_cores
from tilewright.loops.stmt import Stmt, Store
from tilewright.loops.words import word_of
from tilewright.schedule.intrinsic import Fragment, Intrinsic
from tilewright.tensors.tensor import compute, placeholder, reduce, reduce_axis


@cache
def dot_product(product: DotProduct) -> Intrinsic:
    name, depth, dtype = product.name, product.depth, product.total
    left = placeholder((depth,), product.left, "left")
    right = placeholder((depth,), product.right, "right")
    k = reduce_axis(depth)
    term = left[k].astype(dtype) * right[k].astype(dtype)
    total = compute((), lambda: reduce("sum", term, k), "total")

    def update(total: Fragment[Load], *factors: Fragment[Expr]) -> Stmt:
        words = (word_of([factor(n) for n in range(depth)]) for factor in factors)
        return Store(total(), Call(name, (total(), *words), dtype))

    def read(halves: Load) -> Expr:
        return Call(SUM_OF_HALVES, (halves,), dtype)

    return Intrinsic(
        name,
        total,
        update,
        runs_on=lambda machine: product in machine.dot_products,
        read=read if product.reach else None,
    )


def _matrix_product() -> Intrinsic:
    """One thread's share of what a warp does on the tensor cores."""
    depth, rows, columns = tensor_cores.SHAPE
    left = placeholder((rows, depth), "float16", "left")
    right = placeholder((columns, depth), "float16", "right")
    k = reduce_axis(depth)
    return Intrinsic(
        tensor_cores.NAME,
        compute((rows, columns), lambda i, j: reduce("sum", left[i, k] * right[j, k], k), "total"),
        tensor_cores.marked_loops,
        runs_on=lambda machine: machine.gpu is not None,
        # A thread supplies columns for the sums of others, which its own memory does not hold.
        scopes={left: ("global", "shared", "local"), right: ("global", "shared")},
    )


# The other dot products may saturate, so only a template that knows its factors asks for them.
_EXACT = [dot_product(product) for product in DOT_PRODUCTS if product.is_exact_for()]
BY_NAME = {intrinsic.name: intrinsic for intrinsic in (*_EXACT, _matrix_product())}
