"""Ranks and structure that only a run tells. One saved file serves every case."""

import itertools

import numpy as np
import pytest
from models import Net, assert_serves, floats, parsed

import tilewright as tw

LEVELS = [3, pytest.param(0, marks=pytest.mark.full)]


def scores(positives):
    return np.float32([1] * positives + [-1] * (5 - positives)) * np.arange(1, 6, dtype=np.float32)


def detections(net):
    x = net.input(scores(2))
    return x, net.Squeeze(net.Transpose(net.NonZero(net.Greater(x, 0.0))))


AFTER_A_SQUEEZE = {
    "nothing": lambda net, x, kept: kept,
    "a reshape": lambda net, x, kept: net.Gather(x, net.Reshape(kept, [-1])),
    "a chain": lambda net, x, kept: net.Add(net.Neg(y := net.Gather(x, kept)), net.Exp(y)),
    "an axis": lambda net, x, kept: net.Unsqueeze(net.Gather(x, kept), [-1]),
    "its shape": lambda net, x, kept: net.Shape(kept),
    "its rank": lambda net, x, kept: net.Size(net.Shape(kept)),
    "a fill": lambda net, x, kept: net.ConstantOfShape(net.Concat(net.Shape(kept), [2], axis=0)),
}


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("name", AFTER_A_SQUEEZE)
def test_a_bare_squeeze_of_any_number_of_detections(name, level, tmp_path):
    net = Net()
    model = net.model(AFTER_A_SQUEEZE[name](net, *detections(net)))
    assert_serves(model, [{"x0": scores(n)} for n in (3, 1, 0, 5)], tmp_path, opt_level=level)


def test_a_rank_that_a_later_node_cannot_take_fails_only_its_runs(tmp_path):
    net = Net()
    x, kept = detections(net)
    model = net.model(net.Concat(net.Gather(x, kept), x, axis=0))
    for module in assert_serves(model, [{x: scores(2)}], tmp_path):
        with pytest.raises(tw.Error, match="'Concat5'"):
            module.run({x: scores(1)})


def test_a_bare_squeeze_of_several_open_sizes(tmp_path):
    net = Net()
    y = net.Squeeze(net.input(floats(2, 2, 1, 2), ["a", "b", 1, "c"]))
    shapes = itertools.product((1, 2), (1, 3), (1,), (1, 4))
    model = net.model(y, net.Mul(y, net.Tanh(y)))
    assert_serves(model, [{"x0": floats(*shape)} for shape in shapes], tmp_path)


def test_out_takes_the_rank_that_the_run_finds():
    net = Net()
    y = net.Squeeze(net.input(floats(2, 3), ["n", 3]))
    module, out = tw.compile(net.model(y)), np.zeros(3, np.float32)
    assert module.run({"x0": floats(1, 3)}, out={y: out})[y] is out
    np.testing.assert_array_equal(out, floats(1, 3)[0])


