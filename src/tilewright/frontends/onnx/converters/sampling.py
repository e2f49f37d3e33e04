"""Operators that read images at places which come from data."""

import math
from collections.abc import Sequence

import numpy as np

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.converters.resize import as_floats, real_size, require_one_of
from tilewright.frontends.onnx.converters.windows import Integers, checked_window, require_fit
from tilewright.frontends.onnx.registry import converts
from tilewright.graph.ir import Node, constant
from tilewright.loops import index
from tilewright.operators import movement, reductions, sampling
from tilewright.operators.elementwise import add, divide, multiply, subtract
from tilewright.operators.operator import replace_at

_MODES = {
    "nearest": "nearest",
    "linear": "linear",
    "cubic": "cubic",
    "bilinear": "linear",
    "bicubic": "cubic",
}


def _pixels(build: Builder, x: Node) -> Node:
    """With channels last, and something to read."""
    for size in x.shape[2:]:
        build.require(index.less(0, size), f"the image's size {build.text(size)} to be positive")
    return build.move_axis(x, 1, -1)


def _component(build: Builder, x: Node, axis: int, number: int) -> Node:
    starts, sizes = replace_at((0,) * x.rank, axis, number), replace_at(x.shape, axis, 1)
    part = build(movement.slice_, x, starts=starts, steps=(1,) * x.rank, sizes=sizes)
    return build.reshape(part, replace_at(x.shape, axis))


