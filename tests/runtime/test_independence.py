"""A module owns all that it needs: it outlives its sources, and can go to other processes."""

import copy
import multiprocessing
import pickle
import warnings

import numpy as np
import onnx
import pytest
from models import Net, assert_same, floats, parsed, reference, run_apart

import tilewright as tw
from tilewright.frontends import files


def with_a_fallback():
    """The second feed needs a program that is compiled only then."""
    net = Net()
    total = net.Add(net.input(floats(3, 64), ["n", 64]), net.input(floats(3, 64), ["m", 64]))
    model = net.model(net.MatMul(total, floats(64, 48)))
    return model, [net.feed, net.feed | {"x1": floats(1, 64)}]


def rewrite_external_data(folder):
    model, feeds = with_a_fallback()
    for most_read in (0, 1 << 30):  # in a file of its own, and in memory
        files._MOST_READ_BYTES = most_read
        for number, content in enumerate((bytes(64 * 48 * 4), b"")):
            name = f"{most_read}-{number}.data"
            path = f"{folder}/model.onnx"
            onnx.save(copy.deepcopy(model), path, save_as_external_data=True, location=name)
            module = tw.compile(path)
            for source in (path, f"{folder}/{name}"):
                with open(source, "wb") as file:
                    file.write(content)
            for feed in feeds:
                assert_same(module.run(feed), reference(model, feed))


def test_a_module_outlives_its_files(tmp_path):
    run_apart(rewrite_external_data, tmp_path)


def test_large_external_data_needs_no_temporary_folder(tmp_path, monkeypatch):
    model, (feed, _) = with_a_fallback()
    onnx.save(copy.deepcopy(model), tmp_path / "model.onnx", save_as_external_data=True)
    monkeypatch.setattr(files, "_MOST_READ_BYTES", 0)
    monkeypatch.setattr(files.tempfile, "tempdir", str(tmp_path / "missing"))
    assert_same(tw.compile(tmp_path / "model.onnx").run(feed), reference(model, feed))


def test_a_module_outlives_changes_to_its_proto():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20, "own": 1]>
        main (float[n] x, float[m] y) => (float[k] z) { z = own.Mix(x, y) }
        <domain: "own", opset_import: ["": 20]> Mix (a, b) => (c) { c = Add(a, b) }
    """)
    module, feed = tw.compile(model), {"x": floats(3), "y": floats(1)}
    model.functions[0].node[0].op_type = "Sub"
    assert_same(module.run(feed), {"z": feed["x"] + feed["y"]})


def plain():
    net = Net()
    return net.model(net.Relu(net.MatMul(net.input(floats(5, 7)), floats(7, 9)))), [net.feed]


def with_a_default():
    model = parsed(
        "main (float[2] x, float[2] b) => (float[2] y) <float[2] b = {1, 2}> {y = Add(x, b)}"
    )
    return model, [{"x": floats(2)}, {"x": floats(2), "b": floats(2)}]


def compiled_for_each_run():
    net = Net()
    model = net.model(net.ReduceSum(net.input(floats(2, 3)), net.input([0])))
    return model, [net.feed, net.feed | {"x1": np.array([1])}]


def pickled(module):
    return pickle.loads(pickle.dumps(module))


@pytest.mark.filterwarnings("ignore:Compiling the model")
@pytest.mark.parametrize("duplicate", [pickled, copy.deepcopy])
@pytest.mark.parametrize("family", [plain, with_a_fallback, with_a_default, compiled_for_each_run])
def test_a_module_is_copied_before_and_after_runs(family, duplicate, tmp_path):
    model, feeds = family()
    modules = [tw.compile(model)]
    if family is not compiled_for_each_run:
        tw.compile(model).save(tmp_path / "model.tw")
        modules.append(tw.load(tmp_path / "model.tw"))
    for module in modules:
        for own in [*feeds, feeds[0]]:
            twin = duplicate(module)
            assert (twin.inputs, twin.outputs) == (module.inputs, module.outputs)
            for feed in feeds:
                assert_same(twin.run(feed), reference(model, feed))
            module.run(own)


def test_a_module_is_copied_while_its_first_run_starts():
    model, (feed,) = plain()
    module = tw.compile(model)

    class Intruder:
        """It stands for another thread."""

        def __deepcopy__(self, _):
            module.run(feed)

    vars(module._compiled.program)["arena_bytes"] = Intruder()
    assert_same(copy.deepcopy(module).run(feed), reference(model, feed))


def test_a_copy_draws_what_its_original_would():
    module = tw.compile(
        parsed("main () => (float[9] y) { y = RandomNormal <shape = [9], seed = 1.0> () }")
    )
    first = module.run({})
    twin = pickled(module)
    assert_same(second := twin.run({}), module.run({}), tolerance=0)
    assert (first["y"] != second["y"]).all()


def test_a_bound_sequence_and_records_are_copied(tmp_path):
    model = parsed("""
        main (seq(float[1]) s, float[n] x, float[m] y) => (float[k] z) {
            joined = ConcatFromSequence <axis = 0> (s)
            total = ReduceSum(joined)
            z = Sum(x, y, total)
        }
    """)
    (tmp_path / "records.jsonl").touch()
    with warnings.catch_warnings(action="ignore"):
        params = {"s": [np.float32([1]), np.float32([2])]}
        module = tw.compile(model, params=params, records=tmp_path / "records.jsonl")
    feed = {"x": floats(4), "y": floats(1)}
    assert_same(pickled(module).run(feed), {"z": feed["x"] + feed["y"] + 3})


def test_a_deep_relay_program_is_copied(tmp_path):
    steps = "".join(f"%{n + 1} = negative(%{n});\n" for n in range(1500))
    inputs = "%x: Tensor[(?), float32], %y: Tensor[(?), float32]"
    (tmp_path / "deep.relay").write_text(
        f"def @main({inputs}) {{ %0 = add(%x, %y);\n{steps} %1500 }}"
    )
    feed = {"x": floats(4), "y": floats(1)}
    module = pickled(tw.compile(tmp_path / "deep.relay"))
    assert_same(module.run(feed), {"output_0": feed["x"] + feed["y"]})


def serve(module):
    model, feeds = with_a_fallback()
    for feed in feeds:
        assert_same(module.run(feed), reference(model, feed))


def test_another_process_runs_a_module():
    """Not through a pool, whose pipes stall under wine on a message of this size."""
    model, feeds = with_a_fallback()
    module = tw.compile(model)
    module.run(feeds[0])
    child = multiprocessing.get_context("spawn").Process(target=serve, args=[module], daemon=True)
    child.start()
    child.join(180)
    assert child.exitcode == 0
