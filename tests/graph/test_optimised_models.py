"""A model that ONNX Runtime has optimised and saved gets the same kernels as the plain one."""

import onnx
import onnxruntime
import pytest
from contributed import templates
from models import Net, assert_same, reference, steps
from quantised_models import (
    assert_loses_what_onnx_runtime_loses,
    float_network,
    quantised,
    saved_for_quantising,
)

import tilewright as tw

LEVELS = onnxruntime.GraphOptimizationLevel


def optimised(path, level=LEVELS.ORT_ENABLE_EXTENDED):
    """The new file, and its operators from ONNX Runtime's domain."""
    options, saved = onnxruntime.SessionOptions(), path.with_name("optimised.onnx")
    options.graph_optimization_level, options.optimized_model_filepath = level, str(saved)
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return saved, {node.op_type for node in onnx.load(saved).graph.node if node.domain}


def encoder_layer(folder):
    net = Net(17)
    x = net.input(net.normal(2, 5, 24), ("batch", "length", 24))

    def dense(rows, inputs, outputs):
        return net.Add(net.MatMul(rows, net.normal(inputs, outputs) / 5), net.normal(outputs))

    def normalised(rows, skip):
        return net.LayerNormalization(net.Add(rows, skip), net.normal(24), net.normal(24))

    y = dense(x, 24, 24)
    y = normalised(dense(net.Mul(y, net.Sigmoid(net.Mul(y, 1.702))), 24, 24), x)
    inner = dense(y, 24, 40)
    inner = net.Mul(net.Mul(inner, net.Add(net.Erf(net.Div(inner, 2**0.5)), 1.0)), 0.5)
    return saved_for_quantising(net, normalised(dense(inner, 40, 24), y), folder), net.feed


def test_an_encoder_has_nothing_but_products_and_norms(tmp_path):
    plain, feed = encoder_layer(tmp_path)
    path, operators = optimised(plain)
    assert operators >= {"BiasGelu", "QuickGelu", "SkipLayerNormalization"}
    module = tw.compile(path)
    assert_same(module.run(feed), reference(plain, feed))
    assert templates(module) == ["Matmul", "Matmul", "Rows"] * 2


def test_a_dynamically_quantised_encoder_keeps_its_kernels(tmp_path):
    original, feed = encoder_layer(tmp_path)
    plain = quantised(original, feed, "dynamic", reduce_range=True)
    path, operators = optimised(plain)
    assert "DynamicQuantizeMatMul" in operators
    module, expected = tw.compile(path), tw.compile(plain)
    assert_same(module.run(feed), expected.run(feed))
    assert sorted(s.template for s in steps(module)) == sorted(s.template for s in steps(expected))
    assert sum({"matmul", "dequantise", "add"} <= set(s.operators) for s in steps(module)) == 4


def test_a_convolutional_network_keeps_its_kernels(tmp_path):
    plain, feed = float_network(tmp_path)
    path, operators = optimised(plain)
    assert "FusedConv" in operators
    module = tw.compile(path)
    assert_same(module.run(feed), reference(plain, feed))
    assert sorted(templates(module)) == sorted(templates(tw.compile(plain)))


@pytest.mark.parametrize("level", [LEVELS.ORT_ENABLE_EXTENDED, LEVELS.ORT_ENABLE_ALL])
def test_a_statically_quantised_network_is_as_close_to_float32(tmp_path, level):
    original, feed = float_network(tmp_path)
    path, operators = optimised(quantised(original, feed, "QDQ", reduce_range=True), level)
    assert "QLinearAdd" in operators
    assert_loses_what_onnx_runtime_loses(tw.compile(path).run(feed), path, original, feed)
