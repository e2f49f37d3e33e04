"""Operators that pick, cut, join or pad."""

from collections.abc import Sequence
from itertools import accumulate

from tilewright.errors import Error
from tilewright.frontends.builder import Builder, normal_axes, normal_axis
from tilewright.frontends.onnx.converters.shapes import squeeze
from tilewright.frontends.onnx.registry import converts
from tilewright.graph.ir import SIZE_LIMIT, Node
from tilewright.graph.sizes import size_values, tensor_of_sizes
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Expr, Shape, Size
from tilewright.operators import elementwise, movement
from tilewright.operators.operator import Kind, replace_at

# Exporters write the largest 32-bit or 64-bit integer for "to the end".
_BEYOND_ANY_SIZE = 2**31 - 1
# Some write a large round number instead, such as 10**9.
_BEYOND_USUAL_SIZES = 10**6
_MOST_STEPS_BACK = 8


def take(build: Builder, x: Node, axis: int, start: Size, size: Size, step: Size = 1) -> Node:
    """`size` elements along one axis, which must all exist."""
    return build(
        movement.slice_,
        x,
        starts=replace_at((0,) * x.rank, axis, start),
        steps=replace_at((1,) * x.rank, axis, step),
        sizes=replace_at(x.shape, axis, size),
    )


def scalars(build: Builder, x: Node, depth: int = _MOST_STEPS_BACK) -> list[Node]:
    """The elements of a small tensor, each of them a constant if it does not depend on the run."""
    count, kind = build.fixed(x.size, "number of elements"), x.operator.kind
    if (values := size_values(x)) is not None:
        return [tensor_of_sizes((value,), (), x.dtype, x.name) for value in values]
    is_joined = kind is Kind.VIEW or (x.operator is movement.concatenate and x.rank == 1)
    is_parallel = kind is Kind.ELEMENTWISE and {source.size for source in x.inputs} - {1} == {count}
    if depth and (is_joined or is_parallel):
        parts = [scalars(build, source, depth - 1) for source in x.inputs]
        if is_joined:
            return [element for part in parts for element in part]
        operands = ([part[n % len(part)] for part in parts] for n in range(count))
        return [build(x.operator, *own, **x.attributes) for own in operands]
    vector = build.reshape(x, (count,))
    return [build.reshape(take(build, vector, 0, n, 1), ()) for n in range(count)]


@converts("Slice")
def _slice_by_attributes(
    build: Builder,
    x: Node,
    *,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None = None,
) -> Node:
    return _slice(build, x, starts, ends, axes, None)


@converts("Slice", since=10)
def _slice_by_inputs(
    build: Builder,
    x: Node,
    starts: Node,
    ends: Node,
    axes: Node | None = None,
    steps: Node | None = None,
) -> Node:
    return _slice(
        build,
        x,
        build.values(starts, "starts"),
        build.values(ends, "ends"),
        None if axes is None else build.integers(axes, "axes"),
        None if steps is None else build.values(steps, "steps"),
    )


def _slice(
    build: Builder,
    x: Node,
    starts: Sequence[Size],
    ends: Sequence[Size],
    axes: Sequence[int] | None,
    steps: Sequence[Size] | None,
) -> Node:
    axes = normal_axes(range(len(starts)) if axes is None else axes, x.rank)
    steps = [1] * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise Error("it needs a start, an end and a step other than 0 for each axis")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[axis]
        build.require(arithmetic.not_equal(step, 0), "steps other than 0")
        if isinstance(step, int):
            step = max(-_BEYOND_ANY_SIZE, min(step, _BEYOND_ANY_SIZE))
        if isinstance(end, int) and _BEYOND_USUAL_SIZES <= end < _BEYOND_ANY_SIZE:
            if build.guesses(index.less(size, end), f"a size below {end}"):
                end = _BEYOND_ANY_SIZE
        is_backward = arithmetic.select(index.less(step, 0), 1, 0)
        first = _clamped(start, size, 0, size - is_backward)
        stop = _clamped(end, size, -is_backward, size - is_backward)
        span = index.maximum(arithmetic.select(index.less(step, 0), first - stop, stop - first), 0)
        count = index.ceil_divide(index.plain(span), index.plain(abs(index.of(step))))
        x = take(build, x, axis, first, build.natural(count, "length"), step)
    return x


