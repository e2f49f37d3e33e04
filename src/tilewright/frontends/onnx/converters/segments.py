"""Cuts a tensor into a packed sequence, and joins one, where only a run tells the lengths.

Seen as [outer, length, inner], a tensor and its pieces hold the same rows of `inner` elements. The
tensor has them by outer position, and the sequence by piece.
"""

from functools import partial

from tilewright.frontends.builder import Builder, normal_axis
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.converters.indexing import take
from tilewright.frontends.sequences import Packed, pattern_of, shape_row
from tilewright.graph.ir import Node
from tilewright.graph.sizes import size_tensor
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Shape, Size
from tilewright.operators import elementwise, movement, reductions, scans, scatter
from tilewright.operators.elementwise import add, multiply, subtract
from tilewright.operators.operator import replace_at


def split_along(
    build: Builder, x: Node, axis: int, lengths: Node, known_length: int | None, keeps_axis: bool
) -> Packed:
    """`known_length` is that of every piece, if they are alike."""
    lengths, (count,) = cast(build, lengths, "int64"), lengths.shape
    outer, size, inner = _around(x.shape, axis)
    is_wrong = build(elementwise.less, size_tensor(size), build(elementwise.absolute, lengths))
    _require_none(build, is_wrong, "parts that fit its input")
    _require_none(build, build(elementwise.less, lengths, 0), "parts that are not negative")
    build.require_equal(_total(build, lengths), size, "the parts' sum and the size,")
    if outer != 1:
        heights = build(multiply, lengths, size_tensor(outer))
        length, start, within = _segments(build, lengths, heights, outer * size)
        row = build(multiply, build(elementwise.floor_divide, within, length), size_tensor(size))
        row = build(add, row, build(add, start, build(elementwise.floor_modulo, within, length)))
        rows = build(movement.gather, build.reshape(x, (outer * size, inner)), row, axis=0)
    shape = replace_at(x.shape, axis, *[1] * keeps_axis)
    shapes = build(movement.broadcast, first := shape_row(shape), shape=(count, first.size))
    pattern = list(pattern_of(shape))
    if keeps_axis:
        pattern[axis], column = known_length, build.reshape(lengths, (count, 1))
        shapes = build(elementwise.where, _is_column(build, shapes, axis), column, shapes)
    elements = build.reshape(x if outer == 1 else rows, (x.size,))
    return Packed(elements, shapes, {len(shape): tuple(pattern)})


def joined_along(build: Builder, sequence: Packed, first: Shape, axis: int, is_new: bool) -> Node:
    """`first` is the shape of the first item."""
    axis, shapes = normal_axis(axis, len(first) + is_new), sequence.shapes
    differs = build(elementwise.not_equal, shapes, shape_row(first))
    if is_new:
        _require_none(build, differs, "tensors of one shape")
        return build.move_axis(build.reshape(sequence.elements, (sequence.length, *first)), 0, axis)
    differs = build(elementwise.where, _is_column(build, shapes, axis), False, differs)
    _require_none(build, differs, f"tensors that differ only along axis {axis}")
    lengths = build.reshape(take(build, shapes, 1, 1 + axis, 1), (sequence.length,))
    shape = replace_at(first, axis, _total(build, lengths))
    outer, size, inner = _around(shape, axis)
    if outer == 1:
        return build.reshape(sequence.elements, shape)
    length, start, within = _segments(build, lengths, lengths, size)
    positions = build.reshape(build(movement.positions, size=outer, dtype="int64"), (outer, 1))
    offsets = build(add, build(multiply, start, size_tensor(outer)), within)
    row = build(add, build(multiply, positions, length), offsets)
    rows = build.reshape(sequence.elements, (outer * size, inner))
    return build.reshape(build(movement.gather, rows, row, axis=0), shape)


def _segments(build: Builder, lengths: Node, spans: Node, total: Size) -> tuple[Node, Node, Node]:
    """For each of `total` places, of which each piece takes its span: the piece's length, the
    length of all the pieces before it, and how far into the piece the place lies."""
    zeros, ones = (
        build(movement.broadcast, build.scalar(fill, "int64"), shape=(index.plain(size),))
        for fill, size in ((0, total + 1), (1, lengths.size))
    )
    ends = _running(build, spans, False)
    marks = build(scatter.scatter_elements, zeros, ends, ones, axis=0, reduction="add")
    pieces = take(build, _running(build, marks, False), 0, 0, total)
    of_piece = partial(build, movement.gather, axis=0)
    places = build(movement.positions, size=index.plain(total), dtype="int64")
    within = build(subtract, places, of_piece(_running(build, spans, True), pieces))
    return of_piece(lengths, pieces), of_piece(_running(build, lengths, True), pieces), within


def _running(build: Builder, x: Node, exclusive: bool) -> Node:
    column = build.reshape(x, (1, x.size, 1))
    totals = build(scans.scan, column, combiner="sum", exclusive=exclusive, reverse=False)
    return build.reshape(totals, x.shape)


def _total(build: Builder, x: Node) -> Size:
    return build.read_sizes(build(reductions.reduce, x, axes=(*range(x.rank),), reducer="sum"))[0]


def _require_none(build: Builder, flags: Node, need: str) -> None:
    build.require(arithmetic.equal(_total(build, cast(build, flags, "int64")), 0), need)


def _is_column(build: Builder, shapes: Node, axis: int) -> Node:
    columns = build(movement.positions, size=shapes.shape[1], dtype="int64")
    return build(elementwise.equal, columns, 1 + axis)


def _around(shape: Shape, axis: int) -> tuple[Size, Size, Size]:
    return index.product(shape[:axis]), shape[axis], index.product(shape[axis + 1 :])
