"""MobileNet, version 1."""

from collections.abc import Sequence

from tilewright.frontends.relay.syntax import Expr
from tilewright.tvm.relay.operators import nn
from tilewright.tvm.relay.testing import layers
from tilewright.tvm.relay.testing.init import Workload, create_workload

__all__ = ["get_workload"]

# Each separable block's output channels and stride.
_BLOCKS = (
    (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5,
    (1024, 2), (1024, 1),
)  # fmt: skip


def get_workload(
    batch_size: int = 1,
    num_classes: int = 1000,
    image_shape: Sequence[int] = (3, 224, 224),
    dtype: str = "float32",
    layout: str = "NCHW",
) -> Workload:
    def layer(
        x: Expr, name: str, norm: str, channels: int, size: int, stride: int, groups: int
    ) -> Expr:
        x = layers.conv2d(
            x,
            name=name,
            channels=channels,
            kernel_size=(size, size),
            strides=(stride, stride),
            padding=(size // 2, size // 2),
            groups=groups,
            data_layout=layout,
            kernel_layout=layers.conv_kernel_layout(layout, groups > 1),
        )
        return nn.relu(layers.batch_norm_infer(x, name=norm, axis=layout.index("C")))

    x, width = layers.images(batch_size, image_shape, dtype), 32
    x = layer(x, "conv_block_1_conv", "conv_block_1_bn", width, 3, 2, 1)
    for number, (channels, stride) in enumerate(_BLOCKS, start=1):
        name = f"separable_conv_block_{number}"
        x = layer(x, name, f"{name}_bn1", width, 3, stride, width)
        x, width = layer(x, f"{name}_conv2", f"{name}_bn2", channels, 1, 1, 1), channels
    x = nn.batch_flatten(nn.global_avg_pool2d(x, layout=layout))
    return create_workload(nn.softmax(layers.dense_add_bias(x, units=num_classes, name="fc")))
