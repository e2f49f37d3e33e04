"""A tiny network with the layers of a real one."""

from collections.abc import Sequence

from tilewright.frontends.relay.syntax import Expr, Var
from tilewright.tvm.relay.expr import var
from tilewright.tvm.relay.operators import nn, op
from tilewright.tvm.relay.testing import layers
from tilewright.tvm.relay.testing.init import Constant, Workload, create_workload

__all__ = ["get_workload"]


def get_workload(
    input_shape: Sequence[int] = (1, 3, 24, 12), dtype: str = "float32", wtype: str | None = None
) -> Workload:
    _, channels, _, width = input_shape

    def block(x: Expr, number: str) -> Expr:
        matrix = var(f"dense{number}_weight", shape=(width, width), dtype=wtype or dtype)
        filters = var(
            f"conv{number}_weight", shape=(channels, channels, 3, 3), dtype=wtype or dtype
        )
        rows = nn.relu(nn.dense(op.reshape(x, (-1, width)), matrix))
        return op.reshape_like(rows, x) + nn.softmax(
            nn.conv2d(x, filters, padding=1, kernel_size=3)
        )

    x = nn.bias_add(block(var("data", shape=input_shape, dtype=dtype), ""), Var("bias"))
    return create_workload(block(layers.batch_norm_infer(x, name="batch_norm"), "2"), Constant())
