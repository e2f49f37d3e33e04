"""Attention and rotary embeddings. Attention is spelled out, and a graph pass recognises it."""

import math
from functools import partial, reduce

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.converters.indexing import concatenate, take
from tilewright.frontends.onnx.converters.products import matmul
from tilewright.frontends.onnx.converters.shapes import unsqueeze
from tilewright.frontends.onnx.registry import converts
from tilewright.graph.ir import Node
from tilewright.graph.sizes import tensor_of_sizes
from tilewright.loops import index
from tilewright.loops.expr import Size
from tilewright.operators import elementwise, movement, reductions
from tilewright.operators.elementwise import add, less_equal, multiply, subtract, where

_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)
_DOUBLE = 11  # ONNX's number for the type


def _split_heads(build: Builder, x: Node, heads: int | None) -> Node:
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


def _join_heads(build: Builder, x: Node) -> Node:
    batch, heads, length, width = x.shape
    return build.reshape(build.transpose(x, _SWAP_HEADS_AND_TOKENS), (batch, length, heads * width))


def _repeat_heads(build: Builder, x: Node, heads: int) -> Node:
    batch, own, *rest = x.shape
    own = build.fixed(own, "number of heads")
    if own == heads:
        return x
    if own == 0 or heads % own:
        raise Error(f"{own} key and value heads cannot be shared among {heads} query heads")
    shape = (batch, own, heads // own, *rest)
    copies = build(movement.broadcast, unsqueeze(build, x, axes=(2,)), shape=shape)
    return build.reshape(copies, (batch, heads, *rest))


def _visible_keys(
    build: Builder, scores: Node, past: Size, lengths: Node | None, before: int, after: int
) -> list[Node]:
    """Conditions on a query and a key. A reach `before` or `after` of -1 has no bound."""
    queries, keys = (build(movement.positions, size=s, dtype="int64") for s in scores.shape[2:])
    conditions = []
    if lengths is None:
        offset = tensor_of_sizes((past,), (), "int64")
    else:
        lengths = build.reshape(lengths, (lengths.size, 1, 1, 1))
        offset = build(subtract, lengths, tensor_of_sizes(queries.shape, (), "int64"))
        conditions.append(build(elementwise.less, keys, lengths))
    own = build(add, unsqueeze(build, queries, axes=(1,)), offset)
    if before >= 0:
        conditions.append(build(less_equal, build(subtract, own, before), keys))
    if after >= 0:
        conditions.append(build(less_equal, keys, build(add, own, after)))
    return conditions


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
    queries = _split_heads(build, queries, q_num_heads)
    keys, values = (_split_heads(build, x, kv_num_heads) for x in (keys, values))
    if past_keys is not None and past_values is not None and lengths is None:
        keys = concatenate(build, past_keys, keys, axis=2)
        values = concatenate(build, past_values, values, axis=2)
        past = past_keys.shape[2]
    elif past_keys is not None or past_values is not None:
        raise Error("it takes past keys and past values together, and then no key lengths")
    if qk_matmul_output_mode not in range(4):
        raise Error(f"qk_matmul_output_mode={qk_matmul_output_mode} is unknown")
    heads = build.fixed(queries.shape[1], "number of heads")
    if scale is None:
        scale = max(build.fixed(queries.shape[3], "head size"), 1) ** -0.5

    flipped = build.transpose(_repeat_heads(build, keys, heads), (0, 1, 3, 2))
    scaled = capped = build(multiply, matmul(build, queries, flipped), scale)
    if softcap:
        squashed = build(elementwise.tanh, build(elementwise.divide, scaled, softcap))
        capped = build(multiply, squashed, softcap)
    reach = left_window_size, 0 if is_causal else right_window_size
    masked, conditions = capped, _visible_keys(build, capped, past, lengths, *reach)
    if mask is not None:
        mask = _lengthened(build, mask, keys.shape[2]) if pads_mask else mask
        if mask.dtype == "bool":
            conditions.append(mask)
        else:
            masked = build(add, masked, cast(build, mask, masked.dtype))
    if conditions:
        is_visible = reduce(partial(build, elementwise.logical_and), conditions)
        masked = build(where, is_visible, masked, -math.inf)

    precise = cast(build, masked, "float64") if softmax_precision == _DOUBLE else masked
    weights = cast(build, build(reductions.softmax, precise), masked.dtype)
    # A query that sees no key gives zeros.
    if mask is not None or lengths is not None or left_window_size >= 0:
        weights = build(where, build(elementwise.is_nan, weights), 0, weights)
    result = matmul(build, cast(build, weights, values.dtype), _repeat_heads(build, values, heads))
    result = cast(build, _join_heads(build, result) if is_joined else result, queries.dtype)
    return [result, keys, values, (scaled, capped, masked, weights)[qk_matmul_output_mode]]


converts("Attention", since=23)(partial(_attention, False))
converts("Attention", since=24)(partial(_attention, True))


@converts("RotaryEmbedding", since=23)
def _rotary_embedding(
    build: Builder,
    x: Node,
    cosines: Node,
    sines: Node,
    positions: Node | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Node:
    heads = _split_heads(build, x, num_heads)
    width = build.fixed(heads.shape[3], "head size")
    rotated = rotary_embedding_dim or width
    if rotated % 2 or not 0 <= rotated <= width:
        raise Error(f"it cannot rotate {rotated} of {width} features in pairs")
    half = rotated // 2

    def for_every_head(table: Node) -> Node:
        rows = table if positions is None else build(movement.gather, table, positions, axis=0)
        return unsqueeze(build, build.assume_shape(rows, (*rows.shape[:2], half)), axes=(1,))

    cosines, sines = for_every_head(cosines), for_every_head(sines)
    starts, step = ((0, 1), 2) if interleaved else ((0, half), 1)
    real, imaginary = (take(build, heads, 3, start, half, step) for start in starts)
    parts = [
        build(subtract, build(multiply, real, cosines), build(multiply, imaginary, sines)),
        build(add, build(multiply, real, sines), build(multiply, imaginary, cosines)),
    ]
    if interleaved:
        pairs = concatenate(build, *(unsqueeze(build, part, axes=(4,)) for part in parts), axis=4)
        parts = [build.reshape(pairs, (*pairs.shape[:3], rotated))]
    result = concatenate(build, *parts, take(build, heads, 3, rotated, width - rotated), axis=3)
    return _join_heads(build, result) if x.rank == 3 else result
