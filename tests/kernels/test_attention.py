import numpy as np
import pytest
from models import Net, assert_close, assert_same, reference, runnable_targets, steps

import tilewright as tw


def heads(net, length, features, count=3, names=None):
    """[batch, position, head, feature] as an input, seen as [batch, head, position, feature]."""
    shape = names and ("batch", names, count, features)
    return net.Transpose(
        net.input(net.normal(2, length, count, features), shape), perm=[0, 2, 1, 3]
    )


def attend(net, q, k, v, adjust=lambda scores: scores, guard=False, axis=-1):
    scores = net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2]))
    weights = net.Softmax(adjust(scores), axis=axis)
    if guard:
        weights = net.Where(net.IsNaN(weights), 0.0, weights)
    return net.Transpose(net.MatMul(weights, v), perm=[0, 2, 1, 3]), weights, scores


def is_fused(module):
    return any("attention" in step.operators for step in steps(module))


@pytest.mark.parametrize("target", runnable_targets())
@pytest.mark.parametrize(
    ("queries", "keys", "depth", "features"),
    [(1, 1, 1, 1), (1, 37, 64, 64), (67, 13, 9, 21), (48, 50, 32, 80)],
)
def test_sizes(queries, keys, depth, features, target):
    net = Net()
    q, k, v = heads(net, queries, depth), heads(net, keys, depth), heads(net, keys, features)
    y, *_ = attend(net, net.Mul(q, 0.5), net.Div(k, 2.0), v)
    assert len(steps(net.check(y, target=target))) == 1


ADJUSTMENTS = {
    "padding": lambda net, s: net.Add(net.Div(s, 3.0), net.input(net.normal(2, 1, 1, 19))),
    "bias first": lambda net, s: net.Add(net.input(net.normal(3, 35, 19)), s),
    "vector": lambda net, s: net.Mul(s, net.normal(19)),
    "causal": lambda net, s: net.Where(np.tri(35, 19, dtype=bool), s, -1e9),
    "filled": lambda net, s: net.Where(net.input(net.normal(2, 1, 35, 19) > 1), -np.inf, s),
    "capped": lambda net, s: net.Mul(net.Tanh(net.Div(s, 50.0)), 50.0),
    "large": lambda net, s: net.Mul(s, 4.0),
    "zeros": lambda net, s: net.Add(s, np.zeros((35, 19), np.float32)),
}


@pytest.mark.parametrize("name", ADJUSTMENTS)
def test_masks_and_scales(name):
    net = Net()
    q, k, v = heads(net, 35, 8), heads(net, 19, 8), heads(net, 19, 8)
    assert is_fused(net.check(attend(net, q, k, v, lambda s: ADJUSTMENTS[name](net, s))[0]))


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize("fill", [-np.inf, np.finfo(np.float32).min])
def test_a_query_with_every_key_masked(guard, fill):
    net = Net()
    mask = np.zeros((5, 7), np.float32)
    mask[2] = fill
    q, k, v = heads(net, 5, 8), heads(net, 7, 8), heads(net, 7, 8)
    y, *_ = attend(net, q, k, v, lambda s: net.Add(s, net.input(mask)), guard)
    module = net.check(y)
    assert is_fused(module)
    assert np.isnan(module.run(net.feed)[y]).any() == (fill == -np.inf and not guard)


@pytest.mark.parametrize(("first", "fuses"), [(0, True), (1, False)])
def test_a_sink_that_takes_weight_and_has_no_value(first, fuses):
    net = Net()
    q, k, v = heads(net, 35, 8), heads(net, 19, 8), heads(net, 19, 8)
    scores = net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2]))
    weights = net.Softmax(net.Concat(scores, net.input(net.normal(2, 3, 35, 1, scale=60)), axis=3))
    y = net.MatMul(net.Slice(weights, *np.int64([[first], [first + 19], [3]])), v)
    assert is_fused(net.check(y)) == fuses


@pytest.mark.parametrize(("depth", "has_constant_keys"), [(16, False), (5, True)])
def test_enough_queries_to_copy_the_keys(depth, has_constant_keys):
    net = Net()
    k = net.normal(2, 3, 71, depth) if has_constant_keys else heads(net, 71, depth)
    q, v, causal = heads(net, 331, depth), heads(net, 71, 21), np.tri(331, 71, dtype=bool)
    assert is_fused(net.check(attend(net, q, k, v, lambda s: net.Where(causal, s, -np.inf))[0]))


