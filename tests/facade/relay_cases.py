"""Runs Relay expressions on NumPy arrays."""

import numpy as np
from models import assert_close

from tilewright import tvm
from tilewright.tvm import relay


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("float32")


def evaluate(make, *arrays):
    """Through the text, so that every operator is also printed and parsed."""
    inputs = [relay.var(f"x{n}", shape=a.shape, dtype=a.dtype) for n, a in enumerate(arrays)]
    text = tvm.IRModule.from_expr(relay.Function(inputs, make(*inputs))).astext()
    return run(relay.parse(text), *arrays)


def run(module, *arrays):
    with tvm.transform.PassContext(opt_level=3):
        results = relay.create_executor("graph", module).evaluate()(*arrays)
    return [result.numpy() for result in results] if isinstance(results, list) else results.numpy()


def check(make, arrays, expected, tolerance=1e-5):
    actual = evaluate(make, *arrays)
    if not isinstance(expected, list):
        actual, expected = [actual], [expected]
    for one, wanted in zip(actual, expected, strict=True):
        assert_close(one, np.asarray(wanted), tolerance)


def convolve(x, weight, strides=1, padding=0, dilation=1, groups=1):
    """Channels first. `padding` has the amounts before each axis, then those after."""
    rank = x.ndim - 2
    strides, dilation = (np.broadcast_to(value, rank) for value in (strides, dilation))
    pads = np.broadcast_to(padding, 2 * rank).reshape(2, rank).T
    x = np.pad(x.astype("float64"), [(0, 0), (0, 0), *pads])
    reach = (np.array(weight.shape[2:]) - 1) * dilation + 1
    windows = np.lib.stride_tricks.sliding_window_view(x, reach, range(2, x.ndim))
    windows = windows[(..., *(slice(None, None, step) for step in (*strides, *dilation)))]
    taps = range(2 + rank, 2 + 2 * rank)
    parts = [
        np.tensordot(part, filters, ([1, *taps], range(1, weight.ndim)))
        for part, filters in zip(
            np.split(windows, groups, 1), np.split(weight, groups), strict=True
        )
    ]
    return np.moveaxis(np.concatenate(parts, -1), -1, 1).astype("float32")
