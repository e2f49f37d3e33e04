"""Boxes of an image, resampled to one size as in TensorFlow."""

from collections.abc import Callable
from functools import partial

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.converters.indexing import take
from tilewright.frontends.onnx.converters.microsoft.domain import converts_microsoft
from tilewright.graph.ir import Node
from tilewright.graph.sizes import size_tensor
from tilewright.loops import index
from tilewright.loops.expr import Shape, Size
from tilewright.operators import elementwise, movement
from tilewright.operators.elementwise import (
    add,
    divide,
    equal,
    floor,
    less_equal,
    logical_and,
    multiply,
    subtract,
    where,
)


@converts_microsoft("CropAndResize")
def _crop_and_resize(
    build: Builder,
    x: Node,
    boxes: Node,
    images: Node,
    sizes: Node,
    *,
    extrapolation_value: float = 0.0,
    mode: str = "bilinear",
) -> Node:
    if mode not in ("bilinear", "nearest") or (x.rank, images.rank, sizes.shape) != (4, 1, (2,)):
        raise Error("it needs images, a list of boxes, 2 sizes, and a bilinear or nearest mode")
    count = images.shape[0]
    boxes = build.assume_shape(boxes, (count, 4))
    height, width = (build.natural(size, "size") for size in build.values(sizes, "sizes"))
    batch, channels, rows, columns = x.shape
    pixels = build.reshape(
        build.move_axis(x, 1, -1), (index.product([batch, rows, columns]), channels)
    )
    down, is_in_rows = _places(build, boxes, 0, rows, height, (count, height, 1, 1))
    across, is_in_columns = _places(build, boxes, 1, columns, width, (count, 1, width, 1))
    first_rows = build.reshape(cast(build, images, "int64"), (count, 1, 1, 1))
    first_rows = build(multiply, first_rows, size_tensor(rows))

    def pixel(row: Node, column: Node) -> Node:
        row = build(add, first_rows, cast(build, row, "int64"))
        at = build(add, build(multiply, row, size_tensor(columns)), cast(build, column, "int64"))
        return build(movement.gather, pixels, build.reshape(at, at.shape[:3]), axis=0)

    def read(at: Node, value: Callable[[Node], Node]) -> Node:
        if mode == "nearest":
            return value(build(floor, build(add, at, 0.5)))
        low, high = value(build(floor, at)), value(build(elementwise.ceil, at))
        share = build(subtract, at, build(floor, at))
        return build(add, low, build(multiply, build(subtract, high, low), share))

    y = read(down, lambda row: read(across, partial(pixel, row)))
    y = build(where, build(logical_and, is_in_rows, is_in_columns), y, extrapolation_value)
    return build.move_axis(y, -1, 1)


def _places(
    build: Builder, boxes: Node, axis: int, size: Size, count: Size, shape: Shape
) -> tuple[Node, Node]:
    """Where each box is read along one axis, with 0 outside the image, and what is inside."""
    last, gaps = (cast(build, size_tensor(n - 1), boxes.dtype) for n in (size, count))
    start, end = (take(build, boxes, 1, axis + n, 1) for n in (0, 2))
    steps = build(movement.positions, size=count, dtype=boxes.dtype)
    stride = build(divide, build(multiply, build(subtract, end, start), last), gaps)
    at = build(add, build(multiply, start, last), build(multiply, steps, stride))
    at = build(where, build(equal, steps, gaps), build(multiply, end, last), at)  # exactly
    middle = build(multiply, build(multiply, build(add, start, end), 0.5), last)
    at = build.reshape(build(where, build(equal, gaps, 0), middle, at), shape)
    is_inside = build(logical_and, build(less_equal, 0, at), build(less_equal, at, last))
    return build(where, is_inside, at, 0), is_inside
