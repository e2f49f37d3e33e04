"""ONNX Runtime's attention in which every head has keys of its own."""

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
    size_tensor,
    split_heads,
)
from tilewright.frontends.onnx.converters.control import row_at
from tilewright.frontends.onnx.converters.indexing import concatenate, take
from tilewright.frontends.onnx.converters.microsoft.domain import converts_microsoft
from tilewright.frontends.onnx.converters.microsoft.rotary import whole_numbers
from tilewright.frontends.onnx.converters.products import matmul
from tilewright.frontends.onnx.converters.quantisation import integer_matmul
from tilewright.frontends.onnx.converters.shapes import unsqueeze
from tilewright.graph.ir import Node
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Size
from tilewright.operators import movement, reductions
from tilewright.operators.attention import in_range
from tilewright.operators.elementwise import add, less, less_equal, logical_and, multiply, where
from tilewright.operators.operator import replace_at
from tilewright.operators.quantisation import dequantise

_MASKED = -10000.0
_LOWEST = float(np.finfo(np.float32).min)


def split_widths(build: Builder, x: Node, widths: Sequence[Size]) -> list[Node]:
    """Parts of the last axis, which the attention kernel reads where they are."""
    if not x.rank:
        raise Error("it cannot split a scalar into queries, keys and values")
    x = build.assume_shape(x, (*x.shape[:-1], index.plain(index.total(widths))))
    starts = accumulate(widths[:-1], initial=0)
    return [take(build, x, x.rank - 1, *part) for part in zip(starts, widths, strict=True)]


def biased(build: Builder, scores: Node, bias: Node | None) -> Node:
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
class _Scoring:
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
        scores = biased(build, scores, self.bias)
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


def _self_attention(
    build: Builder,
    projected: Node,
    past: Node | None,
    scoring: _Scoring,
    heads: int,
    widths: Sequence[int] | None = None,
) -> list[Node]:
    """The past and the present have a first axis for the keys and the values."""
    if projected.rank != 3:
        raise Error("its input must have 3 axes")
    widths = widths or [build.fixed(projected.shape[2], "width") // 3] * 3
    if np.shape(widths) != (3,) or min(widths) < 1:
        raise Error("it needs a positive width for each of its queries, keys and values")
    queries, *cached = (
        split_heads(build, x, heads) for x in split_widths(build, projected, widths)
    )
    if past is not None:
        past = build.assume_shape(past, (2, *queries.shape[:2], *past.shape[3:4], queries.shape[3]))
        cached = [concatenate(build, row_at(build, past, n), cached[n], axis=2) for n in (0, 1)]
    keys, values = cached
    result, _ = scoring.attend(build, queries, keys, values, past.shape[3] if past else 0)
    if keys.shape != values.shape:
        return [result]
    return [result, concatenate(build, *(unsqueeze(build, x, axes=(0,)) for x in cached), axis=0)]


def _unless_placeholder(mask: Node | None) -> Node | None:
    """A mask with a single column stands for none."""
    return None if mask is None or mask.shape[1:] == (1,) else mask


def _refuse_shared_buffer(past_present_share_buffer: int) -> None:
    if past_present_share_buffer:
        raise Error("its shared buffer is for ONNX Runtime on a GPU. Optimise the model for a CPU")


@converts_microsoft("Attention")
def _attention(
    build: Builder,
    x: Node,
    weights: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    past: Node | None = None,
    attention_bias: Node | None = None,
    past_length: Node | None = None,  # only for a shared buffer
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = _MASKED,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] | None = None,
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Node]:
    _refuse_shared_buffer(past_present_share_buffer)
    if do_rotary:
        raise Error("do_rotary is for ONNX Runtime on a GPU. Optimise the model for a CPU")
    projected = matmul(build, x, weights)
    projected = projected if bias is None else build(add, projected, bias)
    mask = _unless_placeholder(mask)
    scoring = _Scoring(mask, attention_bias, scale, mask_filter_value, unidirectional)
    return _self_attention(build, projected, past, scoring, num_heads, qkv_hidden_sizes)


@converts_microsoft("QAttention")
def _quantised_attention(
    build: Builder,
    x: Node,
    weights: Node,
    bias: Node,
    x_scale: Node,
    weight_scale: Node,
    mask: Node | None = None,
    x_zero: Node | None = None,
    weight_zero: Node | None = None,
    past: Node | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = _MASKED,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Node]:
    _refuse_shared_buffer(past_present_share_buffer)
    if do_rotary:
        raise Error("ONNX Runtime ignores its do_rotary. Quantise a model optimised for a CPU")
    sums = integer_matmul(build, x, weights, x_zero, weight_zero)
    factor = build(multiply, build.reshape(x_scale, ()), weight_scale)
    projected = build(add, build(dequantise, sums, factor), bias)
    scoring = _Scoring(_unless_placeholder(mask), None, scale, mask_filter_value, unidirectional)
    return _self_attention(build, projected, past, scoring, num_heads)


