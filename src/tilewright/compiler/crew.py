"""The processes that share one compilation. Threads cannot: LLVM and Python each have a lock."""

import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, as_completed
from pathlib import Path
from typing import Any, TypeVar

from tilewright.hardware.cores import usable_cpus
from tilewright.worker import Worker

T = TypeVar("T")

# Each takes about 150 MB. Beyond this many, what the caller does alone takes most of the time.
MOST_WORKERS = 7
# Starting one takes as long as this many kernels.
_JOBS_PER_WORKER = 6
_JOBS_MODULE = "tilewright.compiler.orders"


class Crew:
    """The caller works too, and never waits for a worker to start. So a crew that cannot start, or
    loses a worker, only costs time."""

    def __init__(self, threads: int) -> None:
        # Where Python is frozen or embedded, the executable is the application itself.
        is_python = Path(sys.executable or "").name.lower().startswith("python")
        can_start = is_python and not getattr(sys, "frozen", False)
        self._most = min(threads - 1, usable_cpus() - 1, MOST_WORKERS) if can_start else 0
        self._workers: list[Worker] = []
        self._jobs: deque[tuple[Callable[[Any], Any], Any, Future[Any]]] = deque()
        self._posted, self._is_closed = threading.Semaphore(0), False

    def __enter__(self) -> "Crew":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self, count: int = MOST_WORKERS) -> None:
        while len(self._workers) < min(count, self._most) and not self._is_closed:
            worker = Worker(_JOBS_MODULE)
            try:
                threading.Thread(target=self._feed, args=(worker,), daemon=True).start()
            except RuntimeError:  # the system allows no more threads
                return
            self._workers.append(worker)

    def close(self) -> None:
        self._is_closed = True
        while self._workers:
            self._posted.release()
            self._workers.pop().close()

    def share(
        self, function: Callable[[Any], T], jobs: Sequence[Any]
    ) -> Iterator[tuple[int, T | None]]:
        """Gives each job's number once, with a worker's result, or None for the caller to do it.

        The caller also gets each job that failed, so that it meets any error in its own process.
        """
        self.start(len(jobs) // _JOBS_PER_WORKER)
        numbers: dict[Future[T | None], int] = {Future(): number for number in range(len(jobs))}
        self._jobs.extend((function, jobs[number], future) for future, number in numbers.items())
        if jobs:
            self._posted.release(len(jobs))
        running = []
        for future, number in numbers.items():
            if future.cancel():
                yield number, None
            elif future.done():
                yield number, future.result()
            else:
                running.append(future)
        for future in as_completed(running):
            yield numbers[future], future.result()

    def _feed(self, worker: Worker) -> None:
        future: Future[Any] = Future()
        try:
            with worker:
                worker.start()
                while self._posted.acquire() and not self._is_closed:
                    function, job, future = self._jobs.popleft()
                    if future.set_running_or_notify_cancel():
                        future.set_result(worker.call(math.inf, function, job))
        except Exception:  # whatever it was, the caller can do without this worker
            if future.running():
                future.set_result(None)
