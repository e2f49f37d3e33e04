"""Times each task of a model's parallel loops, what lies between the loops, and the pool itself."""

import ctypes
import time
from ctypes import c_int64, c_void_p
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from string import Template
from unittest import mock

import numpy as np

from tilewright.runtime import abi, interpreter, pool

LOOP, TASKS, KERNEL = range(3)
# In one loop. Tasks beyond that are timed in groups, since a reading could outlast one of them.
MOST_READINGS = 1024
# Far longer than it takes to start a loop, so that each thread gets one of two such tasks.
_IDLE_SECONDS = 5e-6
_TIMED_LOOPS = 5000
_PATIENCE_SECONDS = 20


@dataclass(frozen=True)
class Loop:
    counts: np.ndarray  # of tasks, from 0 to all
    seconds: np.ndarray  # that so many take, from the first one on

    @property
    def count(self):
        return int(self.counts[-1])

    def seconds_between(self, begin, end):
        before, after = np.interp((begin, end), self.counts, self.seconds)
        return after - before


@dataclass(frozen=True)
class Call:
    """Of a kernel."""

    step: int
    serial_seconds: float
    loops: list[Loop]

    @property
    def seconds(self):
        return self.serial_seconds + sum(loop.seconds[-1] for loop in self.loops)


def time_calls(run, threads, repeats):
    """`run` makes one native call, the same each time, whose kernels cut their work for so many
    `threads`. Each part of it gets its least time."""
    events = _events(run, threads, _log_of(run, threads, np.zeros((1, 3), np.int64)))
    cycles = np.diff(events[:, 2])
    for _ in range(repeats - 1):
        again = _events(run, threads, len(events))
        if not np.array_equal(again[:, :2], events[:, :2]):
            raise SystemExit("The model's loops differ from run to run, so they cannot be timed.")
        cycles = np.minimum(cycles, np.diff(again[:, 2]))
    return list(_calls(events[1:, :2].tolist(), (cycles / _cycles_per_second()).tolist()))


def loop_seconds():
    """What it costs to start and end a loop on two threads, if two cores are free."""
    silence, length = c_int64(), round(_IDLE_SECONDS * _cycles_per_second())
    context = abi.Context(alarm=ctypes.addressof(silence))
    pool.attach(context, 2)
    time_loop = _function("time_loop", c_void_p, c_int64)
    shared, deadline = [], time.monotonic() + _PATIENCE_SECONDS
    while len(shared) < _TIMED_LOOPS:
        if (cycles := time_loop(ctypes.byref(context), length)) < 2 * length:
            shared.append(cycles)
        if time.monotonic() > deadline:
            raise SystemExit("No second core is free to time the pool. Give --loop-cost.")
    return (np.median(shared) - length) / _cycles_per_second()


def _calls(events, durations):
    serial, readings = 0.0, []
    for (kind, number), seconds in zip(events, durations, strict=True):
        if kind == TASKS:
            readings[-1].append((number, readings[-1][-1][1] + seconds))
            continue
        serial += seconds
        if kind == LOOP:
            readings.append([(0, 0.0)])
        else:
            yield Call(number, serial, [Loop(*np.array(loop).T.copy()) for loop in readings])
            serial, readings = 0.0, []


def _events(run, threads, count):
    events = np.full((count, 3), -1, np.int64)  # written, so that no page faults while it is timed
    return events[: _log_of(run, threads, events)]


def _log_of(run, threads, events):
    """Runs with our clocks in place of the pool, and gives the number of events."""
    log, due = np.array([0, len(events), events.ctypes.data], np.int64), c_int64(1)

    def call(entry, context, buffers, sizes):
        timed = abi.Context.from_buffer_copy(context)
        timed.parallel, timed.pool = _code()["parallel"], log.ctypes.data
        timed.attend, timed.alarm, timed.step = _code()["attend"], ctypes.addressof(due), -1
        timed.threads = threads
        enter, note = abi.Entry(entry), _function("note", c_void_p, c_int64, c_int64)
        note(ctypes.byref(timed), KERNEL, -1)
        enter(timed, buffers, sizes)
        context.error, context.step = timed.error, timed.step

    with mock.patch.object(interpreter, "call", call):
        run()
    return int(log[0])


@cache
def _cycles_per_second():
    cycles = _function("cycles")
    first, start = cycles(), time.perf_counter()
    time.sleep(0.2)
    return (cycles() - first) / (time.perf_counter() - start)


def _function(name, *parameters):
    return ctypes.CFUNCTYPE(c_int64, *parameters)(_code()[name])


@cache
def _code():
    text = Template(Path(__file__).with_suffix(".ll").read_text(encoding="utf-8"))
    source = text.substitute(
        abi.OFFSETS, LOOP=LOOP, TASKS=TASKS, KERNEL=KERNEL, MOST_READINGS=MOST_READINGS
    )
    return interpreter.link_for_ever(source, ["note", "parallel", "attend", "cycles", "time_loop"])
