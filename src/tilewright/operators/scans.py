"""Operators whose elements depend on those before them."""

import math

from tilewright.dtypes import INDEX
from tilewright.loops import arithmetic, index
from tilewright.loops.arithmetic import real_function, select
from tilewright.loops.builder import Code
from tilewright.loops.expr import Expr, Shape
from tilewright.loops.stmt import LoopKind
from tilewright.operators.operator import Kind, operator
from tilewright.operators.routine import Filled, routine
from tilewright.operators.tasks import blocks, lanes, shared_if_large
from tilewright.tensors.tensor import Tensor, compute

_SCANNED_COLUMNS = 256


def _log_add_exp(first: Expr, second: Expr) -> Expr:
    peak = arithmetic.maximum(first, second)
    rest = real_function("log", 1 + real_function("exp", -abs(first - second)))
    return select(abs(peak) < math.inf, peak + rest, peak)


# Each with the value that it starts from.
_COMBINERS = {
    "sum": (arithmetic.add, 0),
    "prod": (arithmetic.multiply, 1),
    "log_sum_exp": (_log_add_exp, -math.inf),
}


@routine
def scan(code: Code, x: Tensor, *, combiner: str, exclusive: bool, reverse: bool) -> Filled:
    """Running results along the second of three axes, combined strictly in order."""
    outer, length, inner = x.shape
    combine, initial = _COMBINERS[combiner]
    # A running logarithm stops growing once its terms fall below its last bit.
    dtype = "float64" if combiner == "log_sum_exp" else x.dtype
    result = Filled(x.shape, x.dtype)
    count, width = blocks(inner, _SCANNED_COLUMNS)
    with code.grid((outer, count), shared_if_large(x.shape)) as (row, block):
        running = code.array((width,), dtype, "running")
        with code.loop(width, LoopKind.VECTOR) as lane:
            code.store(running[lane], initial)
        with code.loop(length) as step:
            for lane in lanes(code, block * width, width, inner):
                at = row, length - 1 - step if reverse else step, block * width + lane
                if exclusive:
                    code.store(result[at], running[lane])
                code.store(running[lane], combine(running[lane], x[at].astype(dtype)))
                if not exclusive:
                    code.store(result[at], running[lane])
    return result


@routine
def true_positions(code: Code, flags: Tensor) -> Filled:
    """For a vector: how many elements are true, then their positions, then filler."""
    (length,) = flags.shape
    result = Filled((length + 1,), "int64")
    with code.loop(length + 1, LoopKind.VECTOR) as i:
        code.store(result[i], 0)
    count = code.variable(0, "count")
    with code.loop(length) as i:  # with no branch, which irregular flags would mispredict
        code.store(result[count + 1], i)
        code.store(count, count + select(flags[i], 1, 0))
    code.store(result[0], count)
    return result


@operator(Kind.SELECTION)
def coordinates(positions: Tensor, *, shape: Shape) -> Tensor:
    """Row a holds the coordinate along axis a of each row-major position in `shape`."""

    def element(axis: Expr, i: Expr) -> Expr:
        position = index.maximum(arithmetic.cast(positions[i], INDEX), 0)
        return arithmetic.choose(axis, index.unravel(position, shape) or [0]).astype("int64")

    return compute((len(shape), *positions.shape), element, "coordinates")


@routine
def determinant(code: Code, x: Tensor) -> Filled:
    """Of each of a stack of matrices, by elimination with partial pivoting in float64."""
    count, size, _ = x.shape
    result = Filled((count,), x.dtype)
    with code.loop(count, shared_if_large(x.shape)) as matrix:
        rows = code.array((size, size), "float64", "rows")
        pivot_row = code.array((size,), "float64", "pivot_row")
        with code.loop(size) as i, code.loop(size, LoopKind.VECTOR) as j:
            code.store(rows[i, j], x[matrix, i, j])
        product = code.variable(arithmetic.constant(1, "float64"), "product")
        with code.loop(size) as k:
            best = code.variable(k, "best")
            with code.count(k + 1, size) as i, code.when(abs(rows[i, k]) > abs(rows[best, k])):
                code.store(best, i)
            with code.loop(size, LoopKind.VECTOR) as j:
                code.store(pivot_row[j], rows[best, j])
                code.store(rows[best, j], rows[k, j])
            pivot = pivot_row[k]
            code.store(product, product * select(arithmetic.equal(best, k), pivot, -pivot))
            with code.count(k + 1, size) as i:
                factor = code.variable(rows[i, k] / select(arithmetic.equal(pivot, 0), 1, pivot))
                with code.loop(size, LoopKind.VECTOR) as j:
                    code.store(rows[i, j], rows[i, j] - factor * pivot_row[j])
        code.store(result[matrix], product)
    return result


@routine
def inverse(code: Code, x: Tensor) -> Filled:
    """Of each of a stack of matrices, by Gauss-Jordan elimination beside an identity in float64."""
    count, size, _ = x.shape
    result, width = Filled(x.shape, x.dtype), index.plain(2 * size)
    with code.loop(count, shared_if_large(x.shape)) as matrix:
        rows = code.array((size, width), "float64", "rows")
        pivot_row = code.array((width,), "float64", "pivot_row")
        with code.loop(size) as i, code.loop(size, LoopKind.VECTOR) as j:
            code.store(rows[i, j], x[matrix, i, j])
            code.store(rows[i, size + j], index.equal(i, j))
        with code.loop(size) as k:
            best = code.variable(k, "best")
            with code.count(k + 1, size) as i, code.when(abs(rows[i, k]) > abs(rows[best, k])):
                code.store(best, i)
            pivot = code.variable(rows[best, k], "pivot")
            with code.loop(width, LoopKind.VECTOR) as j:
                code.store(pivot_row[j], rows[best, j] / pivot)
                code.store(rows[best, j], rows[k, j])
            with code.loop(size) as i:
                factor = code.variable(rows[i, k])
                with code.loop(width, LoopKind.VECTOR) as j:
                    reduced = rows[i, j] - factor * pivot_row[j]
                    code.store(rows[i, j], select(index.equal(i, k), pivot_row[j], reduced))
        with code.loop(size) as i, code.loop(size, LoopKind.VECTOR) as j:
            code.store(result[matrix, i, j], rows[i, size + j])
    return result
