"""`tvm.contrib.cblas`. No BLAS is called: the product is a kernel of our own."""

from functools import lru_cache
from typing import Any

import numpy as np

from tilewright import te, tir
from tilewright.errors import Error
from tilewright.tensors.tensor import Tensor

__all__ = ["matmul"]

_NAME = "tvm.contrib.cblas.matmul"
_ROWS, _COLUMNS = 4, 16


def matmul(
    lhs: Tensor, rhs: Tensor, transa: bool = False, transb: bool = False, **keywords: Any
) -> Tensor:
    return te.extern(
        (lhs.shape[transa], rhs.shape[not transb]),
        [lhs, rhs],
        lambda ins, outs: tir.call_packed(_NAME, *ins, *outs, transa, transb),
        name="C",
        **keywords,
    )


def _multiply(
    left: Any, right: Any, result: Any, transa: bool = False, transb: bool = False
) -> None:
    left, right, result = map(np.asarray, (left, right, result))
    if not left.ndim == right.ndim == result.ndim == 2:
        raise Error(f"{_NAME} takes three matrices.")
    _kernel(left.dtype.name)(left.T if transa else left, right.T if transb else right, result)


@lru_cache
def _kernel(dtype: str) -> Any:
    rows, depth, columns = te.var("rows"), te.var("depth"), te.var("columns")
    left, right = (
        te.placeholder((rows, depth), dtype, "A"),
        te.placeholder((depth, columns), dtype, "B"),
    )
    k = te.reduce_axis((0, depth))
    result = te.compute((rows, columns), lambda i, j: te.sum(left[i, k] * right[k, j], k), "C")
    schedule = te.create_schedule(result)
    stage = schedule[result]
    i, j = result.op.axis
    block, _, row, column = stage.tile(i, j, _ROWS, _COLUMNS)
    stage.reorder(k, row, column)
    stage.parallel(block)
    stage.unroll(row)
    stage.vectorize(column)
    return te.build(schedule, [left, right, result])


te.register_func(_NAME, _multiply)