@converts("GridSample", since=16)
def _grid_sample(
    build: Builder,
    x: Node,
    grid: Node,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Node:
    require_one_of("mode", mode, list(_MODES))
    require_one_of("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    if x.rank < 3 or grid.rank != x.rank or not dtypes.is_float(grid.dtype):
        raise Error("it needs a spatial axis, and a grid of floats with the input's rank")
    grid = build.assume_shape(grid, (x.shape[0], *grid.shape[1:-1], x.rank - 2))
    places: list[Node] = []
    for number, size in enumerate(reversed(x.shape[2:])):
        shifted = build(add, _component(build, grid, grid.rank - 1, number), 1)
        span = build(multiply, shifted, real_size(build, size - bool(align_corners), grid.dtype))
        places.insert(0, build(divide, span if align_corners else build(subtract, span, 1), 2))
    data = as_floats(build, _pixels(build, x))
    result = build(
        sampling.sample,
        data,
        *places,
        mode=_MODES[mode],
        padding=padding_mode,
        aligns_corners=bool(align_corners),
    )
    return build.move_axis(cast(build, result, x.dtype), -1, 1)


@converts("DeformConv", since=19)
def _deformable_convolution(
    build: Builder,
    x: Node,
    weight: Node,
    offset: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    *,
    dilations: Integers = None,
    group: int = 1,
    kernel_shape: Integers = None,
    offset_group: int = 1,
    pads: Integers = None,
    strides: Integers = None,
) -> Node:
    """Samples every tap of every window, then multiplies by the weights."""
    filters = [build.fixed(size, "weights' size") for size in weight.shape]
    window = checked_window(x.shape[2:], filters[2:], "NOTSET", pads, strides, dilations)
    outputs, inputs, *kernel = filters
    channels, rank, taps = inputs * group, len(kernel), math.prod(kernel)
    if min(group, offset_group) < 1 or outputs % group or channels % offset_group:
        raise Error(f"group={group} or offset_group={offset_group} does not fit the weights")
    if list(kernel_shape or kernel) != kernel:
        raise Error(f"kernel_shape={kernel_shape} does not fit the weights")
    x = build.assume_shape(x, replace_at(x.shape, 1, channels))
    require_fit(build, x.shape[2:], window)
    batch, counts = x.shape[0], window.output_sizes(x.shape[2:])
    images, points = batch * offset_group, index.product(counts)
    offset = build.assume_shape(offset, (batch, offset_group * taps * rank, *counts))
    offset = build.reshape(offset, (images, taps, rank, *counts))
    places: list[Node] = []
    for axis, tap in enumerate(np.indices(kernel).reshape(rank, taps, *[1] * rank)):
        first = (tap * window.dilations[axis] - window.padding[axis][0]).astype(offset.dtype)
        starts = build(movement.positions, size=counts[axis], dtype=offset.dtype)
        starts = build.reshape(starts, replace_at((1,) * rank, axis, counts[axis]))
        regular = build(
            add, build(multiply, starts, window.strides[axis]), constant(first, build.name)
        )
        places.append(build(add, _component(build, offset, 2, axis), regular))
    data = _pixels(build, build.reshape(x, (images, channels // offset_group, *x.shape[2:])))
    columns = build(
        sampling.sample, data, *places, mode="linear", padding="zeros", aligns_corners=False
    )
    if mask is not None:
        mask = build.assume_shape(mask, (batch, offset_group * taps, *counts))
        columns = build(multiply, columns, build.reshape(mask, (images, taps, *counts, 1)))
    columns = build.reshape(columns, (batch, offset_group, taps, points, channels // offset_group))
    columns = build.transpose(columns, (0, 3, 2, 1, 4))
    columns = build.transpose(
        build.reshape(columns, (batch, points, taps, group, inputs)), (0, 3, 1, 2, 4)
    )
    columns = build.reshape(columns, (batch, group, points, taps * inputs))
    weight = build.transpose(
        build.reshape(weight, (group, outputs // group, inputs, taps)), (0, 3, 2, 1)
    )
    result = build(
        reductions.matmul, columns, build.reshape(weight, (group, taps * inputs, outputs // group))
    )
    result = build.reshape(build.move_axis(result, 1, 2), (batch, *counts, outputs))
    if bias is not None:
        result = build(add, result, build.assume_shape(bias, (outputs,)))
    return build.move_axis(result, -1, 1)


def checked_boxes(build: Builder, x: Node, boxes: Node, bins: Sequence[int], fields: int) -> Node:
    if x.rank != 4 or boxes.rank != 2 or len(bins) != 2 or min(bins) < 1:
        raise Error("it needs images of 4 axes, a matrix of boxes and two positive output sizes")
    build.require(
        index.less(0, x.shape[0]) | index.equal(boxes.shape[0], 0), "an image for its boxes"
    )
    return build.assume_shape(boxes, (boxes.shape[0], fields))


@converts("RoiAlign", since=16)
def _roi_align(
    build: Builder,
    x: Node,
    rois: Node,
    batch_indices: Node,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
) -> Node:
    transform, bins = coordinate_transformation_mode, (output_height, output_width)
    require_one_of("mode", mode, ("avg", "max"))
    require_one_of("coordinate_transformation_mode", transform, ("half_pixel", "output_half_pixel"))
    if sampling_ratio < 0 or not dtypes.is_integer(batch_indices.dtype):
        raise Error("it needs a sampling_ratio of at least 0, and integers for batch indices")
    boxes = build(multiply, checked_boxes(build, x, rois, bins, 4), spatial_scale)
    is_legacy = transform == "output_half_pixel"
    result = build(
        sampling.align_boxes,
        _pixels(build, x),
        boxes if is_legacy else build(subtract, boxes, 0.5),
        build.assume_shape(batch_indices, boxes.shape[:1]),
        bins=bins,
        ratio=sampling_ratio,
        mode="peak term" if mode == "max" else "mean",
        is_legacy=is_legacy,
    )
    return build.move_axis(result, -1, 1)


@converts("RoiAlign", since=10)
def _legacy_roi_align(
    build: Builder,
    x: Node,
    rois: Node,
    batch_indices: Node,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
) -> Node:
    return _roi_align(
        build,
        x,
        rois,
        batch_indices,
        coordinate_transformation_mode="output_half_pixel",
        mode=mode,
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
    )


@converts("MaxRoiPool")
def _max_roi_pool(
    build: Builder, x: Node, rois: Node, *, pooled_shape: Sequence[int], spatial_scale: float = 1
) -> Node:
    boxes, data = checked_boxes(build, x, rois, pooled_shape, 5), build.move_axis(x, 1, -1)
    result = build(sampling.pool_boxes, data, boxes, bins=tuple(pooled_shape), scale=spatial_scale)
    return build.move_axis(result, -1, 1)
