"""RNN, GRU and LSTM against ONNX Runtime."""

import numpy as np
import pytest
from models import Net, assert_close, assert_same, reference, steps

import tilewright as tw

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
full = pytest.mark.full


def layer(kind, *, lengths=None, is_bare=False, is_fed=False, hidden=5, **attributes):
    """A layer over 4 steps of 3 sequences, both sizes open, and its outputs."""
    net, width = Net(), GATES[kind] * hidden
    ways = 2 if attributes.get("direction") == "bidirectional" else 1
    given = net.input if is_fed else net.constant
    operands = [net.input(net.normal(4, 3, 6), ["time", "batch", 6])]
    operands += [given(net.normal(ways, width, size, scale=0.4)) for size in (6, hidden)]
    states = 2 if kind == "LSTM" else 1
    if not is_bare:
        operands += [given(net.normal(ways, 2 * width))]
        operands += [lengths and net.input(np.int32(lengths), ["batch"], "lengths")]
        operands += [
            net.input(net.normal(ways, 3, hidden), [ways, "batch", hidden]) for _ in range(states)
        ]
        operands += [given(net.normal(ways, 3 * hidden))] * (states - 1)
    return net, getattr(net, kind)(*operands, outputs=1 + states, hidden_size=hidden, **attributes)


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize(
    "options",
    [
        {"direction": "bidirectional", "lengths": [2, 4, 0], "clip": 0.7},
        pytest.param({"direction": "reverse", "is_fed": True, "hidden": 37}, marks=full),
        pytest.param({"is_bare": True, "hidden": 1}, marks=full),
    ],
    ids=str,
)
def test_layers(kind, options):
    net, outputs = layer(kind, **options)
    net.check(*outputs)


@full
@pytest.mark.parametrize("level", [0, 1, 2])
@pytest.mark.parametrize(
    ("kind", "option"), [("GRU", "linear_before_reset"), ("LSTM", "input_forget")]
)
def test_variants(kind, option, level):
    net, outputs = layer(kind, **{option: 1})
    net.check(*outputs, opt_level=level)


@full
@pytest.mark.parametrize(
    ("names", "alphas", "betas"),
    [
        (["HardSigmoid", "LeakyRelu", "ScaledTanh"], [0.3, 0.1, 0.9], [0.4, 1.2]),
        (["Softsign", "Elu", "Affine"], [0.7, 0.5], [0.1]),
        (["Sigmoid", "Softplus", "ThresholdedRelu"], [0.2], [0.0]),
        (["HardSigmoid", "Relu", "Tanh"], [0.2], [0.5]),
    ],
)
def test_activations_take_alphas_and_betas_in_turn(names, alphas, betas):
    net, outputs = layer("LSTM", activations=names, activation_alpha=alphas, activation_beta=betas)
    net.check(*outputs)


def test_one_program_with_few_kernels_serves_every_batch_and_length():
    net, outputs = layer("LSTM", is_bare=True)
    module = net.check(*outputs)
    assert sum("matmul" in step.operators for step in steps(module)) == 2
    feed = {"x0": net.normal(9, 1, 6)}
    assert_same(module.run(feed), reference(net.model(*outputs), feed))
    every, last, _ = module.run({"x0": net.normal(0, 2, 6)}).values()
    assert every.shape == (0, 1, 2, 5)
    assert_close(last, np.zeros((1, 2, 5), np.float32))


@full
def test_batch_first_layout_is_the_transposed_layer():
    net, outputs = layer("GRU", direction="bidirectional", lengths=[1, 4, 3])
    every, last = reference(net.model(*outputs), net.feed).values()
    other, _ = layer("GRU", direction="bidirectional", lengths=[1, 4, 3])
    x, *weights, lengths, state = other.nodes.pop().input
    x, state = (other.Transpose(name, perm=[1, 0, 2]) for name in (x, state))
    results = other.GRU(
        x, *weights, lengths, state, outputs=2, hidden_size=5, direction="bidirectional", layout=1
    )
    actual = tw.compile(other.model(*results)).run(other.feed)
    assert_close(actual[results[0]], every.transpose(2, 0, 1, 3))
    assert_close(actual[results[1]], last.transpose(1, 0, 2))


@full
@pytest.mark.filterwarnings("ignore:Compiling the model")
@pytest.mark.parametrize("length", [-1, 5])
def test_a_length_out_of_range_is_an_error(length):
    net, outputs = layer("RNN", lengths=[1, length, 2])
    with pytest.raises(tw.Error, match="sequence lengths to be from 0 to"):
        tw.compile(net.model(*outputs)).run(net.feed)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"direction": "up"}, "direction='up'"),
        ({"activations": ["Tanh"]}, "needs 2 activations"),
        ({"activations": ["Tanh", "Swish"]}, "'Swish' is unknown"),
        ({"clip": -1.0}, "must be positive"),
        ({"input_forget": 1}, "input_forget"),
    ],
)
def test_bad_attributes(attributes, message):
    net, outputs = layer("GRU", **attributes)
    with pytest.raises(tw.Error, match=message):
        tw.compile(net.model(*outputs))
