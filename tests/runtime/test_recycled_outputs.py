"""Large outputs take the memory of dropped ones, and never that of one which is still in use."""

import os
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from models import Net, floats, run_apart

import tilewright as tw

WIDTH = 256
ROWS = floats(300, WIDTH)


def compiled(build):
    """A function of one matrix."""
    net = Net()
    x = net.input(ROWS, ("rows", WIDTH))
    y = build(net, x)
    module = tw.compile(net.model(y))
    return lambda rows: module.run({x: rows})[y]


@pytest.fixture
def negate():
    return compiled(lambda net, x: net.Neg(x))


def block_of(array):
    """Addresses would not do, since malloc may give the same one again."""
    return array.base.base.obj


def test_a_dropped_output_is_reused(negate):
    block = block_of(negate(ROWS))
    result = negate(2 * ROWS)
    assert block_of(result) is block
    np.testing.assert_array_equal(result, -2 * ROWS)


def test_an_output_whose_size_comes_from_data_is_reused():
    positive = compiled(lambda net, x: net.Compress(x, net.Greater(net.Reshape(x, [-1]), 0.0)))
    block = block_of(positive(ROWS))
    kept, other = positive(-ROWS), positive(ROWS)
    assert block_of(kept) is block
    np.testing.assert_array_equal(kept, -ROWS[ROWS < 0])
    np.testing.assert_array_equal(other, ROWS[ROWS > 0])


def test_a_growing_cache_takes_few_blocks():
    append = compiled(lambda net, x: net.Concat(x, ROWS[:1], axis=0))
    cache, blocks = ROWS, {}
    for _ in range(300):
        cache = append(cache)
        blocks[id(block_of(cache))] = block_of(cache)
    np.testing.assert_array_equal(cache, np.concatenate([ROWS, *[ROWS[:1]] * 300]))
    assert len(blocks) <= 8


def through_torch(array):
    return pytest.importorskip("torch").from_numpy(array)


@pytest.mark.parametrize(
    "hold",
    [
        lambda array: array,
        lambda array: array.T[3:, ::2].view(np.int32),
        lambda array: np.lib.stride_tricks.sliding_window_view(array, 2, axis=1),
        lambda array: pickle.loads(pickle.dumps(array)),
        pickle.PickleBuffer,
        memoryview,
        np.from_dlpack,
        pytest.param(through_torch, marks=pytest.mark.full),
    ],
)
def test_whatever_holds_an_output_keeps_its_values(negate, hold):
    held = hold(negate(ROWS))
    for factor in range(2, 6):
        negate(factor * ROWS)[...] = 0
    np.testing.assert_array_equal(np.asarray(held), np.asarray(hold(-ROWS)))


def test_few_blocks_stay_idle_and_none_outlives_its_use():
    negate = compiled(lambda net, x: net.Neg(x))

    def dropped_blocks():
        results = [negate(ROWS) for _ in range(9)]
        return [weakref.ref(block_of(result)) for result in results]

    for rows in (1, 100):
        blocks = dropped_blocks()
        assert sum(block() is not None for block in blocks) == 2
        negate(ROWS[:rows])
        assert all(block() is None for block in blocks)


def test_threads_keep_their_own_outputs(negate):
    def work(number):
        earlier = negate(number * ROWS)
        for _ in range(50):
            later = negate(number * ROWS)
            np.testing.assert_array_equal(earlier, -number * ROWS)
            earlier = later

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1, 5)))


def reuse_in_a_child():
    negate = compiled(lambda net, x: net.Neg(x))
    result = negate(ROWS)
    if (child := os.fork()) == 0:
        del result
        os._exit(not np.array_equal(negate(-ROWS), ROWS))
    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_array_equal(result, -ROWS)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_child_leaves_its_parents_outputs_alone():
    run_apart(reuse_in_a_child)
