import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from models import Net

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
