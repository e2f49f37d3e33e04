"""Running totals, TopK, NonZero, Compress, Unique, Det and NonMaxSuppression."""

import numpy as np
import pytest
from models import Net, assert_close, assert_same, reference, runnable_targets

import tilewright as tw


def results(net, *outputs):
    return list(tw.compile(net.model(*outputs)).run(net.feed).values())


@pytest.mark.parametrize(
    ("shape", "declared", "axis"),
    [((40, 301), None, -1), ((3, 11, 531), None, -2), ((5, 300), "ab", 0), ((0, 3), None, 0)],
)
def test_cumulative_sum(shape, declared, axis):
    net = Net()
    x = net.input(net.normal(*shape), declared and list(declared))
    net.check(net.CumSum(x, axis), net.CumSum(x, np.int32(axis), exclusive=1, reverse=1))


def test_integer_scans_are_exact():
    net = Net(opset=26)
    data = np.array([[2**53 + 1, 3], [3, -5], [7, 2**40]])
    sums, products = results(net, net.CumSum(data, 0), net.CumProd(net.input(data), -2))
    assert_close(sums, data.cumsum(0))
    assert_close(products, data.cumprod(0))


def test_log_cumulative_sum_neither_overflows_nor_stalls():
    net = Net(opset=29)
    data = np.zeros((5000, 4), np.float32)
    data[:4] = [
        [1e4, -np.inf, 1, 17],
        [1e4, -np.inf, np.inf, 0],
        [0, 2, np.inf, 0],
        [0, 0, np.nan, 0],
    ]
    with np.errstate(invalid="ignore"):
        expected = np.logaddexp.accumulate(data.astype(np.float64))
    (actual,) = results(net, net.LogCumSumExp(net.input(data)))
    np.testing.assert_allclose(actual, expected, rtol=1e-7)


@pytest.mark.parametrize("dtype", ["float32", "int64", "uint8", "float16", "float64"])
def test_top_k_keeps_ties_in_order(dtype):
    net = Net()
    data = net.random.integers(0 if dtype == "uint8" else -20, 20, (30, 301, 2)).astype(dtype)
    x, k = net.input(data), net.input([1])
    outputs = [y for way in (0, 1) for y in net.TopK(x, k, axis=-2, largest=way, outputs=2)]
    module = tw.compile(net.model(*outputs))
    for count in 1, 301, 0, 2, 64:
        found = list(module.run({x: data, k: np.array([count])}).values())
        for sign, (values, places) in (1, found[:2]), (-1, found[2:]):
            order = np.argsort(sign * data.astype(float), 1, kind="stable")[:, :count]
            assert_close(places, order)
            assert_close(values, np.take_along_axis(data, order, 1), tolerance=0)


def test_top_k_ranks_nan_highest_and_zeros_alike():
    net = Net(opset=11)
    x = net.input(np.float32([0.0, -np.nan, np.inf, -0.0, -np.inf, np.nan, 0.0, -1e-45]))
    most, least = (net.TopK(x, [8], largest=way, outputs=2)[1] for way in (1, 0))
    assert [order.tolist() for order in results(net, most, least)] == [
        [1, 5, 2, 0, 3, 6, 7, 4],
        [4, 7, 0, 3, 6, 2, 1, 5],
    ]


def test_top_k_before_opset_10_on_extreme_integers_and_open_sizes():
    net = Net(opset=9)
    net.check(*net.TopK(net.input(net.normal(3, 9), ["a", "b"]), k=4, outputs=2))
    net = Net()
    net.check(*net.TopK(net.input([-(2**63), 2**63 - 1, 2**63 - 2, 0]), [4], outputs=2))


@pytest.mark.parametrize("k", [-1, 4])
def test_top_k_refuses_an_impossible_k(k):
    net = Net()
    with pytest.raises(tw.Error, match="TopK0"):
        results(net, *net.TopK(net.input(net.normal(3)), net.input([k]), outputs=2))


