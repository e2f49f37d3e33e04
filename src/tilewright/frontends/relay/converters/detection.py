"""The operators that make, decode and filter boxes.

Their results have fixed shapes: the rows that count come first, and the others are -1.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.converters.indexing import concatenate, take
from tilewright.frontends.onnx.converters.reductions import position_of_extreme, total
from tilewright.frontends.onnx.converters.reductions import reduce as reduce_over
from tilewright.frontends.onnx.converters.sorting import top
from tilewright.frontends.relay.converters.elementwise import clip as clipped
from tilewright.frontends.relay.converters.elementwise import filled_like
from tilewright.frontends.relay.converters.indexing import ranked
from tilewright.frontends.relay.converters.shapes import reshaped
from tilewright.frontends.relay.registry import Floats, converts, like_onnx
from tilewright.graph.ir import Node, constant
from tilewright.operators import detection, elementwise, movement
from tilewright.operators.elementwise import (
    add,
    divide,
    exp,
    less,
    less_equal,
    logical_and,
    logical_or,
    maximum,
    minimum,
    multiply,
    subtract,
    where,
)
from tilewright.runtime.memory import Array, check_fits


def _fields(build: Builder, rows: Node, start: int, count: int = 1) -> Node:
    """Of [batch, box, field]."""
    if rows.rank != 3 or not dtypes.is_float(rows.dtype):
        raise Error("its boxes must be floats, with axes for the batch, the box and the field")
    if not 0 <= start <= build.fixed(rows.shape[2], "number of fields") - count:
        raise Error(f"its boxes have no field {start + count - 1 if start >= 0 else start}")
    return take(build, rows, 2, start, count)


def _field(build: Builder, rows: Node, number: int) -> Node:
    return build.reshape(_fields(build, rows, number), rows.shape[:2])


def _column(build: Builder, x: Node) -> Node:
    return build.reshape(x, (*x.shape, 1))


def _places(build: Builder, rows: Node) -> Node:
    return build(movement.positions, size=rows.shape[1], dtype="int64")


def _count(build: Builder, is_kept: Node) -> Node:
    return total(build, cast(build, is_kept, "int64"), (1,))


def _picked(build: Builder, rows: Node, order: Node) -> Node:
    return like_onnx("GatherND", build, rows, _column(build, order), batch_dims=1)


def _blanked(build: Builder, rows: Node, is_kept: Node) -> Node:
    return build(where, _column(build, is_kept) if rows.rank == 3 else is_kept, rows, -1)


def _kept_first(build: Builder, is_kept: Node) -> Node:
    return ranked(build, cast(build, is_kept, "uint8"))


def _compacted(build: Builder, rows: Node, is_kept: Node) -> Node:
    return _picked(build, _blanked(build, rows, is_kept), _kept_first(build, is_kept))


def _counts(build: Builder, is_kept: Node) -> Node:
    return build.reshape(cast(build, _count(build, is_kept), "int32"), is_kept.shape[:1])


def _scalar(build: Builder, tensor: Node | None, attribute: float, dtype: str) -> Node:
    """What is an attribute until TVM 0.7 is a tensor since."""
    return (
        cast(build, build.reshape(tensor, ()), dtype) if tensor else build.scalar(attribute, dtype)
    )


@converts("vision.get_valid_counts")
def _valid_counts(
    build: Builder,
    data: Node,
    threshold: Node | None = None,
    *,
    score_threshold: float = 0,
    id_index: int = 0,
    score_index: int = 1,
) -> list[Node]:
    scores = _field(build, data, score_index)
    is_valid = build(less, _scalar(build, threshold, score_threshold, data.dtype), scores)
    if id_index >= 0:
        is_valid = build(logical_and, is_valid, build(less_equal, 0, _field(build, data, id_index)))
    indices = _compacted(build, cast(build, _places(build, data), "int32"), is_valid)
    return [_counts(build, is_valid), _compacted(build, data, is_valid), indices]


@converts("vision.non_max_suppression")
def _suppress(
    build: Builder,
    data: Node,
    valid_count: Node,
    indices: Node,
    max_output_size: Node,
    threshold: Node | None = None,
    *,
    iou_threshold: float = 0.5,
    force_suppress: bool = False,
    top_k: int = -1,
    coord_start: int = 2,
    score_index: int = 1,
    id_index: int = 0,
    return_indices: bool = True,
    invalid_to_bottom: bool = False,
) -> Node | list[Node]:
    scores, places = _field(build, data, score_index), _places(build, data)
    limit = _scalar(build, threshold, iou_threshold, data.dtype)
    counts = cast(build, build.assume_shape(valid_count, data.shape[:1]), "int64")
    is_valid = build(less, places, _column(build, counts))
    # Without a positive threshold, the valid boxes pass through as they are.
    is_active = build(less, 0, limit)
    order = build(
        where, is_active, ranked(build, build(where, is_valid, scores, -math.inf)), places
    )
    rows = _picked(build, data, order)
    is_live = build(logical_and, is_valid, build(less, places, top_k)) if top_k > 0 else is_valid
    most = _scalar(build, max_output_size, -1, "int64")

    own = classes = filled_like(0, build, scores)
    if id_index >= 0:
        named = _field(build, rows, id_index)
        own = own if force_suppress else named
        classes = build(where, build(less_equal, 0, named), own, math.nan)
    ends = _fields(build, rows, coord_start, 2), _fields(build, rows, coord_start + 2, 2)
    boxes = concatenate(build, build(minimum, *ends), build(maximum, *ends), axis=2)
    competes = build(logical_and, is_live, build(less, 0, _field(build, rows, score_index)))
    survives = build(
        detection.unsuppressed, boxes, classes, own, competes, limit, most, spares_limit=False
    )
    # A box without a positive score neither suppresses nor counts, and stays while there is room.
    has_room = build(elementwise.not_equal, _count(build, survives), most)
    is_kept = build(where, competes, survives, build(logical_and, is_live, has_room))
    is_kept = build(where, is_active, is_kept, is_valid)

    if return_indices:
        numbers = cast(build, build.assume_shape(indices, scores.shape), "int32")
        numbers = _picked(build, numbers, order)
        is_kept = build(logical_and, is_kept, build(less_equal, 0, numbers))
        return [_compacted(build, numbers, is_kept), _column(build, _counts(build, is_kept))]
    if invalid_to_bottom:
        is_kept = build(logical_and, is_kept, build(less_equal, 0, _field(build, rows, 0)))
    return (_compacted if invalid_to_bottom else _blanked)(build, rows, is_kept)


def _grid(height: int, width: int, shapes: int) -> Array:
    """Each pixel's x and y, as [pixel, 1, 2]."""
    check_fits(height * width * shapes * 32, "Its anchors")
    return np.indices((height, width))[::-1].reshape(2, -1, 1).transpose(1, 2, 0)


