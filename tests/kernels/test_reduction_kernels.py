"""Reductions with few results, which are cut into parts."""

import numpy as np
import pytest
from models import Net, assert_close, assert_serves, floats

import tilewright as tw


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 1), (0, 2), (1,)])
def test_long_reductions(axes, tmp_path):
    net = Net()
    x = net.input(floats(1, 1, 37), ["a", "b", 37])
    model = net.model(net.ReduceMax(x, np.array(axes)), net.ReduceL1(x, np.array(axes)))
    feeds = [{"x0": floats(a, b, 37)} for a, b in [(1, 1), (3, 701), (300, 2)]]
    assert_serves(model, feeds, tmp_path)


def test_a_sum_is_the_same_on_any_number_of_threads():
    net = Net()
    model = net.model(net.ReduceSum(net.input(x := abs(floats(100_003)))))
    (one,), (three,) = (tw.compile(model, threads=n).run(net.feed).values() for n in (1, 3))
    assert_close(one, np.float32([x.sum(dtype=float)]))
    np.testing.assert_array_equal(one, three)


@pytest.mark.parametrize("last", [0, 1])
def test_ties_in_different_parts(last):
    x = floats(2, 50_257)
    x[0, [9, 30_000]] = x[1, [20_000, -1]] = 9
    net = Net()
    net.check(net.ArgMax(net.input(x), axis=1, select_last_index=last))
