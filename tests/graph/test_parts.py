"""Tensors that live inside others, so that Concat and Split copy nothing."""

import numpy as np
import pytest
from models import Net, assert_same, reference, steps

import tilewright as tw


def kernels(module):
    return ["+".join(step.operators) for step in steps(module)]


def copies(module):
    moves = {"concatenate", "slice", "cast"}
    return [kernel for kernel in kernels(module) if moves.issuperset(kernel.split("+"))]


def convolved(net, x, inputs, outputs, size=1, groups=1):
    weight = net.normal(outputs, inputs // groups, size, size, scale=0.1)
    return net.Conv(x, weight, pads=[size // 2] * 4, group=groups)


@pytest.mark.parametrize("is_open", [False, True])
def test_a_block_of_a_detector_copies_nothing(is_open, tmp_path):
    net = Net()
    x = net.input(net.normal(2, 5, 7, 9), ["n", 5, "h", "w"] if is_open else None)
    left, right = net.Split(convolved(net, x, 5, 35), np.array([17, 18]), axis=1, outputs=2)
    inner = net.Add(right, convolved(net, right, 18, 18, 3))
    pooled = net.MaxPool(inner, kernel_shape=[3, 3], pads=[1] * 4)
    block = net.Concat(left, right, inner, pooled, convolved(net, inner, 18, 34, groups=2), axis=1)
    model = net.model(convolved(net, block, 105, 3))
    tw.compile(model).save(tmp_path / "model.tw")
    module = tw.load(tmp_path / "model.tw")
    assert not copies(module)
    for feed in [net.feed, *[{x: net.normal(1, 5, 3, 1)}] * is_open]:
        assert_same(module.run(feed), reference(model, feed))


def test_narrow_products_read_and_write_rows_with_gaps():
    net = Net()

    def layer(x, inputs, outputs):
        weight = net.random.integers(-2, 3, (outputs, inputs, 1, 1), np.int8)
        codes = 1.0, np.uint8(100)
        return net.QLinearConv(x, *codes, weight, 1.0, np.int8(0), *codes)

    first = layer(net.input(net.random.integers(98, 103, (1, 3, 2, 3), np.uint8)), 3, 68)
    assert not copies(net.check(layer(net.Concat(layer(first, 68, 65), first, axis=1), 133, 4)))


def test_concatenations_nest():
    net = Net()
    x = net.Relu(net.input(net.normal(3, 16)))
    for width in range(16, 67, 17):
        x = net.Concat(x, net.MatMul(x, net.normal(width, 17, scale=0.1)), axis=1)
    assert not copies(net.check(x))


def test_a_skip_connection_of_open_sizes_is_computed_in_place():
    net = Net()
    skip = convolved(net, net.input(net.normal(1, 2, 4, 6), [1, 2, "h", "w"]), 2, 16)
    small = net.MaxPool(skip, kernel_shape=[2, 2], strides=[2, 2])
    large = net.Resize(small, None, np.float32([1, 1, 2, 2]))
    module = net.check(convolved(net, net.Concat(large, skip, axis=1), 32, 2))
    assert not any("concatenate" in kernel for kernel in kernels(module))


@pytest.mark.parametrize(
    "dtype, shape, axis",
    [
        ("float32", (3, 17), 1),
        ("uint8", (2, 65), 1),
        ("int64", (3, 9), 0),
        ("float16", (1, 2, 33), 1),
    ],
)
def test_only_the_parts_that_have_another_home_are_copied(dtype, shape, axis):
    net = Net()
    x, y = (net.input(net.random.integers(0, 9, shape).astype(dtype)) for _ in range(2))
    twice, shown = net.Add(x, y), net.Mul(x, y)
    whole = net.Concat(twice, x, shown, twice, np.ones(shape, dtype), axis=axis)
    net.check(whole, shown, net.Concat(net.Max(x, y), twice, axis=axis))


def test_a_stretch_of_memory_may_have_an_open_length_or_none():
    net = Net()
    x, y = (net.input(net.normal(3, 5), [name, 5]) for name in "mn")
    model = net.model(net.Concat(net.Relu(x), net.Neg(y), net.Abs(x), axis=0))
    module = tw.compile(model)
    assert not copies(module)
    for m, n in (3, 2), (0, 4), (1, 0), (0, 0):
        feed = {x: net.normal(m, 5), y: net.normal(n, 5)}
        assert_same(module.run(feed), reference(model, feed))


def test_routines_and_reshapes_see_no_gaps():
    net = Net()
    x = net.input(net.normal(4, 16))
    summed, flattened, free = net.Relu(x), net.Neg(x), net.Abs(x)
    whole = net.Concat(summed, flattened, free, axis=1)
    flat = net.Reshape(flattened, np.array([2, 32]))
    module = net.check(whole, net.CumSum(summed, np.array(1)), net.Softmax(flat), net.Exp(flat))
    assert copies(module) == ["cast", "cast"]


@pytest.mark.parametrize("width", [3, 512])
def test_rows_that_would_waste_the_cache_are_copied(width):
    net = Net()
    x = net.input(net.normal(2, width))
    assert copies(net.check(net.Concat(net.Relu(x), net.Neg(x), axis=1))) == ["concatenate"]


def test_the_levels_of_a_detector_are_joined_before_they_are_transposed():
    net = Net()
    images = [net.input(net.normal(1, 2, n, 3), [1, 2, f"h{n}", 3]) for n in (2, 5)]
    levels = [net.Reshape(convolved(net, x, 2, 5), np.array([1, 5, -1])) for x in images]
    module = net.check(net.Sigmoid(net.Concat(*levels, axis=2)))
    assert kernels(module)[-1].count("transpose") == 1


def test_a_loop_makes_room_for_the_whole_before_a_part_is_written():
    net, body = Net(), Net()
    for value, name in (np.int64(0), "i"), (True, "goes"), (net.normal(3, 500), "state"):
        body.input(value, name=name)
    row = body.Concat(body.Neg("state"), body.Relu("state"), axis=1)
    graph = body.model(body.Identity("goes"), body.Sin("state"), row).graph
    graph.output[0].type.CopyFrom(graph.input[1].type)
    start = net.input(net.normal(3, 500))
    net.check(*net.Loop(np.array(5), np.array(True), start, body=graph, outputs=2))
