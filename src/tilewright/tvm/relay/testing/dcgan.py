"""The generator of a deep convolutional GAN."""

from collections.abc import Sequence

from tilewright.frontends.relay.syntax import Var
from tilewright.tvm.relay.operators import nn, op
from tilewright.tvm.relay.testing import layers
from tilewright.tvm.relay.testing.init import UnknownSetting, Workload, create_workload

__all__ = ["get_workload"]


def get_workload(
    batch_size: int,
    oshape: Sequence[int] = (3, 64, 64),
    ngf: int = 128,
    random_len: int = 100,
    layout: str = "NCHW",
    dtype: str = "float32",
) -> Workload:
    """`oshape` has its channels first in either layout."""
    if tuple(oshape[-2:]) != (64, 64):
        raise UnknownSetting(f"The images must be 64 by 64, not {tuple(oshape[-2:])}.")
    kernel_layout, shape = layers.chosen(
        {"NCHW": ("IOHW", (-1, 8 * ngf, 4, 4)), "NHWC": ("HWOI", (-1, 4, 4, 8 * ngf))},
        layout,
        "layout",
    )
    x = layers.images(batch_size, (random_len,), dtype)
    x = op.reshape(nn.relu(nn.dense(x, Var("dense_weight"), units=128 * ngf)), shape)
    for number, channels in enumerate([4 * ngf, 2 * ngf, ngf, oshape[-3]], start=2):
        x = layers.conv2d_transpose(
            x,
            name=f"g{number}_deconv",
            channels=channels,
            kernel_size=(4, 4),
            strides=(2, 2),
            padding=(1, 1),
            data_layout=layout,
            kernel_layout=kernel_layout,
        )
        if number < 5:
            name, axis = f"g{number}_batch_norm", layout.index("C")
            x = nn.relu(layers.batch_norm_infer(x, name=name, axis=axis, scale=False))
    return create_workload(op.tanh(x))
