"""Softmax and the normalisations."""

from functools import partial
from typing import Any

from tilewright.errors import Error
from tilewright.frontends.onnx.builder import Builder, normal_axis
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.registry import converts
from tilewright.graph.ir import Node
from tilewright.loops import index
from tilewright.operators import reductions
from tilewright.operators.elementwise import add, divide, multiply, sqrt, subtract
from tilewright.operators.operator import Operator


def _over_trailing_axes(
    operator: Operator, build: Builder, x: Node, axis: int, **attributes: Any
) -> Node:
    """Apply an operator on rows to all the axes from `axis` on, as if they were one."""
    axis = normal_axis(axis, x.rank)
    rows = build.reshape(x, (*x.shape[:axis], index.product(x.shape[axis:])))
    return build.reshape(build(operator, rows, **attributes), x.shape)


def _flattening(operator: Operator, build: Builder, x: Node, *, axis: int = 1) -> Node:
    return _over_trailing_axes(operator, build, x, axis)


def _along_axis(operator: Operator, build: Builder, x: Node, *, axis: int = -1) -> Node:
    axis = normal_axis(axis, x.rank)
    return build.move_axis(build(operator, build.move_axis(x, axis, -1)), -1, axis)


for _name, _operator in (("Softmax", reductions.softmax), ("LogSoftmax", reductions.log_softmax)):
    converts(_name)(partial(_flattening, _operator))
    converts(_name, since=13)(partial(_along_axis, _operator))


@converts("LayerNormalization")
def _layer_norm(
    build: Builder,
    x: Node,
    scale: Node,
    bias: Node | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,  # the least precision to work in; ours is never below float32
) -> Node:
    normal = _over_trailing_axes(reductions.layer_norm, build, x, axis, epsilon=epsilon)
    scaled = build(multiply, normal, scale)
    return scaled if bias is None else build(add, scaled, bias)


@converts("RMSNormalization")
def _rms_norm(
    build: Builder,
    x: Node,
    scale: Node,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Node:
    normal = _over_trailing_axes(reductions.rms_norm, build, x, axis, epsilon=epsilon)
    return build(multiply, cast(build, normal, scale.dtype), scale)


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
    mean: Node,
    variance: Node,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,  # matters only in training
    spatial: int = 1,  # shows in the shapes of the other inputs
    training_mode: int = 0,
) -> Node:
    if training_mode or build.output_count > 1:
        raise Error("it is in training mode. Export the model for inference")
    scale, bias, mean, variance = (_per_channel(build, v, x) for v in (scale, bias, mean, variance))
    factor = build(divide, scale, build(sqrt, build(add, variance, epsilon)))
    return build(
        add, build(multiply, x, factor), build(subtract, bias, build(multiply, mean, factor))
    )


@converts("InstanceNormalization")
def _instance_norm(
    build: Builder, x: Node, scale: Node, bias: Node, *, epsilon: float = 1e-5
) -> Node:
    normal = _over_trailing_axes(reductions.layer_norm, build, x, 2, epsilon=epsilon)
    scaled = build(multiply, normal, _per_channel(build, scale, x))
    return build(add, scaled, _per_channel(build, bias, x))
