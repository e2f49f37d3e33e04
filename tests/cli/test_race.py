import pickle
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import psutil
import pytest
from models import parsed
from varied_models import drawing, structured

import tilewright as tw
from tilewright.cli import contenders, duel
from tilewright.cli.standings import standings
from tilewright.graph import passes
from tilewright.graph.rewrite import rewrite
from tilewright.operators import elementwise


class LocalRace:
    """Spares the processes. By its clock, a run takes 2 s for us and 1 s for ONNX Runtime."""

    def __init__(self):
        self.runs, self.clock = {}, 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def add(self, name, job):
        self.runs[name] = pickle.loads(pickle.dumps(job))()
        return self.runs[name]()

    def round(self):
        self.clock += 6
        return [2.0, 1.0]


@pytest.fixture
def local(monkeypatch):
    race = LocalRace()
    monkeypatch.setattr(duel, "Race", lambda: race)
    monkeypatch.setattr(duel, "time", SimpleNamespace(monotonic=lambda: race.clock))
    return race


@pytest.mark.full
def test_a_race_reports_and_leaves_no_process(tilewright):
    before = psutil.Process().children()
    out = tilewright("race", "modèle.onnx", "-i", "in.npz", "--seconds", "0", "--threads", "1").out
    assert "fully optimised, with 1 thread each" in out
    assert re.search(r"Tilewright +\d+\.\d+\nONNX Runtime +\d+\.\d+\nSpeed-up: .* 5 turns", out)
    assert out.endswith("Every output agrees with ONNX Runtime.\n")
    assert set(psutil.Process().children()) <= set(before)


def test_both_engines_get_the_same_terms(tilewright, local):
    tilewright("race", "modèle.onnx", "--input-shapes", "image:0:[7,3,9,9]", "--threads", "3")
    ours, theirs = local.runs[contenders.OURS], local.runs[contenders.THEIRS]
    module, session = ours.func.__self__, theirs.func.__self__
    assert module.inputs[0].shape[0] == session.get_inputs()[0].shape[0] == "batch"
    np.testing.assert_equal(ours.args[-1], theirs.args[-1])
    assert ours.args[-1]["image:0"].shape == (7, 3, 9, 9)
    settings = session.get_session_options()
    assert settings.intra_op_num_threads == module._compiled.first_executable.threads == 3
    assert settings.graph_optimization_level.name == "ORT_ENABLE_ALL"


def test_an_input_without_a_shape_gets_only_its_rank(tmp_path):
    onnx.save(parsed("g (float[] x) => (y) { y = Relu(x) }"), tmp_path / "m.onnx")
    (info,) = duel.with_sizes_open(tmp_path / "m.onnx", {"x": [2, 3]}).graph.inputs
    assert [type(size) for size in info.shape] == [str, str]


@pytest.mark.parametrize(("seconds", "turns"), [("10", 5), ("60", 10)])
def test_a_slow_model_gets_enough_turns(tilewright, local, seconds, turns):
    out, err = tilewright("race", "modèle.onnx", "--seconds", seconds)
    assert f"of {turns} turns" in out and "ONNX Runtime is faster" in out
    assert ("5 turns, which take about 30 s" in err) == (turns == 5)


@pytest.mark.parametrize(
    ("theirs", "verdict"),
    [
        ([2, 2, 2, 2, 0.1], "Tilewright is faster: 2.00 times as fast as ONNX Runtime."),
        ([0.8] * 5, "ONNX Runtime is faster: 1.25 times as fast as Tilewright."),
        ([0.5, 0.5, 0.8, 2, 2], "1.25 times as fast as Tilewright, which is within the noise."),
        ([1.001] * 5, "They are equally fast."),
    ],
)
def test_the_verdict(theirs, verdict):
    assert standings([1] * 5, theirs).endswith(verdict)


def test_ratios_are_formed_turn_by_turn():
    text = standings([1, 1, 4, 8, 8], [2, 2, 2, 16, 24])
    assert "Speed-up: 2.00x. The middle half of 5 turns gave 2.00x to 2.00x." in text
    assert re.search(r"Tilewright +4000.0+\nONNX Runtime +2000.0+\n", text)


def test_a_wrong_answer_fails(tilewright, local, monkeypatch):
    def wrong(node, _):
        is_tanh = node.operator is elementwise.tanh
        return replace(node, operator=elementwise.sin) if is_tanh else None

    faulty = (*passes.GRAPH_PASSES, ("simplification", lambda graph: rewrite(graph, wrong)))
    monkeypatch.setattr(passes, "GRAPH_PASSES", faulty)
    onnx.save(parsed("g (float[9] x) => (y) { y = Tanh(x) }"), "m.onnx")
    out = tilewright("race", "m.onnx", code=1).out
    assert "DIFFERS y" in out and "The outputs differ" in out
    assert "ok      y" in tilewright("race", "m.onnx", "--tolerance", "1").out


def test_random_values_are_left_aside(tilewright, local):
    onnx.save(parsed("g (float[9] x) => (y, z) { y = Neg(x) z = RandomNormalLike(x) }"), "m.onnx")
    out = tilewright("race", "m.onnx").out
    assert "ok      y" in out and "random  z" in out and "as far as it can be compared" in out


@pytest.mark.full
@pytest.mark.parametrize("make", [drawing, structured])
def test_varied_models_reach_their_processes(tilewright, make):
    onnx.save(make()[0], "m.onnx")
    assert "Every output agrees" in tilewright("race", "m.onnx", "--seconds", "0").out


def test_a_missing_onnxruntime_is_named(tilewright, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install onnxruntime" in tilewright("race", "modèle.onnx", code=1).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.onnx", "absent.onnx"),
        ("modèle.onnx --seconds inf", "finite"),
        ("modèle.onnx --input-shapes image:0:[1,4,9,9]", "does not fit"),
        ("modèle.onnx --input-shapes other:[1]", "other"),
    ],
)
def test_bad_arguments(tilewright, arguments, message):
    assert message in tilewright("race", *arguments.split(), code=1).err


def test_a_gpu_is_refused(tilewright):
    err = tilewright("race", "modèle.onnx", "--target", "cuda -arch=sm_80", code=1).err
    assert "a GPU would be unfair" in err


def test_a_saved_model_is_refused(tilewright):
    tw.compile("modèle.onnx").save("m.tw")
    assert "not an ONNX file" in tilewright("race", "m.tw", code=1).err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("g (float[2] x) => (y) { y = Unheard(x) }", "Unheard"),
        ("g (bfloat16[2] x) => (y) { y = Identity(x) }", "ONNX Runtime cannot run the model"),
    ],
)
def test_a_model_that_one_engine_refuses(tilewright, local, text, message):
    onnx.save(parsed(text), "m.onnx")
    assert message in tilewright("race", "m.onnx", code=1).err


def test_a_refusal_by_onnxruntime_keeps_its_cause(tmp_path):
    onnx.save(parsed("g (float[2] x) => (y) { y = Relu(x) }", ir_version=99), tmp_path / "m.onnx")
    with pytest.raises(tw.Error, match=r"IR version: 99.* To time Tilewright alone"):
        contenders.onnxruntime(tmp_path / "m.onnx", 1, {})


def test_ctrl_c(tilewright, local):
    def interrupt():
        raise KeyboardInterrupt

    local.round = interrupt
    assert "Stopped" in tilewright("race", "modèle.onnx", code=130).err
