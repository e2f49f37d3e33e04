"""Convolution and pooling, over any number of spatial axes. Data has its channels last."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from itertools import product

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Expr, Shape, Size
from tilewright.operators.movement import Padding, pad
from tilewright.operators.operator import Kind, operator, replace_at, total_type
from tilewright.tensors.tensor import Axis, Reduction, Tensor, compute, reduce, reduce_axis

_MOST_UNROLLED_TERMS = 16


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

    def along(self, axes: Container[int]) -> "Window":
        """The same along these axes, and a single pixel along the others."""
        sides = zip(self.shape, self.strides, self.dilations, self.padding, strict=True)
        kept = [side if axis in axes else (1, 1, 1, (0, 0)) for axis, side in enumerate(sides)]
        return Window(*zip(*kept, strict=True))

    def idle_taps(self, axis: int, size: Size) -> tuple[int, int]:
        """How many taps at each end meet only padding, and could be cut off with some of it."""
        (before, after), step = self.padding[axis], self.dilations[axis]
        travel = index.plain(before + size + after - self.reaches[axis])
        if not (isinstance(before, int) and isinstance(after, int) and isinstance(travel, int)):
            return 0, 0
        first, last = (max(min(-((travel - n) // step), n // step), 0) for n in (before, after))
        return first, last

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
def convolution(
    data: Tensor,
    weight: Tensor,
    *,
    window: Window,
    groups: int,
    fill: int = 0,
    total: str = "",
    bound: int | None = None,
    rounded_to: str = "",
) -> Tensor:
    """`weight` is (output channels, input channels of a group, *window).

    The padding is `fill`. `total`, `bound` and `rounded_to` are as in `matmul`.
    """
    total = total_type(data, weight, total)
    batch, *sizes, channels = data.shape
    outputs, inputs, *_ = weight.shape
    if inputs * groups != channels or outputs % groups != 0:
        raise Error(
            f"weights {list(weight.shape)} in {groups} groups do not fit an input of "
            f"{channels} channels"
        )
    padded, taps, channel = window.padded(data, fill), window.taps(), reduce_axis(inputs, "channel")

    def element(n: Expr, *rest: Expr) -> Reduction:
        *position, output = rest
        first = output // (outputs // groups) * inputs
        tap = padded[(n, *window.source(position, taps), first + channel)]
        term = arithmetic.cast(tap, total) * arithmetic.cast(
            weight[(output, channel, *taps)], total
        )
        return reduce("sum", term, [*taps, channel])

    return compute((batch, *window.output_sizes(tuple(sizes)), outputs), element, "convolution")


def is_depthwise(weight: Shape, groups: int) -> bool:
    return groups > 1 and weight[1] == 1


def pool_fill(reducer: str, dtype: str) -> float:
    return dtypes.value_range(dtype)[0] if reducer == "max" else 0


@operator(Kind.ANCHOR)
def pool(data: Tensor, *, window: Window, reducer: str) -> Tensor:
    """The "max" or the "sum" of each window. Padding counts for nothing."""
    batch, *sizes, channels = data.shape
    padded = window.padded(data, pool_fill(reducer, data.dtype))
    taps = window.taps()

    def element(n: Expr, *rest: Expr) -> Reduction:
        return reduce(reducer, padded[(n, *window.source(rest[:-1], taps), rest[-1])], taps)

    return compute((batch, *window.output_sizes(tuple(sizes)), channels), element, "pool")


def sum_of_taps(counts: Shape, term: Callable[..., Expr]) -> Expr | Reduction:
    """The sum of `term(*tap)`. A short one is written out, so it needs no pass of its own."""
    fixed = [count for count in counts if isinstance(count, int)]
    if len(fixed) == len(counts) and 0 < index.of(index.product(fixed)).low <= _MOST_UNROLLED_TERMS:
        first, *others = (term(*map(index.of, tap)) for tap in product(*map(range, fixed)))
        return sum(others, first)
    taps = [reduce_axis(count, f"tap{number}") for number, count in enumerate(counts)]
    return reduce("sum", term(*taps), taps)


@operator(Kind.ANCHOR, axes=("axis",))
def neighbouring_squares(x: Tensor, *, axis: int, size: int) -> Tensor:
    """The sum of squares over `size` places around each element, in any layout."""

    def square(i: Shape, tap: Expr) -> Expr:
        at = i[axis] + tap - (size - 1) // 2
        value = arithmetic.select((at >= 0) & (at < x.shape[axis]), x[replace_at(i, axis, at)], 0)
        return value * value

    return compute(x.shape, lambda *i: sum_of_taps((size,), lambda tap: square(i, tap)), "squares")


@operator(Kind.ANCHOR)
def peak_positions(data: Tensor, peaks: Tensor, *, window: Window, is_column_major: bool) -> Tensor:
    """Where each window first has its peak, as a flat position in the data with channels first.

    A window that holds only padding gives -1.
    """
    sizes, channels, taps = data.shape[1:-1], data.shape[-1], window.taps()
    nowhere = index.product(window.shape)

    def source(position: Shape, tap: Sequence[Size]) -> list[Expr]:
        pairs = zip(window.source(position, tap), window.padding, strict=True)
        return [index.of(at - before) for at, (before, _) in pairs]

    def first_tap(*i: Expr) -> Reduction:
        place = source(i[1:-1], taps)
        inside = [(at >= 0) & (at < size) for at, size in zip(place, sizes, strict=True)]
        value = data[(i[0], *place, i[-1])]
        is_peak = arithmetic.equal(value, peaks[i]) | arithmetic.not_equal(value, value)
        number, none = (
            arithmetic.cast(n, "int32") for n in (index.ravel(taps, window.shape), nowhere)
        )
        found = arithmetic.select(is_peak, number, none)
        return reduce("min", arithmetic.select(arithmetic.all_of(inside), found, none), taps)

    chosen = compute(peaks.shape, first_tap, "chosen")

    def element(*i: Expr) -> Expr:
        number = arithmetic.cast(chosen[i], dtypes.INDEX)
        place = source(i[1:-1], index.unravel(number, window.shape))
        step = -1 if is_column_major else 1
        flat = index.ravel((i[0], i[-1], *place[::step]), (data.shape[0], channels, *sizes[::step]))
        return arithmetic.select(number < nowhere, arithmetic.cast(flat, "int64"), -1)

    return compute(peaks.shape, element, "peak_positions")
