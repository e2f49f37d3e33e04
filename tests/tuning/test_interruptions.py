import os
import signal
import subprocess
import sys

import onnx
import psutil
import pytest
from tuning_cases import has_trials, have_ended, lines, small_network, wait_until

import tilewright as tw
from tilewright.records.file import read_records

TUNE = [sys.executable, "-m", "tilewright", "tune", "model.onnx", "-o", "records"]
posix_only = pytest.mark.skipif(os.name == "nt", reason="needs process groups and resource limits")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(small_network()[1], "model.onnx")


@pytest.mark.parametrize("way", [pytest.param("Ctrl-C", marks=posix_only), "kill -9"])
def test_a_stopped_run_keeps_its_trials_and_leaves_no_process(way, capfd):
    with subprocess.Popen(TUNE, stderr=subprocess.PIPE, text=True, start_new_session=True) as run:
        try:
            wait_until(has_trials("records", 6))
            children, finished = psutil.Process(run.pid).children(True), lines("records", "trial")
            if way == "Ctrl-C":
                os.killpg(run.pid, signal.SIGINT)
                errors = run.communicate(timeout=60)[1]
                assert run.returncode == 130 and "resumes" in errors and "Traceback" not in errors
        finally:
            run.kill()
    assert children
    wait_until(have_ended(children))
    assert lines("records", "trial")[: len(finished)] == finished
    assert not any("failure" in trial for trial in lines("records", "trial"))
    tw.compile("model.onnx", records="records")
    assert "stopped before its verdict" in capfd.readouterr().err


def test_a_hanging_worker_ends_with_its_killed_parent():
    program = (
        "from tilewright.worker import Worker\n"
        'Worker("os").call(1000, exec, \'open("began", "w")\\nwhile True: pass\')'
    )
    with subprocess.Popen([sys.executable, "-c", program]) as run:
        wait_until(lambda: os.path.exists("began"))
        children = psutil.Process(run.pid).children(True)
        run.kill()
    wait_until(have_ended(children))


@posix_only
def test_a_full_disk_is_named_and_loses_no_line():
    import resource

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))

    run = subprocess.run(TUNE, capture_output=True, text=True, preexec_fn=limit)
    assert run.returncode == 1 and "Cannot write records: File too large" in run.stderr
    assert "Traceback" not in run.stderr
    kept = len(lines("records", "trial")) + len(lines("records", "task"))
    assert len(read_records("records").entries) == kept > 6
