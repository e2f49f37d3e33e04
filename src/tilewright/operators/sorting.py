"""Operators that rank elements."""

from tilewright.dtypes import INDEX
from tilewright.loops import arithmetic, index
from tilewright.loops.arithmetic import select
from tilewright.loops.builder import Code
from tilewright.loops.expr import Expr, Size
from tilewright.loops.stmt import LoopKind
from tilewright.operators.heap import Entry, Heap, follows, sort_key
from tilewright.operators.routine import Filled, routine
from tilewright.operators.tasks import shared_if_large
from tilewright.tensors.tensor import Tensor


@routine
def top_positions(code: Code, x: Tensor, *, count: Size, largest: bool) -> Filled:
    """Where each row's `count` most extreme elements are. The row must have that many.

    A heap holds the best so far with the worst of them at its root, so most elements cost one
    comparison.
    """
    rows, length = x.shape
    result = Filled((rows, count), "int64")
    with code.when(index.less(0, count)), code.loop(rows, shared_if_large(x.shape)) as row:

        def entry(i: Size) -> Entry:
            return sort_key(x[row, i], descending=largest), index.of(i)

        best = Heap(code, count, [field.dtype for field in entry(0)])
        with code.loop(count) as i:
            best.put(i, entry(i))
        best.arrange(count)
        with code.count(count, length) as i, code.when(entry(i)[0] < best[0][0]):
            best.sink(entry(i), 0, count)
        best.sort(count)
        with code.loop(count) as i:
            code.store(result[row, i], best[i][1])
    return result


@routine
def distinct_rows(code: Code, x: Tensor, *, ascending: bool) -> Filled:
    """A table of the distinct rows, which are sorted or else in the order that they first occur.

    Its rows hold where each first occurs, which of them each row of `x` is, and how often each
    occurs. Their number is the last element of the first row.
    """
    length, width = x.shape
    result = Filled((3, length + 1), "int64")
    with code.loop(3) as row, code.loop(length + 1, LoopKind.VECTOR) as i:
        code.store(result[row, i], 0)

    def entry(i: Size) -> Entry:
        return sort_key(x[i, 0]) if width == 1 else index.of(0), index.of(i)

    def deciding_keys(first: Entry, second: Entry) -> list[Expr]:
        """The keys of two rows at the first column in which they differ, or else equal ones."""
        if width == 1:
            return [first[0], second[0]]
        zero = arithmetic.constant(0, sort_key(x[0, 0]).dtype)
        keys: list[Expr] = [code.variable(zero, "key") for _ in range(2)]
        column = code.variable(0, "column")
        with code.repeat_while((column < width) & arithmetic.equal(*keys)):
            for key, (_, row) in zip(keys, (first, second), strict=True):
                code.store(key, sort_key(x[row, column]))
            code.store(column, column + 1)
        return keys

    def is_above(first: Entry, second: Entry) -> Expr:
        keys = deciding_keys(first, second)
        return follows((keys[0], first[1]), (keys[1], second[1]))

    order = Heap(code, length, [field.dtype for field in entry(0)], is_above)
    with code.loop(length) as i:
        order.put(i, entry(i))
    order.arrange(length)
    order.sort(length)

    leaders, leader = code.array((length,), INDEX, "leaders"), code.variable(0, "leader")
    with code.loop(length) as i:
        code.store(
            leader, select(arithmetic.equal(*deciding_keys(order[leader], order[i])), leader, i)
        )
        code.store(leaders[order[i][1]], order[leader][1])

    count = code.variable(0, "count")
    with code.loop(length) as i:  # either order meets a row's first occurrence before the others
        row = order[i][1] if ascending else i
        with code.when(arithmetic.equal(leaders[row], row)):
            code.store(result[0, count], row)
            code.store(result[1, row], count)
            code.store(count, count + 1)
        group = code.variable(result[1, leaders[row]], "group")
        code.store(result[1, row], group)
        code.store(result[2, group], result[2, group] + 1)
    code.store(result[0, length], count)
    return result
