"""Operators that write into a copy of a tensor.

Threads share out only the axes that no index moves along, so updates to one element happen in
their own order. The caller must rule out updates to an empty tensor.
"""

from collections.abc import Callable

from tilewright.dtypes import INDEX
from tilewright.loops import arithmetic, index
from tilewright.loops.builder import Code
from tilewright.loops.expr import Expr
from tilewright.operators.movement import position_from
from tilewright.operators.operator import Kind, operator, replace_at, require_same_type
from tilewright.operators.routine import Filled, routine
from tilewright.operators.tasks import blocks, lanes, shared_if_large
from tilewright.tensors.tensor import Tensor, compute

REDUCTIONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "none": lambda _, update: update,
    "add": arithmetic.add,
    "mul": arithmetic.multiply,
    "max": arithmetic.maximum,
    "min": arithmetic.minimum,
}
# Elements in one task.
_COPIED, _SLICE_COLUMNS, _ELEMENT_COLUMNS = 4096, 256, 64


def _copy(code: Code, x: Tensor) -> Filled:
    result, size = Filled(x.shape, x.dtype), index.product(x.shape)
    count, width = blocks(size, _COPIED)
    with code.loop(count, shared_if_large(x.shape)) as block:
        for lane in lanes(code, block * width, width, size):
            at = index.unravel(block * width + lane, x.shape)
            code.store(result[at], x[at])
    return result


@routine
def scatter_elements(
    code: Code, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str
) -> Filled:
    """`indices` has the shape of `updates`, which is within that of `x` on the other axes."""
    require_same_type(x, updates)
    result, shape = _copy(code, x), updates.shape
    inner = index.product(shape[axis + 1 :])
    count, width = blocks(inner, _ELEMENT_COLUMNS)
    with (
        code.grid((*shape[:axis], count), shared_if_large(shape)) as (*before, block),
        code.loop(shape[axis]) as step,
        code.loop(width) as column,
        code.when(block * width + column < inner),
    ):
        at = (*before, step, *index.unravel(block * width + column, shape[axis + 1 :]))
        position = code.variable(position_from(indices[at], x.shape[axis]), "position")
        target = result[replace_at(at, axis, position)]
        code.store(target, REDUCTIONS[reduction](target, updates[at]))
    return result


@routine
def scatter_rows(
    code: Code, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str
) -> Filled:
    """Each row of `indices` says which row of `x` the same row of `updates` goes to."""
    require_same_type(x, updates)
    result, (rows, inner) = _copy(code, x), updates.shape
    count, width = blocks(inner, _SLICE_COLUMNS)
    with code.loop(count, shared_if_large(updates.shape)) as block, code.loop(rows) as row:
        place = [
            code.variable(position_from(indices[row, axis], size), "position")
            for axis, size in enumerate(x.shape[:-1])
        ]
        for lane in lanes(code, block * width, width, inner):
            column = block * width + lane
            target = result[(*place, column)]
            code.store(target, REDUCTIONS[reduction](target, updates[row, column]))
    return result


@operator(Kind.SELECTION)
def overwrite(x: Tensor, update: Tensor, starts: Tensor, *, axis: int, wraps: bool) -> Tensor:
    """`x`, with `update` written along an axis from a start of each batch's own."""
    require_same_type(x, update)
    size, length = x.shape[axis], update.shape[axis]

    def element(*i: Expr) -> Expr:
        start = arithmetic.cast(starts[i[0]], INDEX)
        if wraps:
            offset = (i[axis] - start) % size
        else:
            offset = i[axis] - arithmetic.checked(start, size - length + 1)
        is_written = (offset >= 0) & (offset < length)
        return arithmetic.select(is_written, update[replace_at(i, axis, offset)], x[i])

    return compute(x.shape, element, "overwrite")