@converts("vision.multibox_prior")
def _priors(
    build: Builder,
    data: Node,
    *,
    sizes: Floats = (1.0,),
    ratios: Floats = (1.0,),
    steps: Floats = (-1.0, -1.0),
    offsets: Floats = (0.5, 0.5),
    clip: bool = False,
) -> Node:
    if (
        data.rank != 4
        or not sizes
        or min(ratios, default=0) <= 0
        or {len(steps), len(offsets)} != {2}
    ):
        raise Error("it needs 4 axes, a size, positive ratios, 2 steps and 2 offsets")
    height, width = (build.fixed(size, "image size") for size in data.shape[2:])
    build.require(height * width > 0, "an image that is not empty")
    shapes = [(size, 1.0) for size in sizes] + [(sizes[0], ratio**0.5) for ratio in ratios[1:]]
    halves = np.array([(size * height / width * wide, size / wide) for size, wide in shapes]) / 2
    pitch = [step if step > 0 else 1 / n for step, n in zip(steps, (height, width), strict=True)]
    centres = (_grid(height, width, len(shapes)) + offsets[::-1]) * pitch[::-1]
    boxes = np.concatenate([centres - halves, centres + halves], axis=2).reshape(1, -1, 4)
    return constant((boxes.clip(0, 1) if clip else boxes).astype("float32"), build.name)


