"""The thread pool, under several callers, forks and CPU limits."""

import ctypes
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int64, c_void_p
from threading import Event

import psutil
import pytest
from models import Net, assert_same, run_apart

import tilewright as tw
from tilewright.runtime import abi, host, pool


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


def wait_for_a_slow_worker():
    silence, has_started, timeouts = c_int64(), Event(), []
    context = abi.Context(alarm=ctypes.addressof(silence))
    pool.attach(context, 2)

    @ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64, c_int64, c_int64)
    def task(_context, _closure, _begin, _end, thread):
        if thread:
            has_started.set()
            time.sleep(0.2)
        has_started.wait()

    def run():
        has_started.clear()
        parameters = (c_void_p, c_void_p, c_void_p, c_int64)
        ctypes.CFUNCTYPE(None, *parameters)(context.parallel)(ctypes.byref(context), task, None, 2)

    run()  # after which the worker has read all that it needs
    wait = ctypes.CFUNCTYPE(ctypes.c_int, c_void_p, c_int64, ctypes.c_int)(
        lambda _semaphore, microseconds, _: timeouts.append(microseconds) or 0
    )
    pool._Header.from_address(context.pool).wait = ctypes.cast(wait, c_void_p)
    run()
    assert has_started.is_set() and not timeouts


def test_a_caller_waits_for_a_worker_without_a_timer():
    """Windows would round even the shortest timed wait up to about 16 ms."""
    run_apart(wait_for_a_slow_worker)


VERSION_1 = {"cpu,cpuacct/job/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        (None, {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/a/b:c", {"a/cpu.max": "300000 100000", "a/b:c/cpu.max": "800000 100000"}, 3),
        ("0::/outside/the/container", {"cpu.max": "400000 100000"}, 4),
        ("3:cpu,cpuacct:/job", {**VERSION_1, "cpu,cpuacct/job/cpu.cfs_quota_us": "500000"}, 5),
        ("3:cpu,cpuacct:/job", {**VERSION_1, "cpu,cpuacct/job/cpu.cfs_quota_us": "-1"}, 16),
        ("nonsense\n1:cpu:\n0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "100000 0"}, 16),
    ],
)
def test_usable_cpus_obeys_control_groups(tmp_path, monkeypatch, groups, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**tree, **({"proc/self/cgroup": groups} if groups else {})}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host.usable_cpus(tmp_path) == expected
