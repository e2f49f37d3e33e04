"""ONNX Runtime's self-attention, which includes the product that gives its three inputs."""

from collections.abc import Sequence

import numpy as np

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.converters.attention import (
    split_heads,
)
from tilewright.frontends.onnx.converters.control import row_at
from tilewright.frontends.onnx.converters.indexing import concatenate
from tilewright.frontends.onnx.converters.microsoft.domain import biased, converts_microsoft
from tilewright.frontends.onnx.converters.microsoft.scoring import MASKED, Scoring, split_widths
from tilewright.frontends.onnx.converters.products import matmul
from tilewright.frontends.onnx.converters.quantisation import integer_matmul
from tilewright.frontends.onnx.converters.shapes import unsqueeze
from tilewright.graph.ir import Node
from tilewright.operators.elementwise import add, multiply
from tilewright.operators.quantisation import dequantise


def _self_attention(
    build: Builder,
    projected: Node,
    past: Node | None,
    scoring: Scoring,
    heads: int,
    widths: Sequence[int] | None = None,
) -> list[Node]:
    """The past and the present have a first axis for the keys and the values."""
    if projected.rank != 3:
        raise Error("its input must have 3 axes")
    widths = widths or [build.fixed(projected.shape[2], "width") // 3] * 3
    if np.shape(widths) != (3,) or not all(isinstance(n, int) and n > 0 for n in widths):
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
    mask_filter_value: float = MASKED,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] | None = None,
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Node]:
    _refuse_shared_buffer(past_present_share_buffer)
    if do_rotary:
        raise Error("do_rotary is for ONNX Runtime on a GPU. Optimise the model for a CPU")
    projected = biased(build, matmul(build, x, weights), bias)
    mask = _unless_placeholder(mask)
    scoring = Scoring(mask, attention_bias, scale, mask_filter_value, unidirectional)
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
    mask_filter_value: float = MASKED,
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
    scoring = Scoring(_unless_placeholder(mask), None, scale, mask_filter_value, unidirectional)
    return _self_attention(build, projected, past, scoring, num_heads)
