"""ONNX Runtime's attention for encoders and for decoders with a plain cache."""

import numpy as np
import onnx
import pytest
from models import Net, assert_same, reference, steps

import tilewright as tw

DOMAIN = "com.microsoft"
HEADS, SIZE = 3, 8
WIDTH = HEADS * SIZE


def integers(*values):
    return np.array(values, np.int32)


def is_fused(module):
    return any("attention" in step.operators for step in steps(module))


def reloaded(model, folder):
    tw.compile(model).save(folder / "model.tw")
    return tw.load(folder / "model.tw")


def encoder(net, *operands, widths=3 * WIDTH, **attributes):
    x = net.input(net.normal(2, 5, 10), ("batch", "length", 10))
    weights, bias = net.normal(10, widths, scale=0.3), net.normal(widths)
    return net.Attention(x, weights, bias, *operands, num_heads=HEADS, domain=DOMAIN, **attributes)


def test_an_encoder_is_one_product_and_one_attention(tmp_path):
    net = Net()
    mask = net.input(np.ones((2, 5), np.int32), ("batch", "length"), "mask")
    model = net.model(encoder(net, mask))
    operators = [set(step.operators) for step in steps(tw.compile(model))]
    assert len(operators) == 3  # the third turns the mask into one number for each key
    assert any({"matmul", "add"} <= names for names in operators)
    assert "attention" in operators[-1]
    module = reloaded(model, tmp_path)
    for batch, length in [(1, 1), (3, 37)]:
        mask = net.random.integers(0, 2, (batch, length), np.int32)
        mask[:, 0] = 1
        feed = {"mask": mask, "x1": net.normal(batch, length, 10)}
        assert_same(module.run(feed), reference(model, feed))


def test_masks_of_positions_are_told_apart_by_their_length():
    net = Net()
    y = encoder(net, net.input(integers(5, 2), ("positions",), "mask"), mask_filter_value=-2.0)
    module = net.check(y)
    assert is_fused(module)
    for mask in (integers(9, 0), integers(5, 3, 2, 1), integers(4, 2, 0, 5, 10, 0, 5, 10)):
        feed = {**net.feed, "mask": mask}
        assert_same(module.run(feed), reference(net.model(y), feed))
    with pytest.raises(tw.Error, match="one or two positions"):
        module.run({**net.feed, "mask": integers(1, 2, 3)})


def test_a_mask_for_each_query_and_narrower_values():
    net = Net()
    mask = net.input(net.random.integers(-1, 3, (2, 5, 5), np.int32))
    options = {"qkv_hidden_sizes": [WIDTH, WIDTH, 15], "mask_filter_value": -3.0, "scale": 0.7}
    assert is_fused(net.check(encoder(net, mask, widths=2 * WIDTH + 15, **options)))


def test_a_mask_of_one_column_is_ignored():
    net = Net()
    net.check(encoder(net, net.input(integers([0]))))


def test_a_bias_that_a_run_may_share_among_sequences_or_heads():
    net = Net()
    bias = net.input(net.normal(2, HEADS, 5, 5), ("some", "others", "length", "length"), "bias")
    y = encoder(net, None, None, bias)
    module = net.check(y)
    assert len(steps(module)) == 2
    for shape in [(1, HEADS), (2, 1), (1, 1)]:
        feed = {**net.feed, "bias": net.normal(*shape, 5, 5)}
        assert_same(module.run(feed), reference(net.model(y), feed))
    with pytest.raises(tw.Error, match="bias's size"):
        module.run({**net.feed, "bias": net.normal(3, 1, 5, 5)})


def test_a_causal_decoder_with_keys_and_values_in_one_past(tmp_path):
    net = Net()
    mask = net.input(np.ones((2, 5), np.int32), ("batch", "total"), "mask")
    past = net.input(net.normal(2, 2, HEADS, 0, SIZE), (2, "batch", HEADS, "past", SIZE), "past")
    y, present = encoder(net, mask, past, unidirectional=1, outputs=2)
    model = net.model(y, present)
    module, cache = reloaded(model, tmp_path), net.feed["past"]
    for length in (4, 1, 3):
        mask = np.ones((2, cache.shape[3] + length), np.int32)
        mask[1, 1] = 0
        feed = {"mask": mask, "past": cache, "x2": net.normal(2, length, 10)}
        assert_same(results := module.run(feed), reference(model, feed))
        cache = results[present]


@pytest.mark.parametrize(("dtype", "columns"), [(np.int8, ()), (np.uint8, (3 * WIDTH,))])
def test_quantised_attention_multiplies_integers(dtype, columns):
    net = Net()
    x = net.input(net.normal(2, 5, 16), ("batch", "length", 16))
    codes, scale, zero = net.DynamicQuantizeLinear(x, outputs=3)
    least = -60 if dtype is np.int8 else 0  # pairs of products then fit ONNX Runtime's 16 bits
    weights, zeros = (
        net.random.integers(least, least + 120, shape).astype(dtype)
        for shape in ((16, 3 * WIDTH), columns)
    )
    scales = np.asarray(net.random.uniform(0.002, 0.004, columns), np.float32)
    lengths = net.input(integers(5, 3), ("batch",))
    operands = codes, weights, net.normal(3 * WIDTH), scale, scales, lengths, zero, zeros
    module = net.check(net.QAttention(*operands, num_heads=HEADS, domain=DOMAIN))
    assert is_fused(module)
    assert any({"matmul", "dequantise", "add"} <= set(step.operators) for step in steps(module))


