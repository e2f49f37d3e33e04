"""Non-maximum suppression."""

from collections.abc import Callable, Sequence
from functools import partial

from tilewright.dtypes import INDEX
from tilewright.loops import arithmetic, index
from tilewright.loops.arithmetic import select
from tilewright.loops.builder import Array, Code
from tilewright.loops.expr import Expr, Size
from tilewright.loops.stmt import LoopKind
from tilewright.operators.heap import Heap, follows, sort_key
from tilewright.operators.routine import Filled, routine
from tilewright.operators.tasks import shared_if_large
from tilewright.tensors.tensor import Tensor

# A box is its two lower bounds, its two upper bounds, its area, and perhaps its class.
Box = Sequence[Expr]
_LANES = 16  # boxes that a candidate is compared with at once


@routine
def surviving_boxes(
    code: Code,
    boxes: Tensor,
    scores: Tensor,
    most_overlap: Tensor,
    least_score: Tensor | None = None,
    *,
    most: Size,
    centred: bool,
) -> Filled:
    """For each batch and class: how many boxes survive, then those boxes, best first.

    The rest of each row is left unwritten. Candidates come off a heap, so those that are never
    reached are never sorted.
    """
    batches, classes, length = scores.shape
    result = Filled((batches, classes, most + 1), "int64")
    with code.grid((batches, classes), shared_if_large((*scores.shape, most))) as (batch, kind):
        fields = sort_key(scores[0, 0, 0]).dtype, INDEX
        candidates = Heap(code, length, fields, lambda first, second: follows(second, first))
        left = code.variable(0, "left")
        with code.loop(length) as i:
            score = scores[batch, kind, i]
            with code.when(arithmetic.TRUE if least_score is None else score > least_score[()]):
                candidates.put(left, (sort_key(score, descending=True), i))
                code.store(left, left + 1)
        candidates.arrange(left)

        kept = code.array((most // _LANES + 1, 5, _LANES), boxes.dtype, "kept")
        count = code.variable(0, "count")
        with code.repeat_while((left > 0) & (count < most)):
            best = code.variable(candidates[0][1], "best")
            code.store(left, left - 1)
            candidates.sink(candidates[left], 0, left)
            given = [boxes[batch, best, field] for field in range(4)]
            box = [code.variable(value, "box") for value in _box(given, centred)]
            is_hit = partial(_overlaps, arithmetic.less, most_overlap[()], box)
            with code.when(_is_clear(code, is_hit, kept, count)):
                _keep(code, box, kept, count)
                code.store(count, count + 1)
                code.store(result[batch, kind, count], best)
        code.store(result[batch, kind, 0], count)
    return result


@routine
def unsuppressed(
    code: Code,
    boxes: Tensor,
    classes: Tensor,
    own_classes: Tensor,
    competes: Tensor,
    limit: Tensor,
    most: Tensor,
    *,
    spares_limit: bool,
) -> Filled:
    """Which boxes survive, when they come best first. All are [batch, box], and bounds are ordered.

    A survivor suppresses the later boxes whose `own_classes` equal its entry in `classes`, if they
    overlap it by `limit`, or with `spares_limit` by more. Once `most` survive, no others do.
    """
    batches, length = competes.shape
    result = Filled(competes.shape, "bool")
    compare = arithmetic.less if spares_limit else arithmetic.less_equal
    with code.loop(batches, shared_if_large((*competes.shape, length))) as batch:
        kept = code.array((length // _LANES + 1, 6, _LANES), boxes.dtype, "kept")
        count = code.variable(0, "count")
        with code.loop(length) as i:
            code.store(result[batch, i], False)
            has_room = arithmetic.not_equal(count, arithmetic.cast(most[()], INDEX))
            with code.when(competes[batch, i] & has_room):
                left, top, right, bottom = (boxes[batch, i, field] for field in range(4))
                area = (right - left) * (bottom - top)
                box = [code.variable(value, "box") for value in (left, top, right, bottom, area)]

                def is_hit(other: Box) -> Expr:
                    is_alike = arithmetic.equal(other[5], own_classes[batch, i])
                    return is_alike & _overlaps(compare, limit[()], box, other)

                with code.when(_is_clear(code, is_hit, kept, count)):
                    _keep(code, [*box, classes[batch, i]], kept, count)
                    code.store(count, count + 1)
                    code.store(result[batch, i], True)
    return result


def _box(given: Sequence[Expr], centred: bool) -> Box:
    pairs = list(zip(given[:2], given[2:], strict=True))
    lows = [a - b / 2 if centred else arithmetic.minimum(a, b) for a, b in pairs]
    highs = [a + b / 2 if centred else arithmetic.maximum(a, b) for a, b in pairs]
    return *lows, *highs, (highs[0] - lows[0]) * (highs[1] - lows[1])


def _keep(code: Code, box: Box, kept: Array, count: Expr) -> None:
    block, lane = count // _LANES, count % _LANES
    with code.when(index.equal(lane, 0)), code.loop(_LANES, LoopKind.VECTOR) as other:
        for field in range(len(box)):  # empty boxes, which suppress nothing
            code.store(kept[block, field, other], 0)
    for field, value in enumerate(box):
        code.store(kept[block, field, lane], value)


def _is_clear(code: Code, is_hit: Callable[[Box], Expr], kept: Array, count: Expr) -> Expr:
    """Whether `is_hit` holds for none of the kept boxes."""
    hits, block = code.array((_LANES,), "int32", "hits"), code.variable(0, "block")
    is_clear = code.variable(True, "is_clear")
    with code.repeat_while(is_clear & (block * _LANES < count)):
        with code.loop(_LANES, LoopKind.VECTOR) as lane:
            other = [kept[block, field, lane] for field in range(int(index.of(kept.shape[1]).low))]
            code.store(hits[lane], is_hit(other))
        width = _LANES
        while width := width // 2:
            with code.loop(width, LoopKind.VECTOR) as lane:
                code.store(hits[lane], hits[lane] + hits[lane + width])
        code.store(is_clear, arithmetic.equal(hits[0], 0))
        code.store(block, block + 1)
    return is_clear


def _overlaps(compare: Callable[..., Expr], limit: Expr, first: Box, second: Box) -> Expr:
    def shared(axis: int) -> Expr:
        lows, highs = ((first[field], second[field]) for field in (axis, axis + 2))
        # A plain choice is one instruction; a box with a NaN has no area, and so never overlaps.
        return select(highs[0] < highs[1], *highs) - select(lows[0] > lows[1], *lows)

    intersection = shared(0) * shared(1)
    ratio = intersection / (first[4] + second[4] - intersection)
    return (shared(0) > 0) & (shared(1) > 0) & compare(limit, ratio)


@routine
def listed_boxes(code: Code, survivors: Tensor, *, total: Size) -> Filled:
    """The batch, class and number of each of the `total` boxes that survived."""
    result, done = Filled((total, 3), "int64"), code.variable(0, "done")
    with (
        code.grid(survivors.shape[:2]) as row,
        code.count(0, arithmetic.cast(survivors[(*row, 0)], INDEX)) as i,
    ):
        for field, value in enumerate((*row, survivors[(*row, i + 1)])):
            code.store(result[done, field], value)
        code.store(done, done + 1)
    return result
