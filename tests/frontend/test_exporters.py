"""What exporters write for transformers compiles once, for every batch size and length."""

import numpy as np
import onnx
import pytest
from models import Net, assert_close, assert_same, reference
from onnx.reference import ReferenceEvaluator

import tilewright as tw


def saved_and_loaded(model, folder):
    """A loaded model cannot fall back on compiling for each shape."""
    tw.compile(model).save(folder / "model.tw")
    return tw.load(folder / "model.tw")


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("attention", "opset"),
    # torch cannot write its fused attention before opset 14.
    [("eager", 11), *((kind, opset) for kind in ("eager", "sdpa") for opset in (14, 17, 20, 23))],
)
@pytest.mark.parametrize(
    "architecture",
    ["bert", "distilbert", "vit", "gpt2", "llama", "gpt2 with a cache", "llama with a cache"],
)
def test_small_transformers(architecture, attention, opset, tmp_path):
    from tiny_transformers import export, sample

    export(architecture, attention, opset, path := tmp_path / "model.onnx")
    module = saved_and_loaded(path, tmp_path)
    for batch, length, past in [(2, 5, 3), (1, 1, 0), (3, 19, 0), (1, 1, 7)]:
        feed = sample(architecture, batch, length, past)
        if opset < 23:
            expected = reference(path, feed)
        else:  # ONNX Runtime refuses the rotary tables that torch shares across a batch
            evaluator = ReferenceEvaluator(str(path))
            expected = dict(zip(evaluator.output_names, evaluator.run(None, feed), strict=True))
        assert_same(module.run(feed), expected)
    # Only this kind of export has no Reshape that reads a size of 0 as "copy".
    if (attention, opset) == ("eager", 20):
        empty = module.run(sample(architecture, 0, 5, 3))
        assert [len(array) for array in empty.values()] == [0] * len(expected)


def size(net, x, axis):
    return net.Unsqueeze(net.Gather(net.Shape(x), axis), [0])


def inferred_heads(net, x, past):
    heads = net.Reshape(x, net.Concat(size(net, x, 0), size(net, x, 1), [-1, 3], axis=0))
    merged = net.Reshape(heads, net.Concat(size(net, x, 0), size(net, x, 1), [-1], axis=0))
    return net.MatMul(merged, net.normal(6, 4))


def flattened_rows(net, x, past):
    rows = net.Gemm(net.Reshape(x, [-1, 6]), net.normal(6, 6))
    return net.Add(x, net.Reshape(rows, net.Concat([-1], size(net, x, 1), [6], axis=0)))


def expansion_that_keeps_a_size(net, x, past):
    wanted = net.Concat(size(net, x, 0), [-1], size(net, past, 1), [-1], axis=0)
    ones = net.ConstantOfShape(net.Shape(wanted), value=onnx.numpy_helper.from_array(np.array([1])))
    shape = net.Where(net.Equal(wanted, net.Mul(ones, -1)), ones, wanted)
    return net.Expand(net.Unsqueeze(x, [2]), shape)


def causal_mask_after_a_cache(net, x, past):
    start = net.Gather(net.Shape(past), 1)
    stop = net.Add(start, net.Gather(net.Shape(x), 1))
    keys = net.Transpose(net.Concat(past, x, axis=1), perm=[0, 2, 1])
    is_seen = net.LessOrEqual(net.Range(0, stop, 1), net.Unsqueeze(net.Range(start, stop, 1), [1]))
    return net.Softmax(net.Where(is_seen, net.MatMul(x, keys), -1e9))


def positions_from_a_table(net, x, past):
    start = size(net, past, 1)
    return net.Add(x, net.Slice(net.normal(1, 40, 6), start, net.Add(start, size(net, x, 1)), [1]))


@pytest.mark.parametrize(
    "chain",
    [
        inferred_heads,
        flattened_rows,
        expansion_that_keeps_a_size,
        causal_mask_after_a_cache,
        positions_from_a_table,
    ],
)
def test_shape_chains(chain, tmp_path):
    net = Net()
    x, past = (net.input(net.normal(1, 1, 6), ["batch", name, 6]) for name in ("length", "past"))
    model = net.model(chain(net, x, past))
    module = saved_and_loaded(model, tmp_path)
    assert not any("//" in str(size) for size in module.outputs[0].shape)
    for batch, length, cached in [(2, 5, 3), (1, 1, 0), (3, 19, 0), (1, 1, 7)]:
        feed = {x: net.normal(batch, length, 6), past: net.normal(batch, cached, 6)}
        assert_same(module.run(feed), reference(model, feed))


def test_an_inferred_size_stays_known_in_an_empty_batch(tmp_path):
    net = Net()
    result = inferred_heads(net, net.input(net.normal(1, 1, 6), ["batch", "length", 6]), None)
    module = saved_and_loaded(net.model(result), tmp_path)
    for shape in [(0, 5), (2, 0)]:
        assert module.run({"x0": net.normal(*shape, 6)})[result].shape == (*shape, 4)


@pytest.mark.parametrize("token", [50, -51, 2**40])
def test_a_token_past_the_vocabulary_names_the_node(token):
    net = Net()
    tokens = net.input([[1, 49, -50]], ["batch", "length"])
    module = net.check(net.LayerNormalization(net.Gather(net.normal(50, 8), tokens), net.normal(8)))
    with pytest.raises(tw.Error, match=r"'Gather0'.*out of range"):
        module.run({tokens: [[1, token]]})


@pytest.mark.full
def test_over_two_gigabytes_of_external_data(tmp_path):
    net, rows, width = Net(), 2**19 + 8, 1024
    tokens, last = net.input([rows - 1, 0], ["length"]), net.normal(width)
    model = net.model(result := net.Neg(net.Gather("table", tokens)))
    table = model.graph.initializer.add(name="table", dims=[rows, width])
    table.data_type, table.data_location = table.FLOAT, table.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    try:
        with open(tmp_path / "table.bin", "wb") as file:
            file.seek((rows - 1) * last.nbytes)
            file.write(last.tobytes())
        actual = tw.compile(tmp_path / "model.onnx").run(net.feed)[result]
    finally:
        (tmp_path / "table.bin").unlink()
    assert_close(actual, np.stack([-last, np.zeros_like(last)]))
