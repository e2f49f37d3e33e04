"""Compiling leaves the process as it is, so that other threads and forked children are safe."""

import gc
import inspect
import os
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import Net, assert_close, assert_same, floats, reference, run_apart

import tilewright as tw
from tilewright import te
from tilewright.compiler.driver import compile_model
from tilewright.compiler.options import Options
from tilewright.frontends.onnx.model import read_model
from tilewright.loops.expr import Call, Var
from tilewright.runtime import llvm
from tilewright.target import Machine

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def long_formulas():
    net = Net()
    x = net.input(floats(64))
    for name in ["Tanh", "Erf", "Sigmoid", "Softsign"] * 6:
        x = getattr(net, name)(x)
    return net, x


def test_compiling_changes_no_setting(monkeypatch):
    for owner, name in ((gc, "disable"), (gc, "enable"), (sys, "setrecursionlimit")):
        monkeypatch.setattr(owner, name, None)
    net, y = long_formulas()
    net.check(y)


def compile_on_a_short_stack():
    warnings.filterwarnings("ignore", "The OpenCL device is a CPU")
    net, y = long_formulas()
    net.check(net.Relu("x0"))  # which imports the compiler
    constant = net.Add(net.Erf(net.Tanh(floats(64))), y)
    sys.setrecursionlimit(len(inspect.stack()) + 100)
    net.check(constant)
    for target in ("llvm", "opencl -device=intel_graphics"):
        options = Options(Machine(target), dumps={"te": [], "loops": []})
        compile_model(read_model(net.model(constant)), options)
        assert options.dumps["loops"]


def test_the_depth_of_a_formula_takes_no_stack():
    run_apart(compile_on_a_short_stack)


def test_a_formula_of_thousands_of_steps():
    def formula(value):
        for _ in range(3000):
            value = value * 0.5 + 1.0
        return value

    x = te.placeholder((5,))
    y = te.compute((5,), lambda i: formula(x[i]))
    schedule, result = te.create_schedule(y.op), np.zeros(5, "f")
    assert te.lower(schedule, [x, y]).count("* 0.5") == 3000
    te.build(schedule, [x, y])(floats(5), result)
    assert_close(result, formula(floats(5)))


def test_a_schedule_too_deep_is_refused():
    y = x = te.placeholder((5,))
    for _ in range(2000):
        y = te.compute((5,), lambda i, last=y: last[i] + 1)
    with pytest.raises(tw.Error, match="nested too deeply"):
        te.build(te.create_schedule(y.op), [x, y])


def test_threads_that_make_one_expression_get_one_node(monkeypatch):
    create, together = Call._create.__func__, threading.Barrier(2)

    def create_together(kind, *arguments):
        together.wait()
        return create(kind, *arguments)

    monkeypatch.setattr(Call, "_create", classmethod(create_together), raising=False)
    operands = (Var("i", 9), Var("j", 5))
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: Call("min", operands, operands[0].dtype), range(2))
    assert first is second
    assert (first.function, first.high) == ("min", 4)


def test_no_python_runs_between_taking_llvms_lock_and_its_block():
    """Ctrl-C could be raised there, and nobody would free the lock."""
    wrapper, returns = llvm.binding().ffi.lib._lock, []
    is_held = wrapper._lock._is_owned
    sys.setprofile(lambda _, event, __: event == "return" and returns.append(is_held()))
    with wrapper:
        was_held = is_held()
    sys.setprofile(None)
    assert was_held and not any(returns)


def watch_for_llvmlite(folder):
    os.environ["TILEWRIGHT_CACHE"], called = folder, set()
    net, y = long_formulas()
    llvm.binding()

    def note(frame, event, _):
        if event == "call" and "llvmlite" in frame.f_code.co_filename:
            called.add(frame.f_code.co_name)

    sys.setprofile(note)
    module = net.check(y)
    sys.setprofile(None)
    assert module and not called & {"close", "detach", "__call__"}, called


def test_the_main_thread_leaves_llvm_to_others(tmp_path):
    """Only it gets Ctrl-C, after which llvmlite may free an object twice."""
    run_apart(watch_for_llvmlite, tmp_path)


def in_a_child(work):
    if not (child := os.fork()):
        signal.alarm(60)
        work()
        os._exit(not gc.isenabled())
    assert os.waitpid(child, 0)[1] == 0


def fork_while_compiling():
    """Wherever another thread may hold a lock: the module's own, or a cached property's."""
    warnings.simplefilter("ignore")
    net = Net()
    model = net.model(net.ReduceSum(net.input(floats(2, 3, 4)), net.input([0])))
    module, feeds = tw.compile(model), [net.feed | {"x1": np.array([n])} for n in range(3)]
    module.run(feeds[0])
    expected, seen = [reference(model, feed) for feed in feeds], set()

    def check():
        for number in (0, 2):
            assert_same(module.run(feeds[number]), expected[number])

    def pause(frame, event, _):
        is_locked = frame.f_back.f_code.co_name in ("__get__", "_built")
        if event == "call" and is_locked and frame.f_code not in seen:
            seen.add(frame.f_code)
            with ThreadPoolExecutor(1) as other:
                other.submit(in_a_child, check).result()

    sys.setprofile(pause)
    module.run(feeds[1])
    sys.setprofile(None)
    assert len(seen) > 3


@needs_fork
def test_a_child_forked_during_a_compile_can_compile():
    run_apart(fork_while_compiling)


@needs_fork
def test_a_child_forked_while_the_compiler_is_imported_can_compile(tmp_path):
    net, y = long_formulas()
    onnx.save(net.model(y), tmp_path / "model.onnx")
    script = """
import os, signal, sys, threading, time, tilewright
threading.Thread(target=tilewright.compile, args=sys.argv[1:]).start()
for module in ("tilewright.compiler.driver", "tilewright.frontends.onnx.converters"):
    while module not in sys.modules:
        time.sleep(0.001)
    if not os.fork():
        signal.alarm(60)
        tilewright.compile(sys.argv[1])
        os._exit(0)
assert os.wait()[1] == os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.onnx"], check=True, timeout=180)


def test_a_fork_waits_for_every_import_on_first_use(tmp_path):
    """A child would hang on a module that one of its parent's threads was importing."""
    net = Net()
    image = net.Conv(net.input(net.normal(1, 4, 8, 8), ["n", 4, 8, 8]), net.normal(2, 4, 3, 3))
    signal = net.input(net.normal(1, 1031, 1))
    onnx.save(net.model(image, net.DFT(signal)), tmp_path / "model.onnx")
    np.savez(tmp_path / "feed.npz", **net.feed)
    script = """
import copy, sys, numpy, tilewright as tw
from tilewright.locks import no_fork
class Watch:
    def find_spec(name, *_):
        if not no_fork._is_owned():
            print(name)
feed = dict(numpy.load("feed.npz"))
sys.meta_path.insert(0, Watch)
tw.compile("model.onnx").save("model.tw")
copy.deepcopy(tw.load("model.tw")).run(feed)
"""
    settings = {"cwd": tmp_path, "env": os.environ | {"TILEWRIGHT_CACHE": str(tmp_path / "cache")}}
    for _ in ("compiles", "loads"):
        assert subprocess.check_output([sys.executable, "-c", script], **settings).split() == []


@needs_fork
@pytest.mark.parametrize("seconds", [10, pytest.param(600, marks=pytest.mark.full)])
def test_compiling_running_forking_and_interrupting_at_once(seconds):
    command = [sys.executable, Path(__file__).with_name("stress.py"), "1", str(seconds)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=seconds + 400)
    assert ended.returncode == 0, ended.stderr
    assert "interrupted" in ended.stdout
