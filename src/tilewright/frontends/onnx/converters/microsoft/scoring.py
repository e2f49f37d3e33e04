"""What ONNX Runtime's kinds of attention share: packed inputs, masks and biases."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.converters.attention import (
    counting,
    join_heads,
    keep_keys,
    mixed_values,
    query_positions,
    scaled_scores,
)
from tilewright.frontends.onnx.converters.indexing import take
from tilewright.frontends.onnx.converters.microsoft.rotary import whole_numbers
from tilewright.graph.ir import Node
from tilewright.graph.sizes import size_tensor
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Size
from tilewright.operators import reductions
from tilewright.operators.elementwise import add, less, less_equal, logical_and, where
from tilewright.operators.operator import replace_at

MASKED = -10000.0
_LOWEST = float(np.finfo(np.float32).min)


def split_widths(build: Builder, x: Node, widths: Sequence[Size]) -> list[Node]:
    """Parts of the last axis, which the attention kernel reads where they are."""
    if not x.rank:
        raise Error("it cannot split a scalar into queries, keys and values")
    x = build.assume_shape(x, (*x.shape[:-1], index.plain(index.total(widths))))
    starts = accumulate(widths[:-1], initial=0)
    return [take(build, x, x.rank - 1, *part) for part in zip(starts, widths, strict=True)]


def with_bias(build: Builder, scores: Node, bias: Node | None) -> Node:
    """A bias may be shared by the sequences or by the heads, which may show only in a run."""
    if bias is None:
        return scores
    bias = build.assume_shape(bias, (*bias.shape[:2], *scores.shape[2:]))
    for axis, (have, want) in enumerate(zip(bias.shape[:2], scores.shape, strict=False)):
        if have not in (1, want):
            need = f"its bias's size {build.text(have)} to be 1 or {build.text(want)}"
            build.require(index.equal(have, 1) | index.equal(have, want), need)
            step = arithmetic.select(index.equal(have, 1), 0, 1)
            bias = take(build, bias, axis, 0, want, index.plain(step))
    return build(add, scores, bias)


@dataclass(frozen=True)
class Scoring:
    """What decides the weights, beside the queries and the keys."""

    mask: Node | None
    bias: Node | None
    scale: float
    mask_filter_value: float
    unidirectional: int = 0

    def attend(
        self, build: Builder, queries: Node, keys: Node, values: Node, past: Size
    ) -> tuple[Node, Node]:
        """The result, and the scores that went into the softmax."""
        keys = build.assume_shape(keys, replace_at(queries.shape, 2, keys.shape[2]))
        values = build.assume_shape(values, (*keys.shape[:3], values.shape[3]))
        scores = scaled_scores(build, queries, keys, self.scale or None)
        if self.mask is not None:
            is_visible = _visible(build, whole_numbers(build, self.mask, "mask"), scores)
            penalty = build.scalar(self.mask_filter_value, scores.dtype)
            scores = build(add, scores, build(where, is_visible, 0, penalty))
        if self.unidirectional:
            scores = _causal(build, scores, past)
        scores = with_bias(build, scores, self.bias)
        result = mixed_values(build, build(reductions.softmax, scores), values)
        return join_heads(build, result), scores


def _visible(build: Builder, mask: Node, scores: Node) -> Node:
    batch, _, count, length = scores.shape
    if mask.rank == 1:
        return _visible_span(build, mask, batch, length)
    if mask.rank not in (2, 3):
        raise Error(f"its mask must have 1, 2 or 3 axes, not {mask.rank}")
    rows = (count,) if mask.rank == 3 else ()
    mask = build.assume_shape(mask, (batch, *rows, length))
    return build(less, 0, build.reshape(mask, (batch, 1, *(rows or (1,)), length)))


def _visible_span(build: Builder, mask: Node, batch: Size, length: Size) -> Node:
    """The mask has each sequence's end, and then their starts if it is twice that long."""
    has_starts = index.equal(mask.size, 2 * batch)
    build.require(
        index.equal(mask.size, batch) | has_starts | index.equal(mask.size, 3 * batch + 2),
        f"a mask of one or two positions for each of {build.text(batch)} sequences",
    )
    offset = index.plain(arithmetic.select(has_starts, batch, 0))
    stops, starts = (
        build.reshape(take(build, mask, 0, first, batch), (batch, 1, 1, 1)) for first in (0, offset)
    )
    starts = build(where, build(less, 0, size_tensor(offset)), starts, 0)
    keys = counting(build, length)
    return build(logical_and, build(less_equal, starts, keys), build(less, keys, stops))


def _causal(build: Builder, scores: Node, past: Size) -> Node:
    """In ONNX Runtime, the last query sees every key, even if there are more keys than queries."""
    *_, count, length = scores.shape
    beyond = query_positions(build, count, size_tensor(past + 1))
    is_earlier = build(less, beyond, size_tensor(past + count))
    before = build(where, is_earlier, beyond, size_tensor(length))
    return keep_keys(build, scores, before=before, fill=_LOWEST)
