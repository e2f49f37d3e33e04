"""SqueezeNet."""

from collections.abc import Sequence
from typing import Any

from tilewright.frontends.relay.syntax import Expr
from tilewright.tvm.relay.operators import nn, op
from tilewright.tvm.relay.testing import layers
from tilewright.tvm.relay.testing.init import Workload, create_workload

__all__ = ["get_workload"]

# The first convolution's channels and size, and the fire modules that a pool comes before.
_VERSIONS = {"1.0": (96, 7, (1, 4, 8)), "1.1": (64, 3, (1, 3, 5))}
_SQUEEZED = (16, 16, 32, 32, 48, 48, 64, 64)


def _layer(x: Expr, name: str, channels: int, size: int, stride: int = 1) -> Expr:
    settings = {"kernel_size": size, "padding": size // 2, "strides": stride}
    pairs: dict[str, Any] = {key: (value, value) for key, value in settings.items()}
    return nn.relu(layers.biased_convolution(x, name, channels=channels, **pairs))


def get_workload(
    batch_size: int = 1,
    num_classes: int = 1000,
    version: str = "1.0",
    image_shape: Sequence[int] = (3, 224, 224),
    dtype: str = "float32",
) -> Workload:
    channels, size, pooled = layers.chosen(_VERSIONS, version, "version")
    x = _layer(layers.images(batch_size, image_shape, dtype), "conv1", channels, size, stride=2)
    for number, width in enumerate(_SQUEEZED, start=1):
        x = nn.max_pool2d(x, (3, 3), (2, 2)) if number in pooled else x
        x = _layer(x, f"fire{number}_input_conv", width, 1)
        sides = {"left": 1, "right": 3}.items()
        x = op.concatenate([_layer(x, f"fire{number}_{s}_conv", 4 * width, n) for s, n in sides], 1)
    x = nn.global_avg_pool2d(_layer(nn.dropout(x), "conv_final", num_classes, 1))
    return create_workload(nn.softmax(nn.batch_flatten(x)))
