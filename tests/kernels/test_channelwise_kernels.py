"""Depthwise convolutions and pools, at their borders and within them."""

import pytest
from models import Net, assert_serves, floats


@pytest.mark.parametrize(
    ("kernel", "settings"),
    [
        ((5, 5), {"pads": [2, 1, 0, 3], "strides": [2, 2]}),
        ((3, 3), {"pads": [4] * 4, "dilations": [3, 2]}),
        ((15,), {"pads": [14, 0]}),
    ],
)
def test_depthwise_at_open_sizes(kernel, settings, tmp_path):
    net, rank = Net(), len(kernel)
    x = net.input(floats(1, 8, *kernel), ["n", 8, *"hw"[:rank]])
    model = net.model(net.Conv(x, net.normal(8, 1, *kernel), group=8, **settings))
    shapes = [(2, 9, 61), (1, 3, 1), (1, 4, 14)]
    assert_serves(model, [{"x0": floats(n, 8, *sizes[-rank:])} for n, *sizes in shapes], tmp_path)


def test_depthwise_with_a_multiplier_on_a_small_image():
    net = Net()
    x = net.input(floats(1, 45, 7, 7))
    net.check(net.Conv(x, net.normal(90, 1, 7, 7), group=45, pads=[3] * 4))


@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool"])
def test_wide_pools(operator):
    net = Net()
    x = net.input(floats(2, 11, 10, 75))
    net.check(getattr(net, operator)(x, kernel_shape=[9, 6], pads=[4, 3, 2, 1], strides=[2, 1]))


def test_a_wide_pool_at_open_sizes(tmp_path):
    net = Net()
    x = net.input(floats(1, 8, 1, 1), [1, 8, "h", "w"])
    model = net.model(net.MaxPool(x, kernel_shape=[5, 5], pads=[2] * 4))
    assert_serves(model, [{"x0": floats(1, 8, *s)} for s in [(1, 1), (7, 100)]], tmp_path)
