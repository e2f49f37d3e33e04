"""ONNX's own Attention and RotaryEmbedding operators."""

import numpy as np
import pytest
from models import Net, assert_same
from onnx.reference import ReferenceEvaluator

import tilewright as tw


def check(net, *outputs):
    """ONNX's own evaluator is the reference, since ONNX Runtime lacks some of the options."""
    model = net.model(*outputs)
    expected = ReferenceEvaluator(model).run(None, net.feed)
    assert_same(tw.compile(model).run(net.feed), dict(zip(outputs, expected, strict=True)))


def heads(net, count, length, is_joined=False):
    return net.input(net.normal(*((2, length, count * 8) if is_joined else (2, count, length, 8))))


@pytest.mark.parametrize("is_joined", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"is_causal": 1}, {"softcap": 2.0, "scale": 0.7}, {"left_window_size": 1}]
)
def test_grouped_heads_after_a_cache(is_joined, options):
    net = Net(opset=25)
    fresh = [heads(net, count, 3, is_joined) for count in (4, 2, 2)]
    mask, past = net.input(net.normal(2, 1, 3, 8)), [heads(net, 2, 5) for _ in range(2)]
    counts = {"q_num_heads": 4, "kv_num_heads": 2} if is_joined else {}
    check(net, *net.Attention(*fresh, mask, *past, outputs=3, **counts, **options))


@pytest.mark.parametrize("mode", range(4))
def test_the_scores_at_each_stage(mode):
    net = Net(opset=24)
    inputs = [*(heads(net, 2, length) for length in (3, 5, 5)), net.input(net.normal(3, 5))]
    outputs = net.Attention(*inputs, outputs=4, softcap=1.5, qk_matmul_output_mode=mode)
    # ONNX's evaluator caps the scores of mode 0 too, unlike the specification and ONNX Runtime.
    net.check(*outputs)


def test_short_masks_key_lengths_and_queries_that_see_nothing():
    net = Net(opset=24)
    inputs = [heads(net, 2, length) for length in (3, 6, 6)]
    mask, lengths = net.input(net.normal(3, 5) > -0.5), net.input([2, 5])
    check(net, net.Attention(*inputs, mask, None, None, lengths, is_causal=1))


def test_heads_that_cannot_be_shared_are_refused():
    net = Net(opset=23)
    with pytest.raises(tw.Error, match="2 key and value heads cannot be shared among 3"):
        tw.compile(net.model(net.Attention(*(heads(net, count, 3) for count in (3, 2, 2)))))


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(("rotated", "is_joined"), [(8, False), (4, True)])
def test_rotary_embedding(interleaved, rotated, is_joined):
    net = Net(opset=23)
    x, options = heads(net, 3, 4, is_joined), {"num_heads": 3, "rotary_embedding_dim": rotated}
    tables = [net.normal(9, rotated // 2) for _ in range(2)]
    positions = net.random.integers(9, size=(2, 4))
    rows = [net.input(np.take(table, positions, axis=0)) for table in tables]
    check(
        net,
        net.RotaryEmbedding(x, *tables, net.input(positions), interleaved=interleaved, **options),
        net.RotaryEmbedding(x, *rows, interleaved=interleaved, **options),
    )
