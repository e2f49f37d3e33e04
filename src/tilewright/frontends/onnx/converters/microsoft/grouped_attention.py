"""ONNX Runtime's attention for decoders, whose query heads share keys and values in groups."""

from dataclasses import replace
from functools import partial

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.converters.attention import (
    counting,
    join_heads,
    keep_keys,
    mixed_values,
    query_positions,
    scaled_scores,
    soft_capped,
    split_heads,
    zero_if_blind,
)
from tilewright.frontends.onnx.converters.indexing import take
from tilewright.frontends.onnx.converters.microsoft import caches
from tilewright.frontends.onnx.converters.microsoft.caches import Coding, Step, per_sequence
from tilewright.frontends.onnx.converters.microsoft.domain import converts_microsoft
from tilewright.frontends.onnx.converters.microsoft.rotary import table_rows, whole_numbers
from tilewright.frontends.onnx.converters.microsoft.scoring import split_widths, with_bias
from tilewright.frontends.onnx.converters.rotary import rotated
from tilewright.graph.ir import SIZE_LIMIT, Node
from tilewright.loops.expr import Size
from tilewright.operators import movement, reductions
from tilewright.operators.elementwise import add, minimum, multiply, subtract, where


@converts_microsoft("GroupQueryAttention")
def _group_query_attention(
    build: Builder,
    queries: Node,
    keys: Node | None,
    values: Node | None,
    past_keys: Node | None,
    past_values: Node | None,
    lasts: Node,
    total: Node,
    cosines: Node | None = None,
    sines: Node | None = None,
    positions: Node | None = None,
    bias: Node | None = None,
    sinks: Node | None = None,
    key_scale: Node | None = None,
    value_scale: Node | None = None,
    query_gain: Node | None = None,
    key_gain: Node | None = None,
    counts: Node | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float = 0.0,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float = 0.0,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> list[Node]:
    if (past_keys is None) != (past_values is None):
        raise Error("it takes past keys and past values together")
    if sliding_window_cache and (bias is not None or qk_output):
        raise Error("a sliding cache cannot have a bias or give scores. Build it with a full cache")
    if qk_output not in range(3):
        raise Error(f"qk_output={qk_output} is unknown")
    queries, keys, values = grouped_heads(build, queries, keys, values, num_heads, kv_num_heads)
    batch, _, count, _ = queries.shape
    counts = counts and per_sequence(build, counts, batch, "query lengths")
    step = Step.of(build, count, per_sequence(build, lasts, batch, "key lengths"), total, counts)

    queries = _normalised(build, queries, query_gain, q_norm_epsilon or qk_norm_epsilon)
    keys = _normalised(build, keys, key_gain, k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        positions = token_positions(build, step, count, positions)
        queries, keys = turned(build, queries, keys, cosines, sines, positions, rotary_interleaved)

    def cached(past: Node | None, new: Node, kind: str, factor: Node | None) -> caches.Update:
        coding = Coding.of(build, kind, kv_cache_bit_width, factor, new)
        slid = partial(caches.slid, window=local_window_size)
        extend = slid if sliding_window_cache else caches.appended
        update = extend(build, past, coding.encoded(build, new), step)
        return replace(update, visible=coding.decoded(build, update.visible))

    key_cache = cached(past_keys, keys, k_quant_type, key_scale)
    value_cache = cached(past_values, values, v_quant_type, value_scale)

    scores = scaled_scores(build, queries, key_cache.visible, scale or None)
    scores = with_bias(build, soft_capped(build, scores, max(softcap, 0)), bias)
    bounds = key_bounds(build, step, count, key_cache.first, causal, local_window_size)
    logits = keep_keys(build, scores, *bounds)
    if sinks is not None:
        weights = _softmax_with_sinks(build, logits, build.assume_shape(sinks, (num_heads,)))
    elif smooth_softmax == 1:
        weights = _softmax_with_sinks(build, logits, build.scalar(0, logits.dtype))
    else:
        weights = build(reductions.softmax, logits)
        weights = zero_if_blind(build, weights) if local_window_size >= 0 else weights
    result = join_heads(build, mixed_values(build, weights, value_cache.visible))
    shown = ([], [keep_keys(build, scores, *bounds, fill=0)], [weights])[qk_output]
    return [result, key_cache.present, value_cache.present, *shown]


def grouped_heads(
    build: Builder, queries: Node, keys: Node | None, values: Node | None, heads: int, groups: int
) -> tuple[Node, Node, Node]:
    """Without keys and values, the queries hold all three side by side."""
    if min(heads, groups) < 1 or any(x.rank != 3 for x in (queries, keys, values) if x):
        raise Error("it needs positive numbers of heads, and inputs of 3 axes")
    batch, count, width = queries.shape
    if keys is None and values is None:
        size = build.fixed(width, "width") // (heads + 2 * groups)
        widths = [size * number for number in (heads, groups, groups)]
        queries, keys, values = split_widths(build, queries, widths)
    if keys is None or values is None:
        raise Error("it takes keys and values together")
    queries = split_heads(build, queries, heads)
    shape = (batch, 0 if keys.shape[1] == 0 else count, groups * queries.shape[3])
    keys, values = (
        split_heads(build, build.assume_shape(x, shape), groups) for x in (keys, values)
    )
    return queries, keys, values


def _normalised(build: Builder, heads: Node, gain: Node | None, epsilon: float) -> Node:
    if gain is None:
        return heads
    gain = build.assume_shape(gain, heads.shape[3:])
    return build(multiply, build(reductions.rms_norm, heads, epsilon=epsilon), gain)


def token_positions(build: Builder, step: Step, count: Size, given: Node | None) -> Node:
    """Each token's position in the rotary tables, with the axes batch and token."""
    batch, offsets = step.starts.size, counting(build, count)
    if given is None:
        starts, stops = (build.reshape(x, (batch, 1)) for x in (step.starts, step.stops))
        # Padding that is not written may lie beyond the tables.
        return build(minimum, build(add, offsets, starts), build(subtract, stops, 1))
    given = whole_numbers(build, build.assume_shape(given, (batch, count)), "positions")
    # For whole prompts, ONNX Runtime counts on from the very first position.
    first = build(movement.slice_, given, starts=(0, 0), steps=(0, 0), sizes=given.shape)
    return build(where, step.is_first, build(add, first, offsets), given)


def turned(
    build: Builder,
    queries: Node,
    keys: Node,
    cosines: Node | None,
    sines: Node | None,
    positions: Node,
    interleaved: int,
) -> tuple[Node, Node]:
    if cosines is None or sines is None:
        raise Error("do_rotary needs tables of cosines and sines")
    tables = cosines, build.assume_shape(sines, cosines.shape)
    cosines, sines = (table_rows(build, table, positions) for table in tables)
    turn = partial(rotated, build, cosines=cosines, sines=sines, interleaved=interleaved)
    return turn(queries), keys if keys.shape[2] == 0 else turn(keys)


def key_bounds(
    build: Builder, step: Step, count: Size, first: Node, causal: int, window: int
) -> tuple[Node | None, Node]:
    """The rows strictly between which each query looks, where row 0 is at the position `first`."""
    if window >= 0 and not causal:
        raise Error("its local_window_size must be -1 unless it is causal")
    own = query_positions(build, count, build(subtract, step.starts, first))
    before = query_positions(build, 1, build(subtract, step.lengths, first))
    before = build(minimum, build(add, own, 1), before) if causal else before
    return build(subtract, own, window) if 0 <= window < SIZE_LIMIT else None, before


def _softmax_with_sinks(build: Builder, logits: Node, sinks: Node) -> Node:
    """Each head has the score of one more key, which takes weight and gives nothing."""
    column = build.reshape(sinks, (sinks.size, 1, 1))
    column = build(movement.broadcast, column, shape=(*logits.shape[:3], 1))
    weights = build(reductions.softmax, build(movement.concatenate, logits, column, axis=3))
    return take(build, weights, 3, 0, logits.shape[3])
