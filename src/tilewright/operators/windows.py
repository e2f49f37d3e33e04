"""Convolution and pooling, over any number of spatial axes. Data has its channels last."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.loops import index
from tilewright.loops.expr import Expr, Shape, Size
from tilewright.operators.movement import Padding, pad
from tilewright.operators.operator import Kind, operator, require_same_type
from tilewright.tensors.tensor import Axis, Reduction, Tensor, compute, reduce, reduce_axis


@dataclass(frozen=True)
class Window:
    """A sliding window. Each field has one entry for each spatial axis."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: Padding

    @property
    def reaches(self) -> list[int]:
        """How many input positions lie between a window's first and last tap, inclusive."""
        return [
            (size - 1) * step + 1 for size, step in zip(self.shape, self.dilations, strict=True)
        ]

    @property
    def is_padded(self) -> bool:
        return any(amount != 0 for pair in self.padding for amount in pair)

    def padded(self, data: Tensor, fill: float = 0) -> Tensor:
        return pad.formula(data, padding=((0, 0), *self.padding, (0, 0)), fill=fill)

    def output_sizes(self, sizes: Shape) -> Shape:
        result = []
        for size, reach, stride, pair in zip(
            sizes, self.reaches, self.strides, self.padding, strict=True
        ):
            slack = index.of(size + sum(pair) - reach)
            if slack.high < 0:
                raise Error(
                    f"a window of {self.reaches} does not fit in {list(sizes)} with its padding"
                )
            result.append(index.plain(slack // stride + 1))
        return tuple(result)

    def taps(self) -> list[Axis]:
        return [reduce_axis(size, f"tap{number}") for number, size in enumerate(self.shape)]

    def source(self, position: Sequence[Size], taps: Sequence[Size]) -> list[Size]:
        """Where a tap of the window at `position` reads the padded data."""
        steps = zip(position, self.strides, taps, self.dilations, strict=True)
        return [at * stride + tap * dilation for at, stride, tap, dilation in steps]


@operator(Kind.ANCHOR)
def convolution(data: Tensor, weight: Tensor, *, window: Window, groups: int) -> Tensor:
    """`weight` is (output channels, input channels of a group, *window)."""
    require_same_type(data, weight)
    batch, *sizes, channels = data.shape
    outputs, inputs, *_ = weight.shape
    if inputs * groups != channels or outputs % groups != 0:
        raise Error(
            f"weights {list(weight.shape)} in {groups} groups do not fit an input of "
            f"{channels} channels"
        )
    padded, taps, channel = window.padded(data), window.taps(), reduce_axis(inputs, "channel")

    def element(n: Expr, *rest: Expr) -> Reduction:
        *position, output = rest
        first = output // (outputs // groups) * inputs
        tap = padded[(n, *window.source(position, taps), first + channel)]
        return reduce("sum", tap * weight[(output, channel, *taps)], [*taps, channel])

    return compute((batch, *window.output_sizes(tuple(sizes)), outputs), element, "convolution")


@operator(Kind.ANCHOR)
def pool(data: Tensor, *, window: Window, reducer: str) -> Tensor:
    """The "max" or the "sum" of each window. Padding counts for nothing."""
    batch, *sizes, channels = data.shape
    padded = window.padded(data, dtypes.value_range(data.dtype)[0] if reducer == "max" else 0)
    taps = window.taps()

    def element(n: Expr, *rest: Expr) -> Reduction:
        return reduce(reducer, padded[(n, *window.source(rest[:-1], taps), rest[-1])], taps)

    return compute((batch, *window.output_sizes(tuple(sizes)), channels), element, "pool")
