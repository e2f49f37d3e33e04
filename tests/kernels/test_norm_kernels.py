"""Norms and softmax along axes that are not the last in memory."""

import numpy as np
import pytest
from models import Net, assert_close, assert_serves, floats, steps

import tilewright as tw


def grouped_as_pytorch_does(net, x, groups):
    rows = net.Reshape(x, np.array([0, groups, -1]))
    normal = net.InstanceNormalization(rows, np.ones(groups, "f4"), np.zeros(groups, "f4"))
    return net.Reshape(normal, net.Shape(x))


def templates(module):
    return [step.template.partition("(")[0] for step in steps(module)]


@pytest.mark.parametrize(("channels", "groups"), [(70, 7), (5, 1)])
def test_group_norms_between_convolutions_keep_channels_last(channels, groups, tmp_path):
    net = Net()
    x = net.Conv(net.input(floats(1, 3, 1, 1), ["n", 3, "h", "w"]), net.normal(channels, 3, 1, 1))
    x = net.Mul(grouped_as_pytorch_does(net, x, groups), net.normal(channels, 1, 1))
    model = net.model(net.Conv(net.Relu(x), net.normal(2, channels, 1, 1)))
    feeds = [{"x0": floats(n, 3, h, w)} for n, h, w in [(2, 13, 11), (1, 8, 8), (3, 1, 5)]]
    module, _ = assert_serves(model, feeds, tmp_path)
    assert templates(module)[1:3] == ["Bands", "Matmul"]
    assert not any("transpose" in step.operators for step in steps(module)[1:3])


def channels_last_instance_norm(x, shape=None):
    net = Net()
    first = net.Transpose(net.input(x, shape), perm=[0, 2, 1])
    ones = np.ones(x.shape[-1], "f4")
    return net.model(net.Transpose(net.InstanceNormalization(first, ones, ones), perm=[0, 2, 1]))


def test_instance_norm_loses_nothing_to_a_large_mean_on_any_number_of_threads():
    x = floats(2, 1000, 19) + np.float32(1e6)
    model, wide = channels_last_instance_norm(x), x.astype(float)
    exact = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5) + 1
    (one,), (three,) = (tw.compile(model, threads=n).run({"x0": x}).values() for n in (1, 3))
    assert_close(one, exact.astype("f4"))
    np.testing.assert_array_equal(one, three)


def test_instance_norm_of_no_rows():
    x = floats(2, 0, 19)
    (result,) = tw.compile(channels_last_instance_norm(x, [2, "n", 19])).run({"x0": x}).values()
    assert result.shape == x.shape


@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax"])
def test_softmax_along_an_inner_axis_is_one_kernel(operator, tmp_path):
    net = Net()
    x = net.input(floats(2, 5, 1, 1), [2, "c", "h", "w"])
    model = net.model(net.Mul(getattr(net, operator)(x, axis=1), x))
    feeds = [{"x0": floats(2, *shape)} for shape in [(5, 7, 11), (1, 8, 8), (40, 1, 1)]]
    module, _ = assert_serves(model, feeds, tmp_path)
    assert templates(module) == ["Columns"]


@pytest.mark.parametrize("length", [1, 3, 10])
def test_short_rows(length, tmp_path):
    net = Net()
    x = net.input(floats(3, 1, length), [3, "n", length])
    model = net.model(net.Softmax(x), net.LayerNormalization(x, net.normal(length)))
    assert_serves(model, [{"x0": floats(3, n, length)} for n in (1, 29)], tmp_path)
