"""Operators that spread elements over blocks of space, and so undo a window."""

import math

from tilewright.dtypes import INDEX
from tilewright.loops import arithmetic, index
from tilewright.loops.builder import Code
from tilewright.loops.expr import Expr, Shape, Size
from tilewright.loops.stmt import LoopKind
from tilewright.operators.operator import Kind, operator
from tilewright.operators.routine import Filled, routine
from tilewright.operators.windows import Window
from tilewright.tensors.tensor import Reduction, Tensor, compute, reduce


@operator(Kind.MOVEMENT)
def depth_to_space(data: Tensor, *, block: tuple[int, ...], width: Size) -> Tensor:
    """`data` has its channels last, laid out as (group, place in the block, `width` channels)."""
    batch, *sizes, channels = data.shape
    phases = math.prod(block)
    depth = index.plain(channels // phases)

    def element(n: Expr, *rest: Expr) -> Expr:
        pairs = list(zip(rest[:-1], block, strict=True))
        phase = index.ravel([at % side for at, side in pairs], block)
        group, member = (0, rest[-1]) if width == depth else (rest[-1] // width, rest[-1] % width)
        channel = (group * phases + phase) * width + member
        return data[(n, *(at // side for at, side in pairs), channel)]

    grown = [index.plain(size * side) for size, side in zip(sizes, block, strict=True)]
    return compute((batch, *grown, depth), element, "depth_to_space")


@operator(Kind.SELECTION)
def phase_filters(weight: Tensor, *, transposed: Window, window: Window, groups: int) -> Tensor:
    """A transposed convolution's weights, as those of a plain one over `window`.

    Each place in a block of strides gets output channels of its own, for `depth_to_space`.
    """
    inputs, outputs = weight.shape[0] // groups, weight.shape[1]
    layout = (groups, *transposed.strides, outputs)

    def element(output: Expr, channel: Expr, *taps: Expr) -> Expr:
        group, *phases, member = index.unravel(output, layout)
        found, tests = [], []
        for axis, (tap, phase) in enumerate(zip(taps, phases, strict=True)):
            behind = (window.shape[axis] - 1 - tap) * window.dilations[axis]
            offset, step = behind * transposed.strides[axis] + phase, transposed.dilations[axis]
            found.append(offset // step)
            tests += [index.equal(offset % step, 0), offset < transposed.reaches[axis]]
        value = weight[(group * inputs + channel, member, *found)]
        return arithmetic.select(arithmetic.all_of(tests), value, 0)

    return compute((index.product(layout), inputs, *window.shape), element, "phase_filters")


@operator(Kind.ANCHOR)
def overlap_add(patches: Tensor, *, window: Window, sizes: Shape) -> Tensor:
    """Sums [image, tap, window position] into images of `sizes`."""
    counts, taps = window.output_sizes(sizes), window.taps()

    def element(image: Expr, *position: Expr) -> Reduction:
        found, tests = [], []
        for axis, stride in enumerate(window.strides):
            start = position[axis] + window.padding[axis][0] - taps[axis] * window.dilations[axis]
            found.append(start // stride)
            tests += [start >= 0, index.equal(start % stride, 0), found[-1] < counts[axis]]
        value = patches[image, index.ravel(taps, window.shape), index.ravel(found, counts)]
        zero = arithmetic.constant(0, patches.dtype)
        reducer = "max" if patches.dtype == "bool" else "sum"
        return reduce(reducer, arithmetic.select(arithmetic.all_of(tests), value, zero), taps)

    return compute((patches.shape[0], *sizes), element, "overlap_add")


@routine
def unpool(code: Code, values: Tensor, positions: Tensor, *, shape: Shape) -> Filled:
    """Zeros, with `values` at flat `positions`. Of those with one position, the last stays."""
    result, size = Filled(shape, values.dtype), index.product(shape)
    with (
        code.grid(shape[:-1], LoopKind.PARALLEL) as row,
        code.loop(shape[-1], LoopKind.VECTOR) as i,
    ):
        code.store(result[(*row, i)], 0)
    with code.loop(values.shape[0]) as i:
        position = code.variable(arithmetic.checked(arithmetic.cast(positions[i], INDEX), size))
        with code.when(position < size):  # even position 0 is outside an empty result
            code.store(result[index.unravel(position, shape)], values[i])
    return result
