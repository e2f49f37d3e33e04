"""Constants, and operators that read or change a shape."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.frontends.builder import Builder, normal_axes, normal_axis
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.registry import converts
from tilewright.graph.ir import Node, constant
from tilewright.graph.sizes import size_values, tensor_of_sizes
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Shape, Size
from tilewright.loops.rewrite import is_select
from tilewright.operators import movement
from tilewright.operators.elementwise import add, multiply
from tilewright.operators.operator import replace_at

_MOST_DECIDED_ONES = 2


@converts("Constant")
def _constant(
    build: Builder,
    *,
    value: Any = None,
    sparse_value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Node:
    given = [np.asarray(v) for v in (value, sparse_value) if v is not None]
    given += [np.array(v, np.float32) for v in (value_float, value_floats) if v is not None]
    given += [np.array(v, np.int64) for v in (value_int, value_ints) if v is not None]
    if len(given) != 1:
        raise Error("it needs exactly one value")
    return constant(given[0], build.name)


@converts("ConstantOfShape")
def _constant_of_shape(build: Builder, shape: Node, *, value: Any = None) -> Node:
    fill = constant(np.float32(0) if value is None else value, build.name)
    sizes = tuple(build.natural(size, "size") for size in build.values(shape, "shape"))
    return build(movement.broadcast, build.reshape(fill, ()), shape=sizes)


@converts("Shape")
def _shape(build: Builder, x: Node, *, start: int = 0, end: int | None = None) -> Node:
    sizes = x.shape[start:end]
    return tensor_of_sizes(sizes, (len(sizes),), "int64", build.name)


@converts("Size")
def _size(build: Builder, x: Node) -> Node:
    return tensor_of_sizes((x.size,), (), "int64", build.name)


@converts("Range")
def _range(build: Builder, start: Node, limit: Node, delta: Node, *, stash_type: int = 1) -> Node:
    if stash_type != 1:
        raise Error(f"stash_type={stash_type} is not supported")
    start, limit, delta = (build.reshape(node, ()) for node in (start, limit, delta))
    if (step := delta.scalar) == 0:
        raise Error("its step is 0")
    first, stop = size_values(start), size_values(limit)
    if first and stop and step is not None:
        span = index.plain(stop[0] - first[0] if step > 0 else first[0] - stop[0])
        count = index.ceil_divide(span, abs(step))
    else:
        (count,) = build.values(build(movement.range_length, start, limit, delta), "length")
        build.require(index.of(count) >= 0, "a step other than 0, and a finite range")
    positions = build(movement.positions, size=index.plain(index.maximum(count, 0)), dtype="int64")
    return build(add, build(multiply, cast(build, positions, start.dtype), delta), start)


@converts("Reshape")
def _reshape(build: Builder, x: Node, shape: Node, *, allowzero: int = 0) -> Node:
    wanted = build.values(shape, "shape")
    if wanted.count(-1) > 1 or (not allowzero and 0 in wanted[x.rank :]):
        raise Error(f"{list(wanted)} is not a valid shape")
    if any(_may_be_anything(build, size, x) for size in wanted):
        return build.reshape(x, _sizes_from_data(build, x, wanted, allowzero))
    sizes = list(wanted)
    for axis in range(0 if allowzero else min(len(wanted), x.rank)):
        sizes[axis] = _unless_zero(build, wanted, x, axis)
    known = index.product(build.natural(size, "size") for size in sizes if size != -1)
    if -1 in sizes:
        if known == 0:
            raise Error(f"-1 could be any size in {list(sizes)}")
        if build.comes_from_data(known) and not index.divides(known, x.size):
            build.require(index.less(0, known), "no size of 0 beside a -1")
        sizes[sizes.index(-1)] = _inferred_size(x.shape, sizes)
    if not isinstance(x.size, int) or not isinstance(known, int):
        build.require_equal(x.size, index.product(sizes), "the element counts")
    return build.reshape(x, sizes)


def _unless_zero(build: Builder, wanted: Shape, x: Node, axis: int) -> Size:
    """In a target shape, 0 stands for the input's own size."""
    size, own = wanted[axis], x.shape[axis]
    if isinstance(size, int) or size == own:
        return own if size == 0 else size
    is_literal = arithmetic.any_of([index.less(0, size), index.equal(own, 0)])
    need = f"its size {build.text(size)} not to be 0"
    # If one of the input's factors is 0, the result is empty, so it needs another size that is.
    others = (index.of(other) for number, other in enumerate(wanted) if number != axis)
    if _is_factor(size, x) and all(other.low > 0 for other in others):
        build.require(is_literal, need)
    elif not build.guesses(is_literal, need):
        return build.define(arithmetic.select(is_literal, build.natural(size, "size"), own))
    return size