@pytest.mark.parametrize("shape", [(3, 1, 5, 7), (0, 4), (), (130, 131)])
def test_non_zero(shape):
    net = Net()
    data = net.random.choice(np.float32([0, -0.0, 0.25, np.nan]), shape)
    x = net.input(data, list("ab") if len(shape) == 2 else None)
    for actual in results(net, net.NonZero(x), net.NonZero(np.asarray(data))):
        assert_close(actual, np.argwhere(data).T)


def test_compress():
    net = Net()
    x, flags = net.input(net.normal(4, 5)), net.input([True, False, True], ["n"])
    outputs = net.Compress(x, flags, axis=-1), net.Compress(x, flags)
    module, model = net.check(*outputs), net.model(*outputs)
    too_many = net.feed | {flags: np.arange(23) % 4 != 1}
    assert_same(module.run(too_many), reference(model, too_many))


@pytest.mark.parametrize("ascending", [0, 1])
@pytest.mark.parametrize("axis", [None, -2])
def test_unique(axis, ascending):
    net = Net()
    x = net.input(net.normal(2, 1, 2), [2, "n", 2])
    module = tw.compile(net.model(*net.Unique(x, axis=axis, sorted=ascending, outputs=4)))
    for length in 200, 1, 0, 7:
        data = net.random.integers(-1, 2, (2, length, 2)).astype(np.float32)
        values, firsts, groups, counts = np.unique(data, True, True, True, axis)
        order = np.arange(len(firsts)) if ascending else np.argsort(firsts)
        expected = (
            values.take(order, axis),
            firsts[order],
            order.argsort()[groups.ravel()],
            counts[order],
        )
        for actual, wanted in zip(module.run({x: data}).values(), expected, strict=True):
            assert_close(actual, wanted)


@pytest.mark.parametrize("shape", [(2, 3, 1, 1), (40, 19, 19), (0, 0), (0, 2, 2)])
def test_determinant(shape):
    net = Net()
    data = net.normal(*shape)
    assert_close(*results(net, net.Det(net.input(data))), np.asarray(np.linalg.det(data)))


def test_determinant_pivots_and_is_zero_when_singular():
    net = Net()
    data = np.float32([[[0, 1], [1, 0]], [[0, 1], [0, 2]], [[0, 1], [np.nan, 2]]])
    (actual,) = results(net, net.Det(net.input(data, ["b", "n", "n"])))
    np.testing.assert_array_equal(actual, [-1, 0, np.nan])


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("target", runnable_targets())
def test_suppression_matches_onnx_runtime(centred, target):
    net = Net()
    boxes, scores = (
        net.input(net.normal(2, 1, 4), [2, "n", 4]),
        net.input(net.normal(2, 3, 1), [2, 3, "n"]),
    )
    limits = net.input([1]), net.input(np.float32([0.5])), net.input(np.float32([0.5]))
    model = net.model(
        net.NonMaxSuppression(boxes, scores, *limits, center_point_box=centred),
        net.NonMaxSuppression(boxes, scores, [2**63 - 1], limits[1], center_point_box=centred),
        net.NonMaxSuppression(boxes, scores),
    )
    module = tw.compile(model, target=target)
    for count, most, overlap, least in [
        (700, 2**63 - 1, 0.3, 0),
        (50, 5, 0, -9),
        (9, 0, 1, 0),
        (16, 16, 1, -9),
        (9, 3, 0.5, 9),
    ]:
        # Some boxes are flipped or flat, and many scores tie.
        values = (
            net.normal(2, count, 4).round(1),
            net.normal(2, 3, count).round(1),
            np.array([most]),
        )
        feed = dict(zip(net.feed, (*values, *np.float32([[overlap], [least]])), strict=True))
        assert_same(module.run(feed), reference(model, feed))
    empty = module.run(net.feed | {boxes: net.normal(2, 0, 4), scores: net.normal(2, 3, 0)})
    assert [array.shape for array in empty.values()] == [(0, 3)] * 3
