"""The deep Q-network that learnt Atari games."""

from collections.abc import Sequence

from tilewright.tvm.relay.operators import nn
from tilewright.tvm.relay.testing import layers
from tilewright.tvm.relay.testing.init import Workload, create_workload

__all__ = ["get_workload"]


def get_workload(
    batch_size: int,
    num_actions: int = 18,
    image_shape: Sequence[int] = (4, 84, 84),
    dtype: str = "float32",
    layout: str = "NCHW",
) -> Workload:
    x = layers.images(batch_size, image_shape, dtype)
    for number, (channels, size, stride) in enumerate(
        [(32, 8, 4), (64, 4, 2), (64, 3, 1)], start=1
    ):
        settings = {"channels": channels, "kernel_size": (size, size), "strides": (stride, stride)}
        x = nn.relu(layers.biased_convolution(x, f"conv{number}", layout, **settings))
    x = nn.relu(layers.dense_add_bias(nn.batch_flatten(x), units=512, name="dense1"))
    return create_workload(layers.dense_add_bias(x, units=num_actions, name="dense2"))
