"""Random operators: their distributions, and when their numbers repeat."""

import math

import numpy as np
import pytest
from models import Net, compiled_and_loaded, floats, parsed

import tilewright as tw

COUNT = 200_000
MARGIN = 5 / math.sqrt(COUNT)  # five standard errors


def drawn(build, **options):
    net = Net(22)
    module = tw.compile(net.model(build(net)), **options)
    return lambda: next(iter(module.run(net.feed).values()))


def distance(samples, cumulative):
    """Kolmogorov and Smirnov's statistic. Above 2, it has a chance below one in a thousand."""
    gaps = cumulative(np.sort(samples.ravel())) - np.linspace(0, 1, samples.size)
    return abs(gaps).max() * math.sqrt(samples.size)


@pytest.mark.parametrize("dtype", [1, 11])
def test_uniform_and_normal(dtype):
    like = np.zeros((COUNT // 100, 100), np.int8)
    options = {"dtype": dtype, "seed": 1.0}
    x = drawn(lambda net: net.RandomUniformLike(net.input(like), low=-1.0, high=3.0, **options))()
    y = drawn(lambda net: net.RandomNormal(shape=like.shape, mean=2.0, scale=3.0, **options))()
    assert x.shape == y.shape == like.shape
    assert x.dtype == y.dtype == {1: np.float32, 11: np.float64}[dtype]
    assert -1 <= x.min() < x.max() < 3
    assert distance(x, lambda v: (v + 1) / 4) < 2
    assert distance(y, np.vectorize(lambda v: (1 + math.erf((v - 2) / 3 / 2**0.5)) / 2)) < 2
    for z, lag in ((x.ravel(), 1), (y.ravel(), 1), (y.ravel(), 100)):
        assert abs(np.corrcoef(z[lag:], z[:-lag])[0, 1]) < MARGIN


def test_bernoulli_multinomial_and_dropout():
    chances = np.float32([[0], [0.2], [1]]).repeat(COUNT, 1)
    tosses = drawn(lambda net: net.Bernoulli(net.input(chances), dtype=9, seed=2.0))()
    assert tosses.dtype == bool and not tosses[0].any() and tosses[2].all()
    assert abs(tosses[1].mean() - 0.2) < MARGIN

    scores = np.float32([[-np.inf, 101, 101 + math.log(3), -np.inf], [0, 0, 0, 0]])
    picks = drawn(lambda net: net.Multinomial(net.input(scores), sample_size=COUNT, seed=3.0))()
    shares = [np.bincount(row, minlength=4) / COUNT for row in picks]
    np.testing.assert_allclose(shares, [[0, 0.25, 0.75, 0], [0.25] * 4], atol=MARGIN)
    assert set(picks[0]) == {1, 2}

    ones = np.ones(COUNT, np.float32)
    kept = drawn(lambda net: net.Dropout(net.input(ones), 0.75, net.input(True), seed=4))()
    assert set(kept) == {0, 4} and abs(kept.mean() - 1) < 2 * MARGIN
    np.testing.assert_array_equal(drawn(lambda n: n.Dropout(ones, 0.75, n.input(False)))(), ones)


def test_a_seed_decides_every_run_whatever_the_threads(tmp_path):
    def runs(module):
        return np.stack([next(iter(module.run(net.feed).values())) for _ in range(3)])

    net = Net()
    x = net.input(floats(COUNT), ["n"])
    model = net.model(net.RandomNormalLike(x, seed=7.0))
    first = runs(tw.compile(model, threads=1))
    assert abs(np.corrcoef(first) - np.eye(3)).max() < MARGIN
    for module in (
        *compiled_and_loaded(model, tmp_path, threads=5),
        tw.compile(model, opt_level=0),
    ):
        np.testing.assert_array_equal(runs(module), first)
    other = runs(tw.compile(net.model(net.RandomNormalLike(x, seed=8.0))))
    assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < MARGIN


def test_without_one_no_two_nodes_iterations_or_modules_agree(tmp_path):
    model = parsed("""g () => (a, b, c) <int64 n = {3}> {
      a = RandomUniform<shape = [1, 50], dtype = 11>()
      b = RandomUniform<shape = [1, 50], dtype = 11>()
      c = Loop(n, ) <body = l (int64 i, bool go) => (bool on, r) {
        on = Identity(go)  r = RandomUniform<shape = [50], dtype = 11>()
      }>
    }""")
    modules = compiled_and_loaded(model, tmp_path)
    numbers = np.concatenate([x for module in 2 * modules for x in module.run({}).values()])
    assert len(np.unique(numbers)) == numbers.size == 4 * 5 * 50


def test_halves_and_types_that_cannot_be_drawn():
    x = drawn(lambda net: net.RandomUniformLike(net.input(np.zeros(1000, np.float16))))()
    assert x.dtype == np.float16 and 0.4 < x.mean() < 0.6
    with pytest.raises(tw.Error, match="only floats"):
        drawn(lambda net: net.RandomNormalLike(net.input([1])))
