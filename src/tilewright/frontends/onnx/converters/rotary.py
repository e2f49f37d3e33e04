"""Rotary position embeddings."""

import numpy as np

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.converters.attention import join_heads, split_heads
from tilewright.frontends.onnx.converters.control import reversed_along
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.converters.indexing import concatenate, take
from tilewright.frontends.onnx.registry import converts
from tilewright.graph.ir import Node, constant
from tilewright.operators import movement
from tilewright.operators.elementwise import add, multiply


def rotated(build: Builder, heads: Node, cosines: Node, sines: Node, interleaved: int) -> Node:
    """Turns each head's first pairs of features, by angles with the axes batch, token and pair.

    The members of a pair get an axis of their own, so that all of it is one elementwise kernel.
    """
    width, half = build.fixed(heads.shape[3], "head size"), build.fixed(cosines.shape[2], "pairs")
    if 2 * half > width:
        raise Error(f"it cannot rotate {2 * half} of {width} features")

    def in_pairs(x: Node, members: int) -> Node:
        pairs = (half, members) if interleaved else (members, half)
        return build.reshape(x, (*x.shape[:3], *pairs))

    def for_every_head(table: Node) -> Node:
        batch, length, _ = table.shape
        return in_pairs(build.reshape(table, (batch, 1, length, half)), 1)

    x = in_pairs(take(build, heads, 3, 0, 2 * half), 2)
    partners = reversed_along(build, x, 4 if interleaved else 3)
    signs = cast(build, constant(np.array([-1, 1] if interleaved else [[-1], [1]])), sines.dtype)
    turned = build(
        add,
        build(multiply, x, for_every_head(cosines)),
        build(multiply, partners, build(multiply, for_every_head(sines), signs)),
    )
    turned = build.reshape(turned, (*turned.shape[:3], 2 * half))
    return concatenate(build, turned, take(build, heads, 3, 2 * half, width - 2 * half), axis=3)


def pair_count(build: Builder, heads: Node, rotary_embedding_dim: int) -> int:
    width = build.fixed(heads.shape[3], "head size")
    count = rotary_embedding_dim or width
    if count % 2 or not 0 <= count <= width:
        raise Error(f"it cannot rotate {count} of {width} features in pairs")
    return count // 2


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
    heads = split_heads(build, x, num_heads)
    half = pair_count(build, heads, rotary_embedding_dim)

    def for_tokens(table: Node) -> Node:
        rows = table if positions is None else build(movement.gather, table, positions, axis=0)
        return build.assume_shape(rows, (*rows.shape[:2], half))

    result = rotated(build, heads, for_tokens(cosines), for_tokens(sines), interleaved)
    return join_heads(build, result) if x.rank == 3 else result
