"""Each pattern fires where it is meant, and nowhere else. Every case is also run."""

import math

import numpy as np
import pytest
from models import Net, assert_close, assert_serves, steps

import tilewright as tw


def operators(net, *outputs):
    return {name for step in steps(net.check(*outputs)) for name in step.operators}


def spelled_norm(net, x, centre=True, axes=(-1,), variance_axes=None, keepdims=1, form="divide"):
    def centred():
        return net.Sub(x, net.ReduceMean(x, axes=axes, keepdims=keepdims)) if centre else x

    square = net.Pow(centred(), 2.0) if form == "divide" else net.Mul(centred(), centred())
    power = net.Add(net.ReduceMean(square, axes=variance_axes or axes, keepdims=keepdims), 1e-5)
    if form == "divide":
        return net.Div(centred(), net.Sqrt(power))
    inverse = net.Pow(power, -0.5) if form == "power" else net.Reciprocal(net.Sqrt(power))
    return net.Mul(inverse, centred())


@pytest.mark.parametrize("form", ["divide", "reciprocal", "power"])
@pytest.mark.parametrize("centre", [True, False])
@pytest.mark.parametrize("shape", [(2, 5, 37), ("batch", "length", "width")])
def test_norms(form, centre, shape):
    net = Net(17)
    y = spelled_norm(net, net.input(net.normal(2, 5, 37) + 1, shape), centre, form=form)
    assert operators(net, y) == {"layer_norm" if centre else "rms_norm"}


@pytest.mark.parametrize(
    "change", [{"axes": (1,)}, {"axes": (1, 2)}, {"keepdims": 0}, {"variance_axes": (1,)}]
)
def test_other_axes_are_not_a_norm(change):
    net = Net(17)
    y = spelled_norm(net, net.input(net.normal(5, 5, 5)), **change)
    assert not operators(net, y) & {"layer_norm", "rms_norm"}


def test_a_sum_over_another_count_is_not_a_mean():
    net = Net(17)
    x = net.input(net.normal(3, 8))
    power = net.Div(net.ReduceSum(net.Mul(x, x), [1]), 7.0)
    assert "rms_norm" not in operators(net, net.Div(x, net.Sqrt(net.Add(power, 1e-5))))


def test_another_tensors_mean_is_not_a_layer_norm():
    net = Net(17)
    x, other = net.input(net.normal(3, 8)), net.input(net.normal(3, 8))
    shifted = net.Sub(x, net.ReduceMean(other, axes=[1]))
    assert "layer_norm" not in operators(net, spelled_norm(net, shifted, centre=False))


def test_a_norms_inner_values_can_still_be_read():
    net = Net(17)
    x = net.input(net.normal(3, 8))
    assert "layer_norm" in operators(net, spelled_norm(net, x), net.ReduceMean(x, axes=[-1]))


@pytest.mark.parametrize(("offset", "spread"), [(1e4, 1e-2), (0, 1e15), (3, 0)])
def test_layer_norm_of_large_or_nearly_equal_values(offset, spread):
    net = Net(17)
    x = net.normal(3, 771, scale=spread) + np.float32(offset)
    y = spelled_norm(net, net.input(x))
    centred = x - x.mean(-1, np.float64, keepdims=True)
    expected = centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-5)
    assert_close(tw.compile(net.model(y)).run(net.feed)[y], expected.astype(np.float32))


def test_softmax_of_large_values():
    net = Net()
    net.check(
        net.Softmax(net.input(net.normal(4, 67, scale=1e4))), net.Softmax(net.input(net.normal(5)))
    )


def erf_gelu(net, x, inner=None, root=2**0.5, half=0.5):
    return net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(inner or x, root)), 1.0)), half)


def tanh_gelu(net, x, cubic=0.044715):
    argument = net.Mul(math.sqrt(2 / math.pi), net.Add(x, net.Mul(cubic, net.Pow(x, 3.0))))
    return net.Mul(net.Mul(0.5, x), net.Add(1.0, net.Tanh(argument)))


def factored_gelu(net, x):
    argument = net.Mul(net.Mul(x, 0.7978845608), net.Add(net.Mul(net.Mul(x, 0.044715), x), 1.0))
    return net.Mul(x, net.Add(net.Mul(net.Tanh(argument), 0.5), 0.5))


