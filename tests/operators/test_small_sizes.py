"""Sizes that are 0, or too small for the operator, as ONNX Runtime treats them."""

import numpy as np
import pytest
from models import Net, assert_serves, floats, steps

import tilewright as tw


def assert_serves_shapes(net, outputs, shapes, folder):
    return assert_serves(net.model(*outputs), [{"x0": floats(*s)} for s in shapes], folder)


def test_the_mean_of_nothing_is_zero(tmp_path):
    net = Net()
    x = net.input(floats(2, 3), ["n", "m"])
    outputs = net.ReduceMean(x, [1]), net.ReduceMean(net.Cast(x, to=7))
    assert_serves_shapes(net, outputs, [(2, 3), (2, 0), (0, 2)], tmp_path)


def test_a_scalar_reduces_along_the_axis_that_it_lost(tmp_path):
    net = Net()
    x = net.Squeeze(net.input(floats(2), ["n"]))
    outputs = net.ReduceSum(x, [0]), net.ReduceMin(x, [-1], keepdims=0), net.ReduceL2(x, [0])
    assert_serves_shapes(net, outputs, [(3,), (1,)], tmp_path)


def test_a_size_of_zero_that_moves_in_a_reshape_copies_another(tmp_path):
    net = Net()
    x = net.input(floats(2, 3, 4), ["n", "m", 4])
    swapped = net.Reshape(x, net.Gather(net.Shape(x), [2, 0, 1]))
    assert_serves_shapes(net, [swapped], [(2, 3, 4), (0, 0, 4)], tmp_path)
    net = Net()
    x = net.input(floats(3, 4), [3, 4])
    boxes = net.Compress(x, net.Greater(net.ReduceMax(x, [1], keepdims=0), 0.0), axis=0)
    model = net.model(net.Reshape(boxes, net.Concat([1], net.Shape(boxes, end=1), [-1], axis=0)))
    assert_serves(model, [{x: sign * abs(floats(3, 4))} for sign in (1, -1)], tmp_path)


def test_a_norm_over_an_open_size_is_one_kernel():
    net = Net()
    x = net.input(floats(2, 3), ["n", "m"])
    root = net.Sqrt(net.Add(net.ReduceMean(net.Mul(x, x), [1]), 1e-5))
    assert len(steps(net.check(net.Div(x, root)))) == 1


@pytest.mark.parametrize("stride", [1, 2])
def test_a_transposed_convolution_of_nothing_is_its_bias(stride, tmp_path):
    net = Net()
    x = net.input(floats(1, 2, 3), [1, 2, "n"])
    y = net.ConvTranspose(x, floats(2, 5, 3), floats(5), strides=[stride])
    assert_serves_shapes(net, [y], [(1, 2, 3), (1, 2, 0)], tmp_path)


def pools(net, x, **window):
    averages = (net.AveragePool(x, count_include_pad=n, **window) for n in (0, 1))
    return *net.MaxPool(x, outputs=2, **window), *averages, net.LpPool(x, **window)


@pytest.mark.parametrize("ceil_mode", [0, 1])
def test_a_pooling_window_may_overhang_the_data(ceil_mode, tmp_path):
    window = {"kernel_shape": [6], "strides": [2], "pads": [1, 0], "ceil_mode": ceil_mode}
    net = Net()
    outputs = pools(net, net.input(floats(1, 2, 9), [1, 2, "n"]), **window)
    _, loaded = assert_serves_shapes(net, outputs, [(1, 2, n) for n in (8, 5, 4, 3, 2)], tmp_path)
    with pytest.raises(tw.Error, match="its window of 6 to fit"):
        loaded.run({"x0": floats(1, 2, 1)})
    for size in 4, 3:
        net = Net()
        net.check(*pools(net, net.input(floats(1, 2, size)), **window))


def test_a_running_sum_of_sizes(tmp_path):
    net = Net()
    y = net.CumSum(net.Shape(net.input(floats(2, 3), ["n", "m"])), np.int64(0))
    assert_serves_shapes(net, [y], [(2, 3), (0, 4)], tmp_path)


def test_rows_that_are_cut_and_joined_again(tmp_path):
    """Both sides of a choice between neighbours turn out to be the same element."""
    net = Net()
    x = net.input(floats(4, 2, 3), [4, "n", 3])
    y = net.Concat(*net.Split(x, num_outputs=4, outputs=4), axis=1)
    assert_serves_shapes(net, [y], [(4, 2, 3), (4, 0, 3)], tmp_path)


@pytest.mark.parametrize("width", ["m", 3])
def test_either_input_of_a_join_may_be_empty_and_of_another_width(width, tmp_path):
    net = Net()
    x, y = net.input(floats(2, 3), ["a", "n"]), net.input(floats(2, 3), ["b", width])
    model = net.model(net.Concat(x, y, axis=0), net.Concat(y, x, axis=0))
    pairs = ((2, 3), (4, 3)), ((0, 5), (4, 3)), ((2, 5), (0, 3)), ((0, 3), (0, 3))
    assert_serves(model, [{x: floats(*a), y: floats(*b)} for a, b in pairs], tmp_path)
