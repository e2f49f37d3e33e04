"""Shapes that a run's data decides. Each model is compiled once, saved, and run on many values."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from models import Net, assert_same, reference

import tilewright as tw

LEVELS = [3, *(pytest.param(level, marks=pytest.mark.full) for level in range(3))]
MOST, LEAST = 2**63 - 1, -(2**63)


class Saved:
    """A loaded model, which has no way to compile itself anew."""

    def __init__(self, net, outputs, path, **options):
        self.feed, self.model = net.feed, net.model(*outputs)
        tw.compile(self.model, **options).save(path)
        self.module = tw.load(path)

    def given(self, *values):
        """The feed, with these for its last inputs."""
        names = list(self.feed)[len(self.feed) - len(values) :]
        pairs = zip(names, values, strict=True)
        return self.feed | {name: np.asarray(v, self.feed[name].dtype) for name, v in pairs}

    def run(self, *values):
        return self.module.run(self.given(*values))

    def only(self, *values):
        (result,) = self.run(*values).values()
        return result

    def check(self, *values):
        assert_same(self.run(*values), reference(self.model, self.given(*values)))

    def refuses(self, node, *values):
        with pytest.raises(tw.Error, match=node):
            self.run(*values)


@pytest.fixture
def saved(tmp_path):
    return lambda net, *outputs, **options: Saved(net, outputs, tmp_path / "model.tw", **options)


@pytest.mark.parametrize("level", LEVELS)
def test_reshape_resolves_minus_one_and_zero(saved, level):
    net = Net()
    y = net.Reshape(net.input(net.normal(4, 6), ["n", 6]), net.input([2, 3, 4]))
    model = saved(net, y, net.Transpose(net.Relu(y)), net.Shape(y), opt_level=level)
    for shape in [2, 3, 4], [-1, 2, 2], [0, -1, 3], [0, 0, 1], [1, 24, -1], [2, 0, -1]:
        model.check(shape)
    model.check(net.normal(0, 6), [0, 3, 2])
    model.check(net.normal(0, 6), [-1, 3, 2])
    model.refuses("Reshape0", net.normal(0, 6), [0, -1, 2])
    for shape in [-1, -1, 2], [5, -1, 1], [2, 3, 0], [-2, -3, 4], [2**32, 2**32, -1], [MOST, 1, 1]:
        model.refuses("Reshape0", shape)
    model.refuses("Reshape0", [8, 2**32 + 1, 2**50 - 2**32])


def test_reshape_with_literal_zeros(saved):
    net = Net()
    model = saved(net, net.Reshape(net.input(net.normal(0, 6)), net.input([3, 0, 1]), allowzero=1))
    for shape in [3, 0, 1], [0, 0, 0], [-1, 2, 5]:
        model.check(shape)
    for shape in [0, -1, 1], [1, 2, 3], [0, 2**45, 2**45]:
        model.refuses("Reshape0", shape)


@pytest.mark.parametrize("level", LEVELS)
def test_expand_broadcasts_both_ways(saved, level):
    net = Net()
    y = net.Expand(net.input(net.normal(3, 1, 5), [3, 1, "n"]), net.input([1, 1, 1, 1]))
    model = saved(net, net.Neg(y), opt_level=level)
    for shape in [1, 1, 1, 1], [2, 3, 40, 5], [2, 1, 0, 1], [0, 1, 2, 5]:
        model.check(shape)
    model.check(net.normal(3, 1, 1), [2, 1, 2, 37])
    for shape in [1, 2, 1, 1], [1, 1, 1, 4], [-1, 1, 1, 1], [2**40, 1, 2**40, 1]:
        model.refuses("Expand0", shape)


@pytest.mark.parametrize("level", LEVELS)
def test_slice_clamps_whatever_it_is_given(saved, level):
    net = Net()
    x = net.input(net.normal(3, 21), [3, "n"])
    start, end, step = (net.input([1]) for _ in range(3))
    model = saved(net, net.Slice(x, start, end, [-1], step), net.Slice(x, start, end, [1], [-2]),
                  net.Slice(x, start, end), opt_level=level)  # fmt: skip
    for data in net.normal(3, 21), net.normal(3, 0):
        for first in 0, 2, -1, -21, 21, MOST:
            for last in 0, 5, -1, -22, 100, MOST, LEAST:
                for stride in 1, 3, -1, -4, MOST, LEAST:
                    results = model.run(data, [first], [last], [stride]).values()
                    expected = data[:, first:last:stride], data[:, first:last:-2], data[first:last]
                    for actual, wanted in zip(results, expected, strict=True):
                        np.testing.assert_array_equal(actual, wanted, strict=True)
    model.refuses("Slice0", [0], [1], [0])


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pads_of_either_sign(saved, mode):
    net = Net()
    data = net.normal(4, 19)
    model = saved(net, net.Pad(net.input(data), net.input([0, 0, 0, 0]), mode=mode))
    for pads in [0, 0, 0, 0], [1, 2, 3, 30], [-1, 2, 1, -3], [-3, -5, 2, -5], [-4, 0, 0, 0]:
        pairs = list(zip(pads[:2], pads[2:], strict=True))
        cuts = zip(pairs, data.shape, strict=True)
        kept = data[tuple(slice(max(-a, 0), size + min(b, 0)) for (a, b), size in cuts)]
        expected = np.pad(kept, np.maximum(pairs, 0), mode)
        np.testing.assert_array_equal(model.only(pads), expected, strict=True)
    for pads in [-3, 0, -2, 0], [MOST, 0, MOST, 0], [MOST, 0, LEAST + 2**62, 0], [LEAST, 0, 0, 0]:
        model.refuses("Pad0", pads)


@pytest.mark.parametrize("dtype", ["int16", "int64", "float32", "float64"])
def test_range(saved, dtype):
    net = Net()
    model = saved(net, net.Range(*(net.input(np.ones((), dtype)) for _ in range(3))))
    for values in (0, 100, 7), (10, -4, -3), (5, 5, 1), (5, 0, 1), (-30000, 30000, 1000):
        model.check(*values)
    model.refuses("Range0", 0, 1, 0)
    if dtype == "int64":
        assert model.only(2**60, 2**60 + 3, 1).tolist() == [2**60, 2**60 + 1, 2**60 + 2]
        assert model.only(LEAST, MOST, MOST).tolist() == [LEAST, -1, MOST - 1]
        model.refuses("Range0", LEAST, MOST, 1)
    elif "float" in dtype:
        model.check(1, 2.1, 0.25)
        for limit in np.inf, np.nan, 1e30:
            model.refuses("Range0", 0, limit, 1)


def test_tile_split_and_fill(saved):
    net = Net()
    x, sizes = net.input(net.normal(5, 3)), net.input([2, 3])
    model = saved(net, net.Tile(x, sizes), net.ConstantOfShape(sizes))
    for counts in [1, 1], [40, 9], [0, 2], [2, 0], [2, 1]:
        model.check(counts)
    for counts in [-1, 1], [2**40, 2**40], [0, MOST]:
        model.refuses("Tile0|ConstantOfShape1", counts)
    model.refuses("memory", [2**22, 2**22])
    model.check([3, 2])

    model = saved(net, *net.Split(x, sizes, axis=-2, outputs=2))
    for parts in [2, 3], [0, 5], [5, 0]:
        model.check(parts)
    for parts in [2, 2], [6, -1], [MOST, 0]:
        model.refuses("Split2", parts)


def test_one_hot_depth_and_centre_crop(saved):
    net = Net()
    marks = net.OneHot(net.input([[0, -1, 7], [2, -9, 3]]), net.input(4), [-1, 5], axis=1)
    model = saved(net, marks)
    for depth in 4, 1, 33:
        model.check(depth)
    model.refuses("OneHot0", -1)

    net = Net()
    model = saved(
        net, net.CenterCropPad(net.input(net.normal(7, 2, 6)), net.input([1, 1]), axes=[-1, 0])
    )
    for shape in [6, 7], [3, 10], [11, 2], [1, 8]:
        model.check(shape)


def filtering(net):
    """Two sizes from data, one after the other, with real work at each."""
    x = net.input(net.normal(50, 8), ["n", 8])
    rows = net.Compress(
        x, net.Greater(net.ReduceMax(x, [1], keepdims=0), net.input(np.float32(1))), axis=0
    )
    hidden = net.MatMul(rows, net.normal(8, 20))
    places = net.Transpose(net.NonZero(net.Greater(hidden, 0.5)))
    return net.Softmax(hidden), net.GatherND(hidden, places), net.ReduceSum(rows, [0])


@pytest.mark.parametrize("level", LEVELS)
def test_sizes_grow_and_shrink_between_runs(saved, level):
    net = Net()
    model = saved(net, *filtering(net), opt_level=level)
    earlier = model.run()
    copies = {name: array.copy() for name, array in earlier.items()}
    for rows, threshold in (3, 1), (900, -9), (900, 9), (0, 0), (1, -9), (2000, 1), (5, 0):
        model.check(net.normal(rows, 8), threshold)
    assert_same(earlier, copies, tolerance=0)


def test_threads_share_a_model(saved):
    net = Net()
    model = saved(net, *filtering(net))
    feeds = [model.given(net.normal(rows, 8), 1) for rows in range(0, 1200, 50)]
    expected = [reference(model.model, feed) for feed in feeds]
    with ThreadPoolExecutor(4) as threads:
        for actual, wanted in zip(
            threads.map(model.module.run, feeds * 3), expected * 3, strict=True
        ):
            assert_same(actual, wanted)


def test_out_must_have_the_shape_that_the_run_finds(saved):
    net = Net()
    y = net.NonZero(net.input([0, 3, 0, 1]))
    model, out = saved(net, y), np.full((1, 2), -1)
    assert model.module.run(net.feed, out={y: out})[y] is out
    assert out.tolist() == [[1, 3]]
    with pytest.raises(tw.Error, match=y):
        model.module.run(model.given([1, 1, 1, 0]), out={y: out})


@pytest.mark.parametrize("level", LEVELS)
def test_a_detector_head(saved, level):
    """Sorting needs scratch memory whose size comes from data, between kernels that need none."""
    net = Net()
    boxes, scores = net.input(net.normal(3000, 4)), net.input(net.normal(3000))
    chosen = net.Reshape(net.NonZero(net.Greater(scores, net.input(np.float32(0)))), [-1])
    count = net.Min(net.Shape(chosen), [1000])
    scores, order = net.TopK(net.Gather(scores, chosen), count, outputs=2)
    boxes = net.Gather(boxes, net.Gather(chosen, order))
    batch = net.Unsqueeze(boxes, [0]), net.Unsqueeze(scores, [0, 1])
    kept = net.Gather(net.NonMaxSuppression(*batch, [2**63 - 1], np.float32([0.4])), 2, axis=1)
    marks = net.ScatterND(
        np.zeros((1000, 4), np.float32), net.Unsqueeze(kept, [1]), net.Gather(boxes, kept)
    )
    ranks = net.Range(0, net.Size(kept), 1)
    model = saved(net, marks, net.CumSum(net.Add(kept, ranks), 0), opt_level=level)
    for threshold in 3, -9, 9, 1:
        model.check(threshold)


def test_sizes_from_one_source_keep_their_own_meanings(saved):
    net = Net()
    x, k = net.input(net.normal(6)), net.input([2])
    cut = net.Slice(x, [0], k)
    padded = net.Pad(cut, net.Concat(k, k, axis=0), net.input(np.float32(7)))
    model = saved(net, net.Concat(padded, net.Tile(cut, net.Abs(k)), axis=0), net.Reshape(cut, k))
    for count in 2, 6, 0, 1:
        model.check([count], 7)
    model.refuses("Pad|Reshape", [-4], 7)
