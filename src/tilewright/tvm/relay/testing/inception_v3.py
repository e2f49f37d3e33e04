"""Inception, version 3."""

from collections.abc import Sequence
from typing import Any

from tilewright.frontends.relay.syntax import Expr, Var
from tilewright.tvm.relay.operators import nn, op
from tilewright.tvm.relay.testing import layers
from tilewright.tvm.relay.testing.init import Workload, create_workload

__all__ = ["get_workload"]

# A convolution is its channels, its height and width, and its stride. One with a stride of 1 keeps
# the size, and a stride of 0 stands for 1 without padding.
Layer = tuple[int, int, int, int]


def _layer(x: Expr, name: str, suffix: str, layer: Layer) -> Expr:
    channels, height, width, stride = layer
    x = layers.conv2d(
        x,
        name=f"{name}{suffix}_conv1",
        channels=channels,
        kernel_size=(height, width),
        strides=(stride or 1,) * 2,
        padding=(height // 2, width // 2) if stride == 1 else (0, 0),
    )
    return nn.relu(layers.batch_norm_infer(x, name=f"{name}{suffix}_bn", epsilon=2e-5, scale=False))


def _numbered(word: str, number: int) -> str:
    return f"{word}_{number}" if number else word


def _tower(x: Expr, name: str, number: int, *steps: Layer) -> Expr:
    for position, layer in enumerate(steps):
        x = _layer(x, _numbered(f"{name}_tower", number), _numbered("_conv", position), layer)
    return x


def _point(channels: int) -> Layer:
    return channels, 1, 1, 1


def _mixed(
    x: Expr, name: str, direct: int, towers: Sequence[Expr], pooled: int, peak: bool = False
) -> Expr:
    settings: dict[str, Any] = {} if peak else {"count_include_pad": True}
    pool = (nn.max_pool2d if peak else nn.avg_pool2d)(x, (3, 3), padding=(1, 1), **settings)
    first = _layer(x, name, "_conv", _point(direct))
    return op.concatenate([first, *towers, _tower(pool, name, 2, _point(pooled))], axis=1)


def _shrunk(x: Expr) -> Expr:
    return nn.max_pool2d(x, (3, 3), (2, 2))


def _forked(x: Expr, name: str, number: int, *steps: Layer) -> list[Expr]:
    x, prefix = _tower(x, name, number, *steps), _numbered(f"{name}_tower", number)
    ends = enumerate([(384, 1, 3, 1), (384, 3, 1, 1)])
    return [_layer(x, prefix, _numbered("_mixed_conv", position), end) for position, end in ends]


def get_workload(
    batch_size: int = 1,
    num_classes: int = 1000,
    image_shape: Sequence[int] = (3, 299, 299),
    dtype: str = "float32",
) -> Workload:
    x = layers.images(batch_size, image_shape, dtype)
    stem = [(32, 3, 3, 2), (32, 3, 3, 0), (64, 3, 3, 1), _point(80), (192, 3, 3, 0)]
    for number, layer in enumerate(stem):
        x = _layer(x, _numbered("conv", number), "", layer)
        x = _shrunk(x) if number in (2, 4) else x
    names = (_numbered("mixed", number) for number in range(11))

    for pooled, name in zip((32, 64, 64), names, strict=False):
        wide = _tower(x, name, 0, _point(48), (64, 5, 5, 1))
        deep = _tower(x, name, 1, _point(64), (96, 3, 3, 1), (96, 3, 3, 1))
        x = _mixed(x, name, 64, [wide, deep], pooled)
    name = next(names)
    deep = _tower(x, name, 0, _point(64), (96, 3, 3, 1), (96, 3, 3, 2))
    x = op.concatenate([_layer(x, name, "_conv", (384, 3, 3, 2)), deep, _shrunk(x)], axis=1)

    row, column = (192, 1, 7, 1), (192, 7, 1, 1)
    for width, name in zip((128, 160, 160, 192), names, strict=False):
        across, down = (width, 1, 7, 1), (width, 7, 1, 1)
        short = _tower(x, name, 0, _point(width), across, column)
        deep = _tower(x, name, 1, _point(width), down, across, down, row)
        x = _mixed(x, name, 192, [short, deep], 192)
    name = next(names)
    short = _tower(x, name, 0, _point(192), (320, 3, 3, 2))
    deep = _tower(x, name, 1, _point(192), row, column, (192, 3, 3, 2))
    x = op.concatenate([short, deep, _shrunk(x)], axis=1)

    for peak, name in zip((False, True), names, strict=True):
        towers = _forked(x, name, 0, _point(384)) + _forked(x, name, 1, _point(448), (384, 3, 3, 1))
        x = _mixed(x, name, 320, towers, 192, peak)
    x = nn.batch_flatten(nn.avg_pool2d(x, (8, 8), count_include_pad=True))
    x = layers.dense_add_bias(x, bias=Var("fc2_bias"), units=num_classes, name="fc1")
    return create_workload(nn.softmax(x))
