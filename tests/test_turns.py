"""The processes of a race: who is suspended, and that none is left however the race ends."""

import operator
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest
from tuning.tuning_cases import have_ended, wait_until

import tilewright as tw
from tilewright.turns.race import Race

# Its runs give the process's number, and `operator.call` as a measure passes that on.
PID_JOB = partial(partial, os.getpid)

STUCK = """
import functools, os, signal, time
from tilewright.turns.race import Race

if os.name != "nt":
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
try:
    with Race() as race:
        print(race.add("Idle", functools.partial(functools.partial, os.getpid)), flush=True)
        race.add("Stuck", functools.partial(time.sleep, 1000))
except KeyboardInterrupt:
    print("stopped")
"""

BENCHMARK = """
from typing import NamedTuple
from benchmarks import turns

class Work(NamedTuple):
    seconds: float

def job():
    return lambda: Work(0.25)

def unsupported():
    raise turns.Unsupported("It is left out.")

def own_seconds(run):
    return run().seconds

if __name__ == "__main__":
    results, times = turns.race([job, unsupported], 2, own_seconds)
    print(results, times.tolist(), turns.speedup(*times))
"""


def is_suspended(process):
    """Wine, which stands in for Windows in CI, calls a suspended process running."""
    return os.name == "nt" or process.status() == psutil.STATUS_STOPPED


def crash(_):
    os._exit(7)


def test_an_engine_is_suspended_between_turns_and_its_crash_is_named():
    with Race() as race:
        process = psutil.Process(race.add("Ours", PID_JOB))
        wait_until(lambda: is_suspended(process))
        assert race.round(operator.call) == [process.pid] != [os.getpid()]
        wait_until(lambda: is_suspended(process))
        with pytest.raises(tw.Error, match=r"^Ours crashed. The process exited with code 7\. If"):
            race.round(crash)


@pytest.mark.full
def test_an_engine_that_is_killed_while_it_waits():
    with Race() as race:
        process = psutil.Process(race.add("Ours", PID_JOB))
        process.kill()
        wait_until(have_ended([process]))
        with pytest.raises(tw.Error, match=r"^Ours crashed. The process .*killed"):
            race.round()


@pytest.mark.full
def test_an_exception_is_given_without_its_traceback():
    with Race() as race, pytest.raises(tw.Error, match=r"^Ours crashed. ValueError: [^\n]*$"):
        race.add("Ours", partial(int, "one"))


@pytest.mark.parametrize(
    "ending",
    ["kill", *(pytest.param(name, marks=pytest.mark.full) for name in ("SIGINT", "SIGHUP"))],
)
def test_no_process_outlives_the_parent(ending):
    if ending != "kill" and os.name == "nt":
        pytest.skip("needs process groups")
    command, pipe = [sys.executable, "-c", STUCK], subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, start_new_session=True) as parent:
        engine = psutil.Process(int(parent.stdout.readline()))
        wait_until(lambda: is_suspended(engine))
        family = psutil.Process(parent.pid).children(recursive=True)
        if ending == "kill":
            parent.kill()
        else:
            os.killpg(parent.pid, getattr(signal, ending))  # as a terminal does
        out, err = parent.communicate()
    wait_until(have_ended(family))
    assert (out, err) == (b"stopped\n" if ending == "SIGINT" else b"", b"")


def run_benchmark(text, folder):
    (script := folder / "benchmark.py").write_text(text, encoding="utf-8")
    paths = os.pathsep.join([str(Path(__file__).parent.parent), *sys.path])
    settings = os.environ | {"PYTHONPATH": paths}
    return subprocess.run([sys.executable, script], env=settings, capture_output=True, text=True)


@pytest.mark.full
def test_a_benchmark_may_define_its_jobs_in_its_script(tmp_path):
    run = run_benchmark(BENCHMARK, tmp_path)
    assert run.stdout == "[Work(seconds=0.25), None] [[0.25, 0.25], [inf, inf]] inf\n"
    assert run.stderr == "It is left out.\n"


@pytest.mark.full
def test_a_benchmark_that_races_on_import_is_refused(tmp_path):
    run = run_benchmark(BENCHMARK.replace('__name__ == "__main__"', "True"), tmp_path)
    assert "Engines import the script" in run.stderr
