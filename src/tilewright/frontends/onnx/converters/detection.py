"""NonMaxSuppression."""

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.converters.indexing import take
from tilewright.frontends.onnx.registry import converts
from tilewright.graph.ir import Node
from tilewright.loops import index
from tilewright.operators import detection, reductions


@converts("NonMaxSuppression")
def _suppress(
    build: Builder,
    boxes: Node,
    scores: Node,
    most_boxes: Node | None = None,
    most_overlap: Node | None = None,
    least_score: Node | None = None,
    *,
    center_point_box: int = 0,
) -> Node:
    if scores.rank != 3 or {boxes.dtype, scores.dtype} != {"float32"}:
        raise Error("it needs float32 boxes, and float32 scores with three axes")
    if center_point_box not in (0, 1):
        raise Error(f"center_point_box={center_point_box} is unknown")
    batches, _, length = scores.shape
    boxes = build.assume_shape(boxes, (batches, length, 4))
    wanted = build.values(build.reshape(most_boxes, ()), "number of boxes")[0] if most_boxes else 0
    limits = [most_overlap or build.scalar(0, "float32"), *filter(None, [least_score])]
    survivors = build(
        detection.surviving_boxes,
        boxes,
        scores,
        *(build.reshape(limit, ()) for limit in limits),
        most=index.plain(index.minimum(index.maximum(wanted, 0), length)),
        centred=bool(center_point_box),
    )
    counts = take(build, survivors, 2, 0, 1)
    (total,) = build.read_sizes(build(reductions.reduce, counts, axes=(0, 1), reducer="sum"))
    return build(detection.listed_boxes, survivors, total=total)
