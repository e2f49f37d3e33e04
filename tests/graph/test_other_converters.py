"""Graphs in the style of the TensorFlow and Paddle converters get the same kernels as torch's."""

from models import Net, assert_same, reference, steps
from onnx import numpy_helper


def constant(net, array):
    return net.Constant(value=numpy_helper.from_array(array))


def test_channels_last_with_transposes_around_each_layer():
    net = Net(13)
    x = net.input(net.normal(2, 17, 17, 3), (-1, 17, 17, 3))
    y, channels = x, 3
    for outputs in (16, 16, 16):
        weights = net.Transpose(
            constant(net, net.normal(3, 3, channels, outputs)), perm=[3, 2, 0, 1]
        )
        first = net.Transpose(net.Pad(y, [0, 1, 1, 0] * 2), perm=[0, 3, 1, 2])
        last = net.Transpose(net.Conv(first, weights), perm=[0, 2, 3, 1])
        scaled = net.Mul(last, constant(net, net.normal(outputs)))
        biased = net.Add(scaled, constant(net, net.normal(outputs)))
        y, channels = net.Relu(net.Add(biased, y) if channels == outputs else biased), outputs
    y = net.ReduceMean(y, axes=[1, 2], keepdims=0)
    module = net.check(y)
    assert len(steps(module)) == 4
    assert not {"transpose", "pad", "multiply"} & {o for s in steps(module) for o in s.operators}
    feed = {x: net.normal(5, 17, 17, 3)}
    assert_same(module.run(feed), reference(net.model(y), feed))


def test_unnamed_sizes_and_biases_reshaped_in_the_graph():
    net = Net(11)
    y = net.input(net.normal(1, 8, 9, 11), (None, 8, None, None))
    for _ in range(2):
        bias = net.Reshape(constant(net, net.normal(8)), [1, -1, 1, 1])
        filtered = net.Conv(y, constant(net, net.normal(8, 8, 3, 3)), pads=[1] * 4)
        y = net.Add(net.Relu(net.Add(filtered, bias)), 1.0)
    module = net.check(net.GlobalAveragePool(y))
    large = [step for step in steps(module) if step.shape]  # the mean's divisor has a kernel too
    *convolutions, mean = (step.template for step in large)
    assert [name.startswith(("Direct", "Winograd")) for name in convolutions] == [True, True]
    assert mean.startswith("Reduce")
