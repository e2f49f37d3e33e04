"""Operators that ONNX has dropped or changed since its experiments, and that old models hold."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.converters.activations import named_activation
from tilewright.frontends.onnx.converters.indexing import take
from tilewright.frontends.onnx.converters.microsoft.domain import standard
from tilewright.frontends.onnx.converters.normalisation import moments
from tilewright.frontends.onnx.registry import UNOFFICIAL, converts
from tilewright.graph.ir import Node, constant
from tilewright.loops import index
from tilewright.operators.elementwise import add, divide, multiply, sqrt, subtract

_converts = partial(converts, since=UNOFFICIAL)


def _activation(
    name: str, build: Builder, x: Node, *, alpha: float | None = None, beta: float | None = None
) -> Node:
    return named_activation(build, name, alpha, beta)(x)


for _name in ("Affine", "ParametricSoftplus", "ScaledTanh", "ThresholdedRelu"):
    _converts(_name)(partial(_activation, _name))


@_converts("Scale")
def _scale(build: Builder, x: Node, *, scale: float = 1.0) -> Node:
    return build(multiply, x, scale)


@_converts("ImageScaler")
def _scale_image(
    build: Builder, x: Node, *, scale: float = 1.0, bias: Sequence[float] = ()
) -> Node:
    _require_images(x)
    scaled = build(multiply, x, scale)
    if not bias:
        return scaled
    build.require_equal(x.shape[1], len(bias), "the numbers of channels and of biases,")
    return build(add, scaled, constant(np.array(bias, x.dtype).reshape(-1, 1, 1), build.name))


@_converts("Crop")
def _crop(build: Builder, x: Node, *, border: Sequence[int], scale: Sequence[int] = ()) -> Node:
    """`scale` is the result's height and width."""
    _require_images(x)
    if len(border) != 4 or len(scale) not in (0, 2) or min(*border, *scale) < 0:
        raise Error("it needs 4 borders, and 2 sizes or none, that are all at least 0")
    left, top, right, bottom = border
    for axis, before, after in ((2, top, bottom), (3, left, right)):
        size = scale[axis - 2] if scale else index.plain(x.shape[axis] - before - after)
        need = f"its crop to fit in the size {build.text(x.shape[axis])}"
        build.require(index.of(before + size) <= x.shape[axis], need)
        x = take(build, x, axis, before, build.natural(size, "cropped size"))
    return x


@_converts("DynamicSlice")
def _slice(build: Builder, x: Node, starts: Node, ends: Node, axes: Node | None = None) -> Node:
    return standard("Slice", build, x, starts, ends, axes)


@_converts("MeanVarianceNormalization")
def _mean_variance_norm(
    build: Builder, x: Node, *, across_channels: int = 0, normalize_variance: int = 1
) -> Node:
    _require_images(x)
    centre, variance = moments(build, x, (0, 1, 2, 3) if across_channels else (0, 2, 3))
    centred = build(subtract, x, centre)
    return build(divide, centred, build(sqrt, variance)) if normalize_variance else centred


def _require_images(x: Node) -> None:
    if x.rank != 4:
        raise Error("it needs a batch of images, with 4 axes")
