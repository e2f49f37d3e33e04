"""The jobs that build and measure one candidate. They run in worker processes.

A job brings all that it needs, so any worker can take it. What is kept here only saves time.
"""

import math
import statistics
import time
import traceback
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import psutil

from tilewright.compiler.options import Options
from tilewright.errors import Error, ScheduleError
from tilewright.records.entries import Config, Fault, Hardware, Timing
from tilewright.runtime.devices.interface import Choice
from tilewright.runtime.executable import Executable
from tilewright.runtime.memory import Array, aligned, allocate
from tilewright.runtime.pool import thread_count
from tilewright.target import Machine, Target
from tilewright.te.kernels import check_rounds
from tilewright.tuner import samples
from tilewright.tuner.tasks import Candidate, KernelTask, Operand, Task
from tilewright.worker import Failed

# More than any last-level cache holds of one process.
_MOST_COLD_BYTES = 256 << 20
_MOST_KEPT_BYTES = 2 << 30
_CACHE_LINE = 64


@dataclass(frozen=True)
class Effort:
    """How long a candidate and the default run in turn."""

    seconds: float = 0.025
    least_turns: int = 3
    most_turns: int = 16
    hopeless: float = math.inf  # a ratio that is not worth knowing exactly
    # A candidate's turn has at least this many calls, and lasts at least this long.
    calls: int = 1
    turn_seconds: float = 0

    @classmethod
    def counted(cls, number: int, repeat: int, min_repeat_ms: float) -> "Effort":
        """In TVM's terms."""
        check_rounds(number, repeat, min_repeat_ms)
        return cls(0, repeat, repeat, math.inf, number, min_repeat_ms / 1000)


@cache
def machine_here(target: str | Target, device: Choice, threads: int | None) -> tuple[Machine, int]:
    return Machine(target, device), thread_count(threads)


def build(task: Task, config: Config, options: Options) -> Candidate:
    try:
        return task.build(config, options)
    except ScheduleError as error:
        raise Failed(Fault.INVALID_CONFIG, str(error)) from None
    except Error as error:
        raise Failed(Fault.COMPILE_ERROR, str(error)) from None
    except Exception as error:
        message = f"{type(error).__name__}: {error}\n{traceback.format_exc().strip()}"
        raise Failed(Fault.COMPILE_ERROR, message) from None


def measure(
    task: Task, default: Candidate, candidate: Candidate, options: Options, effort: Effort
) -> list[Timing]:
    """Checks the candidate, and times it in turn with the default."""
    check_hardware(options)
    setting = (options.machine.target, options.machine.device, options.threads)
    key = (task.entry.task, task.entry.sizes, default.config, setting)
    rival: _Subject = _kept(key, partial(_Subject, task, default, options))
    subject = _Subject(task, candidate, options)
    if len(subject.results) != len(rival.results):
        raise Failed(Fault.WRONG_ANSWER, "It has another number of results than the default.")
    for actual, expected in zip(subject.results, rival.results, strict=True):
        if complaint := samples.difference(actual, expected):
            raise Failed(Fault.WRONG_ANSWER, complaint)

    # Both write to the same memory, as neighbours in a model do, so neither finds it colder.
    scribbled = [_kept(("results", o), partial(aligned, o.shape, o.dtype)) for o in rival.filled]
    turns: list[Timing] = []
    end = time.perf_counter() + effort.seconds
    rival.time(scribbled)
    while len(turns) < effort.least_turns or (
        len(turns) < effort.most_turns and time.perf_counter() < end
    ):
        turns.append(
            _turn(partial(subject.time, scribbled), partial(rival.time, scribbled), effort)
        )
        if len(turns) > 1 and all(turn.ratio > effort.hopeless for turn in turns):
            break
    return turns


def _turn(subject: Callable[[], float], rival: Callable[[], float], effort: Effort) -> Timing:
    """The mean time of each. A default that is much slower makes fewer calls."""
    start, own = time.perf_counter(), [subject()]
    while len(own) < effort.calls or time.perf_counter() < start + effort.turn_seconds:
        own.append(subject())
    end, theirs = 2 * time.perf_counter() - start, [rival()]
    while len(theirs) < effort.calls and time.perf_counter() < end:
        theirs.append(rival())
    return Timing(statistics.fmean(own), statistics.fmean(theirs))


