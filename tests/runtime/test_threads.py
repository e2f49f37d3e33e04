"""The thread pool, under several callers and forks."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from models import Net, assert_same

import tilewright as tw


@pytest.fixture(scope="module")
def net():
    net = Net()
    hidden = net.Relu(net.MatMul(net.input(net.normal(301, 67), ["n", 67]), net.normal(67, 131)))
    net.MatMul(hidden, net.normal(131, 45))
    return net


def run_script(net, folder, script):
    """Run in a new process, in which `check` runs a loaded model and compares its result."""
    tw.compile(net.model("MatMul2_0")).save(folder / "model.tw")
    preamble = """
import os, sys, threading, numpy, tilewright
def load(threads): return tilewright.load(sys.argv[1], threads=threads)
x = numpy.random.default_rng(0).random((301, 67), "f")
def result(module): return module.run({"x0": x})["MatMul2_0"]
def check(module): assert (result(module) == result(load(1))).all()
"""
    command = [sys.executable, "-c", preamble + script, folder / "model.tw"]
    return subprocess.check_output(command, text=True, timeout=120).split()


@pytest.mark.parametrize("threads", [2, 3, 37])
def test_the_thread_count_changes_no_bit(net, threads):
    expected = net.check("MatMul2_0", threads=1).run(net.feed)
    module = net.check("MatMul2_0", threads=threads)
    for _ in range(5):
        assert_same(module.run(net.feed), expected, tolerance=0)


def test_several_callers_share_a_module(net):
    feeds = [{"x0": net.normal(rows, 67)} for rows in (1, 50, 301, 302, 7, 600)] * 10
    serial, shared = (tw.compile(net.model("MatMul2_0"), threads=n) for n in (1, 3))
    with ThreadPoolExecutor(6) as callers:
        for feed, result in zip(feeds, callers.map(shared.run, feeds), strict=True):
            assert_same(result, serial.run(feed), tolerance=0)


def test_the_first_loads_of_a_process_may_race(net, tmp_path):
    script = """
import gc
from concurrent.futures import ThreadPoolExecutor
start = threading.Barrier(8)
def first_use(_):
    start.wait()
    return load(2)
modules = list(ThreadPoolExecutor(8).map(first_use, range(8)))
gc.collect()
for module in modules: check(module)
print("done")
"""
    assert run_script(net, tmp_path, script) == ["done"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_run_and_load(net, tmp_path):
    script = """
import signal
module = load(3)
def fork():
    if not (child := os.fork()):
        signal.alarm(30)
        check(module)
        os._exit(0)
    print(os.waitpid(child, 0)[1], flush=True)
fork()  # with no workers yet
check(module)
fork()  # with idle workers
is_done = False
def keep_busy():
    while not is_done: check(module)
busy = threading.Thread(target=keep_busy)
busy.start()
for _ in range(8): fork()  # in the middle of another thread's run or load
is_done = True
busy.join()
"""
    assert run_script(net, tmp_path, script) == ["0"] * 10


@pytest.mark.skipif(sys.platform != "linux", reason="reads the states of threads")
def test_idle_workers_sleep_and_wake(net):
    module = net.check("MatMul2_0", threads=4)
    expected = module.run(net.feed)

    def awake():
        others = [t.id for t in psutil.Process().threads() if t.id != os.getpid()]
        assert len(others) >= 3
        return [t for t in others if psutil.Process(t).status() == psutil.STATUS_RUNNING]

    assert any(time.sleep(0.02) or not awake() for _ in range(1000))
    assert_same(module.run(net.feed), expected, tolerance=0)
