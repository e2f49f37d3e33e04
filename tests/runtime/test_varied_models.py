"""Further programs in portable models, behind ONNX's interface, and under threads and forks."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from models import assert_close, assert_same, assert_serves, floats, reference
from onnx import helper
from varied_models import assert_draws_like, drawing, flexible, structured

import tilewright as tw
from tilewright import onnx_backend
from tilewright.runtime import host


@pytest.mark.skipif(host.architecture(host.triple()) != "x86_64", reason="only x86 has variants")
def test_a_portable_model_has_them_for_each_cpu(tmp_path, monkeypatch):
    model, feeds = flexible()
    feeds.append(feeds[1] | {"w": floats(2, 2)})
    assert_serves(model, feeds, tmp_path, portable=True)
    older = frozenset(name for name in host.features() if not name.startswith("avx512"))
    monkeypatch.setattr(host, "features", lambda: older)
    loaded = tw.load(tmp_path / "model.tw")
    for feed in feeds:
        assert_same(loaded.run(feed), reference(model, feed))


def test_a_seeded_run_s_numbers_do_not_depend_on_which_programs_served():
    model, feeds = drawing()
    usual = list(map(tw.compile(model).run, [feeds[0]] * len(feeds)))
    assert_draws_like(list(map(tw.compile(model).run, feeds)), usual)


def test_onnx_s_interface_takes_sequences():
    model, (feed, _) = structured()
    joined = onnx_backend.run_model(model, [feed["s"], None, feed["x"]])["joined"]
    assert_close(joined, np.concatenate([*feed["s"], feed["x"]]))
    node = helper.make_node("SequenceAt", ["s", "i"], ["y"])
    assert_close(*onnx_backend.run_node(node, [feed["s"], np.int64(1)]), feed["s"][1])
    with pytest.raises(tw.Error, match="type of 's' is unknown"):
        onnx_backend.run_node(node, [None, np.int64(1)])


def test_several_threads_may_need_them_at_once():
    model, feeds = flexible()
    feeds = 3 * [*feeds, *(feed | {"w": floats(2, 2)} for feed in feeds)]
    with ThreadPoolExecutor(6) as callers:
        for feed, outputs in zip(feeds, callers.map(tw.compile(model).run, feeds), strict=True):
            assert_same(outputs, reference(model, feed))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_is_forked_during_a_compilation_compiles_for_itself():
    script = """
import os, signal, tilewright, varied_models
os.environ['TILEWRIGHT_CACHE_GB'] = '0'
model, feeds = varied_models.flexible()
module = tilewright.compile(model)
module.run(feeds[0])
with module._compiled._compiling:
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(module.run(feeds[1])["product"].shape != (4, 2))
print(os.waitpid(child, 0)[1])
"""
    command, tests = [sys.executable, "-c", script], Path(__file__).parents[1]
    assert subprocess.check_output(command, cwd=tests, text=True, timeout=120) == "0\n"