@pytest.mark.parametrize(
    ("spelling", "name"),
    [(erf_gelu, "gelu"), (tanh_gelu, "gelu_tanh"), (factored_gelu, "gelu_tanh")],
)
def test_gelu(spelling, name):
    net = Net()
    x = net.Add(net.input(net.normal(3, 37, scale=3)), net.normal(37))
    assert operators(net, spelling(net, x)) == {"add", name}


@pytest.mark.parametrize(
    "spelling",
    [
        lambda net, x: erf_gelu(net, x, root=1.414),
        lambda net, x: erf_gelu(net, x, half=0.51),
        lambda net, x: erf_gelu(net, x, inner=net.Neg(x)),
        lambda net, x: erf_gelu(net, x, half=np.full((1, 1, 1), 0.5, np.float32)),
        lambda net, x: tanh_gelu(net, x, cubic=0.045),
    ],
)
def test_nearly_gelu(spelling):
    net = Net()
    assert not operators(net, spelling(net, net.input(net.normal(3, 37)))) & {"gelu", "gelu_tanh"}


@pytest.mark.parametrize("shows_weights", [False, True])
def test_attention_whose_features_come_before_its_positions(shows_weights):
    net = Net()
    x = net.input(net.normal(1, 2, 19, 11), [1, 2, 19, "positions"])
    queries, keys, values = net.Split(x, np.array([5, 5, 9]), axis=2, outputs=3)
    weights = net.Softmax(net.MatMul(net.Transpose(queries, perm=[0, 1, 3, 2]), keys))
    flipped = net.Transpose(weights, perm=[0, 1, 3, 2])
    found = operators(net, net.MatMul(values, flipped), *[flipped] * shows_weights)
    assert ("attention" in found) != shows_weights


@pytest.mark.parametrize("is_mish", [True, False])
def test_mish(is_mish):
    net = Net(17)
    x = net.input(net.normal(5, 37, scale=9))
    y = net.Mul(net.Tanh(net.Softplus(x if is_mish else net.Neg(x))), x)
    assert ("mish" in operators(net, y)) == is_mish


@pytest.mark.parametrize("sizes", [(2, 7), ("batch", "length")])
def test_attention_whose_heads_are_split_off_for_a_mask(sizes, tmp_path):
    net, (batch, length) = Net(17), sizes
    q, k, v = (net.input(net.normal(2, 3, 7, 5), (batch, 3, length, 5)) for _ in range(3))
    mask = net.input(net.normal(2, 1, 1, 7), (batch, 1, 1, length))
    count = net.Shape(mask, start=3)
    q, k, v = (net.Reshape(x, net.Concat([-1], count, [5], axis=0)) for x in (q, k, v))
    scores = net.MatMul(q, net.Transpose(k, perm=[0, 2, 1]))
    heads = net.Reshape(scores, net.Concat(net.Shape(mask, end=1), [3], count, count, axis=0))
    logits = net.Add(net.Add(net.Mul(heads, 0.5), mask), net.normal(3, 1, 1))
    y = net.MatMul(net.Softmax(net.Reshape(logits, net.Shape(scores))), v)
    module, _ = assert_serves(net.model(y), [net.feed], tmp_path)
    assert "attention" in steps(module)[-1].operators


@pytest.mark.parametrize(("batch", "heads"), [(1, 1), (1, 3), (2, 3)])
def test_attention_as_einsums(batch, heads):
    net = Net(17)
    q, k, v = (net.input(net.normal(batch, length, heads, 5)) for length in (6, 7, 7))
    weights = net.Softmax(net.Mul(net.Einsum(q, k, equation="bqhd,bkhd->bhqk"), 0.5))
    assert "attention" in operators(net, net.Einsum(weights, v, equation="bhqk,bkhd->bqhd"))


def test_scores_whose_rows_are_regrouped_are_not_attention():
    net = Net(17)
    scores = net.MatMul(net.input(net.normal(2, 4, 5)), net.input(net.normal(2, 5, 6)))
    y = net.MatMul(net.Softmax(net.Reshape(scores, [2, 6, 4])), net.input(net.normal(2, 4, 5)))
    assert "attention" not in operators(net, y)
