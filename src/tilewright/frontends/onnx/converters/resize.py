"""Resize and Upsample, one axis at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import TypeGuard

import numpy as np

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.frontends.builder import Builder, normal_axes
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.converters.indexing import scalars
from tilewright.frontends.onnx.registry import converts
from tilewright.graph.ir import Node, constant
from tilewright.loops import index
from tilewright.loops.expr import Size
from tilewright.operators import elementwise, movement, resize
from tilewright.operators.elementwise import add, ceil, divide, floor, multiply, subtract
from tilewright.operators.operator import replace_at

_CROP = "tf_crop_and_resize"
_CENTRED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_TRANSFORMS = (*_CENTRED, "align_corners", "asymmetric", "tf_half_pixel_for_nn", _CROP)
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
# The first versions leave the rounding open. ONNX Runtime rounds up where an axis shrinks.
_BY_DIRECTION = "by direction"
_FINEST_EXACT_SCALE = 64  # multiples of its inverse times any ordinary size are exact in float32
_LARGEST_SCALE = 2**31


@dataclass(frozen=True)
class _Method:
    mode: str
    transform: str
    rounding: str
    antialias: bool = False
    cubic_coefficient: float = -0.75
    excludes_outside: bool = False
    fill: float = 0


@dataclass(frozen=True)
class _Change:
    """What happens to one axis. Its scale is `grown / original`, which are float64 scalars."""

    axis: int
    length: Size
    grown: Node
    original: Node
    factor: float | None  # the scale, if it is known
    is_rounded: bool = False  # whether the scale was given as a float32
    crop: tuple[Node, ...] = ()


def require_one_of(name: str, value: str, options: Sequence[str]) -> None:
    if value not in options:
        raise Error(f"{name}={value!r} is not one of {', '.join(options)}")


def as_floats(build: Builder, x: Node) -> Node:
    """In a float type that holds the data, for interpolating it."""
    if dtypes.is_float(x.dtype):
        return x
    return cast(build, x, "float32" if dtypes.byte_width(x.dtype) < 4 else "float64")


def real_size(build: Builder, size: Size, dtype: str = "float64") -> Node:
    return build(movement.sizes, values=(size,), shape=(), dtype=dtype)


def _as_size(build: Builder, value: Node) -> Size:
    """The whole part of a scalar that is not negative."""
    whole = cast(build, value, "int64")
    known = build.folded(whole)
    return build.read_sizes(whole)[0] if known is None else int(known)


def _by_scales(build: Builder, x: Node, axes: Sequence[int], scales: Node) -> list[_Change]:
    build.require(index.equal(scales.size, len(axes)), f"{len(axes)} scales")
    scales = build.reshape(scales, (len(axes),))
    changes = []
    for axis, scale in zip(axes, scalars(build, cast(build, scales, "float32")), strict=True):
        factor, size = (
            _checked_scale(build, scale, is_spatial=axis >= 2 or x.rank < 4),
            x.shape[axis],
        )
        if factor is not None and (ratio := factor.as_integer_ratio())[1] <= _FINEST_EXACT_SCALE:
            length = index.plain(size * ratio[0] // ratio[1])
        else:
            # In float32, 10 * 0.7 is the 7 that was meant, although the scale is below 0.7.
            length = _as_size(build, build(multiply, real_size(build, size, "float32"), scale))
        grown, original = cast(build, scale, "float64"), build.scalar(1, "float64")
        changes.append(_Change(axis, length, grown, original, factor, is_rounded=True))
    return changes


def _checked_scale(build: Builder, scale: Node, is_spatial: bool) -> float | None:
    """Its value, if that is known. Batches and channels are hardly ever resized."""
    if (known := build.folded(scale)) is not None:
        if not 0 < known < _LARGEST_SCALE:
            raise Error(f"its scales must be positive numbers below 2**31, not {known}")
        return float(known)
    if not is_spatial:
        if build.guesses(build.truth(build(elementwise.equal, scale, 1)), "a scale of 1"):
            return 1.0
    bounds = build(elementwise.less, 0, scale), build(elementwise.less, scale, _LARGEST_SCALE)
    is_valid = build.truth(build(elementwise.logical_and, *bounds))
    build.require(is_valid, "its scales to be positive numbers below 2**31")
    return None


def _by_sizes(
    build: Builder, x: Node, axes: Sequence[int], sizes: Node, policy: str
) -> list[_Change]:
    lengths = [build.natural(size, "size") for size in build.values(sizes, "sizes")]
    if len(lengths) != len(axes):
        raise Error(f"it needs {len(axes)} sizes, not {len(lengths)}")
    changes = []
    for axis, length in zip(axes, lengths, strict=True):
        size, factor = x.shape[axis], None
        if size != 0:
            ratio = index.plain(length // size)
            if length == size or (isinstance(ratio, int) and index.plain(ratio * size) == length):
                factor = 1.0 if length == size else float(index.of(ratio).low)
        changes.append(
            _Change(axis, length, real_size(build, length), real_size(build, size), factor)
        )
    if policy == "stretch" or not changes:
        return changes
    grown, original = changes[0].grown, changes[0].original
    for other in changes[1:]:
        products = [build(multiply, other.grown, original), build(multiply, grown, other.original)]
        wins = build(elementwise.less, *products[:: 1 if policy == "not_larger" else -1])
        grown = build(elementwise.where, wins, other.grown, grown)
        original = build(elementwise.where, wins, other.original, original)
    exact = (build(divide, build(multiply, change.original, grown), original) for change in changes)
    lengths = [_as_size(build, build(add, length, 0.5)) for length in exact]
    return [_Change(a, n, grown, original, None) for a, n in zip(axes, lengths, strict=True)]


def _repeats(change: _Change, method: _Method) -> bool:
    """Whether each element just appears a whole number of times."""
    if change.factor is None or change.factor % 1:
        return False
    if method.mode == "nearest" and method.transform in ("asymmetric", "tf_half_pixel_for_nn"):
        if method.rounding in ("floor", _BY_DIRECTION):
            return True
    if change.factor == 1:
        return method.transform != _CROP
    return method.mode == "nearest" and method.transform in _CENTRED and "round" in method.rounding


def _nearest(build: Builder, centres: Node, change: _Change, rounding: str) -> Node:
    if rounding == _BY_DIRECTION:
        shrinks = build(elementwise.less, change.grown, change.original)
        return build(elementwise.where, shrinks, build(ceil, centres), build(floor, centres))
    match rounding:
        case "round_prefer_floor":
            return build(ceil, build(subtract, centres, 0.5))
        case "round_prefer_ceil":
            return build(floor, build(add, centres, 0.5))
    return build(floor if rounding == "floor" else ceil, centres)


def _along(build: Builder, table: Node, x: Node, axis: int) -> Node:
    return build.reshape(table, replace_at((1,) * x.rank, axis, table.size))


def _filtered(build: Builder, x: Node, centres: Node, change: _Change, method: _Method) -> Node:
    axis, radius = change.axis, resize.RADII[method.mode]
    stretch = build.scalar(1, "float64")
    if method.antialias:
        # With an empty result, the scale may be 0.
        ratio = build(divide, change.original, change.grown)
        widens = build(
            elementwise.logical_and,
            build(elementwise.less, 1, ratio),
            build(elementwise.less, ratio, math.inf),
        )
        stretch = build(elementwise.where, widens, ratio, 1)
    reach = build(multiply, stretch, radius)
    taps = _as_size(build, build(ceil, build(multiply, reach, 2)))
    firsts = build(add, build(floor, build(subtract, centres, reach)), 1)
    weights = build(
        resize.filter_table,
        centres,
        firsts,
        stretch,
        size=x.shape[axis],
        taps=taps,
        mode=method.mode,
        cubic_coefficient=method.cubic_coefficient,
        excludes_outside=method.excludes_outside,
    )
    tables = cast(build, firsts, "int64"), cast(build, weights, x.dtype)
    return build(
        resize.resample, x, *(_along(build, t, x, axis) for t in tables), axis=axis, taps=taps
    )


def _cost_order(x: Node, change: _Change) -> tuple[bool, int]:
    """Shrinking comes first. The last axis, which may need gathers, is done on the least data."""
    shrinks = index.of(change.length - x.shape[change.axis]).high < 0
    return not shrinks, change.axis if shrinks else -change.axis


def _resized(build: Builder, x: Node, changes: list[_Change], method: _Method) -> Node:
    dtype, factors, outside = x.dtype, [1] * x.rank, []
    for change in sorted(changes, key=partial(_cost_order, x)):
        axis, length, size = change.axis, change.length, x.shape[change.axis]
        if _repeats(change, method) and change.factor:
            factors[axis] = int(change.factor)
            continue
        build.require(
            index.less(0, size) | index.equal(length, 0), f"elements along axis {axis} to resize"
        )
        operands = change.grown, change.original, *change.crop
        centres = build(
            resize.source_coordinates,
            *operands,
            size=size,
            length=length,
            transform=method.transform,
        )
        if method.mode == "nearest" and (change.crop or change.is_rounded):
            # Digits beyond those of float32 come from rounding the inputs, and would break ties.
            centres = cast(build, cast(build, centres, "float32"), "float64")
        if change.crop:
            ends = (
                build(elementwise.less, centres, 0),
                build(elementwise.less, real_size(build, size - 1), centres),
            )
            outside.append(_along(build, build(elementwise.logical_or, *ends), x, axis))
        if method.mode == "nearest":
            positions = cast(build, _nearest(build, centres, change, method.rounding), "int64")
            x = build(resize.pick, x, _along(build, positions, x, axis), axis=axis)
        else:
            x = _filtered(build, as_floats(build, x), centres, change, method)
    if any(factor != 1 for factor in factors):
        x = build(resize.repeat_elements, x, factors=tuple(factors))
    if x.dtype != dtype:
        x = cast(build, build(elementwise.round_to_even, x), dtype)
    if outside:
        fill = cast(build, build.scalar(method.fill, "float32"), dtype)
        x = build(
            elementwise.where, reduce(partial(build, elementwise.logical_or), outside), fill, x
        )
    return x


def _is_given(node: Node | None) -> TypeGuard[Node]:
    """Before opset 13, an empty tensor stands for an input that is left out."""
    return node is not None and node.size != 0


@converts("Resize", since=11)
def _resize(
    build: Builder,
    x: Node,
    roi: Node | None = None,
    scales: Node | None = None,
    sizes: Node | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Node:
    transform, policy = coordinate_transformation_mode, keep_aspect_ratio_policy
    require_one_of("mode", mode, ("nearest", *resize.RADII))
    require_one_of("coordinate_transformation_mode", transform, _TRANSFORMS)
    require_one_of("nearest_mode", nearest_mode, _ROUNDINGS)
    require_one_of("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    axes = normal_axes(axes or range(x.rank), x.rank)
    if _is_given(scales) and not _is_given(sizes):
        changes = _by_scales(build, x, axes, scales)
    elif _is_given(sizes) and not _is_given(scales):
        changes = _by_sizes(build, x, axes, sizes, policy)
    else:
        raise Error("it needs either scales or sizes")
    if transform == _CROP:
        if roi is None or roi.shape != (2 * len(axes),):
            raise Error(f"{_CROP} needs a roi of {2 * len(axes)} numbers")
        roi = cast(build, roi, "float64")
        bounds = [
            build(movement.gather, roi, build.scalar(n, "int64"), axis=0)
            for n in range(2 * len(axes))
        ]
        changes = [replace(c, crop=tuple(bounds[n :: len(axes)])) for n, c in enumerate(changes)]
        changes = [c for c in changes if c.factor != 1 or [end.scalar for end in c.crop] != [0, 1]]
    method = _Method(
        mode,
        transform,
        nearest_mode,
        bool(antialias),
        cubic_coeff_a,
        bool(exclude_outside),
        extrapolation_value,
    )
    return _resized(build, x, changes, method)


@converts("Upsample")
def _upsample(build: Builder, x: Node, *, scales: Sequence[float], mode: str = "nearest") -> Node:
    return _resize_by_input(build, x, constant(np.array(scales, np.float32)), mode=mode)


@converts("Upsample", since=9)
@converts("Resize", since=10)
def _resize_by_input(build: Builder, x: Node, scales: Node, *, mode: str = "nearest") -> Node:
    require_one_of("mode", mode, ("nearest", "linear"))
    changes = _by_scales(build, x, range(x.rank), scales)
    return _resized(build, x, changes, _Method(mode, "asymmetric", _BY_DIRECTION))
