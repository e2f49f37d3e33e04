"""Operators that write rows into a stream's cache, where it lies. Their cost is that of the rows.

The result of each is its first operand's memory. Nothing else may read rows that it changes.
"""

from tilewright.dtypes import INDEX
from tilewright.loops import arithmetic, index
from tilewright.loops.builder import Code
from tilewright.loops.expr import Size
from tilewright.loops.stmt import LoopKind
from tilewright.operators.routine import Filled, routine
from tilewright.operators.tasks import shared_if_large
from tilewright.tensors.tensor import Tensor


@routine
def append_rows(code: Code, cache: Tensor, rows: Tensor, *, axis: int, live: Size) -> Filled:
    """The `rows` follow the cache's `live` ones along an axis, and take its type."""
    result = Filled(cache.shape, cache.dtype)
    with (
        code.grid(rows.shape[: axis + 1], shared_if_large(rows.shape)) as (*outer, row),
        code.grid(rows.shape[axis + 1 :], LoopKind.VECTOR) as column,
    ):
        code.store(result[(*outer, live + row, *column)], rows[(*outer, row, *column)])
    return result


@routine
def place_rows(
    code: Code,
    cache: Tensor,
    rows: Tensor,
    starts: Tensor,
    counts: Tensor,
    marks: Tensor,
    saved: Tensor,
    *,
    axis: int,
    live: Size,
    length: Size,
) -> Filled:
    """Each sequence of the batch writes a count of its `rows` from a start, and wraps around at
    the cache's new `length`. What it leaves of the rows from `live` up to that becomes zeros.

    A live row is first copied to `saved`, and its number in the cache, from 1, to `marks`.
    """
    result, tasks = Filled(cache.shape, cache.dtype), rows.shape[: axis + 1]
    inner = rows.shape[axis + 1 :]
    with code.grid(tasks, shared_if_large(rows.shape)) as (*outer, row):
        entry = index.ravel((*outer, row), tasks)
        start, count = (arithmetic.cast(x[outer[0]], INDEX) for x in (starts, counts))
        target = code.variable((start + row) % index.maximum(length, 1), "target")
        with code.when((row < count) & (row < length)):
            with code.when(target < live):
                with code.grid(inner, LoopKind.VECTOR) as column:
                    old = result[(*outer, target, *column)]
                    code.store(saved[entry, index.ravel(column, inner)], old)
                code.store(marks[entry], index.ravel((*outer, target), cache.shape[: axis + 1]) + 1)
            with code.grid(inner, LoopKind.VECTOR) as column:
                code.store(result[(*outer, target, *column)], rows[(*outer, row, *column)])
        if length != live:
            fresh = live + row
            is_left = (fresh < start) | (start + index.minimum(count, tasks[-1]) <= fresh)
            with code.when((fresh < length) & is_left), code.grid(inner, LoopKind.VECTOR) as column:
                code.store(result[(*outer, fresh, *column)], 0)
    return result


IN_PLACE = (append_rows, place_rows)
