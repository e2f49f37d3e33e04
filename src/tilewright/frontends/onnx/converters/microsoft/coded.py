"""Products with weights that are stored as codes of a few bits."""

import numpy as np

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.converters.indexing import take
from tilewright.frontends.onnx.converters.microsoft.domain import (
    biased,
    converts_microsoft,
    refuse_for_gpus,
)
from tilewright.frontends.onnx.converters.products import matmul
from tilewright.graph.ir import Node, constant
from tilewright.loops import index
from tilewright.loops.expr import Size
from tilewright.operators import movement
from tilewright.operators.elementwise import multiply, subtract
from tilewright.operators.quantisation import coded_matmul, unpack_codes

# What each code stands for in bitsandbytes' two types, FP4 and NF4.
_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
_LEVEL_OF_BYTES = 4
_LEVELS = np.array([(*_FP4, *-_FP4), _NF4], np.float32)


def unpacked(build: Builder, data: Node, bits: int, count: Size) -> Node:
    """The first `count` of the codes that the last axis holds, from each byte's lowest bits on."""
    if data.dtype != "uint8":
        raise Error(f"its packed codes must be uint8, not {data.dtype}")
    *outer, length = data.shape
    codes = build(unpack_codes, data, bits=bits)
    codes = build.reshape(codes, (*outer, index.plain(length * (8 // bits))))
    return take(build, codes, len(outer), 0, count)


@converts_microsoft("MatMulNBits", keeps_types=True)
def _coded_matmul(
    build: Builder,
    x: Node,
    packed: Node,
    scales: Node,
    zeros: Node | None = None,
    groups: Node | None = None,
    bias: Node | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # the least precision that it allows for the inputs
    weight_prepacked: int = 0,
) -> Node:
    refuse_for_gpus(weight_prepacked=weight_prepacked)
    if bits not in (2, 4, 8) or block_size < 8 or block_size % 8 or min(K, N) < 1:
        raise Error("it needs 2, 4 or 8 bits, blocks of a multiple of 8, and a positive K and N")
    if not x.rank:
        raise Error("it cannot multiply a scalar")
    blocks = -(-K // block_size)
    scales = build.reshape(scales, (N, blocks))
    if zeros is None:
        zeros = constant(np.broadcast_to(np.float32(2 ** (bits - 1)), (N, blocks)))
    elif zeros.dtype == "uint8":
        zeros = unpacked(build, build.reshape(zeros, (N, -(-blocks * bits // 8))), bits, blocks)
    tables = [cast(build, build.reshape(t, (N, blocks)), "float32") for t in (zeros, scales)]
    codes = unpacked(build, build.reshape(packed, (N, blocks * block_size * bits // 8)), bits, K)
    rows = build.assume_shape(cast(build, x, "float32"), (*x.shape[:-1], K))
    rows = build.reshape(rows, (1, K)) if x.rank == 1 else rows

    # Tuning records are found by their attributes, so the usual case does not name this one.
    leave = {"may_round": True} if accuracy_level == _LEVEL_OF_BYTES else {}

    def product(rows: Node, codes: Node) -> Node:
        weights = (build.transpose(table, (1, 0)) for table in (codes, *tables))
        return build(coded_matmul, rows, *weights, block=block_size, bits=max(bits, 4), **leave)

    groups = groups and _per_row(build, groups, K)
    if groups is None:
        result = product(rows, codes)
    elif order := _order_of_blocks(build, groups, block_size):
        result = product(
            *(build(movement.gather, n, order, axis=n.rank - 1) for n in (rows, codes))
        )
    else:
        zeros, scales = (build(movement.gather, t, groups, axis=1) for t in tables)
        weights = build(multiply, build(subtract, cast(build, codes, "float32"), zeros), scales)
        result = matmul(build, rows, build.transpose(weights, (1, 0)))
    result = build.reshape(result, (*x.shape[:-1], N))
    return cast(build, biased(build, result, bias and cast(build, bias, "float32")), x.dtype)


def _per_row(build: Builder, groups: Node, depth: int) -> Node:
    """The list may be padded to whole blocks."""
    if groups.rank != 1:
        raise Error("its g_idx must have one axis")
    build.require(index.of(groups.size) >= depth, f"a g_idx for each of its {depth} rows")
    return take(build, groups, 0, 0, depth)


def _order_of_blocks(build: Builder, groups: Node, block: int) -> Node | None:
    """An order of the rows in which each group is one block, if the groups' sizes allow that."""
    if (numbers := build.folded(groups)) is None:
        return None
    order = np.argsort(numbers, kind="stable")
    is_regular = np.array_equal(numbers[order], np.arange(len(order)) // block)
    return constant(order, build.name) if is_regular else None


@converts_microsoft("MatMulBnb4")
def _matmul_by_levels(
    build: Builder,
    x: Node,
    packed: Node,
    scales: Node,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,  # only keeps ONNX Runtime from tuning
) -> Node:
    """The levels are not evenly spaced, as the coded kernel needs, so the weights are expanded."""
    if quant_type not in (0, 1) or min(K, N, block_size) < 1:
        raise Error("it needs a quant_type of 0 or 1, and a positive K, N and block_size")
    count, blocks = N * K, -(-N * K // block_size)
    pairs = unpacked(build, build.reshape(packed, (-(-count // 2), 1)), 4, 2)
    high_first = build.reshape(take(build, pairs, 1, 1, 2, step=-1), (pairs.size,))
    padding = ((0, blocks * block_size - pairs.size),)
    codes = build(movement.pad, high_first, padding=padding, fill=0)
    codes = build.reshape(codes, (blocks, block_size))
    levels = build(movement.gather, constant(_LEVELS[quant_type]), codes, axis=0)
    values = build(multiply, levels, build.reshape(scales, (blocks, 1)))
    weights = build.reshape(take(build, build.reshape(values, (values.size,)), 0, 0, count), (N, K))
    return matmul(build, x, build.transpose(weights, (1, 0)) if transB else weights)
