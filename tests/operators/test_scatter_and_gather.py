"""Operators whose indices come from data: negative ones, repeated ones, and those out of range."""

import numpy as np
import pytest
from models import Net, assert_close

import tilewright as tw

COMBINE = {
    "none": lambda _, new: new,
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def results(net, *outputs):
    return list(tw.compile(net.model(*outputs)).run(net.feed).values())


@pytest.mark.parametrize("reduction", COMBINE)
def test_repeated_indices_give_the_serial_result(reduction):
    net = Net()
    data, updates = net.normal(7, 601), net.normal(40, 601)
    updates[3, ::50] = np.nan
    rows, each = net.random.integers(-7, 7, (40, 1)), net.random.integers(-7, 7, updates.shape)
    x, new = net.input(data), net.input(updates)
    outputs = (
        net.ScatterND(x, net.input(rows), new, reduction=reduction),
        net.ScatterElements(x, net.input(each.astype(np.int32)), new, axis=-2, reduction=reduction),
    )
    for actual, indices in zip(results(net, *outputs), (rows, each), strict=True):
        expected = data.copy()
        for places, values in zip(indices, updates, strict=True):
            at = places, np.arange(601)
            expected[at] = COMBINE[reduction](expected[at], values)
        assert_close(actual, expected, tolerance=0)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_indices_smaller_than_the_data_with_open_sizes(axis):
    net = Net()
    x = net.input(net.normal(4, 9, 30), list("abc"))
    indices = net.input(net.random.integers(-4, 4, (3, 7, 21)), list("def"))
    updates = net.input(net.normal(3, 7, 21), list("def"))
    net.check(
        net.ScatterElements(x, indices, updates, axis=axis, reduction="add"),
        net.GatherElements(x, indices, axis=axis),
    )


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16"])
def test_scatter_of_single_elements_and_of_nothing(dtype):
    net = Net()
    x = net.input(np.zeros((3, 5), dtype))
    net.check(
        net.ScatterND(x, net.input([[[0, -1], [-2, 3]]]), np.ones((1, 2), dtype)),
        net.ScatterND(x, np.zeros((0, 1), np.int64), np.ones((0, 5), dtype)),
    )


def test_scatter_in_opset_9():
    net = Net(opset=9)
    net.check(net.Scatter(net.input(net.normal(2, 5)), [[1, 3]], net.normal(1, 2), axis=1))


@pytest.mark.parametrize(
    ("dtype", "values", "mean"),
    [
        ("int64", [2**63 - 1, 2**63 - 1, 2**63 - 2], 2**63 - 2),
        ("int8", [-128, -128, 127], -43),
        ("uint64", [2**64 - 1] * 3, 2**64 - 1),
        ("float64", [2.0**1023] * 4, 2.0**1023),
    ],
)
def test_a_mean_does_not_overflow(dtype, values, mean):
    net = Net(opset=29)
    x, updates = net.input(np.array([values[0], 7], dtype)), np.array(values[1:], dtype)
    indices = np.zeros(len(updates), np.int64)
    outputs = (
        net.ScatterElements(x, indices, updates, reduction="mean"),
        net.ScatterND(x, indices[:, None], updates, reduction="mean"),
    )
    assert [y.tolist() for y in results(net, *outputs)] == [[mean, 7]] * 2


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_tensor_scatter(mode):
    net = Net(opset=24)
    cache, update = net.normal(2, 3, 9, 20), net.normal(2, 3, 4, 20)
    starts = [5, 0] if mode == "linear" else [7, 30]
    inputs = (
        net.input(cache, [2, 3, "m", 20]),
        net.input(update, [2, 3, "n", 20]),
        net.input(starts),
    )
    (actual,) = results(net, net.TensorScatter(*inputs, mode=mode))
    for batch, start in enumerate(starts):
        cache[batch][:, (start + np.arange(4)) % 9] = update[batch]
    assert_close(actual, cache, tolerance=0)


def test_gathers_with_negative_scalar_and_no_indices():
    net = Net()
    x = net.input(net.normal(3, 4, 5), ["n", 4, 5])
    net.check(
        net.Gather(x, net.input(np.int32(-3)), axis=-3),
        net.Gather(x, net.input(np.zeros((2, 0), np.int64)), axis=-1),
        net.GatherND(x, net.input([[[-1, -5]], [[0, 4]], [[-4, 1]]]), batch_dims=1),
        net.GatherND(x, [-1, -2, -3]),
    )


@pytest.mark.parametrize("axes", [(0, 1), (1, 0)])
def test_reverse_sequence(axes):
    net = Net()
    x, lengths = net.input(net.normal(4, 4, 19), list("abc")), net.input([4, 1, 3, 2])
    net.check(net.ReverseSequence(x, lengths, batch_axis=axes[0], time_axis=axes[1]))


def test_one_hot_and_eye():
    net = Net()
    x = net.input(np.float32([[0, -1, 2], [5, -6, -5]]), ["n", 3])
    marks = (net.OneHot(x, np.float32(5), np.float32([-1, 3]), axis=axis) for axis in (-3, 1, -1))
    net.check(*marks, net.EyeLike(x, k=-1), net.EyeLike(x, k=1, dtype=7))


def test_one_hot_ignores_negative_indices_before_opset_11():
    net = Net(opset=9)
    (actual,) = results(net, net.OneHot(net.input([-1, 1]), 2, [0, 1]))
    assert actual.tolist() == [[0, 0], [0, 1]]


ROW = np.ones((1, 4), np.float32)
INDEXED = {
    "Gather": lambda net, x, i: net.Gather(x, i, axis=1),
    "GatherElements": lambda net, x, i: net.GatherElements(x, net.Unsqueeze(i, [0]), axis=1),
    "GatherND": lambda net, x, i: net.GatherND(x, net.Unsqueeze(i, [0]), batch_dims=1),
    "ScatterElements": lambda net, x, i: net.ScatterElements(
        x, net.Unsqueeze(i, [0]), ROW[:, :1], axis=1
    ),
    "ScatterND": lambda net, x, i: net.ScatterND(net.Transpose(x), i, ROW[0, :1]),
    "TensorScatter": lambda net, x, i: net.TensorScatter(x, ROW[:, :1], i, axis=1),
    "ReverseSequence": lambda net, x, i: net.ReverseSequence(x, i, batch_axis=0, time_axis=1),
}


@pytest.mark.filterwarnings("ignore:Compiling the model")
@pytest.mark.parametrize("operator", INDEXED)
def test_an_index_out_of_range_names_the_node(operator):
    net = Net(opset=24)
    x, i = net.input(ROW, [1, "n"]), net.input([1])
    module = tw.compile(net.model(net.Neg(INDEXED[operator](net, x, i))))
    least = 5 if operator == "ReverseSequence" else 4
    for position in least, -5, 2**32, 2**63 - 1, -(2**63):
        with pytest.raises(tw.Error, match=rf"'{operator}\d'.*out of range"):
            module.run({x: ROW, i: np.array([position])})
    if operator != "ReverseSequence":
        with pytest.raises(tw.Error, match=rf"'{operator}\d'"):
            module.run({x: ROW[:, :0], i: np.array([0])})
    assert all((y == -1).all() for y in module.run(net.feed).values())

    net = Net(opset=24)
    with pytest.raises(tw.Error, match=rf"'{operator}\d'"):
        results(net, INDEXED[operator](net, ROW, [least]))
