"""A quantised model's convolutions and matrix products, as schedules for the accelerator.

The CPU pads the input and packs it into entries. A store keeps only the low byte of each sum, so
the sums leave as four planes of bytes, and the CPU puts them together again.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from tilewright import te
from tilewright.backend import Layer, Schedule, Tensor
from tilewright.vta.configuration import Memory
from tilewright.vta.environment import Environment

_THREADS, _PLANES = 2, 4
_MOST_ROWS = 64  # of a matrix, in one program


class _Geometry(NamedTuple):
    """Of a convolution over two axes, whose input is padded already. Channels count blocks."""

    images: Any
    inputs: int
    outputs: int
    sizes: Sequence[int]  # of the result
    taps: Sequence[int] = (1, 1)
    strides: Sequence[int] = (1, 1)
    dilations: Sequence[int] = (1, 1)

    def reaches(self, sizes: Sequence[int]) -> list[int]:
        """The part of the input that so much of the result needs."""
        sides = zip(sizes, self.taps, self.strides, self.dilations, strict=True)
        return [(size - 1) * stride + (taps - 1) * step + 1 for size, taps, stride, step in sides]


class _Tiling(NamedTuple):
    inputs: int
    outputs: int
    sizes: Sequence[int]


def schedule_for(layer: Layer, env: Environment) -> Schedule | None:
    if layer.operator not in ("convolution", "matmul") or layer.result.dtype != env.acc_dtype:
        return None
    data, weight = layer.inputs
    is_convolution, depth = layer.operator == "convolution", data.shape[-1]
    is_one_matrix = (
        layer.attributes["groups"] == 1 if is_convolution else math.prod(weight.shape[:-2]) == 1
    )
    is_fixed = all(isinstance(size, int) and size > 0 for size in weight.shape)
    if {data.dtype, weight.dtype} != {env.inp_dtype} or not (is_one_matrix and is_fixed):
        return None
    # An image's three channels would leave most of each entry empty.
    if 2 * depth < env.BLOCK_IN or 0 in layer.result.shape:
        return None
    return _convolution(layer, env) if is_convolution else _matrix_product(layer, env)


def _matrix_product(layer: Layer, env: Environment) -> Schedule:
    left, right = layer.inputs
    corner = (0,) * (right.ndim - 2)
    return _by_rows(
        layer,
        env,
        left.shape[-1],
        lambda place, k: left[(*place[len(place) - left.ndim + 1 :], k)],
        lambda column, k: right[(*corner, k, column)],
    )


def _convolution(layer: Layer, env: Environment) -> Schedule:
    (data, weight), attributes = layer.inputs, layer.attributes
    images, *sizes, outputs = layer.result.shape
    channels, taps = data.shape[-1], attributes["shape"]

    def padded(image: Any, position: Sequence[Any], channel: Any) -> Any:
        place = [
            at - before for at, (before, _) in zip(position, attributes["padding"], strict=True)
        ]
        tests = (
            te.all(at >= 0, at < size) for at, size in zip(place, data.shape[1:-1], strict=True)
        )
        return te.if_then_else(
            te.all(*tests), data[(image, *place, channel)], attributes.get("fill", 0)
        )

    geometry = _Geometry(
        _blocks(images, env.BATCH),
        _blocks(channels, env.BLOCK_IN),
        _blocks(outputs, env.BLOCK_OUT),
        sizes,  # type: ignore[arg-type]
        taps,
        attributes["strides"],
        attributes["dilations"],
    )
    if (
        len(sizes) == 2
        and all(isinstance(size, int) for size in sizes)
        and any(_tilings(geometry, env))
    ):
        return _scheduled(
            geometry,
            env,
            lambda n, y, x, c: te.if_then_else(
                te.all(n < images, c < channels), padded(n, (y, x), c), 0
            ),
            lambda o, c, y, x: te.if_then_else(
                te.all(o < outputs, c < channels), weight[o, c, y, x], 0
            ),
            lambda sums: te.compute(layer.result.shape, sums, "sums"),
        )

    def tap(place: Sequence[Any], k: Any) -> Any:
        """Any other is a matrix product, whose rows are the windows."""
        *own, channel = _unravelled(k, (*taps, channels))
        sides = zip(place[1:], attributes["strides"], own, attributes["dilations"], strict=True)
        return padded(place[0], [at * stride + n * step for at, stride, n, step in sides], channel)

    def factor(column: Any, k: Any) -> Any:
        *own, channel = _unravelled(k, (*taps, channels))
        return weight[(column, channel, *own)]

    return _by_rows(layer, env, math.prod(taps) * channels, tap, factor)


def _by_rows(
    layer: Layer, env: Environment, depth: Any, left: Callable[..., Any], right: Callable[..., Any]
) -> Schedule:
    """A block of rows is an image that is one pixel wide."""
    *outer, columns = layer.result.shape
    rows = math.prod(outer)
    height = min(_blocks(rows, env.BATCH), _MOST_ROWS) if isinstance(rows, int) else _MOST_ROWS
    blocks = _blocks(depth, env.BLOCK_IN), _blocks(columns, env.BLOCK_OUT)

    def data(image: Any, y: Any, _: Any, k: Any) -> Any:
        row = (image // env.BATCH * height + y) * env.BATCH + image % env.BATCH
        return te.if_then_else(te.all(row < rows, k < depth), left(_unravelled(row, outer), k), 0)

    def result(sums: Callable[..., Any]) -> Any:
        def element(*i: Any) -> Any:
            row = sum(at * math.prod(outer[axis + 1 :]) for axis, at in enumerate(i[:-1]))
            block, member = row // env.BATCH, row % env.BATCH
            return sums(block // height * env.BATCH + member, block % height, 0, i[-1])

        return te.compute(layer.result.shape, element, "sums")

    return _scheduled(
        _Geometry(_blocks(rows, height * env.BATCH), *blocks, (height, 1)),
        env,
        data,
        lambda column, k, *_: te.if_then_else(
            te.all(column < columns, k < depth), right(column, k), 0
        ),
        result,
    )


def _scheduled(
    geometry: _Geometry,
    env: Environment,
    data: Callable[..., Any],
    weight: Callable[..., Any],
    result: Callable[[Callable[..., Any]], Tensor],
) -> Schedule:
    """`data` and the sums take (image, y, x, channel), and `weight` (output, channel, y, x)."""
    images, inputs, outputs, sizes, taps, strides, dilations = geometry
    batch, block = env.BATCH, env.BLOCK_IN
    packed_data = te.compute(
        (images, inputs, *geometry.reaches(sizes), batch, block),
        lambda n, c, y, x, b, k: data(n * batch + b, y, x, c * block + k),
        "packed_data",
    )
    packed_weight = te.compute(
        (outputs, inputs, *taps, block, block),
        lambda o, c, y, x, j, k: weight(o * block + j, c * block + k, y, x),
        "packed_weight",
    )
    near_data = te.compute(packed_data.shape, packed_data, "data")
    near_weight = te.compute(packed_weight.shape, packed_weight, "weight")
    c, dy, dx, k = axes = [te.reduce_axis((0, size)) for size in (inputs, *taps, block)]

    def total(n: Any, o: Any, y: Any, x: Any, b: Any, j: Any) -> Any:
        pixel = near_data[
            n, c, y * strides[0] + dy * dilations[0], x * strides[1] + dx * dilations[1], b, k
        ]
        return te.sum(pixel.astype("int32") * near_weight[o, c, dy, dx, j, k].astype("int32"), axes)

    totals = te.compute((images, outputs, *sizes, batch, block), total, "totals")
    shifted = te.compute(
        (images, _PLANES, *totals.shape[1:]),
        lambda n, plane, *i: totals[(n, *i)] >> 8 * plane,
        "shifted",
    )
    planes = te.compute(shifted.shape, lambda *i: shifted[i].astype("int8"), "planes")

    def whole(image: Any, y: Any, x: Any, channel: Any) -> Any:
        place = channel // block, y, x, image % batch, channel % block
        parts = (
            planes[(image // batch, n, *place)].astype("uint8").astype("int32") << 8 * n
            for n in range(_PLANES)
        )
        return sum(parts, next(parts))

    schedule = te.create_schedule(result(whole))
    tiling = min(_tilings(geometry, env), key=lambda tiling: _cost(geometry, tiling, env))
    _arrange(schedule, tiling, env, planes, shifted, totals, near_data, near_weight)
    return schedule


def _arrange(schedule: Schedule, tiling: _Tiling, env: Environment, *tensors: Tensor) -> None:
    planes, shifted, totals, data, weight = (schedule[tensor] for tensor in tensors)
    image, plane, *tiled, batch, lane = planes.op.axis
    tiles, inner = zip(*map(planes.split, tiled, (tiling.outputs, *tiling.sizes)), strict=True)
    planes.reorder(image, *tiles, plane, *inner, batch, lane)
    thread, tile = planes.split(planes.fuse(*tiles), nparts=_THREADS, tail="mask")
    planes.bind(thread, te.thread_axis("cthread"))
    planes.pragma(inner[0], env.dma_copy)
    shifted.compute_at(planes, plane)
    shifted.pragma(shifted.op.axis[0], env.alu)
    totals.compute_at(planes, tile)
    *pixels, batch, lane = totals.op.axis
    channel, *taps, k = totals.op.reduce_axis
    part, channel = totals.split(channel, tiling.inputs)
    totals.reorder(part, channel, *taps, *pixels, batch, lane, k)
    totals.tensorize(batch, env.gemm)
    for stage in (data, weight):
        stage.compute_at(totals, part)
        stage.pragma(stage.op.axis[0], env.dma_copy)
    scopes = env.acc_scope, env.acc_scope, env.inp_scope, env.wgt_scope
    for stage, scope in zip((shifted, totals, data, weight), scopes, strict=True):
        stage.set_scope(scope)


def _tilings(geometry: _Geometry, env: Environment) -> Iterator[_Tiling]:
    """Those without remainders, of which each virtual thread's tiles fit its share of the chip."""
    extents = geometry.inputs, geometry.outputs, *geometry.sizes
    room = [
        env._configuration.entries(m) // _THREADS
        for m in (Memory.INPUTS, Memory.WEIGHTS, Memory.ACCUMULATORS)
    ]
    for inputs, outputs, *sizes in product(
        *([n for n in range(1, size + 1) if size % n == 0] for size in extents)
    ):
        needs = (
            inputs * math.prod(geometry.reaches(sizes)),
            inputs * outputs * math.prod(geometry.taps),
            2 * outputs * math.prod(sizes),  # the sums, and their shifted copy
        )
        if all(need <= most for need, most in zip(needs, room, strict=True)):
            yield _Tiling(inputs, outputs, sizes)


def _cost(geometry: _Geometry, tiling: _Tiling, env: Environment) -> tuple[int, int]:
    """The input entries' worth that it loads, and then its number of steps."""
    tiles = (
        geometry.outputs * math.prod(geometry.sizes) // (tiling.outputs * math.prod(tiling.sizes))
    )
    weights = tiling.outputs * math.prod(geometry.taps) * env.BLOCK_OUT // env.BATCH
    loaded = tiles * geometry.inputs * (math.prod(geometry.reaches(tiling.sizes)) + weights)
    return loaded, tiles * geometry.inputs // tiling.inputs


def _blocks(size: Any, block: int) -> Any:
    return (size + block - 1) // block


def _unravelled(position: Any, shape: Sequence[Any]) -> list[Any]:
    place = []
    for size in reversed(shape[1:]):
        place.append(position % size)
        position //= size
    return [position, *reversed(place)]
