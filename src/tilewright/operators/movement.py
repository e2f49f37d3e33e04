"""Operators that move elements and do no arithmetic on them."""

import math
from itertools import accumulate

from tilewright import dtypes
from tilewright.dtypes import INDEX
from tilewright.errors import Error
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Expr, Shape, Size
from tilewright.operators.operator import (
    Kind,
    broadcast_load,
    operator,
    replace_at,
    require_same_type,
)
from tilewright.tensors.broadcasting import broadcast_shapes
from tilewright.tensors.tensor import Tensor, compute

Padding = tuple[tuple[Size, Size], ...]  # before and after, for each axis


@operator(Kind.VIEW)
def reshape(x: Tensor, *, shape: Shape) -> Tensor:
    """Sizes that are known only at run time must be checked by whoever asks for this."""
    have, want = index.product(x.shape), index.product(shape)
    if isinstance(have, int) and isinstance(want, int) and have != want:
        raise Error(f"cannot reshape {list(x.shape)} to {list(shape)}")
    return compute(shape, lambda *i: x[index.reshaped(i, shape, x.shape)], "reshape")


@operator(Kind.VIEW)
def assume_shape(x: Tensor, *, shape: Shape) -> Tensor:
    """`x`, with other expressions for sizes that the graph requires to be equal."""
    return compute(shape, lambda *i: x[i], "assume_shape")


@operator(Kind.MOVEMENT)
def transpose(x: Tensor, *, order: tuple[int, ...]) -> Tensor:
    """Axis i of the result is axis `order[i]` of `x`."""
    if sorted(order) != list(range(x.ndim)):
        raise Error(f"{list(order)} is not an order of the {x.ndim} axes of {list(x.shape)}")
    shape = [x.shape[axis] for axis in order]
    return compute(shape, lambda *i: x[[i[place] for place in inverse_order(order)]], "transpose")


def channels_first(rank: int) -> tuple[int, ...]:
    """The order that takes the last axis to the second place."""
    return 0, rank - 1, *range(1, rank - 1)


def inverse_order(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(order.index, range(len(order))))


@operator(Kind.MOVEMENT)
def broadcast(x: Tensor, *, shape: Shape) -> Tensor:
    return compute(broadcast_shapes([x.shape, shape]), lambda *i: broadcast_load(x, i), "broadcast")


@operator(Kind.SELECTION, per_axis=("shape",))
def stretch(x: Tensor, *, shape: Shape) -> Tensor:
    """A broadcast, where only a run tells whether each size of `x` is 1 or that of `shape`."""

    def source(at: Expr, have: Size, want: Size) -> Size:
        return at if have == want else 0 if have == 1 else index.minimum(at, have - 1)

    return compute(shape, lambda *i: x[list(map(source, i, x.shape, shape))], "stretch")


@operator(Kind.MOVEMENT, per_axis=("starts", "steps", "sizes"))
def slice_(x: Tensor, *, starts: Shape, steps: Shape, sizes: Shape) -> Tensor:
    def element(*i: Expr) -> Expr:
        return x[[start + step * at for start, step, at in zip(starts, steps, i, strict=True)]]

    return compute(sizes, element, "slice")


@operator(Kind.MOVEMENT, per_axis=("padding",))
def pad(x: Tensor, *, padding: Padding, fill: float) -> Tensor:
    """Negative amounts cut elements off."""
    shape = _padded_shape(x, padding)

    def element(*i: Expr) -> Expr:
        source = [at - before for at, (before, _) in zip(i, padding, strict=True)]
        tests = [
            test
            for at, size, (before, after) in zip(source, x.shape, padding, strict=True)
            for test, amount in ((at >= 0, before), (at < size, after))
            if amount != 0
        ]
        return arithmetic.select(arithmetic.all_of(tests), x[source], fill)

    return compute(shape, element, "padded")


@operator(Kind.SELECTION, per_axis=("padding",))
def extend(x: Tensor, *, padding: Padding, mode: str) -> Tensor:
    """Padding with the tensor's own elements: by "edge", "reflect" or "wrap"."""

    def source(at: Expr, size: Size, amounts: tuple[Size, Size]) -> Expr:
        if amounts == (0, 0) or size == 0:  # the caller rules out padding an empty axis
            return at
        at = at - amounts[0]
        if mode == "edge" or size == 1:
            return index.minimum(index.maximum(at, 0), size - 1)
        if mode == "wrap":
            return at % size
        return index.minimum(at % (2 * size - 2), -at % (2 * size - 2))

    return compute(
        _padded_shape(x, padding), lambda *i: x[list(map(source, i, x.shape, padding))], "extend"
    )


def _padded_shape(x: Tensor, padding: Padding) -> Shape:
    shape = tuple(index.plain(a + size + b) for size, (a, b) in zip(x.shape, padding, strict=True))
    if any(index.of(size).high < 0 for size in shape):
        raise Error(f"the padding {list(padding)} cuts off more than {list(x.shape)} holds")
    return shape