def _corners(build: Builder, centres: Node, halves: Node) -> Node:
    return concatenate(build, build(subtract, centres, halves), build(add, centres, halves), axis=2)


def _halves_of(build: Builder, boxes: Node) -> tuple[Node, Node]:
    return _fields(build, boxes, 0, 2), _fields(build, boxes, 2, 2)


@converts("vision.multibox_transform_loc")
def _decode_locations(
    build: Builder,
    cls_prob: Node,
    loc_pred: Node,
    anchor: Node,
    *,
    clip: bool = True,
    threshold: float = 0.01,
    variances: Floats = (0.1, 0.1, 0.2, 0.2),
    keep_background: bool = False,
) -> list[Node]:
    if cls_prob.rank != 3 or len(variances) != 4:
        raise Error("it needs probabilities as [batch, class, anchor], and 4 variances")
    batch, kinds, length = cls_prob.shape
    skipped = 0 if keep_background else 1
    build.require(build.fixed(kinds, "number of classes") > skipped, "a class to choose")
    candidates = take(build, cls_prob, 1, skipped, kinds - skipped)
    scores = build.reshape(reduce_over("max", build, candidates, (1,)), (batch, length))
    classes = position_of_extreme("max", build, candidates, 1, is_last=False)
    classes = cast(build, build.reshape(classes, scores.shape), scores.dtype)
    is_kept = build(less_equal, threshold, scores)
    if keep_background:  # a box below the threshold then counts as background
        classes, is_kept = build(where, is_kept, classes, 0), filled_like(True, build, is_kept)

    spread = constant(np.array(variances, loc_pred.dtype))
    scaled = build(multiply, reshaped(build, loc_pred, (batch, length, 4)), spread)
    shifts, growths = _halves_of(build, scaled)
    lows, highs = _halves_of(build, build.assume_shape(anchor, (1, length, 4)))
    extents, middles = build(subtract, highs, lows), build(divide, build(add, lows, highs), 2)
    halves = build(divide, build(multiply, build(exp, growths), extents), 2)
    boxes = _corners(build, build(add, build(multiply, shifts, extents), middles), halves)
    boxes = clipped(build, boxes, a_min=0, a_max=1) if clip else boxes
    rows = concatenate(build, _column(build, classes), _column(build, scores), boxes, axis=2)
    return [_compacted(build, rows, is_kept), _counts(build, is_kept)]


