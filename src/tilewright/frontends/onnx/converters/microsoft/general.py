"""Operators that ONNX Runtime had before ONNX did, and others that no tool of its own writes."""

import numpy as np

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.frontends.builder import Builder, normal_axis
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.converters.microsoft.domain import (
    Integers,
    converts_microsoft,
    standard,
    standard_results,
)
from tilewright.frontends.onnx.converters.products import matmul
from tilewright.frontends.onnx.converters.reductions import total
from tilewright.frontends.onnx.converters.shapes import unsqueeze
from tilewright.graph.ir import Node, constant
from tilewright.loops import index
from tilewright.operators import movement
from tilewright.operators.elementwise import add, maximum, multiply, negate, sqrt
from tilewright.operators.scans import inverse


@converts_microsoft("ExpandDims", keeps_types=True)
def _expand_dims(build: Builder, x: Node, axis: Node) -> Node:
    return standard("Unsqueeze", build, x, axis)


@converts_microsoft("Range")
def _range(build: Builder, start: Node, limit: Node, delta: Node | None = None) -> Node:
    return standard("Range", build, start, limit, delta or build.scalar(1, start.dtype))


@converts_microsoft("Trilu")
def _triangle(build: Builder, x: Node, k: Node | None = None, *, upper: int = 1) -> Node:
    return standard("Trilu", build, x, k, upper=upper)


@converts_microsoft("Pad")
def _pad(
    build: Builder, x: Node, pads: Node, value: Node | None = None, *, mode: str = "constant"
) -> Node:
    return standard("Pad", build, x, pads, value, mode=mode)


@converts_microsoft("GatherND", keeps_types=True)
def _gather_tuples(build: Builder, x: Node, indices: Node) -> Node:
    return standard("GatherND", build, x, indices)


@converts_microsoft("GridSample")
def _grid_sample(
    build: Builder,
    x: Node,
    grid: Node,
    *,
    align_corners: int = 0,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
) -> Node:
    options: dict[str, object] = {
        "align_corners": align_corners,
        "mode": mode,
        "padding_mode": padding_mode,
    }
    return standard("GridSample", build, x, grid, opset=16, **options)


@converts_microsoft("Unique")
def _unique(build: Builder, x: Node) -> list[Node]:
    values, _, groups, counts = standard_results("Unique", build, x, sorted=0)
    return [values, groups, counts]


@converts_microsoft("ConvTransposeWithDynamicPads")
def _transposed_convolution(
    build: Builder,
    x: Node,
    weight: Node,
    pads: Node | None = None,
    bias: Node | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = None,
    group: int = 1,
    kernel_shape: Integers = None,
    output_padding: Integers = None,
    strides: Integers = None,
) -> Node:
    """Its pads only cut the result, so each run may have its own."""
    y = standard(
        "ConvTranspose",
        build,
        x,
        weight,
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        output_padding=output_padding,
        strides=strides,
    )
    if pads is None or auto_pad not in ("", "NOTSET"):
        return y
    axes = constant(np.arange(2, y.rank))
    return standard("Pad", build, y, build(negate, pads), None, axes)


@converts_microsoft("MatMulInteger16")
def _matmul_of_words(build: Builder, left: Node, right: Node) -> Node:
    total = "uint32" if left.dtype == right.dtype == "uint16" else "int32"
    return matmul(build, cast(build, left, total), cast(build, right, total))


@converts_microsoft("CDist")
def _distances(build: Builder, left: Node, right: Node, *, metric: str = "sqeuclidean") -> Node:
    """By |a|^2 + |b|^2 - 2 a.b, which is a matrix product."""
    if metric not in ("euclidean", "sqeuclidean") or (left.rank, right.rank) != (2, 2):
        raise Error("it needs two matrices, and the metric 'euclidean' or 'sqeuclidean'")
    right = build.transpose(right, (1, 0))
    sides = [total(build, build(multiply, x, x), (axis,)) for x, axis in ((left, 1), (right, 0))]
    cross = build(multiply, matmul(build, left, right), -2)
    squares = build(maximum, build(add, build(add, cross, sides[0]), sides[1]), 0)
    return build(sqrt, squares) if metric == "euclidean" else squares


@converts_microsoft("Inverse")
def _inverse(build: Builder, x: Node) -> Node:
    if x.rank < 2 or not dtypes.is_float(x.dtype):
        raise Error("it needs square matrices of floats")
    *batch, side, _ = x.shape
    matrices = build.reshape(
        build.assume_shape(x, (*batch, side, side)), (index.product(batch), side, side)
    )
    return build.reshape(build(inverse, matrices), (*batch, side, side))


@converts_microsoft("UnfoldTensor", keeps_types=True)
def _unfold(build: Builder, x: Node, *, size: int, dim: int = -1, step: int = 1) -> Node:
    """Windows along one axis, each as a new last axis."""
    axis = normal_axis(dim, x.rank)
    if min(size, step) < 1:
        raise Error("its size and its step must be positive")
    count = build.natural(index.plain((x.shape[axis] - size) // step + 1), "number of windows")
    build.require(index.less(0, count), f"its window of {size} to fit")
    starts, offsets = (build(movement.positions, size=n, dtype="int64") for n in (count, size))
    positions = build(add, unsqueeze(build, build(multiply, starts, step), axes=(1,)), offsets)
    return build.move_axis(build(movement.gather, x, positions, axis=axis), axis + 1, -1)