SQUEEZE_IF = """g (float[n, m] x) => (y, z) <int64[1] one = {1}, int64[1] first = {0}> {
  n = Shape<end = 1>(x)  c = Equal(n, one)
  y = If(c) <then_branch = a () => (p) { p = Squeeze(x, first) },
             else_branch = b () => (q) { q = Identity(x) }>
  s = Shape(y)  r = Size(s)  two = Constant<value_int = 2>()  is_batch = Equal(r, two)
  u = If(is_batch) <then_branch = c () => (v) { v = Identity(y) },
                    else_branch = d () => (w) { w = Unsqueeze(y, first) }>
  z = Softmax(u)
}"""
SAMPLE_RATE = """g (float[b, n] x, int64 rate) => (y)
<int64 high = {16000}, int64[1] one = {1}, float[2, 1, 2] w = {1, 2, 3, 4}> {
  c = Equal(rate, high)  u = Unsqueeze(x, one)
  y = If(c) <
    then_branch = a () => (p) {
      f = Conv<strides = [2]>(u, w)  s = Shape<start = 2>(f)  is_one = Equal(s, one)
      k = Constant<value_ints = [2]>()
      g = If(is_one) <then_branch = c () => (v) { v = Squeeze(f, k) },
                      else_branch = d () => (t) { t = Identity(f) }>
      p = Relu(g)
    },
    else_branch = b () => (q) { q = ReduceMean<keepdims = 0>(x, one) }>
}"""
GATHERING = """g (int64 n, float[m, 2] x) => (y) <float[START] none = {}> {
  y = Loop(n, , none) <body = l (int64 i, bool c, s) => (bool d, u) {
    d = Identity(c)  f = Cast<to = 1>(i)  r = Add(x, f)  u = Concat<axis = 0>(s, r)
  }>
}"""
RESHAPING = "k = Constant<value_ints = [-1, 2]>()  t = Reshape(s, k)  u = Concat<axis = 0>(t, r)"
SQUEEZED_ROWS = """g (int64 n, float[m, 2] x) => (sum, rows) <float zero = {0}> {
  sum, rows = Loop(n, , zero) <body = l (int64 i, bool c, s) => (bool d, u, r) {
    d = Identity(c)  r = Squeeze(x)  u = Add(s, r)
  }>
}"""
COUNTING = """g (int64[1] n, bool[1] go, float[3, 2] x) => (y, flags) {
  y, flags = Loop(n, go) <body = l (int64[1] i, bool[1] c) => (bool[1] d, r, e) {
    d = Identity(c)  r = Gather(x, i)  e = Concat<axis = 0>(c, c)
  }>
}"""
ROWS = [(3, floats(2, 2)), (1, floats(1, 2)), (2, floats(1, 2))]
CASES = {
    "squeeze(dim)": (SQUEEZE_IF, [(floats(n, 4),) for n in (3, 1)]),
    "sample rate": (SAMPLE_RATE, [(floats(2, n), r) for n in (2, 8) for r in (16000, 8000)]),
    **{
        f"state that starts as [{start}]": (
            GATHERING.replace("START", start),
            [*ROWS, (0, ROWS[0][1])],
        )
        for start in ("0, 0", "0, 1", "0, 2")
    },
    "state that gains an axis": (
        GATHERING.replace("START", "0").replace("u = Concat<axis = 0>(s, r)", RESHAPING),
        [*ROWS, (0, ROWS[0][1])],
    ),
    "squeezed rows": (SQUEEZED_ROWS, ROWS),
    "a counter of rank 1": (COUNTING, [([3], [True], floats(3, 2))]),
}


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("name", CASES)
def test_branches_and_loops(name, level, tmp_path):
    text, runs = CASES[name]
    names = [value.name for value in parsed(text).graph.input]
    feeds = [dict(zip(names, map(np.asarray, values), strict=True)) for values in runs]
    assert_serves(parsed(text), feeds, tmp_path, opt_level=level)


def test_state_whose_rank_never_settles_is_refused():
    model = parsed("""g (int64 n, float x) => (y) <int64[1] first = {0}> {
      y = Loop(n, , x) <body = l (int64 i, bool c, s) => (bool d, u) {
        d = Identity(c)  u = Unsqueeze(s, first)
      }>
    }""")
    with pytest.raises(tw.Error, match="more than 8 different ranks"):
        tw.compile(model)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("opset", [10, 19])
def test_resize_by_scales_from_an_input(opset, mode, tmp_path):
    net = Net(opset)
    x, scales = net.input(floats(1, 2, 5, 7), [1, 2, "h", 7]), net.input(np.ones(4, np.float32))
    y = net.Resize(x, *[None] * (opset > 10), scales, mode=mode)
    all_scales = [[1, 1, 2, 3], [1, 1, 0.6, 1.5], [1, 1, 1, 1], [1, 1, 1.7, 0.3]]
    all_scales += [[2, 1.5, 1, 2]] * (mode == "nearest")
    feeds = [net.feed | {scales: np.float32(values)} for values in all_scales]
    for module in assert_serves(net.model(y), feeds, tmp_path):
        for wrong in (0, -1, np.nan, 1e20):
            with pytest.raises(tw.Error, match=r"'Resize0'.*positive"):
                module.run(net.feed | {scales: np.float32([1, 1, wrong, 1])})


def test_resize_by_scales_from_shapes_keeps_its_channels(tmp_path):
    net = Net(11)
    x, skip = (net.input(floats(1, 3, 4, 4), [None, 3, None, None]) for _ in range(2))
    scales = net.Div(*(net.Cast(net.Shape(z), to=1) for z in (skip, x)))
    y = net.Resize(x, np.float32([]), scales, mode="linear")
    model = net.model(y, net.Conv(net.Add(y, skip), net.normal(2, 3, 1, 1)))
    feeds = [{x: floats(2, 3, 7, 3), skip: floats(2, 3, *size)} for size in ((14, 6), (13, 5))]
    module, _ = assert_serves(model, feeds, tmp_path)
    assert module.outputs[0].shape[1] == 3