@operator(Kind.SELECTION, axes=("axis",))
def concatenate(*parts: Tensor, axis: int) -> Tensor:
    require_same_type(*parts)
    if len({replace_at(part.shape, axis, 0) for part in parts}) > 1:
        shapes = ", ".join(str(list(part.shape)) for part in parts)
        raise Error(f"the shapes {shapes} may differ only along axis {axis}")
    starts = [0, *accumulate(part.shape[axis] for part in parts)]

    def element(i: tuple[Expr, ...], first: int, stop: int) -> Expr:
        if stop - first == 1:
            return parts[first][replace_at(i, axis, i[axis] - starts[first])]
        middle = (first + stop) // 2
        return arithmetic.select(
            i[axis] < starts[middle], element(i, first, middle), element(i, middle, stop)
        )

    shape = replace_at(parts[0].shape, axis, starts[-1])
    return compute(shape, lambda *i: element(i, 0, len(parts)), "concatenate")


def position_from(value: Expr, size: Size) -> Expr:
    """An index from data, which counts from the end if negative."""
    if "int" not in value.dtype:
        raise Error(f"indices must be integers, not {value.dtype}")
    position = arithmetic.cast(value, INDEX)
    return arithmetic.checked(arithmetic.select(position < 0, position + size, position), size)


@operator(Kind.SELECTION)
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    stop = axis + indices.ndim
    return compute(
        replace_at(x.shape, axis, *indices.shape),
        lambda *i: x[(*i[:axis], position_from(indices[i[axis:stop]], x.shape[axis]), *i[stop:])],
        "gather",
    )


@operator(Kind.SELECTION)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    if x.ndim != indices.ndim:
        raise Error(f"the indices {list(indices.shape)} need the rank of the data {list(x.shape)}")

    def element(*i: Expr) -> Expr:
        others = [arithmetic.checked(at, size) for at, size in zip(i, x.shape, strict=True)]
        return x[replace_at(others, axis, position_from(indices[i], x.shape[axis]))]

    return compute(indices.shape, element, "gather_elements")


@operator(Kind.SELECTION)
def gather_tuples(x: Tensor, indices: Tensor, *, batch_axes: int) -> Tensor:
    """The last axis of `indices` holds coordinates in `x`, after the axes that the two share."""
    *outer, count = indices.shape or (0,)
    fits = isinstance(count, int) and 1 <= count <= x.ndim - batch_axes
    if not fits or tuple(outer[:batch_axes]) != x.shape[:batch_axes]:
        raise Error(f"the indices {list(indices.shape)} do not fit the data {list(x.shape)}")
    assert isinstance(count, int)

    def element(*i: Expr) -> Expr:
        at, rest = i[: len(outer)], i[len(outer) :]
        found = [position_from(indices[(*at, n)], x.shape[batch_axes + n]) for n in range(count)]
        return x[(*at[:batch_axes], *found, *rest)]

    return compute((*outer, *x.shape[batch_axes + count :]), element, "gather_tuples")


@operator(Kind.SELECTION)
def reverse_prefixes(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    """The first `lengths[b]` steps of each batch are reversed, and the others stay."""

    def element(*i: Expr) -> Expr:
        step, given = i[time_axis], arithmetic.cast(lengths[i[batch_axis]], INDEX)
        length = arithmetic.checked(given, x.shape[time_axis] + 1)
        return x[
            replace_at(i, time_axis, arithmetic.select(step < length, length - 1 - step, step))
        ]

    return compute(x.shape, element, "reverse_prefixes")


@operator(Kind.ELEMENTWISE)
def range_length(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    """How many steps from `start` stay short of `limit`, or -1 if there is no such number."""
    require_same_type(start, limit, delta)
    select, first, stop, step = arithmetic.select, start[()], limit[()], delta[()]
    if dtypes.is_float(start.dtype):
        steps = arithmetic.real_function("ceil", (stop - first) / step)
        count = select(abs(steps) < math.inf, arithmetic.maximum(steps, 0), -1).astype("int64")
    else:
        # The distance between two signed numbers always fits an unsigned one.
        low, high = (
            select(step > 0, *ends).astype("int64") for ends in ((first, stop), (stop, first))
        )
        span, stride = (high - low).astype("uint64"), abs(step.astype("int64")).astype("uint64")
        count = select(low < high, ((span - 1) // stride + 1).astype("int64"), 0)
    return compute((), lambda: select(arithmetic.equal(step, 0), -1, count), "range_length")


@operator(Kind.ELEMENTWISE)
def sizes(*, values: Shape, shape: tuple[int, ...], dtype: str) -> Tensor:
    """A small tensor of run-time sizes, such as a shape."""
    options = [index.of(value) for value in values]
    return compute(
        shape,
        lambda *i: arithmetic.cast(arithmetic.choose(index.ravel(i, shape), options), dtype),
        "sizes",
    )


@operator(Kind.ELEMENTWISE)
def positions(*, size: Size, dtype: str) -> Tensor:
    """0, 1, 2 and so on."""
    return compute((size,), lambda i: arithmetic.cast(i, dtype), "positions")
