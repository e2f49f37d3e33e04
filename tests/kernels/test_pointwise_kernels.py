import numpy as np
import pytest
from models import Net, runnable_targets


@pytest.mark.parametrize("target", runnable_targets())
@pytest.mark.parametrize("widths", [(1, 1), (3, 16, 45), (64, 32), (1, 2) * 20])
def test_concatenation_along_the_lanes(widths, target):
    net = Net()
    parts = [net.input(net.normal(5, width)) for width in widths]
    net.check(net.Pad(net.Relu(net.Concat(*parts, axis=1)), [0, 3, 0, 17], 0.5), target=target)


@pytest.mark.parametrize("order", [(0, 2, 1), (2, 1, 0), (1, 2, 0)])
def test_large_transposes(order):
    net = Net()
    net.check(net.Transpose(net.input(net.normal(3, 131, 67), ("n", 131, 67)), perm=order))


def test_a_gather_in_parallel_from_a_tensor_of_open_size():
    net = Net()
    table = net.input(net.normal(3, 7), ("rows", 7))
    indices = net.input(net.random.integers(-7, 7, (3, 5)).astype(np.int64))
    net.check(net.Gather(table, indices, axis=1))
