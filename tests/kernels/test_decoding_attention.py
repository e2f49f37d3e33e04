"""Attention on a cache: few queries, shared heads, 16-bit keys, and keys that a mask hides."""

import numpy as np
import pytest
from cached_attention import Layer, attended
from models import Net, assert_close, compiled_and_loaded, runnable_targets, steps

import tilewright as tw

LOWEST = np.finfo(np.float32).min


@pytest.mark.parametrize("target", runnable_targets())
@pytest.mark.parametrize(
    "sizes",
    [(9, 3, 64, 64, np.float16), (14, 2, 20, 13, np.float16), (3, 3, 7, 40), (8, 1, 16, 8)],
)
def test_any_number_of_queries_on_any_cache(target, sizes):
    layer = Layer(*sizes)
    module = tw.compile(layer.model, target=target)
    assert len(steps(module)) == 1  # so no kernel widens or repeats the cache
    for count in (1, 2, 4, 5, 9, 19):
        for length in (0, 1, 7, 128, 129, 391):
            layer.check(module, count, length)


def masks(random, heads, count, length, fill):
    causal = np.tri(count, length, length - count, dtype=bool)
    window = causal & ~np.tri(count, length, length - count - 20, dtype=bool)
    padded = np.arange(length) < np.array([length // 3, length - 1])[:, None, None, None]
    blind = causal & (np.arange(count)[:, None] % 7 != 0)
    scattered = random.random((2, heads, count, length)) < 0.02
    for visible in (causal, window, padded, blind, scattered):
        yield np.broadcast_to(np.float32(np.where(visible, 0, fill)), scattered.shape)


@pytest.mark.parametrize("fill", [-np.inf, LOWEST, -30])
@pytest.mark.parametrize("mask_heads", [1, 4])
def test_hidden_keys_change_nothing(tmp_path, fill, mask_heads):
    layer = Layer(4, 2, 16, 16, mask_heads=mask_heads)
    for module in compiled_and_loaded(layer.model, tmp_path):
        for count, length in [(1, 300), (3, 129), (70, 70), (37, 205)]:
            for mask in masks(layer.net.random, mask_heads, count, length, fill):
                layer.check(module, count, length, mask)


def test_keys_beyond_a_causal_mask_are_not_read():
    layer = Layer(4, 2, 16, 16, mask_heads=1)
    arrays = [*layer.arrays(150, 150), next(masks(layer.net.random, 1, 150, 150, -np.inf))]
    expected = attended(*arrays)
    arrays[2][:, :, -1] = np.nan
    actual = layer.run(tw.compile(layer.model), arrays)
    assert_close(actual[:, :, :96], expected[:, :, :96], scale=1)
    assert np.isnan(actual[:, :, -1]).all()


def test_a_nan_in_a_visible_value_shows():
    layer = Layer(4, 2, 16, 16, np.float16)
    arrays = layer.arrays(1, 300)
    arrays[2][0, 1, 200, 3] = np.nan
    actual = layer.run(tw.compile(layer.model), arrays)
    assert np.argwhere(np.isnan(actual)).tolist() == [[0, 2, 0, 3], [0, 3, 0, 3]]


@pytest.mark.parametrize("count", [1, 3])
def test_fixed_sizes_and_no_heads(count):
    net = Net()
    q, k, v = (net.input(net.normal(n, 24) / 3) for n in (count, 200, 200))
    net.check(net.MatMul(net.Softmax(net.MatMul(q, net.Transpose(k))), v))