@pytest.mark.parametrize("target", runnable_targets())
def test_weights_of_every_size(target):
    """A query has two scores, 0 and x. The values pick out their weights."""
    net, x = Net(), np.float32([*np.linspace(-110, 110, 2001), -3e38, 3e38, np.inf, np.nan])
    scores = net.MatMul(net.input(x[:, None]), net.Transpose(net.input(np.float32([[0], [1]]))))
    y = net.MatMul(net.Softmax(scores), net.input(np.eye(2, dtype=np.float32)))
    module = tw.compile(net.model(y), target=target)
    assert is_fused(module)
    weights, finite = module.run(net.feed)[y], np.float64(x[:-2, None]) * [-1, 1]
    expected = np.exp(-np.logaddexp(0, -finite))
    assert np.abs(weights[:-2] - expected).max() < 2e-7
    np.testing.assert_allclose(weights[:-2], expected, rtol=1e-5, atol=2e-38)
    assert not weights[(weights > 0) & (weights < np.finfo(np.float32).tiny)].size
    assert np.isnan(weights[-2:]).all()


@pytest.mark.parametrize("key", [0, 9, 18])
def test_one_nan_among_the_scores_spoils_only_its_query(key):
    net, bias = Net(), np.zeros((35, 19), np.float32)
    bias[20, key] = np.nan
    q, k, v = heads(net, 35, 8), heads(net, 19, 8), heads(net, 19, 8)
    y, *_ = attend(net, q, k, v, lambda s: net.Add(s, net.input(bias)))
    is_nan = np.isnan(tw.compile(net.model(y)).run(net.feed)[y])
    assert is_nan[:, 20].all() and is_nan.sum() == is_nan[:, 20].size


def test_keys_shared_by_all_heads():
    net = Net()
    q, k, v = heads(net, 9, 8), heads(net, 7, 8, count=1), heads(net, 7, 8, count=1)
    assert is_fused(net.check(attend(net, q, k, v)[0]))


def test_open_lengths():
    net = Net()
    q = heads(net, 3, 24, names="queries")
    k, v = heads(net, 4, 24, names="keys"), heads(net, 4, 24, names="keys")
    mask = net.input(net.normal(3, 4), ("queries", "keys"))
    y, *_ = attend(net, q, k, v, lambda s: net.Add(s, mask), guard=True)
    module = net.check(y)
    assert is_fused(module)
    for batch, queries, keys in [
        (1, 1, 1),
        (3, 33, 70),
        (2, 64, 8),
        (1, 0, 5),
        (0, 2, 2),
        (1, 2, 0),
    ]:
        arrays = [net.normal(batch, length, 3, 24) for length in (queries, keys, keys)]
        feed = dict(zip(net.feed, [*arrays, net.normal(queries, keys)], strict=True))
        empty = {y: np.zeros((batch, queries, 3, 24), np.float32)}
        expected = reference(net.model(y), feed) if batch * queries * keys else empty
        assert_same(module.run(feed), expected)


def test_memory_is_linear_in_the_length():
    net = Net()
    y, *_ = attend(net, *(heads(net, 1, 8, names="length") for _ in range(3)))
    compiled = tw.compile(net.model(y))._compiled

    def working_bytes(length):
        arrays = [np.zeros((1, length, 3, 8), np.float32)] * 3
        demands = compiled.for_arrays(arrays).demands(arrays)
        return demands.arena_bytes + demands.shared_scratch_bytes + demands.thread_scratch_bytes

    assert working_bytes(10_000) <= 10 * working_bytes(1000)


@pytest.mark.parametrize("reason", ["weights read", "scores read", "other axis", "other guard"])
def test_what_is_not_plain_attention_is_left_alone(reason):
    net = Net()
    q, k, v = (heads(net, 7, 7) for _ in range(3))
    y, weights, scores = attend(net, q, k, v, axis=-2 if reason == "other axis" else -1)
    if reason == "other guard":
        y = net.MatMul(net.Where(net.IsNaN(weights), 1.0, weights), v)
    extra = {"weights read": [weights], "scores read": [scores]}.get(reason, [])
    assert not is_fused(net.check(y, *extra))


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_other_types_with_an_open_depth(dtype):
    net = Net()
    q, k, v = (net.input(net.normal(9, 13).astype(dtype), ("length", "depth")) for _ in range(3))
    y = net.MatMul(net.Softmax(net.MatMul(q, net.Transpose(k))), v)
    module = tw.compile(net.model(y))
    queries, keys, values = (array.astype(np.float64) for array in net.feed.values())
    weights = np.exp(queries @ keys.T)
    expected = weights / weights.sum(1, keepdims=True) @ values
    assert is_fused(module)
    assert_close(
        module.run(net.feed)[y], expected.astype(dtype), 1e-3 if dtype == "float16" else 1e-12
    )
