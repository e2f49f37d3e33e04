"""Other processes may compile kernels, but may never change a result or stop a compilation."""

import os
import subprocess
import sys
import time

import onnx
import psutil
import pytest
from models import Net, assert_same, reference

import tilewright as tw
from tilewright.compiler import crew, orders, store
from tilewright.compiler.crew import Crew


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_GB", "0")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(crew, "usable_cpus", lambda: 2)
        yield


def varied():
    """Open sizes, packed weights, rows with gaps, scratch memory and a routine."""
    net = Net()
    x = net.input(net.normal(2, 16, 9, 11), ["n", 16, "h", "w"])
    sides = [net.Conv(x, net.normal(32, 16, k, k, scale=0.1), pads=[k // 2] * 4) for k in (1, 3)]
    y = net.MaxPool(net.Concat(*sides, axis=1), kernel_shape=[2, 2])
    y = net.Softmax(net.MatMul(net.Flatten(net.GlobalAveragePool(y)), net.normal(64, 7)))
    return net, net.model(y, net.CumSum(y, 1), *net.TopK(y, [3], outputs=2))


def shared(function, jobs):
    """As a caller that is slow to do its own jobs."""
    with Crew(2) as team:
        team.start()
        for number, result in team.share(function, jobs):
            yield number, result
            time.sleep(0.2 if result is None else 0)


def test_a_worker_makes_the_callers_code(monkeypatch):
    def by_a_worker(team, function, jobs):
        with crew.Worker(orders.__name__) as worker:
            yield from enumerate(worker.call(60, function, job) for job in jobs)

    net, model = varied()
    monkeypatch.setattr(Crew, "share", by_a_worker)
    monkeypatch.setattr(orders, "_compiled", lambda *_: pytest.fail("compiled here"))
    assert_same(tw.compile(model).run(net.feed), reference(model, net.feed))


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize(("depth", "is_early"), [(8, False), (600, True)])
def test_workers_start_early_for_a_large_model(depth, is_early, is_external, monkeypatch, tmp_path):
    net, counts = Net(), []
    model = net.model(net.MatMul(net.input(net.normal(1, depth)), net.normal(depth, 500)))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=is_external)
    monkeypatch.setattr(store, "is_on", lambda: True)
    monkeypatch.setattr(Crew, "start", lambda _, count=1: counts.append(count))
    tw.compile(tmp_path / "model.onnx")
    assert any(counts) == is_early  # its one kernel asks for none


def test_each_job_is_done_once():
    children, results = psutil.Process().children(), list(shared(hex, range(300)))
    assert sorted(number for number, _ in results) == list(range(300))
    assert all(result in (None, hex(number)) for number, result in results)
    assert any(result for _, result in results)
    assert psutil.Process().children() == children


@pytest.mark.parametrize("function", [os._exit, len])
def test_the_caller_does_what_a_worker_cannot(function):
    assert sorted(shared(function, [1] * 6)) == [(number, None) for number in range(6)]


@pytest.mark.parametrize(("name", "value"), [("executable", "/bin/application"), ("frozen", True)])
def test_an_application_is_never_started_again(name, value, monkeypatch):
    monkeypatch.setattr(sys, name, value, raising=False)
    monkeypatch.setattr(crew, "Worker", lambda _: pytest.fail("started"))
    assert sorted(shared(hex, [1, 2])) == [(0, None), (1, None)]


def test_a_python_that_does_not_start(monkeypatch):
    monkeypatch.setattr(sys, "executable", "python-that-is-missing")
    assert sorted(shared(hex, [1, 2])) == [(0, None), (1, None)]


def test_the_script_runs_once(tmp_path):
    (tmp_path / "script.py").write_text(
        "open('runs', 'a').write('run')\n"
        "import time\n"
        "from tilewright.compiler import crew\n"
        "crew.usable_cpus = lambda: 2\n"
        "with crew.Crew(2) as team:\n"
        "    assert any(result or time.sleep(0.1) for _, result in team.share(hex, range(999)))\n"
    )
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True)
    assert (tmp_path / "runs").read_text() == "run"
