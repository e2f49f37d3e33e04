"""Builds candidates in parallel, and then measures them while the builders are idle."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass, replace
from queue import LifoQueue
from typing import Any, Protocol, TypeVar

from tilewright.compiler.options import Options
from tilewright.hardware.cores import usable_cpus
from tilewright.records.entries import Config, Failure, Hardware, Timing, Trial
from tilewright.tuner import bench, racing
from tilewright.tuner.bench import Effort
from tilewright.tuner.tasks import Candidate, Task
from tilewright.worker import STARTING_SECONDS, Failed, Worker

T = TypeVar("T")
U = TypeVar("U")

_MOST_BUILDERS = 16
# The default's first run also makes the sample values, and nothing is known of its speed.
_PATIENCE_WITH_DEFAULT = 6
# A candidate may be this many times slower than the default before it counts as hanging.
_MOST_SLOWDOWN = 20


class Devices(Protocol):
    """Where measurements run. Each device does one thing at a time."""

    @property
    def count(self) -> int: ...

    def call(self, limit: float, function: Callable[..., T], *arguments: Any) -> T: ...

    def close(self) -> None: ...


class Workers:
    """Processes on this machine, each of which starts when it is first needed."""

    def __init__(self, count: int) -> None:
        self.count, self._all = count, [Worker(racing.__name__) for _ in range(count)]
        self._idle: LifoQueue[Worker] = LifoQueue()
        for worker in self._all:
            self._idle.put(worker)

    @contextmanager
    def idle_worker(self) -> Iterator[Worker]:
        worker = self._idle.get()
        try:
            yield worker
        finally:
            self._idle.put(worker)

    def call(self, limit: float, function: Callable[..., T], *arguments: Any) -> T:
        with self.idle_worker() as worker:
            return worker.call(limit, function, *arguments)

    def close(self) -> None:
        for worker in self._all:
            worker.close()


@dataclass(frozen=True, eq=False)
class Request:
    task: Task
    config: Config
    effort: Effort


@dataclass(frozen=True, eq=False)
class Measurement:
    request: Request
    trial: Trial
    turns: Sequence[Timing] = ()
    is_built: bool = True

    @property
    def ratios(self) -> list[float]:
        return [turn.ratio for turn in self.turns]

    @property
    def ratio(self) -> float:
        return self.trial.outcome.ratio if isinstance(self.trial.outcome, Timing) else math.inf


class Lab:
    def __init__(
        self,
        devices: Devices,
        options: Options,
        timeout: float,
        builders: int | None = None,
        build_timeout: float | None = None,
    ) -> None:
        self.devices, self.options, self.timeout = devices, options, timeout
        self._build_timeout = build_timeout or timeout
        self.hardware = Hardware.of(options.machine, options.threads)
        self.builders = Workers(builders or min(usable_cpus(), _MOST_BUILDERS))
        self._built: dict[tuple[Task, Config], Candidate] = {}  # the defaults, and what beat them
        self._default_seconds: dict[Task, float] = {}

    def close(self) -> None:
        self.builders.close()

    def measure(
        self, requests: Sequence[Request], deadline: float = math.inf
    ) -> Iterator[Measurement]:
        """Gives each as soon as it is done. A task's default must have been measured before.

        What has not begun at the `deadline` is left out.
        """
        built = []
        for request, outcome in _in_parallel(self._build, requests, self.builders.count, deadline):
            if isinstance(outcome, Failure):
                yield replace(self._measurement(request, outcome), is_built=False)
            else:
                built.append((request, outcome))
        for (request, candidate), result in _in_parallel(self._run, built, self.devices.count):
            if isinstance(result, Failure):
                yield self._measurement(request, result)
            else:
                # The median ratio cancels the machine's drift.
                seconds = statistics.median(turn.default_seconds for turn in result)
                ratio = statistics.median(turn.ratio for turn in result)
                self._default_seconds[request.task] = seconds
                if ratio < 1:
                    self._built[request.task, request.config] = candidate
                yield self._measurement(request, Timing(seconds * ratio, seconds), result)

    def _measurement(
        self, request: Request, outcome: Timing | Failure, turns: Sequence[Timing] = ()
    ) -> Measurement:
        trial = Trial(request.task.entry.task, self.hardware, request.config, outcome)
        return Measurement(request, trial, turns)

    def _build(self, request: Request) -> Candidate:
        task, is_default = request.task, request.config == request.task.default
        if candidate := self._built.get((task, request.config)):
            return candidate
        limit = self._build_timeout * (_PATIENCE_WITH_DEFAULT if is_default else 1)
        with self.builders.idle_worker() as worker:
            worker.call(STARTING_SECONDS, task.import_modules)
            candidate = worker.call(limit, bench.build, task, request.config, self.options)
        if is_default:
            self._built[task, task.default] = candidate
        return candidate

    def _run(self, built: tuple[Request, Candidate]) -> list[Timing]:
        request, candidate = built
        task, effort = request.task, request.effort
        if (seconds := self._default_seconds.get(task)) is None:
            limit = self.timeout * _PATIENCE_WITH_DEFAULT
        else:
            limit = (
                self.timeout + (effort.least_turns * effort.calls + 1) * _MOST_SLOWDOWN * seconds
            )
        arguments = (task, self._built[task, task.default], candidate, self.options, effort)
        limit += effort.seconds + effort.most_turns * effort.turn_seconds
        return self.devices.call(limit, bench.measure, *arguments)


def _in_parallel(
    function: Callable[[T], U], items: Sequence[T], width: int, deadline: float = math.inf
) -> Iterator[tuple[T, U | Failure]]:
    def attempt(item: T) -> list[tuple[T, U | Failure]]:
        try:
            return [(item, function(item))] if time.monotonic() < deadline else []
        except Failed as failed:
            return [(item, failed.failure)]

    threads = ThreadPoolExecutor(width)
    try:
        for future in as_completed([threads.submit(attempt, item) for item in items]):
            yield from future.result()
    finally:
        # A job in progress ends when its process is closed.
        threads.shutdown(wait=False, cancel_futures=True)