def _clamped(position: Size, size: Size, least: Size, most: Size) -> Expr:
    beyond = size + 1 if isinstance(size, int) else _BEYOND_ANY_SIZE
    if isinstance(position, int) and abs(position) >= beyond:
        return index.of(most) if position > 0 else index.minimum(least, most)
    forward = arithmetic.select(index.less(position, 0), position + size, position)
    return index.minimum(index.maximum(forward, least), most)


@converts("Split")
def _split(
    build: Builder, x: Node, *, axis: int = 0, split: Sequence[Size] | None = None
) -> list[Node]:
    axis = normal_axis(axis, x.rank)
    if split is None:
        split = [index.plain(x.shape[axis] // build.output_count)] * build.output_count
    if len(split) != build.output_count:
        raise Error(f"it has {len(split)} parts for {build.output_count} outputs")
    sizes = [build.natural(size, "part") for size in split]
    build.require_equal(
        index.plain(index.total(sizes)), x.shape[axis], "the parts' sum and the size,"
    )
    starts = accumulate([0, *sizes], lambda start, size: build.shortened(start + size))
    return [take(build, x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


@converts("Split", since=13)
def _split_by_input(
    build: Builder,
    x: Node,
    split: Node | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
) -> list[Node]:
    parts: Sequence[Size] | None = None if split is None else build.values(split, "split")
    if parts is None and num_outputs:
        if num_outputs != build.output_count:
            raise Error(f"num_outputs={num_outputs}, but it has {build.output_count} outputs")
        size = x.shape[normal_axis(axis, x.rank)]
        part = index.ceil_divide(size, num_outputs)
        parts = [part] * (num_outputs - 1) + [index.plain(size - part * (num_outputs - 1))]
    return _split(build, x, axis=axis, split=parts)


@converts("Concat")
def concatenate(build: Builder, *parts: Node, axis: int) -> Node:
    # An empty input may have any shape, as the first state of a loop often has.
    reference = max(reversed(parts), key=lambda part: (bool(part.size != 0), part.rank))
    axis = normal_axis(axis, reference.rank)
    fitting = [part for part in parts if part.size != 0 or _is_like(part, reference, axis)]
    if any(part.rank != reference.rank for part in fitting):
        raise Error("its inputs must have the same number of axes")
    filled = [part for part in fitting if part.shape[axis] != 0] or [reference]
    # Sizes are taken from an input that is surely not empty, or else from the last, since what
    # grows comes first.
    leaders = sorted(filled, key=lambda part: index.of(part.shape[axis]).low <= 0)
    leaders = leaders if index.of(leaders[0].shape[axis]).low > 0 else leaders[::-1]
    lengths = [part.shape[axis] for part in leaders]
    shape = [
        0 if number == axis else _shared_size(build, sizes, lengths)
        for number, sizes in enumerate(zip(*(part.shape for part in leaders), strict=True))
    ]
    fitted = [
        _fitted(build, part, replace_at(shape, axis, part.shape[axis]), axis) for part in filled
    ]
    return build.concatenate(fitted, axis)


def _shared_size(build: Builder, sizes: Shape, lengths: Sequence[Size]) -> Size:
    """That of the first input to have a length. Where it can, it gives way to a constant."""
    usual = min(sizes, key=lambda size: not isinstance(size, int))
    pairs = list(zip(sizes, lengths, strict=True))
    agreeing = [length for size, length in pairs if build.are_equal(size, usual)]
    if len(agreeing) == len(pairs):
        return usual
    has_a_say = index.less(0, index.total(agreeing))
    is_right = has_a_say | arithmetic.all_of(index.equal(size, usual) for size in sizes)
    if build.guesses(is_right, f"the sizes {' and '.join(map(build.text, sizes))} to be equal"):
        return usual
    exact = usual
    for size, length in reversed(pairs):
        exact = arithmetic.select(index.less(0, length), size, exact)
    return build.define(exact)


def _is_like(part: Node, other: Node, axis: int) -> bool:
    """Whether the two can have the same sizes, apart from one axis."""
    pairs = zip(replace_at(part.shape, axis, 0), replace_at(other.shape, axis, 0), strict=False)
    is_off = any(index.equal(*pair) is arithmetic.FALSE for pair in pairs)
    return part.rank == other.rank and not is_off


def _fitted(build: Builder, part: Node, shape: Shape, axis: int) -> Node:
    is_empty = index.equal(part.shape[axis], 0)
    if is_empty is arithmetic.FALSE or part.shape == shape:
        return build.assume_shape(part, shape)
    for have, want in zip(part.shape, shape, strict=True):
        if not build.are_equal(have, want):
            need = f"the sizes {build.text(have)} and {build.text(want)} to be equal"
            build.require(index.equal(have, want) | is_empty, need)
    return build(movement.assume_shape, part, shape=shape)


@converts("Gather")
def _gather(build: Builder, x: Node, indices: Node, *, axis: int = 0) -> Node:
    axis = normal_axis(axis, x.rank)
    size = x.shape[axis]
    if indices.rank or indices.data is None or "int" not in indices.dtype:
        return build(movement.gather, x, indices, axis=axis)
    position = indices.scalar
    is_inside = index.less(position if position >= 0 else -position - 1, size)
    build.require(
        is_inside, f"the index {position} to be in range for a size of {build.text(size)}"
    )
    picked = take(build, x, axis, position if position >= 0 else size + position, 1)
    return squeeze(build, picked, axes=[axis])


@converts("GatherElements")
def _gather_elements(build: Builder, x: Node, indices: Node, *, axis: int = 0) -> Node:
    return build(movement.gather_elements, x, indices, axis=normal_axis(axis, x.rank))


@converts("GatherND")
def _gather_tuples(build: Builder, x: Node, indices: Node, *, batch_dims: int = 0) -> Node:
    if not 0 <= batch_dims < min(x.rank, indices.rank):
        raise Error(f"batch_dims={batch_dims} must be from 0 to below both ranks")
    build.fixed(indices.shape[-1], "number of coordinates")
    indices = build.assume_shape(indices, (*x.shape[:batch_dims], *indices.shape[batch_dims:]))
    return build(movement.gather_tuples, x, indices, batch_axes=batch_dims)


@converts("ReverseSequence")
def _reverse_sequence(
    build: Builder, x: Node, lengths: Node, *, batch_axis: int = 1, time_axis: int = 0
) -> Node:
    batch_axis, time_axis = normal_axes((batch_axis, time_axis), x.rank)
    lengths = build.assume_shape(lengths, (x.shape[batch_axis],))
    return build(movement.reverse_prefixes, x, lengths, batch_axis=batch_axis, time_axis=time_axis)


@converts("Pad")
def _pad_by_attributes(
    build: Builder, x: Node, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0
) -> Node:
    return _pad(build, x, pads, range(x.rank), mode, build.scalar(value, x.dtype))


@converts("Pad", since=11)
def _pad_by_inputs(
    build: Builder,
    x: Node,
    pads: Node,
    value: Node | None = None,
    axes: Node | None = None,
    *,
    mode: str = "constant",
) -> Node:
    chosen = range(x.rank) if axes is None else normal_axes(build.integers(axes, "axes"), x.rank)
    fill = (
        build.scalar(0, x.dtype) if value is None or value.size == 0 else build.reshape(value, ())
    )
    return _pad(build, x, build.values(pads, "pads"), chosen, mode, fill)


def _pad(
    build: Builder, x: Node, pads: Sequence[Size], axes: Sequence[int], mode: str, fill: Node
) -> Node:
    if len(pads) != 2 * len(axes):
        raise Error(f"it needs {2 * len(axes)} pads, not {len(pads)}")
    for amount in filter(build.comes_from_data, pads):  # two that were clamped would cancel
        build.require(abs(index.of(amount)) < SIZE_LIMIT, "its result to fit in memory")
    amounts = dict(zip(axes, zip(pads, pads[len(axes) :], strict=False), strict=True))
    padding = tuple(amounts.get(axis, (0, 0)) for axis in range(x.rank))
    if mode in ("edge", "reflect", "wrap"):
        return _extend(build, x, padding, mode)
    if mode != "constant":
        raise Error(f"mode={mode!r} is unknown")
    padding = _checked_padding(build, x, padding)
    if fill.scalar is not None:
        return build(movement.pad, x, padding=padding, fill=fill.scalar)
    everywhere = build(movement.broadcast, build.scalar(True, "bool"), shape=x.shape)
    is_inside = build(movement.pad, everywhere, padding=padding, fill=False)
    return build(
        elementwise.where, is_inside, build(movement.pad, x, padding=padding, fill=0), fill
    )


def _checked_padding(build: Builder, x: Node, padding: movement.Padding) -> movement.Padding:
    """The same amounts, spelled so that each padded size is known not to be negative."""
    return tuple(
        (a, index.plain(build.natural(index.plain(a + size + b), "padded size") - size - a))
        for size, (a, b) in zip(x.shape, padding, strict=True)
    )


def _extend(build: Builder, x: Node, padding: movement.Padding, mode: str) -> Node:
    """Negative amounts cut first, and the rest then repeats what is left."""
    cuts, growth = (
        tuple((index.plain(pick(a, 0)), index.plain(pick(b, 0))) for a, b in padding)
        for pick in (index.minimum, index.maximum)
    )
    x = build(movement.pad, x, padding=_checked_padding(build, x, cuts), fill=0)
    for size, pair in zip(x.shape, growth, strict=True):
        build.require(
            index.less(0, size) | index.equal(index.total(pair), 0), "elements to pad with"
        )
    return build(movement.extend, x, padding=growth, mode=mode)


@converts("CenterCropPad")
def _centre(build: Builder, x: Node, shape: Node, *, axes: Sequence[int] | None = None) -> Node:
    chosen = normal_axes(range(x.rank) if axes is None else axes, x.rank)
    sizes = [build.natural(size, "size") for size in build.values(shape, "shape")]
    if len(sizes) != len(chosen):
        raise Error(f"it needs {len(chosen)} sizes, not {len(sizes)}")
    gains = [index.subtract(size, x.shape[axis]) for axis, size in zip(chosen, sizes, strict=True)]
    # Whether it is added or cut, an odd element goes to the end.
    before = [index.maximum(gain, 0) // 2 - index.maximum(-gain, 0) // 2 for gain in gains]
    pads = [*before, *map(index.subtract, gains, before)]
    return _pad(
        build, x, list(map(index.plain, pads)), chosen, "constant", build.scalar(0, x.dtype)
    )


@converts("Trilu")
def _triangle(build: Builder, x: Node, k: Node | None = None, *, upper: int = 1) -> Node:
    if x.rank < 2:
        raise Error("it needs at least two axes")
    rows, columns = (build(movement.positions, size=size, dtype="int64") for size in x.shape[-2:])
    diagonal = build.reshape(rows, (*rows.shape, 1))
    if k is not None:
        diagonal = build(elementwise.add, diagonal, build.reshape(k, ()))
    is_kept = build(
        elementwise.less_equal, *((diagonal, columns) if upper else (columns, diagonal))
    )
    return build(elementwise.where, is_kept, x, 0)
