"""The layers that hybrid language models have in place of attention, with a state of fixed size."""

import math

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.iteration import Iteration, loop
from tilewright.frontends.onnx.converters.activations import swish
from tilewright.frontends.onnx.converters.control import row_at
from tilewright.frontends.onnx.converters.indexing import concatenate, take
from tilewright.frontends.onnx.converters.microsoft.domain import (
    converts_microsoft,
    refuse_for_gpus,
)
from tilewright.frontends.onnx.converters.reductions import total
from tilewright.frontends.onnx.converters.shapes import unsqueeze
from tilewright.frontends.onnx.converters.windows import convolution
from tilewright.graph.ir import Node
from tilewright.loops import index
from tilewright.loops.expr import Shape
from tilewright.operators import movement
from tilewright.operators.elementwise import add, exp, multiply, sigmoid, softplus, subtract
from tilewright.operators.quantisation import repeat_for_blocks

# Whether each has a decay, and whether it first takes away what the state holds for the key.
_RULES = {
    "linear": (False, False),
    "gated": (True, False),
    "delta": (False, True),
    "gated_delta": (True, True),
}


@converts_microsoft("CausalConvWithState")
def _causal_convolution(
    build: Builder,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    past: Node | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    input_channel_offset: int = 0,
    input_channels: int = 0,
    ndim: int = 1,
    state_channels_last: int = -1,
    state_length: int = 0,
    state_update_capacity: int = 0,
    state_window: int = 0,
) -> list[Node]:
    refuse_for_gpus(
        input_channel_offset=input_channel_offset,
        input_channels=input_channels,
        ndim=ndim != 1,
        state_channels_last=state_channels_last not in (-1, channels_last),
        state_length=state_length,
        state_update_capacity=state_update_capacity,
        state_window=state_window,
    )
    if activation not in ("none", "silu", "swish") or dilation < 1:
        raise Error("it needs a positive dilation, and the activation 'none', 'silu' or 'swish'")
    if weight.rank != 3 or x.rank < 3 or (x.rank > 3 and not channels_last):
        raise Error("its input and its weights need 3 axes")
    channels, _, taps = (build.fixed(size, "weights' size") for size in weight.shape)
    x = x if channels_last else build.move_axis(x, 1, -1)
    batch, length, *features = x.shape
    build.require_equal(index.product(features), channels, "the numbers of channels")
    kept = (taps - 1) * dilation
    if channels_last:
        past = _state(build, past, (batch, kept, *features), x.dtype)
    else:
        past = build.move_axis(_state(build, past, (batch, channels, kept), x.dtype), 1, -1)
    whole = concatenate(build, past, x, axis=1)
    images = build.move_axis(build.reshape(whole, (batch, whole.shape[1], channels)), -1, 1)
    y = convolution(build, images, weight, bias, dilations=(dilation,), group=channels)
    y = build.reshape(build.move_axis(y, 1, -1), x.shape)
    results = y if activation == "none" else swish(build, y), take(build, whole, 1, length, kept)
    return [result if channels_last else build.move_axis(result, -1, 1) for result in results]


@converts_microsoft("LinearAttentionGate")
def _gates(
    build: Builder, decay: Node, bias: Node, scale: Node, rate: Node | None = None
) -> list[Node]:
    decay = build(multiply, build(softplus, build(add, decay, bias)), scale)
    return [decay] if rate is None else [decay, build(sigmoid, rate)]


@converts_microsoft("LinearAttention")
def _linear_attention(
    build: Builder,
    queries: Node,
    keys: Node,
    values: Node,
    past: Node | None = None,
    decay: Node | None = None,
    rate: Node | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,  # a hint for another method
    scale: float = 0.0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> list[Node]:
    refuse_for_gpus(state_window=state_window)
    if update_rule not in _RULES:
        raise Error(f"its update_rule {update_rule!r} is not among {', '.join(_RULES)}")
    decays, corrects = _RULES[update_rule]
    if (decays and decay is None) or (corrects and rate is None):
        raise Error(f"the rule {update_rule!r} needs a decay or a beta that it lacks")
    if queries.rank != 3 or min(kv_num_heads, q_num_heads) < 1:
        raise Error("its queries need 3 axes, and its numbers of heads must be positive")
    batch, length, _ = queries.shape
    heads, readers = kv_num_heads, max(q_num_heads, kv_num_heads)

    def width(x: Node, count: int) -> int:
        size = build.fixed(build.assume_shape(x, (batch, length, *x.shape[-1:])).shape[2], "width")
        return _quotient(size, count)

    def by_head(x: Node, size: int, count: int) -> Node:
        """Neighbouring heads share one of `x`, if that has fewer than `count`."""
        own = width(x, size)
        x = build.assume_shape(x, (batch, length, own * size))
        x = build.reshape(x, (batch, length, own, size))
        block = _quotient(count, own)
        return x if block == 1 else build(repeat_for_blocks, x, axis=2, block=block, size=count)

    depth, features = width(queries, q_num_heads), width(values, heads)
    shape = (batch, length, heads, _quotient(readers, heads), depth, 1)
    queries = build.reshape(by_head(queries, depth, readers), shape)
    keys = unsqueeze(build, by_head(keys, depth, heads), axes=(-1,))
    values = unsqueeze(build, by_head(values, features, heads), axes=(-2,))
    fades = rates = None
    if decay and decays:
        fades = unsqueeze(build, build(exp, by_head(decay, width(decay, heads), heads)), axes=(-1,))
    if rate and corrects:
        rates = unsqueeze(build, by_head(rate, 1, heads), axes=(-1,))

    def step(iteration: Node, state: Node) -> Iteration:
        (time,) = build.read_sizes(iteration)
        query, key, value = (row_at(build, x, time, 1) for x in (queries, keys, values))
        if fades:
            state = build(multiply, state, row_at(build, fades, time, 1))
        if rates:
            value = build(subtract, value, total(build, build(multiply, state, key), (2,)))
            value = build(multiply, value, row_at(build, rates, time, 1))
        state = build(add, state, build(multiply, key, value))
        read = total(build, build(multiply, unsqueeze(build, state, axes=(2,)), query), (3,))
        return Iteration([state], [build(multiply, read, scale or 1 / math.sqrt(depth))])

    initial = _state(build, past, (batch, heads, depth, features), values.dtype)
    (present,), (rows,) = loop(build, length, [initial], step)
    rows = build.reshape(rows, (length, batch, readers * features))
    return [build.transpose(rows, (1, 0, 2)), present]


def _quotient(size: int, part: int) -> int:
    if not size or size % part:
        raise Error(f"its widths and numbers of heads do not fit: {part} does not divide {size}")
    return size // part


def _state(build: Builder, past: Node | None, shape: Shape, dtype: str) -> Node:
    if past is None:
        return build(movement.broadcast, build.scalar(0, dtype), shape=shape)
    return build.assume_shape(past, shape)
