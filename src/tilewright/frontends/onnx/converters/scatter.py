"""The Scatter family."""

import math
from collections.abc import Callable

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.frontends.builder import Builder, normal_axis
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.registry import converts
from tilewright.graph.ir import Node
from tilewright.loops import index
from tilewright.operators import elementwise, movement, scatter
from tilewright.operators.operator import Operator, replace_at

# Takes the data, the updates and a reduction.
Scatter = Callable[[Node, Node, str], Node]
# Reads the elements that the updates go to.
Gather = Callable[[Node], Node]


@converts("Scatter", "ScatterElements")
def _scatter_elements(
    build: Builder, x: Node, indices: Node, updates: Node, *, axis: int = 0, reduction: str = "none"
) -> Node:
    axis = normal_axis(axis, x.rank)
    if indices.rank != x.rank:
        raise Error("its indices need the rank of its data")
    updates = build.assume_shape(updates, indices.shape)
    for other, (size, limit) in enumerate(zip(indices.shape, x.shape, strict=True)):
        if other != axis:
            build.require(index.of(size) <= limit, f"its indices to fit the data on axis {other}")

    def write(data: Node, values: Node, way: str) -> Node:
        return build(scatter.scatter_elements, data, indices, values, axis=axis, reduction=way)

    def read(data: Node) -> Node:
        return build(movement.gather_elements, data, indices, axis=axis)

    return _reduced(build, x, updates, reduction, write, read)


@converts("ScatterND")
def _scatter_tuples(
    build: Builder, x: Node, indices: Node, updates: Node, *, reduction: str = "none"
) -> Node:
    if not indices.rank or (depth := build.fixed(indices.shape[-1], "index length")) > x.rank:
        raise Error(f"the last axis of its indices must hold at most {x.rank} coordinates")
    rows, inner = index.product(indices.shape[:-1]), index.product(x.shape[depth:])
    updates = build.assume_shape(updates, (*indices.shape[:-1], *x.shape[depth:]))
    indices = build.reshape(indices, (rows, depth))

    def write(data: Node, values: Node, way: str) -> Node:
        return build(scatter.scatter_rows, data, indices, values, reduction=way)

    def read(data: Node) -> Node:
        return build(movement.gather_tuples, data, indices, batch_axes=0) if depth else data

    flat = build.reshape(x, (*x.shape[:depth], inner))
    result = _reduced(build, flat, build.reshape(updates, (rows, inner)), reduction, write, read)
    return build.reshape(result, x.shape)


def _reduced(
    build: Builder, x: Node, updates: Node, reduction: str, write: Scatter, read: Gather
) -> Node:
    if x.dtype != updates.dtype:
        raise Error("its data and its updates must have one type")
    has_room = index.less(0, x.size) | index.equal(updates.size, 0)
    build.require(has_room, "its indices to be in range, but its data is empty")
    if reduction in scatter.REDUCTIONS:
        return write(x, updates, reduction)
    if reduction != "mean" or x.dtype == dtypes.BOOL:
        raise Error(f"reduction={reduction!r} is unknown for {x.dtype}")
    is_float = dtypes.is_float(x.dtype)
    wide = "float64" if is_float else "uint64" if x.dtype == "uint64" else "int64"
    terms = cast(build, x, wide), cast(build, updates, wide)
    ones = [build(movement.broadcast, build.scalar(1, wide), shape=t.shape) for t in terms]
    counts = write(ones[0], ones[1], "add")

    def total(operator: Operator) -> Node:
        """The sum of each term's quotient or remainder by the count, which cannot overflow."""
        return write(
            build(operator, terms[0], counts), build(operator, terms[1], read(counts)), "add"
        )

    if is_float:
        mean = build(elementwise.divide, write(*terms, "add"), counts)
        if x.dtype == wide:
            is_finite = build(elementwise.less, build(elementwise.absolute, mean), math.inf)
            mean = build(elementwise.where, is_finite, mean, total(elementwise.divide))
    else:
        rest = total(elementwise.remainder)
        rest = build(elementwise.subtract, rest, build(elementwise.floor_modulo, rest, counts))
        carry = build(elementwise.divide, rest, counts)  # rounded down, as the mean must be
        mean = build(elementwise.add, total(elementwise.divide), carry)
    return cast(build, mean, x.dtype)


@converts("TensorScatter")
def _tensor_scatter(
    build: Builder,
    cache: Node,
    update: Node,
    starts: Node | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Node:
    axis = normal_axis(axis, cache.rank)
    if mode not in ("linear", "circular"):
        raise Error(f"mode={mode!r} is unknown")
    if axis == 0 or update.rank != cache.rank:
        raise Error("it needs an update of its cache's rank, and an axis after the batch's")
    length = update.shape[axis]
    update = build.assume_shape(update, replace_at(cache.shape, axis, length))
    build.require(index.of(length) <= cache.shape[axis], "an update no longer than its cache")
    starts = starts or build(movement.broadcast, build.scalar(0, "int64"), shape=cache.shape[:1])
    starts = build.assume_shape(starts, cache.shape[:1])
    return build(scatter.overwrite, cache, update, starts, axis=axis, wraps=mode == "circular")
