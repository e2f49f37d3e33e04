"""A package outside ours adds a back end through an entry point."""

from pathlib import Path

import abacus
import pytest
from models import Net, assert_same, reference

import tilewright as tw
from tilewright import plugins

ENTRY_POINTS = """
[tilewright.backends]
abacus = abacus:Abacus
missing = no_such_module:Backend
strange = builtins:str
"""


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    (folder := tmp_path / "abacus-1.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: abacus\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    plugins.backend_named.cache_clear()


def network():
    net = Net()
    x = net.input(net.normal(5, 3, 4, 4), ("batch", 3, 4, 4))
    features = net.Flatten(net.Relu(net.Conv(x, net.normal(2, 3, 3, 3))))
    hidden = net.Tanh(net.Gemm(features, net.normal(7, 8), net.normal(7), transB=1))
    return net, net.Softmax(net.MatMul(hidden, net.Transpose(hidden)))


def test_it_runs_part_of_a_model_and_of_the_saved_one(tmp_path):
    net, y = network()
    module = net.check(y, target="abacus")
    taken = [step for step in module._compiled.program.steps if step.place == "abacus"]
    assert len(taken) == 1 and {"matmul", "tanh"} <= set(taken[0].operators)
    module.save(tmp_path / "model.tw")
    abacus.products.clear()
    feed = {"x0": net.normal(9, 3, 4, 4)}
    assert_same(tw.load(tmp_path / "model.tw").run(feed), reference(net.model(y), feed))
    assert len(abacus.products) == 3 * 2 * 2


def test_it_is_short():
    assert len(Path(abacus.__file__).read_text(encoding="utf-8").splitlines()) < 200


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("abakus", "Unknown target 'abakus'.*packages add 'abacus'"),
        ("abacus -model=steel", "wooden"),
        ("missing", "does not load: No module named 'no_such_module'"),
        ("strange", "must be a subclass"),
    ],
)
def test_refusal(target, cause):
    net, y = network()
    with pytest.raises(tw.Error, match=cause):
        tw.compile(net.model(y), target=target)


def test_it_is_neither_tuned_nor_exported(tmp_path):
    net, y = network()
    with pytest.raises(tw.Error, match="cannot be tuned"):
        tw.tune(net.model(y), records=tmp_path / "r.jsonl", target="abacus")
    with pytest.raises(tw.Error, match="use a saved model"):
        tw.export(net.model(y), tmp_path, target="abacus")
