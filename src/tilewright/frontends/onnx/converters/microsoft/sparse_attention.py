"""ONNX Runtime's attention over some blocks of keys, as in Phi-3-small."""

import math
from itertools import pairwise

import numpy as np

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.converters.attention import (
    join_heads,
    keep_keys,
    mixed_values,
    scaled_scores,
)
from tilewright.frontends.onnx.converters.microsoft import caches
from tilewright.frontends.onnx.converters.microsoft.caches import Step, per_sequence
from tilewright.frontends.onnx.converters.microsoft.domain import converts_microsoft
from tilewright.frontends.onnx.converters.microsoft.grouped_attention import (
    grouped_heads,
    key_bounds,
    token_positions,
    turned,
)
from tilewright.graph.ir import Node, constant
from tilewright.loops import index
from tilewright.loops.expr import Shape
from tilewright.operators import movement, reductions
from tilewright.operators.attention import in_range
from tilewright.operators.elementwise import floor_divide, subtract, where
from tilewright.operators.quantisation import repeat_for_blocks
from tilewright.tensors.evaluate import Array


@converts_microsoft("SparseAttention")
def _sparse_attention(
    build: Builder,
    queries: Node,
    keys: Node | None,
    values: Node | None,
    past_keys: Node,
    past_values: Node,
    row_starts: Node,
    columns: Node,
    total: Node,
    lengths: Node,
    cosines: Node | None = None,
    sines: Node | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    sparse_block_size: int,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
) -> list[Node]:
    """All scores are computed, and then masked."""
    queries, keys, values = grouped_heads(build, queries, keys, values, num_heads, kv_num_heads)
    batch, _, count, _ = queries.shape
    lasts = build(subtract, per_sequence(build, lengths, batch, "key lengths"), 1)
    step = Step.of(build, count, lasts, total)
    positions = token_positions(build, step, count, None)
    if do_rotary:
        queries, keys = turned(build, queries, keys, cosines, sines, positions, rotary_interleaved)
    key_cache = caches.appended(build, past_keys, keys, step)
    value_cache = caches.appended(build, past_values, values, step)

    scores = scaled_scores(build, queries, key_cache.visible, scale or None)
    layouts = _layouts(build.known(row_starts, "block rows"), build.known(columns, "block columns"))
    is_visible = _in_layouts(build, layouts, sparse_block_size, positions, scores.shape)
    bounds = key_bounds(build, step, count, key_cache.first, causal=1, window=-1)
    logits = keep_keys(build, build(where, is_visible, scores, -math.inf), *bounds)
    result = mixed_values(build, build(reductions.softmax, logits), value_cache.visible)
    return [join_heads(build, result), key_cache.present, value_cache.present]


def _layouts(row_starts: Array, columns: Array) -> Array:
    """Whether each block of queries sees each block of keys, from compressed sparse rows."""
    are_tables = all(x.ndim == 2 and x.dtype.kind == "i" for x in (row_starts, columns))
    if not are_tables or not row_starts.size or len(row_starts) != len(columns):
        raise Error("its block rows and columns must be integers, with a row for each layout")
    count = row_starts.shape[1] - 1
    layouts = np.zeros((len(columns), count, count), bool)
    for layout, starts, listed in zip(layouts, row_starts, columns, strict=True):
        for row, (start, stop) in zip(layout, pairwise(starts), strict=True):
            seen = listed[start:stop]
            if not 0 <= start <= stop <= len(listed) or ((seen < 0) | (seen >= count)).any():
                raise Error(f"its block rows and columns must lie within {count} blocks")
            row[seen] = True
    return layouts


def _in_layouts(build: Builder, layouts: Array, block: int, positions: Node, shape: Shape) -> Node:
    """A mask for scores of that shape. The heads take the layouts in turn."""
    batch, heads, count, length = shape
    kinds, blocks, _ = layouts.shape
    if block < 1 or heads % kinds != 0:
        raise Error("it needs a positive sparse_block_size, and as many heads for each layout")
    build.require(index.of(length) <= blocks * block, f"at most {blocks * block} tokens")
    rows = build(in_range, build(floor_divide, positions, block), size=blocks)
    seen = build.move_axis(build(movement.gather, constant(layouts), rows, axis=1), 0, 1)
    seen = build.reshape(seen, (batch, 1, kinds, count, blocks))
    seen = build(movement.broadcast, seen, shape=(batch, heads // kinds, kinds, count, blocks))
    seen = build.reshape(seen, (batch, heads, count, blocks))
    return build(repeat_for_blocks, seen, axis=3, block=block, size=length)
