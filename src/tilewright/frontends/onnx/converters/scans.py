"""Running totals, and determinants."""

from functools import partial

from tilewright.errors import Error
from tilewright.frontends.builder import Builder, normal_axis
from tilewright.frontends.onnx.registry import converts
from tilewright.graph.ir import Node
from tilewright.loops import index
from tilewright.operators import scans


def _scan(
    build: Builder, x: Node, combiner: str, axis: int, exclusive: int = 0, reverse: int = 0
) -> Node:
    axis = normal_axis(axis, x.rank)
    shape = index.product(x.shape[:axis]), x.shape[axis], index.product(x.shape[axis + 1 :])
    flags = {"exclusive": bool(exclusive), "reverse": bool(reverse)}
    return build.reshape(
        build(scans.scan, build.reshape(x, shape), combiner=combiner, **flags), x.shape
    )


def _cumulative(
    combiner: str, build: Builder, x: Node, axis: Node, *, exclusive: int = 0, reverse: int = 0
) -> Node:
    if len(axes := build.integers(axis, "axis")) != 1:
        raise Error("its axis must be one number")
    return _scan(build, x, combiner, axes[0], exclusive, reverse)


converts("CumSum")(partial(_cumulative, "sum"))
converts("CumProd")(partial(_cumulative, "prod"))


@converts("LogCumSumExp")
def _log_cumulative_sum_exp(build: Builder, x: Node, *, axis: int = 0) -> Node:
    return _scan(build, x, "log_sum_exp", axis)


@converts("Det")
def _determinant(build: Builder, x: Node) -> Node:
    if x.rank < 2:
        raise Error("it needs at least two axes")
    *batch, rows, columns = x.shape
    build.require_equal(rows, columns, "the matrix's sizes")
    stack = build.reshape(x, (index.product(batch), rows, rows))
    return build.reshape(build(scans.determinant, stack), batch)
