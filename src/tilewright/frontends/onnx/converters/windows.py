"""Convolution and pooling. ONNX has channels first and our operators have them last."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.converters.indexing import take
from tilewright.frontends.onnx.registry import converts
from tilewright.graph.ir import Node
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Shape, Size
from tilewright.operators import elementwise, movement, windows
from tilewright.operators.elementwise import add, divide, multiply, power, sqrt
from tilewright.operators.operator import replace_at
from tilewright.operators.windows import Window

Integers = Sequence[int] | None


def checked_window(
    sizes: Shape,
    shape: Sequence[int],
    auto_pad: str,
    pads: Integers,
    strides: Integers,
    dilations: Integers,
) -> Window:
    rank = len(sizes)
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    pads = pads or (0,) * (2 * rank)
    if rank < 1 or {len(shape), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise Error(f"its kernel, strides, dilations and pads do not suit {rank} spatial axes")
    if min(*shape, *strides, *dilations) < 1 or min(pads) < 0:
        raise Error("its kernel, strides and dilations must be positive, and its pads at least 0")
    padding: movement.Padding = tuple(zip(pads[:rank], pads[rank:], strict=True))
    window = Window(tuple(shape), tuple(strides), tuple(dilations), padding)
    if auto_pad not in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise Error(f"auto_pad={auto_pad!r} is unknown")
    if auto_pad not in ("", "NOTSET") and any(pads):
        raise Error("it has both auto_pad and pads")
    if auto_pad.startswith("SAME"):
        sides = zip(sizes, window.reaches, strides, strict=True)
        padding = tuple(_same_padding(*side, auto_pad == "SAME_UPPER") for side in sides)
    return replace(window, padding=padding)


def _same_padding(size: Size, reach: int, stride: int, more_after: bool) -> tuple[Size, Size]:
    total = index.maximum((index.ceil_divide(size, stride) - 1) * stride + reach - size, 0)
    less, more = index.plain(total // 2), index.plain(total - total // 2)
    return (less, more) if more_after else (more, less)


def require_fit(build: Builder, sizes: Shape, window: Window) -> None:
    for size, reach, pair in zip(sizes, window.reaches, window.padding, strict=True):
        need = f"its window of {reach} to fit in the size {build.text(size)} with its padding"
        build.require(index.less(reach - 1, size + sum(pair)), need)


@converts("Conv")
def convolution(
    build: Builder,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = None,
    group: int = 1,
    kernel_shape: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Node:
    geometry = auto_pad, dilations, group, kernel_shape, pads, strides
    return convolve(build, x, weight, bias, *geometry)


def convolve(
    build: Builder,
    x: Node,
    weight: Node,
    bias: Node | None,
    auto_pad: str,
    dilations: Integers,
    group: int,
    kernel_shape: Integers,
    pads: Integers,
    strides: Integers,
    **widening: str,
) -> Node:
    filters = [build.fixed(size, "weights' size") for size in weight.shape]
    if group < 1 or list(kernel_shape or filters[2:]) != filters[2:]:
        raise Error(f"group={group} or kernel_shape={kernel_shape} does not fit the weights")
    window = checked_window(x.shape[2:], filters[2:], auto_pad, pads, strides, dilations)
    if not isinstance(x.shape[1], int):
        x = build.assume_shape(x, replace_at(x.shape, 1, filters[1] * group))
    require_fit(build, x.shape[2:], window)
    data = build.move_axis(x, 1, -1)
    result = build(windows.convolution, data, weight, window=window, groups=group, **widening)
    if bias is not None:
        result = build(add, result, build.assume_shape(bias, filters[:1]))
    return build.move_axis(result, -1, 1)


def _rounded_up(window: Window, x: Node) -> Window:
    """More padding, for a last, partial window. None may start in the padding after the data."""
    padding = []
    for size, reach, stride, (before, after) in zip(
        x.shape[2:], window.reaches, window.strides, window.padding, strict=True
    ):
        last = index.ceil_divide(index.plain(before + size + after - reach), stride) * stride
        last = arithmetic.select(index.less(last, before + size), last, last - stride)
        padding.append((before, index.plain(index.maximum(last + reach - before - size, 0))))
    return replace(window, padding=tuple(padding))


def _pooling(build: Builder, x: Node, stated: Window, ceil_mode: int) -> tuple[Window, Shape]:
    """The window to compute with, and the spatial sizes of the result.

    As in ONNX Runtime, a window that overhangs the padded data by less than a stride still gives
    one element, and one that overhangs by less than two strides gives none.
    """
    window = _rounded_up(stated, x) if ceil_mode else stated
    padding, kept = [], []
    for size, reach, stride, (before, after) in zip(
        x.shape[2:], window.reaches, window.strides, window.padding, strict=True
    ):
        overhang = index.of(reach - before - size - after)
        need = f"its window of {reach} to fit in the size {build.text(size)} with its padding"
        if index.of(reach - before - after).high <= 1:  # only empty data is too small
            build.require(overhang <= 0, need)
        count = -overhang // stride + 1
        if not build.guesses(overhang <= 0, need):
            build.require(index.less(0, size) & (overhang < 2 * stride), need)
            after = index.plain(after + index.maximum(overhang, 0))
            count = arithmetic.select(overhang < stride, index.maximum(count, 1), 0)
        padding.append((before, after))
        kept.append(index.plain(count))
    return replace(window, padding=tuple(padding)), tuple(kept)


def _channels_first(build: Builder, pooled: Node, kept: Shape) -> Node:
    for axis, size in enumerate(kept, start=1):
        if size != pooled.shape[axis]:
            pooled = take(build, pooled, axis, 0, size)
    return build.move_axis(pooled, -1, 1)


@converts("MaxPool")
def _max_pool(
    build: Builder,
    x: Node,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Integers = None,
    pads: Integers = None,
    storage_order: int = 0,
    strides: Integers = None,
) -> list[Node]:
    window = checked_window(x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations)
    window, kept = _pooling(build, x, window, ceil_mode)
    data = build.move_axis(x, 1, -1)
    results = [build(windows.pool, data, window=window, reducer="max")]
    if build.output_count > 1:
        results.append(
            build(
                windows.peak_positions,
                data,
                results[0],
                window=window,
                is_column_major=bool(storage_order),
            )
        )
    return [_channels_first(build, result, kept) for result in results]


@converts("AveragePool")
def _average_pool(
    build: Builder,
    x: Node,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Node:
    stated = checked_window(x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations)
    window, kept = _pooling(build, x, stated, ceil_mode)
    sums = build(windows.pool, build.move_axis(x, 1, -1), window=window, reducer="sum")
    # The divisor is the same pooling, over ones wherever elements count.
    counted = stated.padding if count_include_pad else ((0, 0),) * len(kernel_shape)
    sizes = [index.plain(size + sum(pair)) for size, pair in zip(x.shape[2:], counted, strict=True)]
    pairs = zip(window.padding, counted, strict=True)
    rest = replace(
        window, padding=tuple((index.plain(a - c), index.plain(b - d)) for (a, b), (c, d) in pairs)
    )
    counts: Node | float = math.prod(kernel_shape)
    if rest.is_padded:
        ones = build(movement.broadcast, build.scalar(1, x.dtype), shape=(1, *sizes, 1))
        counts = build(windows.pool, ones, window=rest, reducer="sum")
    return _channels_first(build, build(divide, sums, counts), kept)


@converts("LpPool")
def _lp_pool(
    build: Builder,
    x: Node,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Integers = None,
    p: int = 2,
    pads: Integers = None,
    strides: Integers = None,
) -> Node:
    if p < 1:
        raise Error(f"p={p} must be at least 1")
    window = checked_window(x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations)
    window, kept = _pooling(build, x, window, ceil_mode)
    magnitudes = build(elementwise.absolute, build.move_axis(x, 1, -1))
    powers = build(elementwise.integer_power, magnitudes, exponent=p)
    sums = build(windows.pool, powers, window=window, reducer="sum")
    return _channels_first(build, _raised(build, sums, 1 / p), kept)


def _raised(build: Builder, x: Node, exponent: float) -> Node:
    """Square roots are many times faster than a general power."""
    if exponent == 1:
        return x
    if exponent not in (0.5, 0.75):
        return build(power, x, exponent)
    root = build(sqrt, x)
    return root if exponent == 0.5 else build(multiply, root, build(sqrt, root))


@converts("LRN")
def _local_response_norm(
    build: Builder, x: Node, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Node:
    if x.rank < 2 or size < 1:
        raise Error(f"it needs an axis of channels, and size={size} to be positive")
    squares = build(windows.neighbouring_squares, x, axis=1, size=size)
    base = build(add, build(multiply, squares, alpha / size), bias)
    return build(divide, x, _raised(build, base, beta))
