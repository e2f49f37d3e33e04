"""Mixtures of experts, with weights in floats and in codes."""

import numpy as np
import pytest
from contributed import MICROSOFT, check_saved, packed, templates, weight_bytes
from models import Net, assert_close

import tilewright as tw

EXPERTS = 5
SWIGLU = {
    "activation_type": "swiglu",
    "swiglu_fusion": 1,
    "activation_alpha": 1.702,
    "activation_beta": 1.0,
    "swiglu_limit": 0.7,
}


def tokens(net, batch, length, width, dtype="float32"):
    """Rows, and their logits, among which many are equal."""
    logits = net.normal(batch * length, EXPERTS).round()
    return net.normal(batch, length, width).astype(dtype), logits.astype(dtype)


def open_inputs(net, width, dtype="float32"):
    shapes = ("batch", "length", width), ("tokens", EXPERTS)
    names = list(map(net.input, tokens(net, 2, 3, width, dtype), shapes))
    return names, dict(zip(names, tokens(net, 1, 1, width, dtype), strict=True))


@pytest.mark.parametrize(
    "attributes",
    [
        {"activation_type": "relu", "k": 1},
        {"activation_type": "gelu", "k": 2, "normalize_routing_weights": 1},
        {"activation_type": "silu", "k": 5},
        {"activation_type": "identity", "k": 2, "use_sparse_mixer": 1},
        SWIGLU | {"k": 3},
    ],
    ids=lambda attributes: attributes["activation_type"],
)
def test_experts_in_floats(tmp_path, attributes):
    net, width, inner = Net(), 19, 37
    outputs = 2 * inner if "swiglu_fusion" in attributes else inner
    inputs, other = open_inputs(net, width)
    first = net.normal(EXPERTS, outputs, width, scale=0.3), net.normal(EXPERTS, outputs)
    second = net.normal(EXPERTS, width, inner), net.normal(EXPERTS, width)
    y = net.MoE(*inputs, *first, *second, **attributes, **MICROSOFT)
    assert templates(check_saved(net, [y], tmp_path, other)).count("GroupedMatmul") == 2


def coded_layer(net, columns, depth, bits, block, has_zeros, dtype):
    table = (EXPERTS, columns, depth // block) if block else (EXPERTS, columns)
    codes = packed(net.random.integers(2**bits, size=(EXPERTS, columns, depth)), bits)
    zeros = packed(net.random.integers(2**bits, size=table), bits) if has_zeros else None
    scales = abs(net.normal(*table, scale=0.3 / 2**bits)).astype(dtype)
    return codes, scales, net.normal(EXPERTS, columns).astype(dtype), zeros


@pytest.mark.parametrize(
    ("bits", "block", "has_zeros", "dtype", "attributes", "tolerance"),
    [
        (4, 32, False, "float32", SWIGLU, 1e-5),
        (4, 32, True, "float32", SWIGLU, 1e-5),
        (4, 0, True, "float32", SWIGLU, 1e-5),
        (2, 32, True, "float32", SWIGLU, 1e-5),
        (8, 0, False, "float32", {"activation_type": "silu"}, 1e-5),
        (4, 0, False, "float16", {"activation_type": "relu"}, 2e-3),
        (8, 32, True, "float32", SWIGLU, 2e-2),  # for which ONNX Runtime rounds the rows to bytes
    ],
)
def test_experts_in_codes(tmp_path, bits, block, has_zeros, dtype, attributes, tolerance):
    net, width, inner = Net(), 160, 96
    outputs = 2 * inner if "swiglu_fusion" in attributes else inner
    inputs, other = open_inputs(net, width, dtype)
    *first, first_zeros = coded_layer(net, outputs, width, bits, block, has_zeros, dtype)
    *second, second_zeros = coded_layer(net, width, inner, bits, block, has_zeros, dtype)
    operands = *inputs, *first, *second, None, None, None, first_zeros, second_zeros
    attributes = attributes | ({"block_size": block} if block else {})
    y = net.QMoE(*operands, k=2, expert_weight_bits=bits, **attributes, **MICROSOFT)
    module = check_saved(net, [y], tmp_path, other, tolerance=tolerance)
    assert templates(module).count("CodedMatmul") == 2
    assert weight_bytes(module) < 2 * EXPERTS * width * (outputs + inner)


@pytest.mark.parametrize("normalises", [0, 1])
def test_shares_may_differ_from_what_chooses_the_experts(normalises):
    net = Net()
    inputs = map(net.input, tokens(net, 1, 4, 32))
    layers = [x for _ in range(2) for x in coded_layer(net, 32, 32, 4, 16, False, "float32")[:3]]
    shares = net.input(abs(net.normal(4, EXPERTS)) * np.float32([[1], [0], [2], [3]]))
    attributes = {"k": 2, "block_size": 16, "normalize_routing_weights": normalises}
    net.check(net.QMoE(*inputs, *layers, *[None] * 6, shares, **attributes, **MICROSOFT))


def test_each_layout_of_a_gate_gives_the_same():
    """On a CPU, ONNX Runtime has only the interleaved one."""
    net = Net()
    inputs = list(map(net.input, tokens(net, 1, 4, 6)))
    both, second = net.normal(EXPERTS, 14, 6), net.normal(EXPERTS, 6, 7)
    gate, linear = both[:, ::2], both[:, 1::2]

    def mixture(first, *third, **attributes):
        return net.MoE(*inputs, first, None, second, None, *third, k=2, **attributes, **MICROSOFT)

    interleaved = mixture(both, activation_type="swiglu", swiglu_fusion=1)
    expected = net.check(interleaved).run(net.feed)[interleaved]
    others = [
        mixture(np.concatenate([gate, linear], 1), activation_type="swiglu", swiglu_fusion=2),
        mixture(gate, linear, activation_type="swiglu"),
        mixture(gate, linear, activation_type="silu"),
    ]
    for actual in tw.compile(net.model(*others)).run(net.feed).values():
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"k": 6}, "k to be at most"),
        ({"activation_type": "swiglu"}, "swiglu_fusion"),
        ({"activation_type": "relu2"}, "'relu2' is not"),
        ({"expert_weight_bits": 3}, "2, 4 or 8 bits"),
        ({"quant_type": "fp8"}, "Build the model for a CPU"),
    ],
)
def test_mixtures_that_do_not_fit_are_refused(attributes, cause):
    net = Net()
    layers = [x for _ in range(2) for x in coded_layer(net, 32, 32, 4, 0, False, "float32")[:3]]
    y = net.QMoE(*map(net.input, tokens(net, 1, 4, 32)), *layers, **attributes, **MICROSOFT)
    with pytest.raises(tw.Error, match=cause):
        tw.compile(net.model(y))
