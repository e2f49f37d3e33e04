"""Softmax and the normalisations."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tilewright.errors import Error
from tilewright.frontends.builder import Builder, normal_axes, normal_axis
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.converters.reductions import (
    lp_norm,
    mean,
    position_of_extreme,
    positions_along,
)
from tilewright.frontends.onnx.registry import UNOFFICIAL, converts
from tilewright.frontends.onnx.tensors import dtype_name
from tilewright.graph.ir import Node
from tilewright.loops import index
from tilewright.operators import reductions
from tilewright.operators.elementwise import add, divide, equal, multiply, sqrt, subtract, where
from tilewright.operators.operator import Operator


def _over_trailing_axes(
    operator: Operator, build: Builder, x: Node, axis: int, **attributes: Any
) -> Node:
    """Apply an operator on rows to all the axes from `axis` on, as if they were one."""
    return build.reshape(build(operator, _as_rows(build, x, axis), **attributes), x.shape)


def _as_rows(build: Builder, x: Node, axis: int) -> Node:
    axis = normal_axis(axis, x.rank)
    return build.reshape(x, (*x.shape[:axis], index.product(x.shape[axis:])))


def _flattening(operator: Operator, build: Builder, x: Node, *, axis: int = 1) -> Node:
    return _over_trailing_axes(operator, build, x, axis)


def _along_axis(operator: Operator, build: Builder, x: Node, *, axis: int = -1) -> Node:
    axis = normal_axis(axis, x.rank)
    return build.move_axis(build(operator, build.move_axis(x, axis, -1)), -1, axis)


for _name, _operator in (("Softmax", reductions.softmax), ("LogSoftmax", reductions.log_softmax)):
    converts(_name)(partial(_flattening, _operator))
    converts(_name, since=13)(partial(_along_axis, _operator))


@converts("Hardmax", since=13)
def _hardmax(build: Builder, x: Node, *, axis: int = -1) -> Node:
    axis = normal_axis(axis, x.rank)
    first = position_of_extreme("max", build, x, axis, is_last=False)
    return cast(build, build(equal, positions_along(build, x, axis), first), x.dtype)


@converts("Hardmax")
def _flattening_hardmax(build: Builder, x: Node, *, axis: int = 1) -> Node:
    return build.reshape(_hardmax(build, _as_rows(build, x, axis)), x.shape)


def moments(build: Builder, x: Node, axes: tuple[int, ...]) -> tuple[Node, Node]:
    """The mean and the variance, in two passes so that a large mean does not cancel."""
    centre = mean(build, x, axes)
    deviation = build(subtract, x, centre)
    return centre, mean(build, build(multiply, deviation, deviation), axes)


def _stashed(build: Builder, x: Node, stash_type: int) -> Node:
    """`stash_type` is the least precision to work in. Ours is never below float32."""
    return cast(build, x, "float64") if dtype_name(stash_type) == "float64" else x


@converts("LayerNormalization")
@converts("LayerNormalization", since=UNOFFICIAL)
def layer_norm(
    build: Builder,
    x: Node,
    scale: Node,
    bias: Node | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Node]:
    """The result, the mean, and the factor by which deviations from that were multiplied."""
    wide = _stashed(build, x, stash_type)
    normal = _over_trailing_axes(reductions.layer_norm, build, wide, axis, epsilon=epsilon)
    scaled = build(multiply, cast(build, normal, x.dtype), scale)
    result = scaled if bias is None else build(add, scaled, bias)
    if build.output_count == 1:
        return [result]
    centre, variance = moments(build, wide, tuple(range(axis % x.rank, x.rank)))
    statistics = centre, _inverse_root(build, variance, epsilon)
    return [result, *(cast(build, value, dtype_name(stash_type)) for value in statistics)]


@converts("RMSNormalization")
@converts("SimplifiedLayerNormalization", since=UNOFFICIAL)
def rms_norm(
    build: Builder,
    x: Node,
    scale: Node,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Node]:
    """The result, and the factor by which `x` was multiplied."""
    wide = _stashed(build, x, stash_type)
    normal = _over_trailing_axes(reductions.rms_norm, build, wide, axis, epsilon=epsilon)
    result = build(multiply, cast(build, normal, scale.dtype), scale)
    if build.output_count == 1:
        return [result]
    power = mean(build, build(multiply, wide, wide), tuple(range(axis % x.rank, x.rank)))
    return [result, cast(build, _inverse_root(build, power, epsilon), dtype_name(stash_type))]


def _inverse_root(build: Builder, power: Node, epsilon: float) -> Node:
    return build(divide, 1, build(sqrt, build(add, power, epsilon)))


def _per_channel(build: Builder, values: Node, x: Node) -> Node:
    """Values for axis 1 of `x`, shaped to broadcast."""
    shape = (*values.shape, *[1] * (x.rank - 1 - values.rank))
    return build.reshape(cast(build, values, x.dtype), shape)


@converts("BatchNormalization")
def _batch_norm(
    build: Builder,
    x: Node,
    scale: Node,
    bias: Node,
    centre: Node,
    variance: Node,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,  # matters only in training
    spatial: int = 1,  # shows in the shapes of the other inputs
) -> Node:
    if build.output_count > 1:
        raise Error("it is in training mode. Export the model for inference")
    scale, bias, centre, variance = (
        _per_channel(build, values, x) for values in (scale, bias, centre, variance)
    )
    factor = build(divide, scale, build(sqrt, build(add, variance, epsilon)))
    return build(
        add, build(multiply, x, factor), build(subtract, bias, build(multiply, centre, factor))
    )


@converts("BatchNormalization", since=14)
def _trainable_batch_norm(
    build: Builder,
    x: Node,
    scale: Node,
    bias: Node,
    centre: Node,
    variance: Node,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[Node]:
    if not training_mode:
        return [_batch_norm(build, x, scale, bias, centre, variance, epsilon=epsilon)]
    found = moments(build, x, tuple(axis for axis in range(x.rank) if axis != 1))
    spread = build(sqrt, build(add, found[1], epsilon))
    normal = build(divide, build(subtract, x, found[0]), spread)
    results = [_scaled_per_channel(build, normal, scale, bias)]
    for old, current in zip((centre, variance), found, strict=True):
        new = cast(build, build.reshape(current, (current.size,)), old.dtype)
        new = build(multiply, build.assume_shape(new, old.shape), 1 - momentum)
        results.append(build(add, build(multiply, old, momentum), new))
    return results


def _scaled_per_channel(build: Builder, x: Node, scale: Node, bias: Node) -> Node:
    scaled = build(multiply, x, _per_channel(build, scale, x))
    return build(add, scaled, _per_channel(build, bias, x))


def _is_filled_with(x: Node, value: float) -> bool:
    return x.data is not None and bool((x.data == value).all())


@converts("InstanceNormalization")
def _instance_norm(
    build: Builder, x: Node, scale: Node, bias: Node, *, epsilon: float = 1e-5
) -> Node:
    normal = _over_trailing_axes(reductions.layer_norm, build, x, 2, epsilon=epsilon)
    # PyTorch writes a group norm so, between two reshapes that nothing else should keep apart.
    if _is_filled_with(scale, 1) and _is_filled_with(bias, 0):
        return normal
    return _scaled_per_channel(build, normal, scale, bias)


@converts("GroupNormalization", since=21)
def _group_norm(
    build: Builder,
    x: Node,
    scale: Node,
    bias: Node,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Node:
    if x.rank < 2 or num_groups < 1:
        raise Error("it needs a channel axis and at least one group")
    batch, channels, *rest = x.shape
    need = f"its {build.text(channels)} channels to divide into {num_groups} groups"
    build.require(index.equal(channels % num_groups, 0), need)
    groups = (batch, num_groups, index.product([channels // num_groups, *rest]))
    rows = build.reshape(_stashed(build, x, stash_type), groups)
    normal = build(reductions.layer_norm, rows, epsilon=epsilon)
    normal = build.reshape(cast(build, normal, x.dtype), x.shape)
    return _scaled_per_channel(build, normal, scale, bias)


@converts("MeanVarianceNormalization")
def _mean_variance_norm(
    build: Builder, x: Node, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Node:
    centre, variance = moments(build, x, tuple(sorted(normal_axes(axes or range(x.rank), x.rank))))
    return build(divide, build(subtract, x, centre), build(add, build(sqrt, variance), epsilon))


@converts("LpNormalization")
def _lp_normalisation(build: Builder, x: Node, *, axis: int = -1, p: int = 2) -> Node:
    norm = lp_norm(build, x, (normal_axis(axis, x.rank),), p)
    return build(where, build(equal, norm, 0), 0, build(divide, x, norm))
