"""Operators that mark one place in each row."""

from functools import partial

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.frontends.builder import Builder, normal_axis
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.converters.indexing import take
from tilewright.frontends.onnx.converters.shapes import unsqueeze
from tilewright.frontends.onnx.registry import converts
from tilewright.frontends.onnx.tensors import dtype_name
from tilewright.graph.ir import Node
from tilewright.graph.sizes import size_tensor
from tilewright.operators import elementwise, movement


def _one_hot(
    counts_back: bool, build: Builder, indices: Node, depth: Node, values: Node, *, axis: int = -1
) -> Node:
    axis = normal_axis(axis, indices.rank + 1)
    (size,) = build.values(cast(build, build.reshape(depth, ()), "int64"), "depth")
    size = build.natural(size, "depth")
    marked = cast(build, indices, "int64")
    if counts_back and indices.dtype not in dtypes.UNSIGNED:
        wrapped = build(elementwise.add, marked, size_tensor(size))
        marked = build(elementwise.where, build(elementwise.less, marked, 0), wrapped, marked)
    places = build(movement.positions, size=size, dtype="int64")
    places = build.reshape(places, (size, *[1] * (indices.rank - axis)))
    is_marked = build(elementwise.equal, unsqueeze(build, marked, axes=(axis,)), places)
    off, on = (take(build, build.assume_shape(values, (2,)), 0, n, 1) for n in range(2))
    return build(elementwise.where, is_marked, on, off)


converts("OneHot")(partial(_one_hot, False))
converts("OneHot", since=11)(partial(_one_hot, True))


@converts("EyeLike", keeps_types=True)
def _eye_like(build: Builder, x: Node, *, dtype: int | None = None, k: int = 0) -> Node:
    if x.rank != 2:
        raise Error("it needs exactly two axes")
    rows, columns = (build(movement.positions, size=size, dtype="int64") for size in x.shape)
    diagonals = build(elementwise.subtract, columns, unsqueeze(build, rows, axes=(1,)))
    is_marked = build(elementwise.equal, diagonals, k)
    return cast(build, is_marked, x.dtype if dtype is None else dtype_name(dtype))
