"""Resizing, rearranging pixels, and pooling over regions of interest."""

import math
from collections.abc import Sequence

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.converters.indexing import take
from tilewright.frontends.onnx.converters.resize import as_floats, require_one_of
from tilewright.frontends.onnx.converters.sampling import checked_boxes
from tilewright.frontends.relay.converters.layouts import relayout
from tilewright.frontends.relay.converters.shapes import as_tensor, reshaped
from tilewright.frontends.relay.converters.windows import per_axis
from tilewright.frontends.relay.registry import Floats, Integers, converts, like_onnx
from tilewright.graph.ir import Node, constant
from tilewright.loops import index
from tilewright.loops.expr import Size
from tilewright.operators import sampling
from tilewright.operators.elementwise import multiply

_METHODS = {
    "nearest_neighbor": "nearest",
    "linear": "linear",
    "bilinear": "linear",
    "cubic": "cubic",
    "bicubic": "cubic",
}
# TVM's margin against rounding, where a bin of roi_pool ends on the edge of a pixel.
_BIN_SLACK = 1e-5


@converts("image.resize2d")
def _resize(
    build: Builder,
    data: Node,
    *,
    size: Integers,
    roi: Floats | None = None,
    layout: str = "NCHW",
    method: str = "linear",
    coordinate_transformation_mode: str = "half_pixel",
    rounding_method: str = "round",
    cubic_alpha: float = -0.5,
    cubic_exclude: int = 0,
    extrapolation_value: float = 0,
    out_dtype: str | None = None,
) -> Node:
    x = _resized(
        build,
        relayout(build, data, layout, "NCHW"),
        per_axis(size, 2, "size"),
        method,
        coordinate_transformation_mode,
        rounding_method,
        constant([float(end) for end in roi or (0,) * 4]),
        cubic_coeff_a=cubic_alpha,
        exclude_outside=cubic_exclude,
        extrapolation_value=extrapolation_value,
    )
    return relayout(build, cast(build, x, out_dtype or data.dtype), "NCHW", layout)


def _resized(
    build: Builder,
    x: Node,
    sizes: Sequence[Size],
    method: str,
    transform: str,
    rounding: str = "",
    roi: Node | None = None,
    **settings: float,
) -> Node:
    """An interpolated result is of floats, which TVM truncates where ONNX would round."""
    require_one_of("method", method, list(_METHODS))
    rounding = rounding or ("round" if transform == "align_corners" else "floor")
    return like_onnx(
        "Resize",
        build,
        x if _METHODS[method] == "nearest" else as_floats(build, x),
        roi,
        None,
        as_tensor(sizes),
        axes=(2, 3),
        mode=_METHODS[method],
        coordinate_transformation_mode=transform,
        nearest_mode="round_prefer_ceil" if rounding == "round" else rounding,
        **settings,
    )


@converts("image.resize")
def _old_resize(
    build: Builder,
    data: Node,
    *,
    size: Integers,
    layout: str = "NCHW",
    method: str = "bilinear",
    coordinate_transformation_mode: str = "half_pixel",
    out_dtype: str | None = None,
) -> Node:
    x, sizes = relayout(build, data, layout, "NCHW"), per_axis(size, 2, "size")
    x = _resized(build, x, sizes, method, coordinate_transformation_mode, cubic_coeff_a=-0.5)
    return relayout(build, cast(build, x, out_dtype or data.dtype), "NCHW", layout)


@converts("nn.upsampling")
def _upsampling(
    build: Builder,
    data: Node,
    *,
    scale_h: float = 1,
    scale_w: float = 1,
    layout: str = "NCHW",
    method: str = "nearest_neighbor",
    align_corners: bool = False,
) -> Node:
    x = relayout(build, data, layout, "NCHW")
    if not all(0 < scale < 2**31 for scale in (scale_h, scale_w)):
        raise Error("its scales must be positive")
    sizes = [
        math.floor(build.fixed(size, "size") * scale + 0.5) if scale % 1 else size * int(scale)
        for size, scale in zip(x.shape[2:], (scale_h, scale_w), strict=True)
    ]
    transform = "align_corners" if align_corners else "asymmetric"
    x = _resized(build, x, sizes, method, transform, cubic_coeff_a=-0.5)
    return relayout(build, cast(build, x, data.dtype), "NCHW", layout)


@converts("nn.depth_to_space", keeps_types=True)
def _depth_to_space(
    build: Builder, data: Node, *, block_size: int, layout: str = "NCHW", mode: str = "DCR"
) -> Node:
    x = relayout(build, data, layout, "NCHW")
    order = "CRD" if mode == "CDR" else mode  # TVM's spelling of it
    x = like_onnx("DepthToSpace", build, x, blocksize=block_size, mode=order)
    return relayout(build, x, "NCHW", layout)


@converts("nn.space_to_depth", keeps_types=True)
def _space_to_depth(build: Builder, data: Node, *, block_size: int, layout: str = "NCHW") -> Node:
    x = relayout(build, data, layout, "NCHW")
    return relayout(
        build, like_onnx("SpaceToDepth", build, x, blocksize=block_size), "NCHW", layout
    )


@converts("vision.yolo_reorg", keeps_types=True)
def _yolo_reorg(build: Builder, data: Node, *, stride: int = 1) -> Node:
    """Darknet's order, which is not that of space_to_depth."""
    if data.rank != 4 or stride < 1:
        raise Error("it needs 4 axes and a positive stride")
    batch, channels, height, width = data.shape
    area = stride * stride
    divides = (
        index.equal(a % b, 0) for a, b in ((channels, area), (height, stride), (width, stride))
    )
    for condition in divides:
        build.require(condition, f"sizes that divide by {stride}, and channels by {area}")
    x = reshaped(build, data, (batch, channels // area, height, stride, width, stride))
    x = build.transpose(x, (0, 3, 5, 1, 2, 4))
    return reshaped(build, x, (batch, channels * area, height // stride, width // stride))


@converts("vision.roi_align")
def _roi_align(
    build: Builder,
    data: Node,
    rois: Node,
    *,
    pooled_size: Integers,
    spatial_scale: float,
    sample_ratio: int = -1,
    layout: str = "NCHW",
    mode: str = "avg",
) -> Node:
    require_one_of("mode", mode, ("avg", "max"))
    x, bins = relayout(build, data, layout, "NHWC"), per_axis(pooled_size, 2, "pooled_size")
    rois = checked_boxes(build, x, rois, bins, 5)
    result = build(
        sampling.align_boxes,
        x,
        build(multiply, take(build, rois, 1, 1, 4), spatial_scale),
        cast(build, build.reshape(take(build, rois, 1, 0, 1), rois.shape[:1]), "int32"),
        bins=bins,
        ratio=max(sample_ratio, 0),
        mode="mean" if mode == "avg" else "peak",
        is_legacy=True,
    )
    return relayout(build, result, "NHWC", layout)


@converts("vision.roi_pool")
def _roi_pool(
    build: Builder,
    data: Node,
    rois: Node,
    *,
    pooled_size: Integers,
    spatial_scale: float,
    layout: str = "NCHW",
) -> Node:
    x, bins = relayout(build, data, layout, "NHWC"), per_axis(pooled_size, 2, "pooled_size")
    boxes = checked_boxes(build, x, rois, bins, 5)
    result = build(sampling.pool_boxes, x, boxes, bins=bins, scale=spatial_scale, slack=_BIN_SLACK)
    return relayout(build, result, "NHWC", layout)
