import random

import numpy as np
import pytest
from models import Net, assert_close, runnable_targets

import tilewright as tw

SIZES = (1, 2, 3, 7, 16, 31, 33, 64, 97, 130)
BATCHES = [((), ()), ((3,), ()), ((2, 3), (2, 3)), ((2, 1), (3,)), ((), (2,))]


@pytest.mark.parametrize("seed", range(30))
def test_random_product(seed):
    choose, net = random.Random(seed), Net(seed=seed)
    rows, depth, columns = choose.choices(SIZES, k=3)
    left_batch, right_batch = BATCHES[seed % len(BATCHES)]
    left, right = net.normal(*left_batch, rows, depth), net.normal(*right_batch, depth, columns)
    y = net.MatMul(net.input(left), right if seed % 2 else net.input(right))
    net.check(net.Relu(net.Add(y, net.normal(columns))), target=choose.choice(runnable_targets()))


@pytest.mark.parametrize("dtype", ["int32", "int64", "float64"])
def test_other_types(dtype):
    net = Net()
    left, right = (net.random.integers(-99, 99, s).astype(dtype) for s in ((13, 37), (37, 19)))
    y = net.MatMul(net.input(left), right)
    assert_close(tw.compile(net.model(y)).run(net.feed)[y], left @ right, tolerance=0)


def test_every_size_open():
    net = Net()
    left = net.input(net.normal(1, 1), ("rows", "depth"))
    right = net.input(net.normal(1, 1), ("depth", "columns"))
    y = net.MatMul(left, right)
    module = tw.compile(net.model(y))
    for rows, depth, columns in [(0, 3, 2), (3, 0, 2), (3, 2, 0), *((n, 5, 9 * n) for n in SIZES)]:
        a, b = net.normal(rows, depth), net.normal(depth, columns)
        assert_close(module.run({left: a, right: b})[y], a @ b)


def test_padding_lanes_do_not_leak_into_the_result():
    net = Net()
    left = net.normal(5, 7)
    left[2, 3] = np.inf
    net.check(net.MatMul(net.input(left), np.abs(net.normal(7, 3))))
