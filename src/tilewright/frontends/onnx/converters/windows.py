"""Convolution and pooling. ONNX has channels first and our operators have them last."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.errors import Error
from tilewright.frontends.onnx.builder import Builder
from tilewright.frontends.onnx.registry import converts
from tilewright.graph.ir import Node
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Size
from tilewright.operators import movement, windows
from tilewright.operators.elementwise import add, divide
from tilewright.operators.operator import replace_at
from tilewright.operators.windows import Window

Integers = Sequence[int] | None


def _window(
    build: Builder,
    x: Node,
    shape: Sequence[int],
    auto_pad: str,
    pads: Integers,
    strides: Integers,
    dilations: Integers,
) -> Window:
    rank = x.rank - 2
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
        sides = zip(x.shape[2:], window.reaches, strides, strict=True)
        padding = tuple(_same_padding(*side, auto_pad == "SAME_UPPER") for side in sides)
    return replace(window, padding=padding)


def _same_padding(size: Size, reach: int, stride: int, more_after: bool) -> tuple[Size, Size]:
    total = index.maximum((index.ceil_divide(size, stride) - 1) * stride + reach - size, 0)
    less, more = index.plain(total // 2), index.plain(total - total // 2)
    return (less, more) if more_after else (more, less)


def _channels_last(build: Builder, x: Node, window: Window) -> Node:
    for size, reach, pair in zip(x.shape[2:], window.reaches, window.padding, strict=True):
        need = f"its window of {reach} to fit in the size {build.text(size)} with its padding"
        build.require(index.less(reach - 1, size + sum(pair)), need)
    return build.move_axis(x, 1, -1)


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
    filters = [build.fixed(size, "weights' size") for size in weight.shape]
    if group < 1 or list(kernel_shape or filters[2:]) != filters[2:]:
        raise Error(f"group={group} or kernel_shape={kernel_shape} does not fit the weights")
    window = _window(build, x, filters[2:], auto_pad, pads, strides, dilations)
    if not isinstance(x.shape[1], int):
        x = build.assume_shape(x, replace_at(x.shape, 1, filters[1] * group))
    result = build(
        windows.convolution, _channels_last(build, x, window), weight, window=window, groups=group
    )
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
    storage_order: int = 0,  # concerns the second output
    strides: Integers = None,
) -> Node:
    window = _window(build, x, kernel_shape, auto_pad, pads, strides, dilations)
    window = _rounded_up(window, x) if ceil_mode else window
    peaks = build(windows.pool, _channels_last(build, x, window), window=window, reducer="max")
    return build.move_axis(peaks, -1, 1)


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
    stated = _window(build, x, kernel_shape, auto_pad, pads, strides, dilations)
    window = _rounded_up(stated, x) if ceil_mode else stated
    sums = build(windows.pool, _channels_last(build, x, window), window=window, reducer="sum")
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
    return build.move_axis(build(divide, sums, counts), -1, 1)
