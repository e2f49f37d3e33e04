"""Sequences and optionals, inside a graph and at its ends, against ONNX Runtime."""

import numpy as np
import pytest
from models import Net, assert_same, assert_serves, floats, parsed, reference, steps

import tilewright as tw


def serves(text, runs, folder):
    names = [value.name for value in parsed(text).graph.input]
    given = ([np.asarray(v) if isinstance(v, int) else v for v in values] for values in runs)
    return assert_serves(parsed(text), [dict(zip(names, v, strict=True)) for v in given], folder)


def test_a_sequence_of_known_length_costs_nothing():
    net = Net()
    parts = net.SplitToSequence(net.input(floats(3, 4), [3, "n"]), keepdims=0)
    parts = net.SequenceInsert(net.SequenceErase(parts, 0), net.SequenceAt(parts, -1), 1)
    assert len(steps(net.check(net.ConcatFromSequence(parts, axis=1, new_axis=1)))) == 1


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("split", ["none", "squeezed", "step", "lengths"])
def test_splitting_and_joining_at_any_length(split, axis, tmp_path):
    net = Net()
    x = net.input(floats(2, 2, 2), ["a", "b", "c"])
    given = {"step": np.array(2), "lengths": np.array([1, 1])}.get(split)
    operand = [] if given is None else [net.input(given, ["k"] * given.ndim)]
    parts = net.SplitToSequence(x, *operand, axis=axis, keepdims=int(split != "squeezed"))
    whole = net.ConcatFromSequence(parts, axis=axis, new_axis=int(split == "squeezed"))
    model = net.model(parts, whole, net.SequenceLength(parts), net.SequenceAt(parts, -1))
    feeds = []
    for shape in (5, 4, 3), (1, 7, 1), (300, 2, 2):
        size = shape[axis]
        values = {"step": 3, "lengths": [size // 2, 0, size - size // 2, 0]}.get(split)
        feeds.append({x: floats(*shape)} | {name: np.array(values) for name in operand})
    assert_serves(model, feeds, tmp_path)


def test_lengths_that_do_not_fit_are_refused():
    net = Net()
    model = net.model(net.SplitToSequence(net.input(floats(2, 4)), net.input([4], ["k"]), axis=1))
    module = tw.compile(model)
    for lengths in [3], [5, -1], [], [2**63 - 1, 2**63 - 1, 6]:
        with pytest.raises(tw.Error, match="'SplitToSequence0'"):
            module.run({"x0": floats(2, 4), "x1": np.array(lengths, np.int64)})


EDITING = """g (seq(float[?, 2]) s, float[n, 2] x, int64 at) => (seq(float[?, 2]) t, u, item) {
  t = SequenceInsert(s, x, at)  u = SequenceErase(t, at)  item = SequenceAt(t, at)
}"""


def test_positions_from_data(tmp_path):
    items = [floats(1, 2), floats(0, 2), floats(4, 2)]
    runs = [(items, floats(3, 2), at) for at in (0, 2, 3, -1, -3)] + [([], floats(1, 2), 0)]
    for module in serves(EDITING, runs, tmp_path):
        assert str(module.inputs[0]) == "s: sequence of float32[s[0], 2]"
        feed = {"s": items, "x": floats(3, 2), "at": np.array(0)}
        for wrong, message in [
            ({"at": np.array(4)}, "in range"),
            ({"at": np.array(-4)}, "in range"),
            ({"s": floats(3, 2)}, "Pass a list"),
            ({"s": [np.zeros((1, 2))]}, "must be float32"),
            ({"s": [floats(*[1] * 9)]}, "up to 8 axes"),
            ({"s": [floats(2)], "at": np.array(-1)}, "2 axes"),
        ]:
            with pytest.raises(tw.Error, match=message):
                module.run(feed | wrong)
        with pytest.raises(tw.Error, match="only tensors"):
            module.run(feed, out={"t": floats(2)})


APPENDING = """g (int64 n, float[b, 3] x) => (stack, row) <int64[1] z = {0}, int64[1] o = {1}> {
  none = SequenceEmpty()
  same, longer = Loop(n, , none, none) <body = l (int64 i, bool c, s, t) => (bool d, u, v) {
    d = Identity(c)  f = Cast<to = 1>(i)  y = Mul(x, f)  u = SequenceInsert(s, y)
    end = Add(i, o)  part = Slice(y, z, end, o)  v = SequenceInsert(t, part)
  }>
  stack = ConcatFromSequence<axis = 1, new_axis = 1>(same)
  row = ConcatFromSequence<axis = 1>(longer)
}"""
MIXED = """g (float[n] x, float[2, n] y, int64 at) => (item) {
  s = SequenceConstruct(x, y)  picked = SequenceAt(s, at)  item = Neg(picked)
}"""
MAPPING = """g (seq(float[?]) s, float[1] k, float top) => (seq(float[?]) t, seq(int64[1]) n) {
  t, n = SequenceMap<body = b (float[?] x, float[1] y) => (float[?] z, int64[1] m) {
    p = Mul(x, y)  z = Min(p, top)  m = Shape(x)
  }>(s, k)
}"""
MAYBE = """g (optional(float[n, 2]) bias, float[n, 2] x) => (y, optional(float[n, 2]) echo) {
  has = OptionalHasElement(bias)
  y = If(has) <then_branch = a () => (p) { v = OptionalGetElement(bias)  p = Add(x, v) },
               else_branch = b () => (q) { q = Neg(x) }>
  echo = Identity(bias)
}"""
CASES = {
    "appending": (APPENDING, [(n, floats(b, 3)) for n, b in ((4, 2), (1, 1), (30, 5))]),
    "mixed ranks": (MIXED, [(floats(3), floats(2, 3), at) for at in (0, 1, -2)]),
    "mapping": (
        MAPPING,
        [([floats(n) for n in ns], floats(1), floats()) for ns in ((2, 0, 5), (1,))],
    ),
    "optional": (MAYBE, [(bias, floats(3, 2)) for bias in (floats(3, 2), None, floats(1, 2))]),
}


@pytest.mark.parametrize("name", CASES)
def test_through_branches_and_loops(name, tmp_path):
    serves(*CASES[name], tmp_path)


def test_an_optional_may_be_left_out_or_bound():
    model, feed = parsed(MAYBE), {"x": floats(3, 2)}
    expected = reference(model, feed | {"bias": None})
    assert_same(tw.compile(model).run(feed), expected)
    assert_same(tw.compile(model, params={"bias": None}).run(feed), expected)


def test_a_sequence_is_no_tensor():
    net = Net()
    x = net.input(floats(2))
    for wrong in (net.Relu(net.SequenceConstruct(x)), net.SequenceLength(x)):
        with pytest.raises(tw.Error, match=r"may not be a (sequence|tensor)"):
            tw.compile(net.model(wrong))


def test_an_export_takes_only_tensors(tmp_path):
    with pytest.raises(tw.Error, match=r"s: sequence of float32.*t: sequence.*params="):
        tw.export(parsed(EDITING), tmp_path)
