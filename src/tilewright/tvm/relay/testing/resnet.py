"""ResNet in its pre-activation form, for images or, with a layout of five axes, for clips."""

from collections.abc import Sequence
from typing import Any

from tilewright.frontends.relay.syntax import Expr, Function
from tilewright.tvm.relay.operators import nn
from tilewright.tvm.relay.testing import layers
from tilewright.tvm.relay.testing.init import UnknownSetting, Workload, create_workload

__all__ = ["get_net", "get_workload"]

_UNITS = {
    18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3),
    200: (3, 24, 36, 3), 269: (3, 30, 48, 8),
}  # fmt: skip


def _plan(depth: int, height: int) -> tuple[Sequence[int], Sequence[int], bool]:
    """Each stage's units, the widths from the stem's on, and whether units are bottlenecks."""
    widths: Sequence[int]
    if height > 28:
        widths = (64, 256, 512, 1024, 2048) if depth >= 50 else (64, 64, 128, 256, 512)
        return layers.chosen(_UNITS, depth, "number of layers"), widths, depth >= 50
    per_unit, widths = (9, (16, 64, 128, 256)) if depth >= 164 else (6, (16, 16, 32, 64))
    if depth < 8 or (depth - 2) % per_unit:
        raise UnknownSetting(f"For small images, {depth} - 2 layers must divide by {per_unit}.")
    return ((depth - 2) // per_unit,) * 3, widths, depth >= 164


class _Layers:
    def __init__(self, layout: str) -> None:
        self.layout, self.rank = layout, len(layout) - 2
        self._kernel_layout = layers.conv_kernel_layout(layout)

    def norm(self, x: Expr, name: str, scale: bool = True) -> Expr:
        axis = self.layout.index("C")
        return layers.batch_norm_infer(x, name=name, epsilon=2e-5, axis=axis, scale=scale)

    def convolution(self, x: Expr, name: str, channels: int, size: Any, stride: Any = 1) -> Expr:
        size, stride = (n if isinstance(n, tuple) else (n,) * self.rank for n in (size, stride))
        return (layers.conv2d if self.rank == 2 else layers.conv3d)(
            x,
            name=name,
            channels=channels,
            kernel_size=size,
            strides=stride,
            padding=[n // 2 for n in size],
            data_layout=self.layout,
            kernel_layout=self._kernel_layout,
        )

    def stem(self, x: Expr, width: int, height: int) -> Expr:
        x = self.norm(x, "bn_data", scale=False)
        if height <= 32:
            return self.convolution(x, "conv0", width, 3)
        x = self.convolution(x, "conv0", width, (3, 7, 7)[-self.rank :], (1, 2, 2)[-self.rank :])
        x = nn.relu(self.norm(x, "bn0"))
        if self.rank == 3:
            return x
        return nn.max_pool2d(x, (3, 3), (2, 2), padding=(1, 1), layout=self.layout)

    def unit(
        self, x: Expr, name: str, width: int, stride: int, is_first: bool, is_bottleneck: bool
    ) -> Expr:
        narrow = width // 4
        shapes = [(narrow, 1), (narrow, 3), (width, 1)] if is_bottleneck else [(width, 3)] * 2
        y = activated = nn.relu(self.norm(x, f"{name}_bn1"))
        for number, (channels, size) in enumerate(shapes, start=1):
            if number > 1:
                y = nn.relu(self.norm(y, f"{name}_bn{number}"))
            y = self.convolution(
                y, f"{name}_conv{number}", channels, size, stride if number == 1 else 1
            )
        return y + (self.convolution(activated, f"{name}_sc", width, 1, stride) if is_first else x)


def get_net(
    batch_size: int,
    num_classes: int,
    num_layers: int = 50,
    image_shape: Sequence[int] = (3, 224, 224),
    layout: str = "NCHW",
    dtype: str = "float32",
) -> Function:
    make, height = _Layers(layout), image_shape[layout.index("H") - 1]
    units, (stem_width, *widths), is_bottleneck = _plan(num_layers, height)
    x = make.stem(layers.images(batch_size, image_shape, dtype), stem_width, height)
    for stage, (count, width) in enumerate(zip(units, widths, strict=True), start=1):
        for unit in range(1, count + 1):
            stride = 2 if unit == 1 and stage > 1 else 1
            x = make.unit(x, f"stage{stage}_unit{unit}", width, stride, unit == 1, is_bottleneck)
    pool = nn.global_avg_pool2d if make.rank == 2 else nn.global_avg_pool3d
    x = nn.batch_flatten(pool(nn.relu(make.norm(x, "bn1")), layout=layout))
    return layers.network(nn.softmax(layers.dense_add_bias(x, units=num_classes, name="fc1")))


def get_workload(
    batch_size: int = 1,
    num_classes: int = 1000,
    num_layers: int = 18,
    image_shape: Sequence[int] = (3, 224, 224),
    layout: str = "NCHW",
    dtype: str = "float32",
) -> Workload:
    return create_workload(get_net(batch_size, num_classes, num_layers, image_shape, layout, dtype))
