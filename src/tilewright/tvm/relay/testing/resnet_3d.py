"""ResNet for clips of video."""

from collections.abc import Sequence

from tilewright.tvm.relay.testing import resnet
from tilewright.tvm.relay.testing.init import Workload

__all__ = ["get_workload"]


def get_workload(
    batch_size: int = 1,
    num_classes: int = 1000,
    num_layers: int = 18,
    image_shape: Sequence[int] = (3, 16, 112, 112),
    layout: str = "NCDHW",
    dtype: str = "float32",
) -> Workload:
    return resnet.get_workload(batch_size, num_classes, num_layers, image_shape, layout, dtype)
