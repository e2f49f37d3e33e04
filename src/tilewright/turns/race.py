"""Times several engines against each other on a machine whose speed drifts.

Each stays loaded in its own process and is suspended while another runs, since spinning thread
pools slow each other down. They take short turns, and ratios are formed turn by turn.
"""

import math
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

import psutil

from tilewright.errors import Error
from tilewright.turns.warden import Warden, tell
from tilewright.worker import Failed, Worker

T = TypeVar("T")
Run = Callable[[], Any]
Job = Callable[[], Run]  # loads an engine, and gives what is to be timed
Measure = Callable[[Run], float]  # takes one turn, and gives the seconds of a run

TURN_SECONDS = 0.1
_WAKING_SECONDS = 0.5

_loaded: list[Run] = []  # of one, in an engine's process


def mean_seconds(run: Run) -> float:
    run()  # refills the caches and wakes the threads
    start, calls = time.perf_counter(), 0
    while time.perf_counter() - start < TURN_SECONDS:
        run()
        calls += 1
    return (time.perf_counter() - start) / calls


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    """How many times as fast we were in each round, within which the machine drifts little."""
    return [their_time / our_time for our_time, their_time in zip(ours, theirs, strict=True)]


def speedup(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return statistics.median(ratios(ours, theirs))


class _Engine(NamedTuple):
    name: str
    worker: Worker
    process: psutil.Process


class Race:
    """Jobs and measures must be importable. Leaving the `with` block ends every process."""

    def __init__(self) -> None:
        self._engines: list[_Engine] = []
        self._workers: list[Worker] = []
        self._caller = ThreadPoolExecutor(1)
        with _guarding():
            self._warden = Warden()

    def __enter__(self) -> "Race":
        return self

    def __exit__(self, *_: object) -> None:
        with ExitStack() as stack:
            # First, since only a living worker's children can be found.
            self._warden.close()
            for worker in self._workers:
                stack.enter_context(worker).close()  # which ends any call in progress
            self._caller.shutdown()

    def add(self, name: str, job: Job) -> Any:
        """Loads an engine in a new process, and gives the result of its first run."""
        self._workers.append(worker := Worker(__name__))
        # Asked for, since in Windows' virtual environments the child is only a launcher.
        pid = self._call(name, worker, os.getpid)
        with _guarding():
            engine = _Engine(name, worker, self._warden.guard(pid))
        result = self._call(name, worker, _load, job)
        tell(engine.process, psutil.Process.suspend)
        self._engines.append(engine)
        return result

    def round(self, measure: Measure = mean_seconds) -> list[float]:
        """Gives each engine a turn, in the order in which they were added."""
        times = []
        for name, worker, process in self._engines:
            tell(process, psutil.Process.resume)
            times.append(self._call(name, worker, _take_turn, name, measure))
            tell(process, psutil.Process.suspend)
        return times

    def _call(self, name: str, worker: Worker, function: Callable[..., T], *arguments: Any) -> T:
        # In another thread, since on Windows Ctrl-C interrupts neither a read nor a long wait.
        call = self._caller.submit(worker.call, math.inf, function, *arguments)
        while not call.done():
            wait([call], _WAKING_SECONDS)
        try:
            return call.result()
        except Failed as failed:
            raise _crash(name, _gist(failed.failure.message)) from failed


@contextmanager
def _guarding() -> Iterator[None]:
    try:
        yield
    except (OSError, psutil.Error) as error:
        raise Error(f"Cannot guard the engines' processes: {error}. Race again.") from None


def _gist(message: str) -> str:
    """A traceback ends with the cause, and the report of a death begins with it."""
    lines = message.splitlines()
    return lines[-1 if message.startswith("Traceback") else 0].rstrip(".")


def _crash(name: str, cause: str) -> Error:
    return Error(f"{name} crashed. {cause}. If memory ran out, use smaller sizes.")


def _load(job: Job) -> Any:
    _loaded.append(run := job())
    return run()


def _take_turn(name: str, measure: Measure) -> float:
    if not _loaded:  # so the worker has started afresh
        raise _crash(name, "The process was killed between its turns")
    return measure(_loaded[0])
