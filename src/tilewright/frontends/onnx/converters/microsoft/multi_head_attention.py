"""ONNX Runtime's attention on given queries, keys and values, with as many heads of each."""

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.converters.attention import (
    split_heads,
)
from tilewright.frontends.onnx.converters.control import row_at
from tilewright.frontends.onnx.converters.indexing import concatenate, take
from tilewright.frontends.onnx.converters.microsoft.domain import converts_microsoft
from tilewright.frontends.onnx.converters.microsoft.rotary import whole_numbers
from tilewright.frontends.onnx.converters.microsoft.scoring import MASKED, Scoring, split_widths
from tilewright.frontends.onnx.converters.shapes import unsqueeze
from tilewright.graph.ir import Node
from tilewright.loops import index
from tilewright.loops.expr import Size
from tilewright.operators import movement
from tilewright.operators.attention import in_range
from tilewright.operators.elementwise import add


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
    mask_filter_value: float = MASKED,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Node]:
    queries, *cached = _projections(build, queries, keys, values, bias, num_heads)
    present, past = cached, index.plain(0)
    if past_keys is not None and past_values is not None:
        if (past_keys.rank, past_values.rank) != (4, 4):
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
    scoring = Scoring(mask, attention_bias, scale, mask_filter_value, unidirectional)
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
    mask_filter_value: float = MASKED,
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
