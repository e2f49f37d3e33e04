"""Operators that make a tensor of some shape, or change one's shape."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.frontends.builder import MOST_RANK, Builder, normal_axis
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.converters.indexing import concatenate
from tilewright.frontends.onnx.converters.shapes import squeeze, unsqueeze
from tilewright.frontends.relay.registry import Integers, converts, like_onnx
from tilewright.graph.ir import Node, constant
from tilewright.graph.sizes import tensor_of_sizes
from tilewright.loops import index
from tilewright.loops.expr import Shape, Size
from tilewright.operators import resize
from tilewright.operators.operator import replace_at


def as_tensor(sizes: Sequence[Size]) -> Node:
    return tensor_of_sizes(tuple(sizes), (len(sizes),), "int64")


def reshaped(build: Builder, x: Node, sizes: Sequence[Size]) -> Node:
    """Checks the number of elements. One of the sizes may be -1."""
    return like_onnx("Reshape", build, x, as_tensor(sizes), allowzero=1)


@converts("reshape", keeps_types=True)
def _reshape(build: Builder, data: Node, *, newshape: Integers, allowzero: bool = False) -> Node:
    codes, have, sizes = list(newshape), list(data.shape), list[Size]()
    try:
        while codes:
            match codes.pop(0):
                case 0 if not allowzero:
                    sizes.append(have.pop(0))
                case -2:
                    sizes, have = sizes + have, []
                case -3:
                    sizes.append(index.product([have.pop(0), have.pop(0)]))
                case -4:
                    whole, parts = have.pop(0), (codes.pop(0), codes.pop(0))
                    sizes += (whole // max(*parts, 1) if part == -1 else part for part in parts)
                case size:
                    sizes, have = [*sizes, size], have[1:]
    except IndexError:
        raise Error(f"newshape={list(newshape)} refers to axes that are not there") from None
    return reshaped(build, data, sizes)


@converts("reshape_like", keeps_types=True)
def _reshape_like(build: Builder, data: Node, shape_like: Node) -> Node:
    return reshaped(build, data, shape_like.shape)


@converts("nn.batch_flatten", keeps_types=True)
def _batch_flatten(build: Builder, data: Node) -> Node:
    return like_onnx("Flatten", build, data, axis=1)


@converts("transpose", keeps_types=True)
def _transpose(build: Builder, data: Node, *, axes: Integers | None = None) -> Node:
    order = [normal_axis(axis, data.rank) for axis in axes or range(data.rank)[::-1]]
    return build.transpose(data, order)


@converts("squeeze", keeps_types=True)
def _squeeze(build: Builder, data: Node, *, axis: Integers | None = None) -> Node:
    return squeeze(build, data, axes=axis)


@converts("expand_dims", keeps_types=True)
def _expand_dims(build: Builder, data: Node, *, axis: int, num_newaxis: int = 1) -> Node:
    if not 0 <= num_newaxis <= MOST_RANK:
        raise Error(f"num_newaxis={num_newaxis} is out of range")
    axis = normal_axis(axis, data.rank + 1)
    return unsqueeze(build, data, axes=tuple(range(axis, axis + num_newaxis)))


@converts("concatenate", keeps_types=True)
def _concatenate(build: Builder, data: Sequence[Node], *, axis: int = 0) -> Node:
    return concatenate(build, *data, axis=axis)


@converts("stack", keeps_types=True)
def _stack(build: Builder, data: Sequence[Node], *, axis: int = 0) -> Node:
    return concatenate(build, *(unsqueeze(build, x, axes=(axis,)) for x in data), axis=axis)


@converts("tile", keeps_types=True)
def _tile(build: Builder, data: Node, *, reps: Integers) -> Node:
    x = build.reshape(data, (1,) * (len(reps) - data.rank) + data.shape)
    return like_onnx("Tile", build, x, as_tensor((1,) * (x.rank - len(reps)) + tuple(reps)))


@converts("repeat", keeps_types=True)
def _repeat(build: Builder, data: Node, *, repeats: int, axis: int) -> Node:
    if repeats < 1:
        raise Error(f"repeats={repeats} must be positive")
    factors = replace_at((1,) * data.rank, normal_axis(axis, data.rank), repeats)
    return build(resize.repeat_elements, data, factors=factors)


def _broadcast(build: Builder, x: Node, shape: Shape) -> Node:
    result = like_onnx("Expand", build, x, as_tensor(shape))
    return build.assume_shape(result, shape)


@converts("broadcast_to", keeps_types=True)
def _broadcast_to(build: Builder, data: Node, *, shape: Integers, dtype: str = "") -> Node:
    return _broadcast(build, cast(build, data, dtype or data.dtype), tuple(shape))


@converts("broadcast_to_like", keeps_types=True)
def _broadcast_to_like(build: Builder, data: Node, broadcast_type: Node) -> Node:
    return _broadcast(build, data, broadcast_type.shape)


@converts("full", keeps_types=True)
def _full(build: Builder, fill_value: Node, *, shape: Integers = (), dtype: str = "") -> Node:
    return _broadcast_to(build, build.reshape(fill_value, ()), shape=shape, dtype=dtype)


@converts("full_like", keeps_types=True)
def _full_like(build: Builder, data: Node, fill_value: Node) -> Node:
    return _broadcast(build, cast(build, build.reshape(fill_value, ()), data.dtype), data.shape)


def _filled(value: int, build: Builder, *, shape: Integers, dtype: str) -> Node:
    fill = constant(np.array(value, dtypes.to_numpy(dtypes.canonical(dtype))))
    return _broadcast(build, fill, tuple(shape))


converts("zeros", keeps_types=True)(partial(_filled, 0))
converts("ones", keeps_types=True)(partial(_filled, 1))


@converts("shape_of", keeps_types=True)
def _shape_of(build: Builder, data: Node, *, dtype: str = "int32") -> Node:
    return cast(build, as_tensor(data.shape), dtype)