def _is_factor(size: Size, x: Node) -> bool:
    return size in x.shape or index.divides(size, x.size)


def _may_be_anything(build: Builder, size: Size, x: Node) -> bool:
    """Whether a size comes from data, other than through the shape of `x` itself, or may be -1."""
    value = index.of(size)
    if not isinstance(size, int) and not build.comes_from_data(size) and not is_select(value):
        need = f"its size {build.text(size)} to be at least 0"
        return not _is_factor(size, x) and not build.guesses(value >= 0, need)
    is_own = value.low >= 0 and value.variables <= index.total(x.shape).variables
    return (build.comes_from_data(size) and not is_own) or (is_select(value) and value.low < 0)


def _sizes_from_data(build: Builder, x: Node, wanted: Sequence[Size], allowzero: int) -> Shape:
    """A target in which each run may put -1 and 0 anywhere."""
    select, sizes = arithmetic.select, list(wanted)
    for axis, size in enumerate(() if allowzero else wanted):
        if axis < x.rank:
            sizes[axis] = select(index.equal(size, 0), x.shape[axis], size)
        else:
            build.require(arithmetic.not_equal(size, 0), f"no 0 beyond its input's {x.rank} axes")
    are_open = [index.equal(size, -1) for size in wanted]
    open_count = index.total(select(is_open, 1, 0) for is_open in are_open)
    pairs = list(zip(are_open, sizes, strict=True))
    known = index.product(select(is_open, 1, size) for is_open, size in pairs)
    build.require(open_count <= 1, "at most one -1 in its shape")
    is_decided = index.equal(open_count, 0) | arithmetic.not_equal(known, 0)
    build.require(is_decided, "no size of 0 beside a -1")
    inferred = index.floor_divide(x.size, known)
    shape = tuple(build.natural(select(is_open, inferred, size), "size") for is_open, size in pairs)
    build.require(index.equal(x.size, index.product(shape)), "a shape that holds all its elements")
    return shape


def _inferred_size(shape: Shape, wanted: Iterable[Size]) -> Size:
    """What -1 stands for. Shared sizes cancel first, since products of sums are hard to divide."""
    remaining, divisors = list(shape), []
    for size in wanted:
        if size in remaining:
            remaining.remove(size)
        elif size != -1:
            divisors.append(size)
    return index.plain(index.floor_divide(index.product(remaining), index.product(divisors)))


@converts("Flatten")
def _flatten(build: Builder, x: Node, *, axis: int = 1) -> Node:
    axis = axis if axis == x.rank else normal_axis(axis, x.rank)
    return build.reshape(x, (index.product(x.shape[:axis]), index.product(x.shape[axis:])))


def squeeze(build: Builder, x: Node, *, axes: Iterable[int] | None = None) -> Node:
    if axes is None:
        return build.reshape(x, _without_ones(build, x.shape))
    dropped = normal_axes(axes, x.rank)
    for axis in dropped:
        build.require_equal(x.shape[axis], 1)
    return build.reshape(x, (size for axis, size in enumerate(x.shape) if axis not in dropped))


