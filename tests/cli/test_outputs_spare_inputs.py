"""No output takes the place of an input, or of another output."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import Net
from onnx import helper, numpy_helper

import tilewright as tw
from tilewright.compiler import deferred
from tilewright.frontends.relay.params import encode_params
from tilewright.tvm import autotvm, relay, runtime

ONES = np.ones((4, 4), np.float32)
MODEL = "m.onnx --params m.params"


@pytest.fixture
def inputs(tilewright):
    """Afterwards, checks that each is as it was."""
    net = Net()
    result = net.Add(net.MatMul(net.input(ONES), ONES), net.input(ONES))
    external = {"save_as_external_data": True, "location": "m.weights", "size_threshold": 0}
    onnx.save(net.model(result), "m.onnx", **external)
    np.savez("in.npz", x0=ONES)
    Path("m.params").write_bytes(encode_params({"x1": ONES}))
    Path("records").touch()
    Path("fleet.pem").write_text("secret")
    before = {path.absolute(): path.read_bytes() for path in Path().iterdir()}
    yield
    assert {path: path.read_bytes() for path in before} == before


@pytest.fixture
def no_compiling(monkeypatch):
    monkeypatch.setattr(deferred, "import_graph", lambda *_: pytest.fail("refused too late"))


def cases(command, victims):
    return [f"{command} {victim}" for victim in f"m.onnx m.weights m.params {victims}".split()]


FLEET = "--scheduler 127.0.0.1:1 --key board --credentials fleet.pem"


@pytest.mark.usefixtures("inputs", "no_compiling")
@pytest.mark.parametrize(
    "command",
    [
        *cases(f"compile {MODEL} --tuning-records records -o", "records"),
        *cases(f"run {MODEL} -i in.npz --tuning-records records -o", "in.npz records"),
        *cases(f"tune {MODEL} --budget 1 -i in.npz -o", "in.npz"),
        *cases(
            f"tune {MODEL} --budget 1 -i in.npz --tuning-records records -o new --report",
            "in.npz records new",
        ),
        "compile m.onnx --model-format onnx -o m.weights",
        f"run m.onnx {FLEET} -o fleet.pem",
        f"tune m.onnx {FLEET} -o new --report fleet.pem",
    ],
)
def test_commands(tilewright, command):
    assert "would destroy" in tilewright(*command.split(), code=1).err


@pytest.mark.usefixtures("inputs", "no_compiling")
def test_other_spellings(tilewright):
    os.link("m.weights", "hard")
    for path in ("hard", "absent/../m.weights", os.path.abspath("m.weights")):
        assert "external data" in tilewright("compile", "m.onnx", "-o", path, code=1).err


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
@pytest.mark.usefixtures("inputs", "no_compiling")
@pytest.mark.parametrize("victim", ["m.weights", "m.params", "out", "out.asm"])
def test_listings_that_are_links(tilewright, victim):
    os.symlink(victim, "out.ll")
    command = f"compile {MODEL} -o out --dump-code ll,asm"
    assert "would destroy" in tilewright(*command.split(), code=1).err


@pytest.mark.usefixtures("inputs", "no_compiling")
@pytest.mark.parametrize("path", ["absent/out", "."])
def test_an_output_that_cannot_be_written_is_refused_first(tilewright, path):
    assert "Cannot write" in tilewright("compile", "m.onnx", "-o", path, code=1).err


@pytest.mark.usefixtures("inputs", "no_compiling")
def test_exports(tilewright):
    pytest.importorskip("ziglang")
    assert "external data" in tilewright("export", "m.onnx", "-o", ".", code=1).err
    os.link("m.params", "net.h")
    os.link("records", "other.h")
    for name, message in (("m", "external data"), ("net", "parameters"), ("other", "records")):
        with pytest.raises(tw.Error, match=message):
            tw.export("m.onnx", "absent/..", name=name, params="m.params", records="records")


@pytest.mark.usefixtures("inputs", "no_compiling")
@pytest.mark.parametrize("victim", ["m.onnx", "m.weights", "m.params"])
def test_tuning_from_python(victim):
    for outputs in ({"records": victim}, {"records": "new", "report": victim}):
        with pytest.raises(tw.Error, match="would destroy"):
            tw.tune("m.onnx", params="m.params", budget=1, **outputs)


@pytest.mark.usefixtures("inputs")
def test_saving_after_a_change_of_folder(monkeypatch):
    module = tw.compile("m.onnx", params="m.params", records="records")
    os.mkdir("inner")
    monkeypatch.chdir("inner")
    for victim in ("m.onnx", "m.weights", "m.params", "records"):
        with pytest.raises(tw.Error, match="would destroy"):
            module.save(f"../{victim}")
        module.save(victim)
    tw.load("records").save("records")
    np.testing.assert_array_equal(tw.load("records").run({"x0": ONES})["Add1_0"], ONES + 4)


@pytest.mark.parametrize("place", ["attribute", "subgraph", "function", "sparse"])
def test_external_data_wherever_it_is_named(tmp_path, place):
    (tmp_path / "data").write_bytes(np.float32([3, 4]).tobytes())
    tensor = numpy_helper.from_array(np.float32([0, 0]), "y")
    onnx.external_data_helper.set_external_data(tensor, "data")
    tensor.ClearField("raw_data")
    model = Net().model("y")
    node = helper.make_node("Constant", [], ["y"], value=tensor)
    if place == "subgraph":
        side = helper.make_graph([], "side", [], model.graph.output, [tensor])
        model.graph.initializer.append(numpy_helper.from_array(np.array(True), "c"))
        node = helper.make_node("If", ["c"], ["y"], then_branch=side, else_branch=side)
    elif place == "function":
        model.functions.append(
            helper.make_function("own", "F", [], ["y"], [node], model.opset_import)
        )
        node = helper.make_node("F", [], ["y"], domain="own")
    elif place == "sparse":
        sparse = helper.make_sparse_tensor(tensor, numpy_helper.from_array(np.arange(2)), [2])
        model.graph.sparse_initializer.append(sparse)
    model.graph.node.extend([] if place == "sparse" else [node])
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    module = tw.compile(tmp_path / "m.onnx")
    assert module.run({})["y"].tolist() == [3, 4]
    with pytest.raises(tw.Error, match="would destroy the model's external data"):
        module.save(tmp_path / "data")


@pytest.mark.usefixtures("inputs")
def test_libraries_of_tvm():
    with autotvm.apply_history_best("records"):
        library = relay.build(relay.nn.relu(relay.var("x", shape=(2,))), "llvm")
    for part in (library, library.lib):
        with pytest.raises(tw.Error, match="would destroy the records"):
            part.export_library("records")
    library.export_library("m.so")
    runtime.load_module("m.so").export_library("m.so")
    with pytest.raises(tw.Error, match="would destroy the model"):
        runtime.load_module("m.so").lib.export_library("m.so")
