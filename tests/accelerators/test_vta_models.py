"""Quantised models, whose products run on VTA's simulator."""

import numpy as np
import pytest
from models import Net, assert_same, reference
from quantised_models import float_network, quantised

import tilewright as tw
from tilewright import tvm, vta

RANDOM = np.random.default_rng(0)


def codes(dtype, *shape):
    return RANDOM.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)


def places(module, *operators):
    steps = module._compiled.program.steps
    return [step.place for step in steps if set(operators) & set(step.operators)]


@pytest.mark.parametrize(
    ("shape", "declared", "taps", "options"),
    [
        ((3, 19, 7, 9), ("n", 19, 7, 9), (3, 2), {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
        ((1, 32, 5, 5), None, (3, 3), {"pads": [2] * 4, "dilations": [2, 2]}),
        ((2, 8, 6, 5), (2, 8, "h", "w"), (2, 3), {"auto_pad": "SAME_UPPER"}),
        ((1, 17, 70), None, (5,), {"strides": [3]}),
    ],
)
@pytest.mark.parametrize("design", [{}, {"LOG_BATCH": 1}])
def test_a_convolution_has_its_exact_sums(shape, declared, taps, options, design):
    net = Net()
    x, weight = net.input(codes("uint8", *shape), declared), codes("uint8", 21, shape[1], *taps)
    y = net.ConvInteger(x, weight, np.uint8(200), np.uint8(128), **options)
    with vta.Environment(design):
        assert places(net.check(y, target="vta"), "convolution") == ["vta"]


def test_a_deep_product_of_open_rows_from_a_saved_model(tmp_path):
    net = Net()
    x, weight = net.input(codes("uint8", 1, 1, 1500), ("b", "s", 1500)), codes("uint8", 1500, 18)
    weight[:, 0], weight[:, 1] = 255, 0  # so that the sums need all four of their bytes
    model = net.model(y := net.MatMulInteger(x, weight, np.uint8(3), np.uint8(120)))
    tw.compile(model, target="vta").save(tmp_path / "model.tw")
    module = tw.load(tmp_path / "model.tw")
    for shape in ((2, 35, 1500), (1, 1, 1500)):
        vta.simulator.clear_stats()
        found = module.run(feed := {x: codes("uint8", *shape)})
        assert_same(found, reference(model, feed))
        assert abs(found[y]).max() > 2**24 and vta.simulator.stats()["gemm_counter"]


@pytest.mark.parametrize("form", ["QDQ", pytest.param("dynamic", marks=pytest.mark.full)])
def test_a_network_gives_what_the_cpu_gives(tmp_path, form):
    original, feed = float_network(tmp_path)
    path, feed = quantised(original, feed, form), {"image": feed["image"][:2]}
    module = tw.compile(path, target="vta")
    assert_same(module.run(feed), tw.compile(path).run(feed), tolerance=0)
    if form == "QDQ":  # all but the first, on three channels, and the depthwise one
        assert sorted(places(module, "convolution", "matmul")) == ["cpu"] * 2 + ["vta"] * 6


def test_relay_builds_for_it():
    net = Net()
    model = net.model(y := net.MatMulInteger(net.input(codes("int8", 2, 32)), codes("int8", 32, 5)))
    library = tvm.relay.build(tvm.relay.frontend.from_onnx(model)[0], tvm.target.vta())
    module = tvm.contrib.graph_executor.GraphModule(library["default"](tvm.ext_dev(0)))
    vta.simulator.clear_stats()
    module.run(**net.feed)
    np.testing.assert_array_equal(module.get_output(0).numpy(), reference(model, net.feed)[y])
    assert vta.simulator.stats()["gemm_counter"] == 4


def test_a_float_model_stays_on_the_cpu():
    net = Net()
    y = net.MatMul(net.input(net.normal(2, 32)), net.normal(32, 32))
    assert places(net.check(y, target="vta"), "matmul") == ["cpu"]
