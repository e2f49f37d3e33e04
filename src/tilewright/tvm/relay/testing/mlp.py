"""A perceptron of three layers."""

from collections.abc import Sequence

from tilewright.tvm.relay.operators import nn
from tilewright.tvm.relay.testing import layers
from tilewright.tvm.relay.testing.init import Workload, create_workload

__all__ = ["get_workload"]


def get_workload(
    batch_size: int,
    num_classes: int = 10,
    image_shape: Sequence[int] = (1, 28, 28),
    dtype: str = "float32",
) -> Workload:
    x = nn.batch_flatten(layers.images(batch_size, image_shape, dtype))
    for name, units in (("fc1", 128), ("fc2", 64)):
        x = nn.relu(layers.dense_add_bias(x, units=units, name=name))
    return create_workload(nn.softmax(layers.dense_add_bias(x, units=num_classes, name="fc3")))