def _without_ones(build: Builder, shape: Shape) -> Shape:
    sizes = [size for size in shape if not build.holds(index.equal(size, 1))]
    stays = [arithmetic.logical_not(index.equal(size, 1)) for size in sizes]
    unsure = [axis for axis, condition in enumerate(stays) if not build.holds(condition)]
    if len(unsure) <= _MOST_DECIDED_ONES:
        return tuple(size for size in sizes if not build.decide(index.equal(size, 1)))
    # Only the rank is decided, since the patterns of ones double with each open size.
    *places, count = accumulate([index.of(0), *(arithmetic.select(s, 1, 0) for s in stays)])
    ranks = range(len(sizes) - len(unsure), len(sizes))
    rank = next((r for r in ranks if build.decide(index.equal(count, r))), len(sizes))

    def size_at(place: int) -> Size:
        found: Size | None = None
        for axis, size in enumerate(sizes):
            before = sum(other < axis for other in unsure)
            after = sum(other > axis for other in unsure)
            dropped = axis - place, len(sizes) - rank - (axis - place)
            if 0 <= dropped[0] <= before and 0 <= dropped[1] <= after:
                # The last axis with so many sizes before it is the one that stays.
                is_here = index.equal(places[axis], place)
                found = size if found is None else arithmetic.select(is_here, size, found)
        assert found is not None
        return build.define(found) if is_select(index.of(found)) else index.plain(found)

    return tuple(map(size_at, range(rank)))


@converts("Squeeze")
def _squeeze(build: Builder, x: Node, *, axes: Iterable[int] = ()) -> Node:
    """As in ONNX Runtime, axes may repeat, and an empty list is like none."""
    return squeeze(build, x, axes={normal_axis(axis, x.rank) for axis in axes} or None)


@converts("Squeeze", since=13)
def _squeeze_by_input(build: Builder, x: Node, axes: Node | None = None) -> Node:
    return _squeeze(build, x, axes=() if axes is None else build.integers(axes, "axes"))


@converts("Unsqueeze")
def unsqueeze(build: Builder, x: Node, *, axes: tuple[int, ...]) -> Node:
    rank, sizes = x.rank + len(axes), iter(x.shape)
    added = normal_axes(axes, rank)
    return build.reshape(x, [1 if axis in added else next(sizes) for axis in range(rank)])


@converts("Unsqueeze", since=13)
def _unsqueeze_by_input(build: Builder, x: Node, axes: Node) -> Node:
    return unsqueeze(build, x, axes=build.integers(axes, "axes"))


@converts("Transpose")
def _transpose(build: Builder, x: Node, *, perm: tuple[int, ...] | None = None) -> Node:
    return build.transpose(x, reversed(range(x.rank)) if perm is None else perm)


@converts("Expand")
def _expand(build: Builder, x: Node, shape: Node) -> Node:
    sizes = tuple(build.natural(size, "size") for size in build.values(shape, "shape"))
    model = build(movement.broadcast, build.scalar(0, x.dtype), shape=sizes)
    # A wrong guess about a size from data shows only in the middle of a run.
    is_guessable = not any(map(build.comes_from_data, (*sizes, *x.shape)))
    model, x = build.broadcastable([model, x], is_guessable=is_guessable)
    return build(movement.broadcast, x, shape=model.shape)


@converts("Tile")
def _tile(build: Builder, x: Node, repeats: Node) -> Node:
    counts = build.values(repeats, "repeats")
    if len(counts) != x.rank:
        raise Error(f"it needs {x.rank} repeats, not {len(counts)}")
    for axis, count in enumerate(counts):
        if count != 1:
            shape, size = x.shape, x.shape[axis]
            count = build.natural(count, "repeat")
            copies = replace_at(shape, axis, count, size)
            x = build(movement.broadcast, unsqueeze(build, x, axes=(axis,)), shape=copies)
            x = build.reshape(x, replace_at(shape, axis, count * size))
    return x
