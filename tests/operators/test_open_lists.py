"""Shapes, axes and splits whose lengths or values only a run tells."""

import itertools

import numpy as np
import pytest
from models import assert_serves, floats, parsed

import tilewright as tw


def integers(*values):
    return np.array(values, np.int64)


@pytest.mark.parametrize(
    ("node", "lists"),
    [
        ("y = Reshape(x, list)", [(3, 4), (-1,), (0, 1, -1)]),
        ("y = Expand(x, list)", [(), (1,), (2, 1, 3)]),
        ("y = Pad(x, list)", [(2, 1, 0, 3), (-1, 1, 0, -1)]),
        ("y = Tile(x, list)", [(2, 1), (0, 2)]),
        ("y, rest = Split(x, list)", [(1, 3), (0, 4)]),
        ("ends = Add(list, list) y = Slice(x, list, ends)", [(1,), (2, 1)]),
        ("y = GatherND(x, list)", [(1,), (3, 2)]),
        ('scales = Cast<to=1>(list) y = Resize(x, "", scales)', [(1, 2), (3, 1)]),
    ],
)
def test_a_list_of_open_length(node, lists, tmp_path):
    model = parsed(f"g (float[N, M] x, int64[K] list) => (float[] y) {{ {node} }}")
    assert_serves(model, [{"x": floats(4, 3), "list": integers(*n)} for n in lists], tmp_path)


def test_a_list_of_the_wrong_length_is_refused(tmp_path):
    model = parsed("g (float[N, M] x, int64[K] list) => (float[] y) { y = Tile(x, list) }")
    with pytest.raises(tw.Error, match="number of repeats"):
        tw.compile(model).run({"x": floats(4, 3), "list": integers(1, 2, 3)})


@pytest.mark.parametrize(
    "nodes",
    [
        "q = Squeeze(x) s = Shape(q) r = Size(s) a = Range(one, r, one) y = ReduceSum(q, a)",
        "s = Shape(x) a = ArgMax(s) y = Unsqueeze(x, a)",
        "s = Shape(x) a = ArgMin(s) b = Sub(a, three) y = Slice(x, start, end, b)",
        """y = Loop(three, "", x) <body = b (int64 i, bool c, float[] s) => (bool d, float[] t) {
            d = Identity(c) t = CumSum(s, i)
        }>""",
    ],
)
def test_axes_that_the_model_computes(nodes, tmp_path):
    model = parsed(f"""g (float[N, M, 3] x) => (float[] y)
        <int64 one = {{1}}, int64 three = {{3}}, int64[1] start = {{1}}, int64[1] end = {{2}}>
        {{ {nodes} }}""")
    assert_serves(model, [{"x": floats(n, m, 3)} for n, m in ((5, 4), (1, 4), (2, 1))], tmp_path)


@pytest.mark.parametrize("axes", ["int64[0] axes = {}", "int64[2] axes = {1, -2}"])
def test_squeeze_with_no_axes_or_repeated_ones(axes, tmp_path):
    model = parsed(f"g (float[N, 1, 3] x) => (float[] y) <{axes}> {{ y = Squeeze(x, axes) }}")
    assert_serves(model, [{"x": floats(2, 1, 3)}, {"x": floats(1, 1, 3)}], tmp_path)


def test_a_bare_squeeze_of_many_open_sizes(tmp_path):
    model = parsed("g (float[A, 2, B, C, 1, 3, D] x) => (float[] y) { y = Squeeze(x) }")
    sizes = itertools.product((1, 4), (0, 1, 5), (1, 6), (1, 7))
    assert_serves(model, [{"x": floats(a, 2, b, c, 1, 3, d)} for a, b, c, d in sizes], tmp_path)


def test_shape_arithmetic_may_give_a_reshape_zero_or_minus_one(tmp_path):
    model = parsed("""g (float[N, M] x) => (float[] y) <int64[1] less = {3}, int64[1] two = {2}> {
        n = Shape<end = 1>(x) first = Sub(n, less) shape = Concat<axis = 0>(first, two)
        y = Reshape(x, shape)
    }""")
    assert_serves(model, [{"x": floats(*shape)} for shape in ((2, 4), (3, 2), (6, 1))], tmp_path)


def test_unbind_as_pytorch_writes_it(tmp_path):
    model = parsed("""g (float[N, 3] x) => (seq(float[]) y) <int64 one = {1}> {
        y = SplitToSequence<keepdims = 0>(x, one)
    }""")
    assert_serves(model, [{"x": floats(n, 3)} for n in (1, 4)], tmp_path)
