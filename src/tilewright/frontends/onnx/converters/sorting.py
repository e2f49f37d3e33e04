"""Operators that rank or filter elements. Most have a size that depends on the data."""

from tilewright.errors import Error
from tilewright.frontends.builder import Builder, normal_axis
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.converters.indexing import take
from tilewright.frontends.onnx.registry import converts
from tilewright.graph.ir import Node
from tilewright.loops import index
from tilewright.loops.expr import Size
from tilewright.operators import movement, scans, sorting


@converts("TopK")
def _top_by_attribute(build: Builder, x: Node, *, k: int, axis: int = -1) -> list[Node]:
    return top(build, x, k, axis, largest=True)


@converts("TopK", since=10)
def _top_by_input(
    build: Builder, x: Node, k: Node, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Node]:
    # With sorted=0 any order is right, so the sorted one is too.
    return top(build, x, build.values(build.reshape(k, ()), "k")[0], axis, bool(largest))


def top(build: Builder, x: Node, k: Size, axis: int, largest: bool) -> list[Node]:
    axis, count = normal_axis(axis, x.rank), build.natural(k, "k")
    rows = build.move_axis(x, axis, -1)
    *others, length = rows.shape
    build.require(index.of(count) <= length, f"its k to be at most the size {build.text(length)}")
    rows = build.reshape(rows, (index.product(others), length))
    positions = build(sorting.top_positions, rows, count=count, largest=largest)
    values = build(movement.gather_elements, rows, positions, axis=1)
    return [
        build.move_axis(build.reshape(node, (*others, count)), -1, axis)
        for node in (values, positions)
    ]


def _true_positions(build: Builder, x: Node) -> Node:
    """The row-major positions of the elements that are not zero."""
    found = build(scans.true_positions, build.reshape(cast(build, x, "bool"), (x.size,)))
    (count,) = build.read_sizes(take(build, found, 0, 0, 1))
    return take(build, found, 0, 1, count)


@converts("NonZero")
def _non_zero(build: Builder, x: Node) -> Node:
    return build(scans.coordinates, _true_positions(build, x), shape=x.shape)


@converts("Compress")
def _compress(build: Builder, x: Node, condition: Node, *, axis: int | None = None) -> Node:
    if condition.rank != 1:
        raise Error("its condition must have one axis")
    if axis is None:
        x, axis = build.reshape(x, (x.size,)), 0
    axis = normal_axis(axis, x.rank)
    # As in ONNX Runtime, flags beyond the end of the axis count for nothing.
    length = index.plain(index.minimum(condition.size, x.shape[axis]))
    positions = _true_positions(build, take(build, condition, 0, 0, length))
    return build(movement.gather, x, positions, axis=axis)


@converts("Unique")
def _unique(build: Builder, x: Node, *, axis: int | None = None, sorted: int = 1) -> list[Node]:
    if axis is None:
        x, axis = build.reshape(x, (x.size,)), 0
    axis = normal_axis(axis, x.rank)
    rows = build.move_axis(x, axis, 0)
    length, *others = rows.shape
    rows = build.reshape(rows, (length, index.product(others)))
    table = build(sorting.distinct_rows, rows, ascending=bool(sorted))
    firsts, groups, counts = (
        build.reshape(take(build, table, 0, row, 1), (length + 1,)) for row in range(3)
    )
    (count,) = build.read_sizes(take(build, firsts, 0, length, 1))
    firsts = take(build, firsts, 0, 0, count)
    return [
        build(movement.gather, x, firsts, axis=axis),
        firsts,
        take(build, groups, 0, 0, length),
        take(build, counts, 0, 0, count),
    ]
