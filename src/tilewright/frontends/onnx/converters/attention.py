"""Attention and its pieces. It is spelled out, and a graph pass recognises it."""

import math
from functools import partial

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.converters.indexing import concatenate
from tilewright.frontends.onnx.converters.products import matmul
from tilewright.frontends.onnx.converters.shapes import unsqueeze
from tilewright.frontends.onnx.registry import converts
from tilewright.graph.ir import SIZE_LIMIT, Node
from tilewright.graph.sizes import size_tensor
from tilewright.loops import index
from tilewright.loops.expr import Size
from tilewright.operators import elementwise, movement, reductions
from tilewright.operators.attention import keep_if_less
from tilewright.operators.elementwise import add, maximum, minimum, multiply, subtract, where

_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)
_DOUBLE = 11  # ONNX's number for the type


def split_heads(build: Builder, x: Node, heads: int | None) -> Node:
    """With the axes batch, head, token and feature."""
    if x.rank == 4:
        return x
    if x.rank != 3 or heads is None or heads < 1:
        raise Error("its inputs need 4 axes, or 3 and a number of heads")
    width = build.fixed(x.shape[2], "width")
    if width % heads:
        raise Error(f"{heads} heads do not divide a width of {width}")
    split = build.reshape(x, (*x.shape[:2], heads, width // heads))
    return build.transpose(split, _SWAP_HEADS_AND_TOKENS)


def join_heads(build: Builder, x: Node) -> Node:
    batch, heads, length, width = x.shape
    return build.reshape(build.transpose(x, _SWAP_HEADS_AND_TOKENS), (batch, length, heads * width))


def _repeat_heads(build: Builder, x: Node, heads: Size) -> Node:
    batch, own, *rest = x.shape
    own, heads = (build.fixed(count, "number of heads") for count in (own, heads))
    if own == heads:
        return x
    if own == 0 or heads % own:
        raise Error(f"{own} key and value heads cannot be shared among {heads} query heads")
    shape = (batch, own, heads // own, *rest)
    copies = build(movement.broadcast, unsqueeze(build, x, axes=(2,)), shape=shape)
    return build.reshape(copies, (batch, heads, *rest))


def scaled_scores(build: Builder, queries: Node, keys: Node, scale: float | None) -> Node:
    """With the axes batch, head, query and key."""
    if scale is None:
        scale = max(build.fixed(queries.shape[3], "head size"), 1) ** -0.5
    keys = _repeat_heads(build, keys, queries.shape[1])
    return build(multiply, matmul(build, queries, build.transpose(keys, (0, 1, 3, 2))), scale)


def soft_capped(build: Builder, scores: Node, cap: float) -> Node:
    if not cap:
        return scores
    return build(multiply, build(elementwise.tanh, build(elementwise.divide, scores, cap)), cap)


def counting(build: Builder, size: Size) -> Node:
    return build(movement.positions, size=size, dtype="int64")


def query_positions(build: Builder, count: Size, starts: Node) -> Node:
    """With the axes of the scores, given the first query's position in each sequence or in all."""
    offsets = build.reshape(starts, (starts.size, 1, 1, 1))
    return build(add, build.reshape(counting(build, count), (count, 1)), offsets)


def keep_keys(
    build: Builder,
    scores: Node,
    after: Node | None = None,
    before: Node | None = None,
    fill: float = -math.inf,
) -> Node:
    """Hides the keys that are not strictly between two positions, which each query may choose."""
    length = scores.shape[-1]
    keys = build(movement.positions, size=length, dtype="int32")

    def narrowed(bound: Node) -> Node:
        """As wide as a score, so that one vector of each covers the same queries."""
        clamped = build(minimum, build(maximum, bound, -1), size_tensor(length))
        return cast(build, clamped, "int32")

    if after is not None:
        scores = build(keep_if_less, narrowed(after), keys, scores, fill=fill)
    if before is not None:
        scores = build(keep_if_less, keys, narrowed(before), scores, fill=fill)
    return scores


def zero_if_blind(build: Builder, weights: Node) -> Node:
    """A query that sees no key gives zeros."""
    return build(where, build(elementwise.is_nan, weights), 0, weights)


def mixed_values(build: Builder, weights: Node, values: Node) -> Node:
    return matmul(build, weights, _repeat_heads(build, values, weights.shape[1]))


def _within_reach(
    build: Builder, scores: Node, past: Size, lengths: Node | None, left: int, right: int
) -> Node:
    """A reach to the `left` or the `right` of -1 has no bound."""
    count, before = scores.shape[2], None
    if lengths is None:
        starts = size_tensor(past)
    else:
        before = build.reshape(lengths, (lengths.size, 1, 1, 1))
        starts = build(subtract, before, size_tensor(count))
    own = query_positions(build, count, starts)
    if 0 <= right < SIZE_LIMIT:
        beyond = build(add, own, right + 1)
        before = beyond if before is None else build(minimum, before, beyond)
    after = build(subtract, own, left + 1) if 0 <= left < SIZE_LIMIT else None
    return keep_keys(build, scores, after, before)


def _lengthened(build: Builder, mask: Node, length: Size) -> Node:
    """Keys beyond the end of the mask are hidden."""
    if not mask.rank or not isinstance(mask.shape[-1], int) or mask.shape[-1] == length:
        return mask
    missing = build.natural(length - mask.shape[-1], "number of keys beyond the mask")
    padding = (*[(0, 0)] * (mask.rank - 1), (0, missing))
    fill = False if mask.dtype == "bool" else -math.inf
    return build(movement.pad, mask, padding=padding, fill=fill)


def _attention(
    pads_mask: bool,
    build: Builder,
    queries: Node,
    keys: Node,
    values: Node,
    mask: Node | None = None,
    past_keys: Node | None = None,
    past_values: Node | None = None,
    lengths: Node | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Node]:
    is_joined, past = queries.rank == 3, index.plain(0)
    queries = split_heads(build, queries, q_num_heads)
    keys, values = (split_heads(build, x, kv_num_heads) for x in (keys, values))
    if past_keys is not None and past_values is not None and lengths is None:
        keys = concatenate(build, past_keys, keys, axis=2)
        values = concatenate(build, past_values, values, axis=2)
        past = past_keys.shape[2]
    elif past_keys is not None or past_values is not None:
        raise Error("it takes past keys and past values together, and then no key lengths")
    if qk_matmul_output_mode not in range(4):
        raise Error(f"qk_matmul_output_mode={qk_matmul_output_mode} is unknown")

    scaled = scaled_scores(build, queries, keys, scale)
    masked = capped = soft_capped(build, scaled, softcap)
    if mask is not None:
        mask = _lengthened(build, mask, keys.shape[2]) if pads_mask else mask
        if mask.dtype == "bool":
            masked = build(where, mask, masked, -math.inf)
        else:
            masked = build(add, masked, cast(build, mask, masked.dtype))
    reach = left_window_size, 0 if is_causal else right_window_size
    masked = _within_reach(build, masked, past, lengths, *reach)

    precise = cast(build, masked, "float64") if softmax_precision == _DOUBLE else masked
    weights = cast(build, build(reductions.softmax, precise), masked.dtype)
    if mask is not None or lengths is not None or left_window_size >= 0:
        weights = zero_if_blind(build, weights)
    result = mixed_values(build, cast(build, weights, values.dtype), values)
    result = cast(build, join_heads(build, result) if is_joined else result, queries.dtype)
    return [result, keys, values, (scaled, capped, masked, weights)[qk_matmul_output_mode]]


converts("Attention", since=23)(partial(_attention, False))
converts("Attention", since=24)(partial(_attention, True))
