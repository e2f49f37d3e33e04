"""The hardware's instructions, as intrinsics."""

from collections.abc import Sequence
from functools import cache

from tilewright.hardware.amx import AMX_PRODUCTS
from tilewright.hardware.instructions import (
    DOT_PRODUCTS,
    ORDERED_FMA,
    PAIRED_FMA,
    SUM_OF_HALVES,
    DotProduct,
)
from tilewright.loops.arithmetic import choose
from tilewright.loops.expr import Call, Expr, Load, Var
from tilewright.loops.gpu import tensor_cores
from tilewright.loops.stmt import For, LoopKind, Stmt, Store, block
from tilewright.loops.words import word_of
from tilewright.schedule.amx import amx_product
from tilewright.schedule.intrinsic import Fragment, Intrinsic
from tilewright.tensors.tensor import Reduction, compute, placeholder, reduce, reduce_axis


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


# The terms that `paired_step` adds up.
QUAD = 4


def paired_step(step: Expr, x: Sequence[Expr], w: Sequence[Expr]) -> Expr:
    """Four terms in three steps, of which the first is a pair: see `kernels/fast_sums.py`."""
    return choose(step, [x[0] + w[1], x[2], x[3]]) * choose(step, [x[1] + w[0], w[2], w[3]])


@cache
def paired_tile() -> Intrinsic:
    """Those three steps, each for a whole register tile."""
    height, width = Var("height"), Var("width")
    x = [placeholder((height,), "float32", f"x{number}") for number in range(QUAD)]
    w = [placeholder((width,), "float32", f"w{number}") for number in range(QUAD)]
    step = reduce_axis(QUAD - 1, "step")

    def element(row: Expr, column: Expr) -> Reduction:
        term = paired_step(step, [each[row] for each in x], [each[column] for each in w])
        return reduce("sum", term, step)

    formula = compute((height, width), element, "total")

    def update(total: Fragment[Load], *given: Fragment[Expr]) -> Stmt:
        fragments = dict(zip(formula.op.input_tensors, given, strict=True))
        row, column = total.variables
        x0, x1, x2, x3 = (fragments[each](row) for each in x)
        w0, w1, w2, w3 = (fragments[each](column) for each in w)
        steps = (PAIRED_FMA, x0, w1, x1, w0), (ORDERED_FMA, x2, w2), (ORDERED_FMA, x3, w3)
        place = total(row, column)
        stores = (Store(place, Call(name, (place, *rest), "float32")) for name, *rest in steps)
        return block(For(row, LoopKind.UNROLLED, For(column, LoopKind.VECTOR, s)) for s in stores)

    return Intrinsic("paired", formula, update, runs_on=lambda machine: machine.can_pair_products)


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
_AMX = [amx_product(product) for product in AMX_PRODUCTS]
BY_NAME = {intrinsic.name: intrinsic for intrinsic in (*_EXACT, *_AMX, _matrix_product())}
