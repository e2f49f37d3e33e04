"""ONNX Runtime's rotary position embeddings."""

from collections.abc import Sequence

import numpy as np

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.converters.attention import counting, join_heads, split_heads
from tilewright.frontends.onnx.converters.control import row_at
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.converters.indexing import take
from tilewright.frontends.onnx.converters.microsoft.domain import converts_microsoft
from tilewright.frontends.onnx.converters.rotary import pair_count, rotated
from tilewright.graph.ir import Node, constant
from tilewright.operators import movement
from tilewright.operators.attention import in_range
from tilewright.operators.elementwise import add, multiply, where
from tilewright.tensors.evaluate import Array


def whole_numbers(build: Builder, x: Node, role: str) -> Node:
    if not dtypes.is_integer(x.dtype):
        raise Error(f"its {role} must be integers, not {x.dtype}")
    return cast(build, x, "int64")


def table_rows(build: Builder, table: Node, positions: Node, pairs: int | None = None) -> Node:
    """The cosines or sines at the positions, of which none counts from the end."""
    width = _table_width(build, table)
    if pairs is not None and pairs > width:
        raise Error(f"it rotates {pairs} pairs of features, but its tables have {width} columns")
    if pairs is not None and pairs < width:  # ONNX Runtime reads on as if it had no spare columns
        elements = take(build, build.reshape(table, (table.size,)), 0, 0, table.shape[0] * pairs)
        table = build.reshape(elements, (table.shape[0], pairs))
    rows = build(in_range, whole_numbers(build, positions, "positions"), size=table.shape[0])
    return build(movement.gather, table, rows, axis=0)


def _table_width(build: Builder, table: Node) -> int:
    if table.rank != 2:
        raise Error("its tables of cosines and sines must have 2 axes")
    return build.fixed(table.shape[1], "tables' width")


def _heads(build: Builder, x: Node, cosines: Node, count: int) -> Node:
    """Without a count, the heads are as wide as the tables rotate."""
    if x.rank == 3 and not count:
        count = build.fixed(x.shape[2], "width") // max(2 * _table_width(build, cosines), 1)
    return split_heads(build, x, count)


@converts_microsoft("RotaryEmbedding")
def _rotary_embedding(
    build: Builder,
    x: Node,
    positions: Node,
    cosines: Node,
    sines: Node,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,  # only lifts a check of the length against the tables
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,  # ONNX Runtime ignores it
) -> Node:
    heads = _heads(build, x, cosines, num_heads)
    batch, _, length, _ = heads.shape
    if positions.rank < 2:
        build.require_equal(positions.size, 1, "the number of first positions")
        first = whole_numbers(build, build.reshape(positions, (1, 1)), "positions")
        positions = build(add, counting(build, length), first)
    else:
        positions = build.assume_shape(positions, (batch, length))
    pairs = pair_count(build, heads, rotary_embedding_dim)
    cosines, sines = (table_rows(build, table, positions, pairs) for table in (cosines, sines))
    result = rotated(build, heads, cosines, sines, interleaved)
    return join_heads(build, result) if x.rank == 3 else result


@converts_microsoft("MRotaryEmbedding")
def _multimodal_rotary_embedding(
    build: Builder,
    x: Node,
    positions: Node,
    cosines: Node,
    sines: Node,
    *,
    mrope_section: Sequence[int],
    interleaved: int = 0,
    is_packed_batching: int = 0,
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Node:
    """A token has a time, a height and a width, and each pair of features turns by one of them."""
    heads = _heads(build, x, cosines, num_heads)
    pairs = pair_count(build, heads, rotary_embedding_dim)
    positions = build.assume_shape(positions, (3, heads.shape[0], heads.shape[2]))
    owners = _owners(mrope_section, mrope_layout, pairs)

    def for_tokens(table: Node) -> Node:
        rows = table_rows(build, table, positions, pairs)
        result = row_at(build, rows, 0)
        for stream in (1, 2):
            result = build(where, constant(owners == stream), row_at(build, rows, stream), result)
        return build(multiply, result, scale)

    result = rotated(build, heads, for_tokens(cosines), for_tokens(sines), interleaved)
    return join_heads(build, result) if x.rank == 3 else result


def _owners(sections: Sequence[int], layout: int, pairs: int) -> Array:
    """Which of the three positions each pair follows."""
    are_counts = np.shape(sections) == (3,) and all(isinstance(n, int) and n >= 0 for n in sections)
    if not are_counts or sum(sections) != pairs:
        raise Error(f"its mrope_section must divide {pairs} pairs of features into 3 parts")
    if layout not in (0, 1):
        raise Error(f"mrope_layout={layout} is unknown")
    if layout == 0:
        return np.repeat(np.arange(3), sections)
    owners = np.zeros(pairs, np.int64)
    for stream in (1, 2):
        owners[stream : 3 * sections[stream] : 3] = stream
    return owners