def _anchor_extents(scales: Floats, ratios: Floats, stride: int) -> Array:
    widths = [math.floor(math.sqrt(stride * stride // ratio) + 0.5) for ratio in ratios]
    shapes = [(w, math.floor(w * ratio + 0.5)) for w, ratio in zip(widths, ratios, strict=True)]
    return np.array([np.multiply(shape, scale) for shape in shapes for scale in scales])


def _any(build: Builder, conditions: Sequence[Node]) -> Node:
    """Over the conditions, and over the last axis of each."""
    return reduce(
        partial(build, logical_or), (reduce_over("max", build, c, (2,)) for c in conditions)
    )


@converts("vision.proposal")
def _proposal(
    build: Builder,
    cls_prob: Node,
    bbox_pred: Node,
    im_info: Node,
    *,
    scales: Floats = (4.0, 8.0, 16.0, 32.0),
    ratios: Floats = (0.5, 1.0, 2.0),
    feature_stride: int = 16,
    threshold: float = 0.7,
    rpn_pre_nms_top_n: int = 6000,
    rpn_post_nms_top_n: int = 300,
    rpn_min_size: int = 16,
    iou_loss: bool = False,
) -> Node:
    """Sizes count pixels, so a box from 3 to 5 is 3 wide."""
    numbers = (*scales, *ratios, feature_stride, rpn_post_nms_top_n, len(scales) * len(ratios))
    if cls_prob.rank != 4 or not all(0 < number < math.inf for number in numbers):
        raise Error("it needs 4 axes, and positive scales, ratios, stride and rpn_post_nms_top_n")
    batch, dtype, shapes = cls_prob.shape[0], cls_prob.dtype, len(scales) * len(ratios)
    height, width = (build.fixed(size, "image size") for size in cls_prob.shape[2:])
    length = height * width * shapes

    def by_anchor(x: Node, fields: int) -> Node:
        x = build.assume_shape(x, (batch, shapes * fields, height, width))
        return build.reshape(build.move_axis(x, 1, -1), (batch, length, fields))

    def table(values: Array) -> Node:
        every = np.broadcast_to(values, (height * width, shapes, 2))
        return constant(every.reshape(1, length, 2).astype(dtype))

    pixels = _grid(height, width, shapes)
    middles = table(pixels * feature_stride + (feature_stride - 1) / 2)
    extents = table(_anchor_extents(scales, ratios, feature_stride))
    deltas = by_anchor(bbox_pred, 4)
    if not iou_loss:
        shifts, growths = _halves_of(build, deltas)
        middles = build(add, build(multiply, shifts, extents), middles)
        extents = build(multiply, build(exp, growths), extents)
    boxes = _corners(build, middles, build(multiply, build(subtract, extents, 1), 0.5))
    boxes = build(add, boxes, deltas) if iou_loss else boxes

    info = build.reshape(build.assume_shape(im_info, (batch, 3)), (batch, 1, 3))
    image, least = (
        take(build, info, 2, 1, 2, -1),
        build(multiply, _fields(build, info, 2), rpn_min_size),
    )
    lows, highs = (
        build(maximum, build(minimum, end, build(subtract, image, 1)), 0)
        for end in _halves_of(build, boxes)
    )
    is_small = _any(build, [build(less, build(add, build(subtract, highs, lows), 1), least)])
    cells = build(elementwise.floor, build(divide, image, feature_stride))
    is_void = _any(build, [is_small, build(less_equal, cells, table(pixels))])
    margin = build(where, is_small, build(divide, least, 2), 0)
    boxes = concatenate(build, build(subtract, lows, margin), build(add, highs, margin), axis=2)
    foreground = take(
        build, build.assume_shape(cls_prob, (batch, 2 * shapes, height, width)), 1, shapes, shapes
    )
    scores = build.reshape(build(where, is_void, -1, by_anchor(foreground, 1)), (batch, length))

    count = min(rpn_pre_nms_top_n, length) if rpn_pre_nms_top_n > 0 else length
    best_scores, order = top(build, scores, count, 1, largest=True)
    return _best_regions(
        build, _picked(build, boxes, order), best_scores, threshold, rpn_post_nms_top_n
    )


def _best_regions(build: Builder, boxes: Node, scores: Node, threshold: float, count: int) -> Node:
    """`count` rows for each image: its number, and a survivor. Too few of those are repeated."""
    batch, alike = boxes.shape[0], filled_like(0, build, scores)
    survives = build(
        detection.unsuppressed,
        build(add, boxes, constant(np.array([0, 0, 1, 1], boxes.dtype))),
        alike,
        alike,
        cast(build, filled_like(1, build, scores), dtypes.BOOL),
        build.scalar(threshold, boxes.dtype),
        build.scalar(count, "int64"),
        spares_limit=True,
    )
    turns = build(movement.positions, size=count, dtype="int64")
    turns = build(elementwise.floor_modulo, turns, _count(build, survives))
    chosen = _picked(build, boxes, _picked(build, _kept_first(build, survives), turns))
    images = build.reshape(build(movement.positions, size=batch, dtype=boxes.dtype), (batch, 1, 1))
    images = build(movement.broadcast, images, shape=(batch, count, 1))
    return build.reshape(concatenate(build, images, chosen, axis=2), (batch * count, 5))