@converts_microsoft("MultiHeadAttention")
def _multi_head_attention(
    build: Builder,
    queries: Node,
    keys: Node | None = None,
    values: Node | None = None,
    bias: Node | None = None,
    mask: Node | None = None,
    attention_bias: Node | None = None,
    past_keys: Node | None = None,
    past_values: Node | None = None,
    past_length: Node | None = None,
    beams: Node | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = _MASKED,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Node]:
    queries, *cached = _projections(build, queries, keys, values, bias, num_heads)
    present, past = cached, index.plain(0)
    if past_keys is not None and past_values is not None:
        if past_keys.rank != 4:
            raise Error("its past must have 4 axes")
        pairs = list(zip((past_keys, past_values), cached, strict=True))
        if past_length is None:
            past = past_keys.shape[2]
            present = cached = [concatenate(build, *pair, axis=2) for pair in pairs]
        else:
            (past,) = build.values(build.reshape(past_length, ()), "past length")
            past = build.natural(past, "past length")
            present = [_written(build, old, new, past) for old, new in pairs]
            cached = [
                concatenate(build, _history(build, old, past, beams), new, axis=2)
                for old, new in pairs
            ]
    elif past_keys is not None or past_values is not None:
        raise Error("it takes past keys and past values together")
    scoring = _Scoring(mask, attention_bias, scale, mask_filter_value, unidirectional)
    result, scores = scoring.attend(build, queries, cached[0], cached[1], past)
    return [result, *present, scores]


@converts_microsoft("DecoderMaskedMultiHeadAttention")
def _decoder_attention(
    build: Builder,
    queries: Node,
    keys: Node | None = None,
    values: Node | None = None,
    mask: Node | None = None,
    attention_bias: Node | None = None,
    past_keys: Node | None = None,
    past_values: Node | None = None,
    past_length: Node | None = None,
    beam_count: Node | None = None,  # the shape of `beams` says the same
    beams: Node | None = None,
    bias: Node | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = _MASKED,
    output_qk: int = 0,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
) -> list[Node]:
    cache = past_keys, past_values, past_length, beams
    return _multi_head_attention(
        build,
        *(queries, keys, values, bias, mask, attention_bias, *cache),
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
    )


def _projections(
    build: Builder,
    queries: Node,
    keys: Node | None,
    values: Node | None,
    bias: Node | None,
    heads: int,
) -> list[Node]:
    """Queries, keys and values in heads. Those that come in heads already have their bias."""
    given = [x for x in (queries, keys, values) if x is not None]
    parts = [part for x in given for part in _unpacked(build, x)]
    if len(parts) != 3 or parts[0].rank != 3:
        raise Error("it needs queries, keys and values, either separate or packed along 5 axes")
    if bias is not None:
        widths = [index.product(split_heads(build, x, heads).shape[1::2]) for x in parts]
        pairs = zip(parts, split_widths(build, bias, widths), strict=True)
        parts = [build(add, x, own) if x.rank == 3 else x for x, own in pairs]
    return [split_heads(build, x, heads) for x in parts]


def _unpacked(build: Builder, x: Node) -> list[Node]:
    if x.rank != 5:
        return [x]
    batch, length, heads, count, width = x.shape
    parts = (row_at(build, x, n, axis=3) for n in range(build.fixed(count, "number of parts")))
    return [build.reshape(part, (batch, length, heads * width)) for part in parts]


def _written(build: Builder, buffer: Node, new: Node, start: Size) -> Node:
    """A cache of a fixed length, with new rows from `start` on."""
    stop = index.plain(start + new.shape[2])
    spare = build.natural(buffer.shape[2] - stop, "cache's spare length")
    parts = take(build, buffer, 2, 0, start), new, take(build, buffer, 2, stop, spare)
    return build.assume_shape(concatenate(build, *parts, axis=2), buffer.shape)


def _history(build: Builder, buffer: Node, length: Size, beams: Node | None) -> Node:
    """A cache's first rows. In a beam search, each is from the beam that `beams` names for it."""
    rows = take(build, buffer, 2, 0, length)
    if beams is None:
        return rows
    beams = build.assume_shape(beams, (*beams.shape[:2], buffer.shape[2]))
    searches, count, _ = beams.shape
    build.require_equal(index.product((searches, count)), rows.shape[0], "the numbers of beams,")
    shape = (searches, count, *rows.shape[1:])
    chosen = build(
        in_range, take(build, whole_numbers(build, beams, "beams"), 2, 0, length), size=count
    )
    chosen = build(movement.broadcast, unsqueeze(build, chosen, axes=(2, 4)), shape=shape)
    gathered = build(movement.gather_elements, build.reshape(rows, shape), chosen, axis=1)
    return build.reshape(gathered, rows.shape)
