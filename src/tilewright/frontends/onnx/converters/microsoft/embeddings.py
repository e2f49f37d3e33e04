"""Look-ups in tables. A quantised table stays so, and only the rows that are read are decoded."""

from functools import reduce

import numpy as np

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.frontends.builder import Builder, normal_axis
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.converters.indexing import take
from tilewright.frontends.onnx.converters.microsoft.coded import unpacked
from tilewright.frontends.onnx.converters.microsoft.domain import converts_microsoft, standard
from tilewright.frontends.onnx.converters.quantisation import dequantised
from tilewright.graph.ir import Node, constant
from tilewright.loops import index
from tilewright.operators import movement
from tilewright.operators.elementwise import (
    add,
    divide,
    equal,
    less,
    less_equal,
    logical_and,
    multiply,
    subtract,
    where,
)
from tilewright.operators.operator import replace_at
from tilewright.operators.quantisation import repeat_for_blocks
from tilewright.tensors.evaluate import Array


@converts_microsoft("EmbedLayerNormalization")
def _embed(
    build: Builder,
    ids: Node,
    segment_ids: Node | None,
    words: Node,
    positions: Node,
    segments: Node | None,
    gamma: Node,
    beta: Node,
    mask: Node | None = None,
    position_ids: Node | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,  # says only whether anything reads the second output
) -> list[Node]:
    rows = _rows(build, ids, words, position_ids, positions, segment_ids, segments)
    return _summed_and_normalised(build, rows, gamma, beta, mask, epsilon)


@converts_microsoft("QEmbedLayerNormalization")
def _embed_quantised(
    build: Builder,
    ids: Node,
    segment_ids: Node | None,
    words: Node,
    positions: Node,
    segments: Node | None,
    gamma: Node,
    beta: Node,
    mask: Node | None,
    word_scale: Node,
    position_scale: Node,
    segment_scale: Node | None,
    gamma_scale: Node,
    beta_scale: Node,
    word_zero: Node,
    position_zero: Node,
    segment_zero: Node | None,
    gamma_zero: Node,
    beta_zero: Node,
    *,
    epsilon: float = 1e-12,
) -> list[Node]:
    codes = _rows(build, ids, words, None, positions, segment_ids, segments)
    codings = [(word_scale, word_zero), (position_scale, position_zero)]
    if segment_scale is not None:
        codings.append((segment_scale, segment_zero or build.scalar(0, words.dtype)))
    if len(codings) < len(codes):
        raise Error("its table of segments needs a scale")
    rows = [dequantised(build, x, *coding) for x, coding in zip(codes, codings, strict=False)]
    gamma = dequantised(build, gamma, gamma_scale, gamma_zero)
    beta = dequantised(build, beta, beta_scale, beta_zero)
    return _summed_and_normalised(build, rows, gamma, beta, mask, epsilon)[:2]


def _rows(
    build: Builder,
    ids: Node,
    words: Node,
    position_ids: Node | None,
    positions: Node,
    segment_ids: Node | None,
    segments: Node | None,
) -> list[Node]:
    """What each of the two or three tables holds for the tokens."""
    if any(x.rank != 2 for x in (ids, words, position_ids, positions, segment_ids, segments) if x):
        raise Error("its ids and its tables need 2 axes")
    if (segment_ids is None) != (segments is None):
        raise Error("it needs both the ids and the table of segments, or neither")
    rows = [build(movement.gather, words, ids, axis=0)]
    if position_ids is None:
        length, most = ids.shape[1], positions.shape[0]
        build.require(index.of(length) <= most, f"at most {build.text(most)} tokens in a sequence")
        rows.append(take(build, positions, 0, 0, length))
    else:
        rows.append(build(movement.gather, positions, position_ids, axis=0))
    if segments and segment_ids:
        segment_ids = build.assume_shape(segment_ids, ids.shape)
        rows.append(build(movement.gather, segments, segment_ids, axis=0))
    return rows


def _summed_and_normalised(
    build: Builder, rows: list[Node], gamma: Node, beta: Node, mask: Node | None, epsilon: float
) -> list[Node]:
    """The result, how many tokens of each sequence the mask keeps, and the sum."""
    total = standard("Sum", build, *rows)
    result = standard("LayerNormalization", build, total, gamma, beta, epsilon=epsilon)
    if mask is None:
        counts = build(movement.broadcast, build.scalar(0, "int32"), shape=total.shape[:1])
    else:
        kept = cast(build, build(equal, mask, 1), "int32")
        counts = standard("ReduceSum", build, kept, opset=11, axes=(1,), keepdims=0)
    return [result, counts, total]


