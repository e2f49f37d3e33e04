"""A real scheduler and workers, on loopback."""

import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
from models import assert_close, assert_same, reference
from tuning_cases import has_trials, have_ended, lines, scaled, small_network, wait_until

import tilewright as tw
from tilewright import tvm
from tilewright.tuner import driver, fleet
from tilewright.tuner.session import Limits
from tilewright.worker import Failed

COMMAND = [sys.executable, "-m", "tilewright"]


class Cluster(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.credentials = folder / "fleet.pem"
        self.scheduler, greeting = self.start("scheduler", "--port", "0")
        self.address = re.search(r"tls://\S+", greeting)[0]
        self.flags = ["--scheduler", self.address, "--credentials", str(self.credentials)]
        self.keywords = {"scheduler": self.address, "credentials": self.credentials}

    def start(self, *words):
        command = [*COMMAND, *words, "--credentials", self.credentials]
        process = self.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        self.callback(process.kill)
        return psutil.Process(process.pid), process.stdout.readline()

    def worker(self, key):
        process, greeting = self.start("worker", self.address, "--key", key)
        assert greeting.startswith("Joined")
        return process


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("fleet")) as cluster:
        cluster.first = cluster.worker("board")
        yield cluster


@pytest.mark.full
def test_two_workers_tune_a_model_and_one_is_killed(cluster, tmp_path, capfd, monkeypatch):
    # A count of trials ends the search, since start-up may use up any budget on a busy machine.
    monkeypatch.setattr(driver, "Job", partial(driver.Job, limits=Limits(48), is_timed=False))
    (net, model), records = small_network(), tmp_path / "records"
    workers = [cluster.worker("pair"), cluster.worker("pair")]
    with ThreadPoolExecutor(1) as background:
        options = {"budget": 40, "threads": 1, "key": "pair", **cluster.keywords}
        tuning = background.submit(tw.tune, model, records=records, **options)
        wait_until(lambda: tuning.done() or all(worker.children() for worker in workers))
        wait_until(lambda: tuning.done() or has_trials(records, 5)())
        children = workers[0].children()
        workers[0].kill()
        assert not tuning.done(), tuning.result()
        tuning = tuning.result()
    wait_until(have_ended(children))
    trials, tasks = lines(records, "trial"), lines(records, "task")
    assert tuning.failures == 0 and len(trials) - len(tasks) == tuning.trials >= 48
    module = tw.compile(model, records=records, threads=1)
    assert "matched 3 of 3" in capfd.readouterr().err
    assert_same(module.run(net.feed), reference(model, net.feed))