def tokens(net, length, name, width=WIDTH):
    return net.input(net.normal(2, length, width), ("batch", name, width))


def in_heads(net, length, name, batch=2):
    return net.input(net.normal(batch, HEADS, length, SIZE), ("batch", HEADS, name, SIZE))


def multi_head(net, *operands, **attributes):
    return net.MultiHeadAttention(*operands, num_heads=HEADS, domain=DOMAIN, **attributes)


def check_with_scores(net, *outputs):
    """ONNX Runtime cannot infer the type of the scores."""
    model = net.model(*outputs)
    model.graph.output[-1].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    module = tw.compile(model)
    assert_same(module.run(net.feed), reference(model, net.feed))
    return module


@pytest.mark.parametrize("unidirectional", [0, 1])
def test_separate_heads_are_read_in_place(unidirectional):
    net = Net()
    operands = tokens(net, 3, "queries"), tokens(net, 7, "keys"), tokens(net, 7, "keys", 15)
    module = net.check(multi_head(net, *operands, unidirectional=unidirectional))
    assert is_fused(module)
    assert len(steps(module)) == 1 + unidirectional


def test_keys_in_heads_take_no_bias():
    net = Net()
    operands = tokens(net, 3, "queries"), in_heads(net, 7, "keys"), in_heads(net, 7, "keys")
    lengths = net.input(integers(7, 4), ("batch",))
    assert is_fused(net.check(multi_head(net, *operands, net.normal(3 * WIDTH), lengths)))


def test_a_past_with_every_option_and_the_scores():
    net = Net()
    new = [tokens(net, 3, "length") for _ in range(3)]
    mask = net.input(integers([1, 0, 1, 1, 1, 1, 1], [1] * 7), ("batch", "total"))
    bias = net.input(net.normal(1, HEADS, 3, 7), (1, HEADS, "length", "total"))
    past = in_heads(net, 4, "past"), in_heads(net, 4, "past")
    operands = *new, net.normal(3 * WIDTH), mask, bias, *past
    check_with_scores(net, *multi_head(net, *operands, unidirectional=1, outputs=4))


@pytest.mark.parametrize("packed", [2, 3])
def test_packed_inputs(packed):
    """ONNX Runtime takes these only on a GPU."""
    net, plain = Net(), Net()
    parts = net.normal(2, 5, HEADS, 3, SIZE)
    separate = [parts[:, :, :, n].reshape(2, 5, WIDTH) for n in range(3)]
    y = multi_head(plain, *map(plain.input, separate))
    multi_head(net, *map(net.input, [*separate[: 3 - packed], parts[:, :, :, -packed:]]))
    assert_same(tw.compile(net.model(y)).run(net.feed), reference(plain.model(y), plain.feed))


@pytest.mark.parametrize("operator", ["MultiHeadAttention", "DecoderMaskedMultiHeadAttention"])
def test_a_beam_search_over_a_buffer(operator):
    net = Net()
    new = [net.input(net.normal(4, 1, WIDTH), ("batch", 1, WIDTH)) for _ in range(3)]
    past = in_heads(net, 6, "room", 4), in_heads(net, 6, "room", 4)
    length = net.input(integers(3), name="length")
    beams = net.input(net.random.integers(0, 2, (2, 2, 6), np.int32), ("n", 2, "room"), "beams")
    if operator == "MultiHeadAttention":
        outputs = multi_head(net, *new, None, None, None, *past, length, beams, outputs=3)
    else:
        operands = *new, None, None, *past, length, integers(2), beams, net.normal(3 * WIDTH)
        outputs = net.DecoderMaskedMultiHeadAttention(
            *operands, num_heads=HEADS, past_present_share_buffer=1, outputs=3, domain=DOMAIN
        )
    module = net.check(*outputs)
    assert is_fused(module)
    for wrong in ({"length": integers(6)}, {"length": integers(-1)}):
        with pytest.raises(tw.Error, match="to be at least 0"):
            module.run(net.feed | wrong)
    with pytest.raises(tw.Error, match="out of range"):
        module.run(net.feed | {"beams": net.feed["beams"] + 1})


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"do_rotary": 1}, "Optimise the model for a CPU"),
        ({"past_present_share_buffer": 1}, "Optimise the model for a CPU"),
        ({"qkv_hidden_sizes": [WIDTH, WIDTH]}, "a positive width for each"),
        ({"qkv_hidden_sizes": [WIDTH, WIDTH, 3]}, "to be equal"),
        ({"widths": 30}, "3 heads do not divide"),
    ],
)
def test_refusals(attributes, message):
    net = Net()
    with pytest.raises(tw.Error, match=message):
        tw.compile(net.model(encoder(net, **attributes)))
