"""DenseNet, in which each layer of a block reads all that came before it."""

from collections.abc import Sequence

from tilewright.frontends.relay.syntax import Expr
from tilewright.tvm.relay.operators import nn, op
from tilewright.tvm.relay.testing import layers
from tilewright.tvm.relay.testing.init import Workload, create_workload

__all__ = ["get_workload"]

# The stem's channels, those that each layer adds, and the layers in each block.
_SIZES = {
    121: (64, 32, (6, 12, 24, 16)),
    161: (96, 48, (6, 12, 36, 24)),
    169: (64, 32, (6, 12, 32, 32)),
    201: (64, 32, (6, 12, 48, 32)),
}


def _layer(x: Expr, norm: str, name: str, channels: int, size: int) -> Expr:
    x = nn.relu(layers.batch_norm_infer(x, name=norm))
    padding = (size // 2, size // 2)
    return layers.conv2d(x, name=name, channels=channels, kernel_size=(size, size), padding=padding)


def get_workload(
    densenet_size: int = 121,
    classes: int = 1000,
    batch_size: int = 4,
    image_shape: Sequence[int] = (3, 224, 224),
    dtype: str = "float32",
) -> Workload:
    width, growth, depths = layers.chosen(_SIZES, densenet_size, "size")
    x = layers.images(batch_size, image_shape, dtype)
    x = layers.conv2d(
        x, name="conv1", channels=width, kernel_size=(7, 7), strides=(2, 2), padding=(3, 3)
    )
    x = nn.max_pool2d(
        nn.relu(layers.batch_norm_infer(x, name="batch1")), (3, 3), (2, 2), padding=(1, 1)
    )
    for block, depth in enumerate(depths):
        for name in (f"{block}_{layer}" for layer in range(depth)):
            new = _layer(x, f"batch_1_{name}", f"conv2d_1_{name}", 4 * growth, 1)
            x = op.concatenate(
                [x, _layer(new, f"batch_2_{name}", f"conv2d_2_{name}", growth, 3)], 1
            )
        width = (width + depth * growth) // 2
        if block < len(depths) - 1:
            x = nn.avg_pool2d(
                _layer(x, f"batch_t_{block}", f"conv_t_{block}", width, 1), (2, 2), (2, 2)
            )
    x = nn.avg_pool2d(nn.relu(layers.batch_norm_infer(x, name="batch2")), (7, 7))
    return create_workload(layers.dense_add_bias(nn.batch_flatten(x), units=classes, name="dense"))
