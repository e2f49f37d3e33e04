"""An unrolled LSTM. Each step has weights of its own, and reads the one input."""

from tilewright.tvm.relay.operators import op
from tilewright.tvm.relay.testing import layers
from tilewright.tvm.relay.testing.init import Workload, create_workload

__all__ = ["get_workload"]


def get_workload(
    iterations: int, num_hidden: int, batch_size: int = 1, dtype: str = "float32"
) -> Workload:
    data = layers.images(batch_size, (num_hidden,), dtype)
    hidden = cell = op.zeros((batch_size, num_hidden), dtype)
    for step in range(iterations):
        given, recalled = (
            layers.dense_add_bias(x, units=4 * num_hidden, name=f"{name}_{step}")
            for name, x in (("i2h", data), ("h2h", hidden))
        )
        admit, forget, candidate, emit = op.split(given + recalled, 4, axis=1)
        cell = op.sigmoid(forget) * cell + op.sigmoid(admit) * op.tanh(candidate)
        hidden = op.sigmoid(emit) * op.tanh(cell)
    return create_workload(hidden)