@converts_microsoft("GatherBlockQuantized", keeps_types=True)
def _gather_coded(
    build: Builder,
    table: Node,
    indices: Node,
    scales: Node,
    zeros: Node | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Node:
    axis, block_axis = (normal_axis(a, table.rank) for a in (gather_axis, quantize_axis))
    is_bytes = table.dtype == "uint8"
    each = 8 // bits if is_bytes and bits in (2, 4, 8) else 1
    if is_bytes and (each * bits != 8 or (each > 1 and axis == table.rank - 1)):
        raise Error("its bytes must hold codes of 2, 4 or 8 bits, packed along another axis")
    if block_size < 0 or scales.rank != table.rank or not dtypes.is_integer(indices.dtype):
        raise Error("it needs a positive block_size, integer indices, and scales with all its axes")
    shape = (*table.shape[:-1], index.plain(table.shape[-1] * each))
    block = block_size or max(1, build.fixed(shape[block_axis], "block's size"))
    blocks = replace_at(shape, block_axis, index.ceil_divide(shape[block_axis], block))
    blocks = tuple(1 if have == 1 else n for have, n in zip(scales.shape, blocks, strict=True))
    is_inside, positions = _bounded(build, indices, build.fixed(shape[axis], "number of rows"))

    def for_each_code(values: Node, is_packed: bool = False) -> Node:
        last = index.ceil_divide(blocks[-1], each) if is_packed else blocks[-1]
        values = build.assume_shape(values, (*blocks[:-1], last))
        rows_each = shape[axis] if blocks[axis] == 1 else block if axis == block_axis else 1
        rows = build(divide, positions, build.fixed(rows_each, "number of rows"))
        values = build(movement.gather, values, rows, axis=axis)
        values = unpacked(build, values, bits, blocks[-1]) if is_packed else values
        values = cast(build, values, "float32")
        if axis == block_axis or blocks[block_axis] == 1:
            return values
        moved = block_axis + (indices.rank - 1 if block_axis > axis else 0)
        return build(repeat_for_blocks, values, axis=moved, block=block, size=shape[block_axis])

    steps = _picked_codes(build, table, positions, axis, 8 // each)
    if zeros is not None:
        steps = build(subtract, steps, for_each_code(zeros, is_packed=each > 1))
    elif is_bytes:
        steps = build(subtract, steps, 2 ** (bits - 1))
    is_inside = build.reshape(is_inside, (*indices.shape, *[1] * (table.rank - 1 - axis)))
    values = build(where, is_inside, build(multiply, steps, for_each_code(scales)), 0)
    return cast(build, values, scales.dtype)


def _picked_codes(build: Builder, table: Node, positions: Node, axis: int, bits: int) -> Node:
    """In float32. `bits` are those of a code, in a table of bytes."""
    count, least = index.plain(table.shape[-1] * (8 // bits)), 0
    if table.dtype in dtypes.TINY_INTEGERS and table.data is not None and axis < table.rank - 1:
        # As they are, these would take a byte each.
        bits, least = dtypes.TINY_INTEGERS[table.dtype], int(dtypes.value_range(table.dtype)[0])
        table = constant(_packed(table.data.astype(np.int8) - least, bits), table.name)
    codes = build(movement.gather, table, positions, axis=axis)
    steps = cast(build, unpacked(build, codes, bits, count) if bits < 8 else codes, "float32")
    return build(add, steps, least) if least else steps


def _packed(codes: Array, bits: int) -> Array:
    """Along the last axis, as `unpacked` reads them."""
    each = 8 // bits
    padding = [*[(0, 0)] * (codes.ndim - 1), (0, -codes.shape[-1] % each)]
    whole = np.pad(codes.view(np.uint8), padding)
    return reduce(np.bitwise_or, (whole[..., part::each] << bits * part for part in range(each)))


def _bounded(build: Builder, indices: Node, count: int) -> tuple[Node, Node]:
    """Which indices are in range, and their positions from the start, with 0 for the others."""
    indices = cast(build, indices, "int64")
    positions = build(where, build(less, indices, 0), build(add, indices, count), indices)
    is_inside = build(logical_and, build(less_equal, 0, positions), build(less, positions, count))
    return is_inside, build(where, is_inside, positions, 0)
