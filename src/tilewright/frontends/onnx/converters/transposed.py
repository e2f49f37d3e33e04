"""Operators that undo a window: transposed convolution, unpooling and blocks of pixels."""

import math
from collections.abc import Sequence

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.converters.windows import Integers, checked_window, require_fit
from tilewright.frontends.onnx.registry import converts
from tilewright.graph.ir import Node
from tilewright.loops import index
from tilewright.loops.expr import Shape, Size
from tilewright.operators import blocks, movement, windows
from tilewright.operators.elementwise import add
from tilewright.operators.operator import replace_at
from tilewright.operators.windows import Window


@converts("ConvTranspose")
def _transposed_convolution(
    build: Builder,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = None,
    group: int = 1,
    kernel_shape: Integers = None,
    output_padding: Integers = None,
    output_shape: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Node:
    """One plain convolution gives a block of outputs for each input, with no zeros stuffed in."""
    filters = [build.fixed(size, "weights' size") for size in weight.shape]
    stated = checked_window(x.shape[2:], filters[2:], auto_pad, pads, strides, dilations)
    if group < 1 or filters[0] % group or list(kernel_shape or filters[2:]) != filters[2:]:
        raise Error(f"group={group} or kernel_shape={kernel_shape} does not fit the weights")
    x = build.assume_shape(x, replace_at(x.shape, 1, filters[0]))
    starts, sizes = _kept_part(build, x.shape[2:], stated, auto_pad, output_padding, output_shape)
    window, starts = _block_window(x.shape[2:], stated, starts, sizes)
    weight = build(blocks.phase_filters, weight, transposed=stated, window=window, groups=group)
    data = build.move_axis(x, 1, -1)
    result = build(windows.convolution, data, weight, window=window, groups=group)
    if set(stated.strides) != {1}:
        result = build(blocks.depth_to_space, result, block=stated.strides, width=filters[1])
    shape = (x.shape[0], *sizes, result.shape[-1])
    result = build(
        movement.slice_, result, starts=(0, *starts, 0), steps=(1,) * x.rank, sizes=shape
    )
    if bias is not None:
        result = build(add, result, build.assume_shape(bias, shape[-1:]))
    return build.move_axis(result, -1, 1)


def _kept_part(
    build: Builder, sizes: Shape, window: Window, auto_pad: str, extras: Integers, wanted: Integers
) -> tuple[Shape, Shape]:
    """Where the result starts within the full transposed convolution, and its sizes."""
    rank = len(sizes)
    extras = extras or (0,) * rank
    if len(extras) != rank or min(extras) < 0:
        raise Error(f"output_padding={list(extras)} must be {rank} numbers of at least 0")
    if wanted and len(wanted) not in (rank, rank + 2):
        raise Error(f"output_shape={list(wanted)} does not suit {rank} spatial axes")
    starts, lengths = [], []
    for axis, (size, stride) in enumerate(zip(sizes, window.strides, strict=True)):
        full = (size - 1) * stride + window.reaches[axis] + extras[axis]
        start, length = window.padding[axis][0], full - sum(window.padding[axis])
        if wanted or auto_pad.startswith("SAME"):
            length = wanted[axis - rank] if wanted else size * stride
            start = (index.maximum(full - length, 0) + int(auto_pad != "SAME_UPPER")) // 2
        build.require(
            index.less(0, length), f"its result's size {build.text(length)} to be positive"
        )
        starts.append(index.plain(start))
        lengths.append(index.plain(length))
    return tuple(starts), tuple(lengths)


def _block_window(
    sizes: Shape, stated: Window, starts: Shape, lengths: Shape
) -> tuple[Window, Shape]:
    """The window that gives the blocks which cover the result, and its start within those."""
    shape, dilations, rest = [], [], []
    padding: list[tuple[Size, Size]] = []
    for axis, (start, stride) in enumerate(zip(starts, stated.strides, strict=True)):
        behind = (stated.reaches[axis] - 1) // stride
        step = 1 if stated.dilations[axis] % stride else stated.dilations[axis] // stride
        skipped = min(start // stride, behind) if isinstance(start, int) else 0
        after = index.maximum(index.ceil_divide(start + lengths[axis], stride) - sizes[axis], 0)
        shape.append(behind // step + 1)
        dilations.append(step)
        padding.append((behind - skipped, index.plain(after)))
        rest.append(index.plain(start - skipped * stride))
    return Window(tuple(shape), (1,) * len(sizes), tuple(dilations), tuple(padding)), tuple(rest)


def _check_blocks(x: Node, blocksize: int, mode: str) -> None:
    if x.rank != 4 or blocksize < 1 or mode not in ("DCR", "CRD"):
        raise Error(
            f"it needs 4 axes, a positive blocksize and DCR or CRD, not {blocksize} and {mode!r}"
        )


def _divided(build: Builder, size: Size, divisor: int) -> Size:
    need = f"the size {build.text(size)} to be a multiple of {divisor}"
    build.require(index.equal(size % divisor, 0), need)
    return index.plain(size // divisor)


@converts("DepthToSpace")
def _depth_to_space(build: Builder, x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    _check_blocks(x, blocksize, mode)
    channels = _divided(build, x.shape[1], blocksize**2)
    data, width = build.move_axis(x, 1, -1), channels if mode == "DCR" else 1
    result = build(blocks.depth_to_space, data, block=(blocksize, blocksize), width=width)
    return build.move_axis(result, -1, 1)


@converts("SpaceToDepth")
def _space_to_depth(build: Builder, x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    _check_blocks(x, blocksize, mode)
    batch, channels, *sizes = x.shape
    height, width = (_divided(build, size, blocksize) for size in sizes)
    split = (batch, height, blocksize, width, blocksize, channels)
    data = build.reshape(build.move_axis(x, 1, -1), split)
    data = build.transpose(data, (0, 1, 3, 2, 4, 5) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    data = build.reshape(data, (batch, height, width, channels * blocksize**2))
    return build.move_axis(data, -1, 1)


@converts("Col2Im", since=18)
def _columns_to_image(
    build: Builder,
    x: Node,
    image_shape: Node,
    block_shape: Node,
    *,
    dilations: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Node:
    if x.rank != 3:
        raise Error("its input must have 3 axes")
    block = build.integers(block_shape, "block shape")
    sizes = tuple(
        build.natural(size, "image size") for size in build.values(image_shape, "image shape")
    )
    window = checked_window(sizes, block, "NOTSET", pads, strides, dilations)
    require_fit(build, sizes, window)
    build.require_equal(
        x.shape[2], index.product(window.output_sizes(sizes)), "the numbers of blocks"
    )
    batch, channels = x.shape[0], _divided(build, x.shape[1], math.prod(block))
    patches = build.reshape(x, (batch * channels, math.prod(block), x.shape[2]))
    images = build(blocks.overlap_add, patches, window=window, sizes=sizes)
    return build.reshape(images, (batch, channels, *sizes))


@converts("MaxUnpool", since=9)
def _max_unpool(
    build: Builder,
    x: Node,
    indices: Node,
    output_shape: Node | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Integers = None,
    strides: Integers = None,
) -> Node:
    window = checked_window(x.shape[2:], kernel_shape, "NOTSET", pads, strides, None)
    sides = zip(x.shape[2:], window.strides, window.shape, window.padding, strict=True)
    shape = (*x.shape[:2], *((n - 1) * step + reach - sum(pair) for n, step, reach, pair in sides))
    if output_shape is not None:
        shape = build.values(output_shape, "output shape")
    if len(shape) != x.rank or indices.dtype != "int64":
        raise Error(f"it needs int64 indices and an output shape of {x.rank} sizes")
    shape = tuple(build.natural(size, "output size") for size in shape)
    flat = (build.reshape(n, (x.size,)) for n in (x, build.assume_shape(indices, x.shape)))
    return build(blocks.unpool, *flat, shape=shape)
