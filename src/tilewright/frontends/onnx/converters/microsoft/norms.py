"""Norms that ONNX Runtime's optimiser has joined with the sums before them."""

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.converters.activations import swish
from tilewright.frontends.onnx.converters.microsoft.domain import (
    biased,
    converts_microsoft,
    standard,
)
from tilewright.frontends.onnx.converters.normalisation import layer_norm, rms_norm
from tilewright.graph.ir import Node
from tilewright.loops import index
from tilewright.loops.expr import Size
from tilewright.operators import movement, reductions
from tilewright.operators.elementwise import add, multiply, sigmoid


@converts_microsoft("SkipLayerNormalization")
def _skip_layer_norm(
    build: Builder,
    x: Node,
    skip: Node,
    gamma: Node,
    beta: Node | None = None,
    bias: Node | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Node]:
    total = build(add, biased(build, x, bias), skip)
    return [*layer_norm(build, total, gamma, beta, epsilon=epsilon), total]


@converts_microsoft("SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    build: Builder,
    x: Node,
    skip: Node,
    gamma: Node,
    bias: Node | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Node]:
    total = build(add, biased(build, x, bias), skip)
    results = rms_norm(build, total, gamma, epsilon=epsilon)
    if build.output_count == 1:
        return results
    result, factor = results
    centre = build(movement.broadcast, build.scalar(0, factor.dtype), shape=factor.shape)
    return [result, centre, factor, total]


@converts_microsoft("GatedRMSNorm")
def _gated_rms_norm(
    build: Builder,
    x: Node,
    scale: Node,
    gate: Node,
    *,
    activation: str = "silu",
    epsilon: float = 1e-5,
) -> Node:
    if activation not in ("sigmoid", "silu", "swish") or not x.rank or not scale.size:
        raise Error("it needs rows, a scale, and the activation 'sigmoid', 'silu' or 'swish'")
    length = build.fixed(scale.size, "scale's size")
    heads = _split(build, x, index.plain(x.shape[-1] // length), length)
    normal = build.reshape(rms_norm(build, heads, scale, epsilon=epsilon)[0], x.shape)
    factor = build(sigmoid, gate) if activation == "sigmoid" else swish(build, gate)
    return build(multiply, normal, factor)


@converts_microsoft("BranchwiseRMSNorm")
def _branchwise_rms_norm(
    build: Builder,
    x: Node,
    scale: Node | None = None,
    *,
    epsilon: float = 1e-5,
    num_branches: int = 0,
) -> Node:
    if num_branches < 0 or x.rank < (1 if num_branches else 2):
        raise Error("it needs an axis of branches, or a positive num_branches")
    rows = x
    if num_branches:
        rows = _split(build, x, num_branches, index.plain(x.shape[-1] // num_branches))
    y = build(reductions.rms_norm, rows, epsilon=epsilon)
    if scale is not None:
        is_shared = scale.shape == rows.shape[-1:]
        y = build(multiply, y, scale if is_shared else build.reshape(scale, rows.shape[-2:]))
    return build.reshape(y, x.shape)


def _split(build: Builder, x: Node, count: Size, length: Size) -> Node:
    """The last axis as two."""
    build.require_equal(x.shape[-1], index.product([count, length]))
    return build.reshape(x, (*x.shape[:-1], count, length))


@converts_microsoft("GroupNorm")
def _group_norm(
    build: Builder,
    x: Node,
    gamma: Node,
    beta: Node,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Node:
    if x.rank != 4 or activation not in (0, 1):
        raise Error("it needs 4 axes, and an activation of 0 for none or 1 for SiLU")
    axis = -1 if channels_last else 1
    x = build.move_axis(x, axis, 1)
    y = standard("GroupNormalization", build, x, gamma, beta, num_groups=groups, epsilon=epsilon)
    return build.move_axis(swish(build, y) if activation else y, 1, axis)


@converts_microsoft("SkipGroupNorm")
def _skip_group_norm(
    build: Builder,
    x: Node,
    gamma: Node,
    beta: Node,
    skip: Node,
    bias: Node | None = None,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> list[Node]:
    if x.rank != 4 or skip.rank not in (2, 4):
        raise Error("its input needs 4 axes, and its skip 2 or 4")
    axis = -1 if channels_last else 1
    if skip.rank == 2:
        skip = build.reshape(skip, (skip.shape[0], 1, 1, skip.shape[1]))
    else:
        skip = build.move_axis(skip, axis, -1)
    total = build(add, biased(build, build.move_axis(x, axis, -1), bias), skip)
    y = _group_norm(
        build, total, gamma, beta, activation=activation, groups=groups, epsilon=epsilon
    )
    return [build.move_axis(result, -1, axis) for result in (y, total)]