def check_hardware(options: Options) -> None:
    """A worker may join a fleet under a key that other hardware has too."""
    wanted = Hardware.of(options.machine, options.threads)
    here = Hardware.of(
        *machine_here(options.machine.target, options.machine.device, options.threads)
    )
    if here != wanted:
        raise Error(f"A worker has {here}, but the run is for {wanted}. Give it a key of its own.")


@contextmanager
def blamed(kind: Fault) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Failed(kind, str(error)) from None


class _Subject:
    """A candidate that is loaded, and has run once on the sample values."""

    def __init__(self, task: Task, candidate: Candidate, options: Options) -> None:
        self._executable = Executable(candidate.program, options.threads, options.machine.device)
        with blamed(Fault.COMPILE_ERROR):  # OpenCL's drivers compile only now
            self._is_on_gpu = self._executable.device is not None
        self._operands = candidate.operands
        self._model_bytes = task.model_bytes if isinstance(task, KernelTask) else 0
        self.filled = [operand for operand in candidate.operands if operand.is_result]
        self.results = [aligned(operand.shape, operand.dtype) for operand in self.filled]
        for result in self.results:
            result.reshape(-1).view(np.uint8).fill(0xFF)  # NaN, so that a missing store shows

        def values(operand: Operand) -> Array:
            if operand.packing:
                return _kept(operand, lambda: task.pack(candidate.config, operand, options, values))
            return _kept(operand, lambda: samples.sample(operand))

        self._arrays = {o: values(o) for o in self._operands if not o.is_result}
        self._run(self.results)
        self.nbytes = sum(result.nbytes for result in self.results)

    def time(self, results: list[Array]) -> float:
        for operand in () if self._is_on_gpu else self._operands:
            if operand.packing:
                self._arrays[operand] = _cold_memory(self._model_bytes).next(self._arrays[operand])
        return self._run(results)

    def _run(self, results: list[Array]) -> float:
        arrays, seconds = self._arrays | dict(zip(self.filled, results, strict=True)), np.zeros(1)
        with blamed(Fault.DEVICE_LOST if self._is_on_gpu else Fault.CRASH):
            self._executable.run([arrays[operand] for operand in self._operands], seconds=seconds)
        return max(float(seconds[0]), 1e-9)


class _ColdMemory:
    """Stands in for a model's weights, whose values do not affect the time.

    It is as large as they are, and is handed out in order. So a kernel finds its part in the same
    level of the memory as it would in the model, and nothing has to be flushed.
    """

    def __init__(self, size: int) -> None:
        self._cursor, self._bytes = 0, self._filled(size)

    def next(self, like: Array) -> Array:
        if like.nbytes > len(self._bytes):
            self._bytes = self._filled(like.nbytes)
        start = self._cursor if self._cursor + like.nbytes <= len(self._bytes) else 0
        self._cursor = start + like.nbytes + -like.nbytes % _CACHE_LINE
        return self._bytes[start : start + like.nbytes].view(like.dtype).reshape(like.shape)

    @staticmethod
    def _filled(size: int) -> Array:
        block = allocate(size + -size % _CACHE_LINE, "Stand-ins for the weights")
        block.view(np.float32).fill(0.01)
        return block


@lru_cache(maxsize=1)
def _cold_memory(model_bytes: int) -> _ColdMemory:
    return _ColdMemory(min(model_bytes, _MOST_COLD_BYTES))


_store: OrderedDict[Hashable, Any] = OrderedDict()


def _kept(key: Hashable, make: Callable[[], Any]) -> Any:
    """What was used longest ago is dropped once memory is short."""
    if key not in _store:
        made = make()
        room = min(_MOST_KEPT_BYTES, psutil.virtual_memory().total // 8) - made.nbytes
        while _store and sum(kept.nbytes for kept in _store.values()) > room:
            _store.popitem(last=False)
        _store[key] = made
    _store.move_to_end(key)
    return _store[key]