def test_a_job_outlives_its_worker_until_none_is_left(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(fleet, "_GRACE_SECONDS", 2)
    workers = [cluster.worker("doomed"), cluster.worker("doomed")]
    devices, marker = fleet.Fleet(cluster.address, "doomed", cluster.credentials), tmp_path / "ran"
    program = (
        f"import psutil, time; open({str(marker)!r}, 'a').write('x')\n"
        "for parent in psutil.Process().parents():\n"
        f"    if parent.pid in {[worker.pid for worker in workers]}: parent.kill()\n"
        "time.sleep(60)"
    )
    with pytest.raises(tw.Error, match="Every worker with the key 'doomed' has left"):
        devices.call(60, exec, program, {})
    devices.close()
    assert marker.read_text() == "xx"


def test_a_crash_on_a_worker_is_named_and_leaves_it_standing(cluster):
    devices = fleet.Fleet(cluster.address, "board", cluster.credentials)
    with pytest.raises(Failed, match=r"(?i)SIGABRT|abort"):
        devices.call(60, os.abort)
    assert devices.call(60, max, 3, 4) == 4
    devices.close()


def test_run_on_a_worker(cluster, tilewright):
    remote = [*cluster.flags, "--rpc-key", "board", "-i", "in.npz", "-o", "out.npz"]
    tilewright("compile", "modèle.onnx", "-o", "m.tw")
    for file in ("modèle.onnx", "m.tw"):
        assert (
            "median (ms)" in tilewright("run", file, *remote, "--print-time", "--repeat", "2").out
        )
        assert_same(dict(np.load("out.npz")), reference("modèle.onnx", np.load("in.npz")))
        Path("out.npz").unlink()


def test_a_template_on_a_worker(cluster, tmp_path):
    def template(knob):
        return scaled(100, knob("factor", [2, 3]))

    tw.tune(template, records=tmp_path / "records", key="board", **cluster.keywords)
    assert lines(tmp_path / "records", "trial")[-1]["failure"]["kind"] == "wrong answer"


def test_a_key_that_no_worker_has(cluster, tilewright):
    refused = tilewright("tune", "modèle.onnx", "-o", "r", *cluster.flags, "--key", "x", code=1)
    assert re.search("No worker .* has the key 'x'. The keys there are .*'board'", refused.err)


def test_a_client_without_the_credentials_is_refused(cluster, tmp_path):
    onnx.save(small_network()[1], tmp_path / "model.onnx")
    fleet._make_credentials(tmp_path / "other.pem")
    (tmp_path / "empty.pem").touch()
    for name, message in [("other", "accepted"), ("empty", "not hold"), ("absent", "not hold")]:
        with pytest.raises(tw.Error, match=message):
            options = {"scheduler": cluster.address, "credentials": tmp_path / f"{name}.pem"}
            tw.tune(tmp_path / "model.onnx", records=tmp_path / "r", key="board", **options)
    # One that trusts the scheduler, but has no key of its own that the scheduler trusts.
    security = fleet.distributed.Security(
        require_encryption=True,
        tls_ca_file=str(cluster.credentials),
        tls_client_cert=str(tmp_path / "other.pem"),
    )
    with pytest.raises(OSError):
        fleet.distributed.Client(cluster.address, security=security, timeout=2)


def test_everything_listens_on_loopback_and_only_with_tls(cluster):
    for process in (cluster.scheduler, cluster.first):
        family = [process, *process.children(True)]
        (port,) = [c for p in family for c in p.net_connections() if c.status == "LISTEN"]
        assert port.laddr.ip == "127.0.0.1"
        with socket.create_connection(port.laddr, timeout=30) as plain:
            plain.sendall(b"GET /health HTTP/1.0\r\n\r\n")
            try:
                answer = plain.recv(100)
            except ConnectionError:
                answer = b""
            assert answer[:1] in (b"", b"\x15")  # nothing, or TLS's alert
    assert os.name == "nt" or cluster.credentials.stat().st_mode & 0o077 == 0


def test_mistaken_addresses(cluster, tilewright):
    credentials = cluster.flags[2:]
    refused = tilewright("worker", "tcp://127.0.0.1:1", "--key", "k", *credentials, code=1)
    assert "Write HOST:PORT" in refused.err
    port = cluster.address.rpartition(":")[2]
    assert "Cannot listen" in tilewright("scheduler", "--port", port, *credentials, code=1).err


def test_tvms_rpc_names_reach_a_worker(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(fleet, "credentials_file", lambda _: cluster.credentials)
    host, port = cluster.address.removeprefix("tls://").split(":")
    net, model = small_network()
    module, _ = tvm.relay.frontend.from_onnx(model)
    task, *_ = tvm.autotvm.task.extract_from_program(module, {}, "llvm")
    runner, results = tvm.autotvm.RPCRunner("board", host, int(port), number=1, repeat=2), []
    option = tvm.autotvm.measure_option("local", runner)
    tvm.autotvm.tuner.RandomTuner(task).tune(3, option, callbacks=[lambda *a: results.extend(a[2])])
    assert [(result.error_no, len(result.costs)) for result in results] == [(0, 2)] * 3

    remote = tvm.rpc.connect(host, int(port), "board")
    tvm.relay.build(module).export_library(tmp_path / "net.tar")
    tvm.build(*scaled(9)).export_library(tmp_path / "kernel.tar")
    for name in ("net.tar", "kernel.tar"):
        remote.upload(tmp_path / name)
    executor = remote.load_module("net.tar")["default"](remote.cpu())
    assert executor.benchmark(remote.cpu(), **net.feed).mean > 0
    assert_close(executor.get_output(0).numpy(), *reference(model, net.feed).values())
    x, y = (tvm.nd.array(np.arange(9, dtype="float32"), remote.cpu()) for _ in range(2))
    remote.load_module("kernel.tar")(x, y)
    assert_close(y.numpy(), 2 * x.numpy())
