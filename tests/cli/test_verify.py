import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from emulation import emulate
from models import Net
from quantised_models import quantised, saved_for_quantising

from tilewright.cli.comparison import difference
from tilewright.cli.main import main
from tilewright.graph import passes
from tilewright.graph.rewrite import rewrite
from tilewright.operators import elementwise


@pytest.fixture
def verify(tmp_path, monkeypatch, capsys):
    net = Net()
    x = net.input(net.normal(2, 8), ("batch", 8))
    side = net.Abs(net.MatMul(x, net.normal(8, 8)))
    y = net.Neg(net.Tanh(net.Relu(net.MatMul(x, net.normal(8, 8)))))
    onnx.save(net.model(side, net.Sigmoid(net.Add(side, y))), tmp_path / "model.onnx")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["", "verify", str(tmp_path / "model.onnx"), *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr().out

    return run


@pytest.mark.parametrize("against", ["onnxruntime", "unoptimised"])
def test_a_sound_build_agrees(verify, against):
    code, out = verify("--against", against)
    assert (code, out.count("ok ")) == (0, 2)


@pytest.mark.parametrize("against", ["onnxruntime", "unoptimised"])
def test_a_faulty_pass_is_traced_to_its_node(verify, monkeypatch, against):
    def wrong(node, _):
        return (
            replace(node, operator=elementwise.sin) if node.operator is elementwise.tanh else None
        )

    faulty = (*passes.GRAPH_PASSES, ("simplification", lambda graph: rewrite(graph, wrong)))
    monkeypatch.setattr(passes, "GRAPH_PASSES", faulty)
    code, out = verify("--against", against)
    assert code == 1
    assert "first part at node 'Tanh4' (Tanh)" in out


@pytest.mark.parametrize(
    ("actual", "expected", "is_small"),
    [
        ([1, np.nan, np.inf], [1, np.nan, np.inf], True),
        ([1, np.nan], [1, 2], False),
        ([np.inf], [-np.inf], False),
        ([3e38, 1e38], [3e38, 2e38], False),
        ([1e-3], [0], False),
        ([], [], True),
    ],
)
def test_special_values(actual, expected, is_small):
    assert difference(np.float32(actual), np.float32(expected), None).is_small == is_small


def worst_node(out):
    return out.split("loses the most")[1].splitlines()[2].split()[0]


def test_the_node_that_loses_most_to_bfloat16_comes_first(tilewright, monkeypatch):
    net = Net()
    x = net.MatMul(net.input(net.normal(4, 32)), net.normal(32, 32))
    weights = net.normal(32, 8)
    offset = net.Add(x, 1000.0)  # which cancels in the next product, once it has been rounded
    onnx.save(net.model(net.MatMul(offset, weights - weights.mean(axis=0))), "m.onnx")
    flags = "--precision", "bf16", "--target", emulate("znver4", monkeypatch)
    assert worst_node(tilewright("verify", "m.onnx", *flags, code=1).out) == "MatMul2"


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_the_node_that_loses_most_to_quantising_comes_first(tilewright, tmp_path, form):
    net = Net()
    hidden = net.MatMul(net.input(net.normal(4, 32)), net.normal(32, 32))
    hidden = net.MatMul(hidden, np.pad(net.normal(32, 31), [(0, 0), (0, 1)]))
    weights = net.normal(32, 8)
    weights[-1, 0] = 300  # it meets only zeros, but sets the scale for the others
    original = saved_for_quantising(net, net.MatMul(hidden, weights), tmp_path)
    np.savez("in.npz", **net.feed)
    path = quantised(original, net.feed, form)
    flags = "--original", str(original), "-i", "in.npz", "--against", "unoptimised"
    assert worst_node(tilewright("verify", str(path), *flags, "--tolerance", "1").out) == "MatMul2"


def test_an_original_with_other_inputs_is_refused(tilewright):
    net = Net()
    onnx.save(net.model(net.Relu(net.input(net.normal(3)))), "other.onnx")
    shown = tilewright("verify", "modèle.onnx", "--original", "other.onnx", code=1).err
    assert "other inputs" in shown
