"""VGG."""

from collections.abc import Sequence

from tilewright.tvm.relay.operators import nn
from tilewright.tvm.relay.testing import layers
from tilewright.tvm.relay.testing.init import Workload, create_workload

__all__ = ["get_workload"]

_DEPTHS = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}
_WIDTHS = (64, 128, 256, 512, 512)


def get_workload(
    batch_size: int,
    num_classes: int = 1000,
    image_shape: Sequence[int] = (3, 224, 224),
    dtype: str = "float32",
    num_layers: int = 11,
    batch_norm: bool = False,
) -> Workload:
    x = layers.images(batch_size, image_shape, dtype)
    stages = zip(layers.chosen(_DEPTHS, num_layers, "number of layers"), _WIDTHS, strict=True)
    for stage, (depth, width) in enumerate(stages, start=1):
        for name in (f"{stage}_{layer + 1}" for layer in range(depth)):
            x = layers.biased_convolution(
                x, f"conv{name}", channels=width, kernel_size=(3, 3), padding=(1, 1)
            )
            x = nn.relu(layers.batch_norm_infer(x, name=f"bn{name}") if batch_norm else x)
        x = nn.max_pool2d(x, (2, 2), (2, 2))
    x = nn.batch_flatten(x)
    for name in ("fc6", "fc7"):
        x = nn.dropout(nn.relu(layers.dense_add_bias(x, units=4096, name=name)))
    return create_workload(nn.softmax(layers.dense_add_bias(x, units=num_classes, name="fc8")))
