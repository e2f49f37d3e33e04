from dataclasses import replace

import numpy as np
import pytest
import tiny_decoder
from models import Net, assert_same, parsed, reference, relative_error

import tilewright as tw
from tilewright.frontends.onnx.importer import needed_nodes
from tilewright.frontends.onnx.model import read_model
from tilewright.language.codes import coded
from tilewright.language.quantise import quantised

# Rounding to evenly spaced levels over a block's range of about 4 deviations loses this much.
MOST_ERRORS = {4: 0.09, 8: 0.006}


def rounded(matrix, bits):
    codes, scales = coded(matrix, bits)
    codes = np.stack([codes & 15, codes >> 4], -1) if bits == 4 else codes
    levels = codes.reshape(*scales.shape, 32).astype(np.float32) - 2 ** (bits - 1)
    return (levels * scales[..., None]).reshape(len(matrix), -1)[:, : matrix.shape[1]]


def operators(model):
    return [node.operator.rpartition(".")[2] for node in needed_nodes(model.graph)]


def exact(model):
    """Its products keep their inputs in float32, so that only the weights' rounding shows."""
    nodes = (
        replace(n, attributes={k: v for k, v in n.attributes.items() if k != "accuracy_level"})
        for n in model.graph.nodes
    )
    return replace(model, graph=replace(model.graph, nodes=tuple(nodes)))


@pytest.mark.parametrize("bits", [4, 8])
def test_codes_are_close_and_scales_fit_16_bits(bits):
    matrix = Net().normal(1001, 75, scale=0.02)
    matrix[0], matrix[1] = 0, 1e-30
    assert relative_error(rounded(matrix, bits), matrix) < MOST_ERRORS[bits]
    assert not rounded(matrix, bits)[:2].any()
    scales = coded(matrix, bits).scales
    np.testing.assert_array_equal(scales, scales.astype(np.float16))


@pytest.mark.parametrize("sign", [1, -1])
def test_all_sixteen_levels_serve_either_sign(sign):
    matrix = np.float32([[*range(-8, 8)] * 2]) * sign / 4
    np.testing.assert_array_equal(rounded(matrix, 4), matrix)


@pytest.mark.parametrize("bits", [4, 8])
def test_every_spelling_of_a_layer(bits):
    def network(weight):
        net = Net()
        tokens = net.input(np.array([[3, 0, 36]]), name="input_ids")
        table, square = weight(net.normal(37, 43)), weight(net.normal(43, 43))
        x = net.Gather(table, net.Reshape(tokens, [-1]))
        x = net.Add(x, net.Gather(net.normal(5, 43), [0, 1, 2]))
        x = net.Gemm(net.MatMul(x, square.T), square.T, net.normal(43))
        x = net.Gemm(net.Gemm(x, square, transB=1), net.normal(43, 43), alpha=0.5)
        return net.model(net.MatMul(x, net.Transpose(net.Identity(table)))), net.feed

    model, feed = network(lambda matrix: matrix)
    result = quantised(read_model(model), f"int{bits}")
    assert [operators(result).count(name) for name in ("MatMulNBits", "Gather")] == [4, 1]
    expected = reference(*network(lambda matrix: rounded(matrix, 8 if len(matrix) == 37 else bits)))
    assert_same(tw.compile(exact(result)).run(feed), expected)


def test_a_tied_table_shares_its_codes_with_the_last_layer():
    result = quantised(read_model(tiny_decoder.decoder()), "int4")
    (lookup,) = (n for n in result.graph.nodes if n.operator.endswith("GatherBlockQuantized"))
    assert lookup.inputs[2] == result.graph.nodes[-1].inputs[2]


def test_the_branches_of_a_merged_decoder_share_their_codes():
    model = parsed("""g (bool c, float[1,2] x) => (float[1,2] y) <float[2,2] w = {8, 4, -1, -8}> {
        y = If(c) <then_branch = t () => (float[1,2] a) { a = MatMul(x, w) },
                   else_branch = e () => (float[1,2] b) { n = Neg(x) b = MatMul(n, w) }> }""")
    result = quantised(read_model(model), "int4")
    assert len(result.graph.constants) == 3 and "w" not in result.graph.nodes[0].reads
    feed = {"c": np.array(False), "x": np.float32([[127, 64]])}
    assert_same(tw.compile(result).run(feed), reference(model, feed))


def test_a_model_that_is_quantised_already():
    model = quantised(read_model(tiny_decoder.decoder()), "int4")
    assert quantised(model, "int4") is model
    with pytest.raises(tw.Error, match="quantised to 4 bits already"):
        quantised(model, "int8")
