"""Reductions, positions of extremes, normalisations and losses."""

import numpy as np
import pytest
from models import Net, assert_close

import tilewright as tw

both_sources = pytest.mark.parametrize("source", ["input", "constant"])


def results(net, *outputs):
    return list(tw.compile(net.model(*outputs)).run(net.feed).values())


@pytest.mark.parametrize("dtype", ["float32", pytest.param("int8", marks=pytest.mark.full)])
@pytest.mark.parametrize("shape", [(3, 70, 5), ("a", "b", "c")])
def test_positions_of_extremes_with_ties(dtype, shape):
    net = Net()
    x = net.input(net.random.integers(-3, 4, (3, 70, 5)).astype(dtype), shape)
    net.check(
        net.ArgMax(x),
        net.ArgMax(x, axis=-2, select_last_index=1, keepdims=0),
        net.ArgMin(x, axis=-1),
        net.ArgMin(x, axis=1, select_last_index=1),
    )


@both_sources
def test_extremes_among_nan_infinities_and_large_integers(source):
    net = Net()
    reals = np.float32([[1, np.nan, np.inf, np.nan], [-np.inf] * 4, [0, np.inf, -np.inf, 0]])
    whole = np.int64([[2**60, 2**60 + 1, 2**60 - 1]])
    functions = {"ArgMax": np.argmax, "ArgMin": np.argmin, "ReduceMax": np.max, "ReduceMin": np.min}
    outputs, expected = [], []
    for array in (reals, whole):
        x = getattr(net, source)(array)
        outputs += [net.ArgMax(x, axis=1), net.ArgMin(x, axis=1)]
        outputs += [net.ReduceMax(x, [1]), net.ReduceMin(x, [1])]
        expected += [function(array, axis=1, keepdims=True) for function in functions.values()]
    for actual, wanted in zip(results(net, *outputs), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_an_empty_axis_has_no_extreme():
    net = Net()
    module = tw.compile(net.model(net.ArgMax(net.input(np.float32([]), ["n"]))))
    with pytest.raises(tw.Error, match="an element to choose"):
        module.run(net.feed)


@both_sources
def test_integer_reductions_do_not_pass_through_floats(source):
    net = Net(13)
    large = getattr(net, source)(np.int64([2**60 + 1, 2**60 + 5]))
    narrow = getattr(net, source)(np.int32([2**31 - 1, 2**31 - 3]))
    outputs = net.ReduceSum(large), net.ReduceL1(large), net.ReduceMean(large)
    found = results(net, *outputs, net.ReduceMean(narrow))
    assert [x.item() for x in found] == [2**61 + 6, 2**61 + 6, 2**60 + 3, 2**31 - 2]


@both_sources
def test_log_sum_exp_does_not_overflow(source):
    net = Net()
    x = np.float32([[1000, 1000], [-1000, -1001], [np.inf, 1], [-np.inf] * 2, [np.nan, 1]])
    (actual,) = results(net, net.ReduceLogSumExp(getattr(net, source)(x), [-1], keepdims=0))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(actual, np.logaddexp(*x.T), rtol=1e-6)


@both_sources
def test_log_softmax_keeps_the_small_loss_of_a_confident_row(source):
    net = Net()
    x = np.float32([[0, -30, -np.inf], [7, 7, -np.inf], [1, np.nan, 2]])
    (actual,) = results(net, net.LogSoftmax(getattr(net, source)(x)))
    expected = [[-np.exp(-30), -30, -np.inf], [-np.log(2), -np.log(2), -np.inf], [np.nan] * 3]
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@both_sources
@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_keeps_the_relative_accuracy_of_every_probability(source, axis):
    net = Net()
    # In sixteenths, so that subtracting the maximum is exact.
    x = np.float32(net.random.integers(-640, 640, (37, 70)) / 16)
    (actual,) = results(net, net.Softmax(getattr(net, source)(x), axis=axis))
    powers = np.exp(x.astype("float64"))
    np.testing.assert_allclose(actual, powers / powers.sum(axis, keepdims=True), rtol=2e-6)


def test_log_sum_exp_of_integers_rounds_towards_zero():
    net = Net(13)
    x = net.input(np.int64([[5, 5, 5], [-5, -5, -5], [2**60 + 1, 0, 0]]))
    (actual,) = results(net, net.ReduceLogSumExp(x, axes=[1], keepdims=0))
    assert actual.tolist() == [6, -3, 2**60 + 1]


@pytest.mark.parametrize("shape", [(2, 0), ("rows", "columns")])
def test_reductions_of_nothing(shape):
    net = Net()
    reals, flags = (net.input(np.zeros((2, 0), dtype), shape) for dtype in ("float32", "bool"))
    identities = {"Sum": 0, "Prod": 1, "L2": 0, "Min": np.inf, "Max": -np.inf, "LogSumExp": -np.inf}
    outputs = [getattr(net, f"Reduce{name}")(reals, [1]) for name in identities]
    found = results(net, *outputs, net.ReduceMax(flags, [1]), net.ReduceMin(flags, [1]))
    assert [x.tolist() for x in found] == [[[v], [v]] for v in (*identities.values(), False, True)]


def test_reductions_of_bools():
    net = Net()
    x = net.input(net.random.random((75, 83)) < 0.01, ["rows", 83])
    net.check(net.ReduceMax(x, [0]), net.ReduceMax(x, [1]), net.ReduceMin(net.Not(x), [-1]))


@pytest.mark.parametrize("opset", [11, pytest.param(21, marks=pytest.mark.full)])
def test_normalisations_with_open_sizes(opset):
    net = Net(opset)
    data = np.round(net.normal(2, 6, 3, 7) * 2)
    data[0, :, 0, 0] = 0
    x = net.input(data, ["batch", 6, "height", "width"])
    net.check(
        net.Hardmax(x),
        net.Hardmax(x, axis=-2),
        net.LpNormalization(x, axis=1),
        net.LpNormalization(x, p=1),
        net.GlobalLpPool(x),
        net.GlobalLpPool(x, p=3),
        net.MeanVarianceNormalization(x),
    )


def test_group_norm_of_data_with_a_large_mean():
    net = Net(21)
    x, scale, bias = 1000 + net.normal(2, 6, 5), net.normal(6), net.normal(6)
    output = net.GroupNormalization(net.input(x, ["n", 6, "w"]), scale, bias, num_groups=3)
    groups = x.astype("float64").reshape(2, 3, -1)
    normal = (groups - groups.mean(2)[..., None]) / np.sqrt(groups.var(2)[..., None] + 1e-5)
    expected = normal.reshape(x.shape) * scale[:, None] + bias[:, None]
    assert_close(*results(net, output), np.float32(expected))


def test_the_statistics_of_layer_and_batch_norm():
    net = Net(17)
    x = net.input(net.normal(4, 3, 9), ["batch", 3, 9])
    learnt = [np.abs(net.normal(3)) for _ in range(4)]
    net.check(
        *net.LayerNormalization(x, net.normal(3, 9), axis=-2, outputs=3),
        *net.BatchNormalization(x, *learnt, training_mode=1, momentum=0.7, outputs=3),
    )


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("ignored", [-100, 2])
def test_losses_skip_ignored_labels(reduction, ignored):
    net = Net(13)
    x = net.input(net.normal(4, 5), ["batch", 5])
    labels = net.input(np.int64([1, ignored, 4, 0]), ["batch"])
    operands, options = (x, labels, net.normal(5)), {"reduction": reduction}
    net.check(
        net.NegativeLogLikelihoodLoss(*operands, ignore_index=ignored, **options),
        net.SoftmaxCrossEntropyLoss(*operands, ignore_index=ignored, **options),
    )
