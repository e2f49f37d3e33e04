"""Routines of text and speech decoders."""

import math

from tilewright.dtypes import INDEX
from tilewright.loops import arithmetic, index
from tilewright.loops.arithmetic import select
from tilewright.loops.builder import Code
from tilewright.loops.stmt import LoopKind
from tilewright.operators.routine import Filled, routine
from tilewright.tensors.tensor import Tensor

_DIAGONAL, _DOWN, _ACROSS = range(3)


@routine
def cheapest_path(code: Code, costs: Tensor) -> Filled:
    """The rows and the columns of a path between the corners, by dynamic time warping.

    They fill the end of the result, whose first element says where they start.
    """
    rows, columns = costs.shape
    width = index.plain(rows + columns + 1)
    result = Filled((2, width), "int32")
    with code.loop(2) as axis, code.loop(width, LoopKind.VECTOR) as i:
        code.store(result[axis, i], 0)
    totals = code.array((index.plain(columns + 1),), costs.dtype, "totals")
    moves = code.array((rows, columns), "int8", "moves")
    with code.loop(totals.shape[0], LoopKind.VECTOR) as j:
        code.store(totals[j], math.inf)
    with code.loop(rows) as i:
        diagonal = code.variable(select(index.equal(i, 0), 0, totals[0]), "diagonal")
        with code.loop(columns) as j:
            above, left = code.variable(totals[j + 1], "above"), totals[j]
            is_diagonal = (diagonal < above) & (diagonal < left)
            is_down = (above < diagonal) & (above < left)
            code.store(moves[i, j], select(is_diagonal, _DIAGONAL, select(is_down, _DOWN, _ACROSS)))
            best = select(is_diagonal, diagonal, select(is_down, above, left))
            code.store(totals[j + 1], best + costs[i, j])
            code.store(diagonal, above)
    row, column, start = (code.variable(size) for size in (rows - 1, columns - 1, width))
    with code.repeat_while((row >= 0) & (column >= 0)):
        code.store(start, start - 1)
        code.store(result[0, start], row)
        code.store(result[1, start], column)
        move = code.variable(moves[row, column], "move")
        code.store(row, select(arithmetic.equal(move, _ACROSS), row, row - 1))
        code.store(column, select(arithmetic.equal(move, _DOWN), column, column - 1))
    code.store(result[0, 0], start)
    return result


@routine
def without_repeats(code: Code, ids: Tensor, scores: Tensor, *, size: int) -> Filled:
    """The scores, with minus infinity for each token that would repeat a run of `size` ids."""
    (batch, length), count = ids.shape, scores.shape[1]
    result = Filled(scores.shape, scores.dtype)
    with code.loop(batch) as row:
        with code.loop(count, LoopKind.VECTOR) as token:
            code.store(result[row, token], scores[row, token])
        with code.count(size - 1, length) as end:
            is_same = code.variable(arithmetic.TRUE, "is_same")
            with code.count(1, size) as back:
                pair = ids[row, end - back], ids[row, length - back]
                code.store(is_same, is_same & arithmetic.equal(*pair))
            with code.when(is_same):
                token = arithmetic.cast(ids[row, end], INDEX)
                token = code.variable(arithmetic.checked(token, count))
                with code.when(token < count):  # even token 0 is outside an empty row
                    code.store(result[row, token], -math.inf)
    return result
