"""The layers that hybrid language models have in place of attention, against ONNX Runtime's."""

import pytest
from contributed import MICROSOFT, check_saved
from models import Net

import tilewright as tw


@pytest.mark.parametrize("channels_last", [0, 1])
def test_causal_convolution(tmp_path, channels_last):
    net = Net()

    def shape(batch, length):
        return (batch, length, 3, 7) if channels_last else (batch, 21, length)

    x = net.input(net.normal(*shape(2, 9)), shape("batch", "length"))
    past = net.input(net.normal(*shape(2, 6)), shape("batch", 6))
    weight, options = net.normal(21, 1, 4), {"channels_last": channels_last, "outputs": 2}
    outputs = [
        *net.CausalConvWithState(x, weight, **options, **MICROSOFT),
        *net.CausalConvWithState(
            x, weight, net.normal(21), past, activation="silu", dilation=2, **options, **MICROSOFT
        ),
    ]
    step = {x: net.normal(*shape(1, 1)), past: net.normal(*shape(1, 6))}
    check_saved(net, outputs, tmp_path, step)


@pytest.mark.parametrize(
    ("rule", "query_heads", "key_heads", "decay_width", "rate_width"),
    [
        ("linear", 8, 4, 0, 0),
        ("gated", 4, 4, 20, 0),
        ("delta", 4, 4, 0, 1),
        ("gated_delta", 2, 2, 4, 4),
    ],
)
def test_linear_attention(tmp_path, rule, query_heads, key_heads, decay_width, rate_width):
    net = Net()
    widths = query_heads * 5, key_heads * 5, 4 * 7, decay_width, rate_width

    def arrays(batch, length):
        return [net.normal(batch, length, width, scale=0.4) for width in widths]

    names = [
        net.input(x, ("batch", "length", x.shape[2])) if x.size else None for x in arrays(2, 6)
    ]
    past = None if rule == "linear" else net.input(net.normal(2, 4, 5, 7), ("batch", 4, 5, 7))
    heads = {"q_num_heads": query_heads, "kv_num_heads": 4}
    operands = *names[:3], past, *names[3:]
    outputs = net.LinearAttention(*operands, update_rule=rule, outputs=2, **heads, **MICROSOFT)
    step = dict(zip([*names, past], [*arrays(1, 1), net.normal(1, 4, 5, 7)], strict=True))
    check_saved(net, outputs, tmp_path, {name: x for name, x in step.items() if name})


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"update_rule": "delta"}, "lacks"),
        ({"q_num_heads": 5}, "5 does not divide 12"),
        ({"q_num_heads": 3}, "do not fit"),
        ({"state_window": 2}, "Build the model for a CPU"),
    ],
)
def test_linear_attention_that_does_not_fit_is_refused(attributes, cause):
    net, usual = Net(), {"update_rule": "linear", "q_num_heads": 2, "kv_num_heads": 2}
    x = net.input(net.normal(1, 3, 12))
    y, _ = net.LinearAttention(x, x, x, outputs=2, **usual | attributes, **MICROSOFT)
    with pytest.raises(tw.Error, match=cause):
        tw.compile(net.model(y))
