"""The pool's own promises, with tasks written in Python or in LLVM IR."""

import ctypes
import random
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int, c_int64, c_void_p
from threading import Barrier, Event, get_ident

import numpy as np
import pytest
from models import run_apart

from tilewright.runtime import abi, interpreter, pool

Task = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64, c_int64, c_int64)
Parallel = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_void_p, c_int64)
Wait = ctypes.CFUNCTYPE(c_int, c_void_p, c_int64, c_int)
PATIENCE_SECONDS = 60
ASLEEP_SECONDS = 0.1


@pytest.fixture(autouse=True)
def new_pool(monkeypatch):
    """For each test, so that one with few workers or cores can be had."""
    monkeypatch.setattr(pool, "_pools", [])


def run_loop(threads, task, count, closure=None):
    silence = c_int64()
    context = abi.Context(alarm=ctypes.addressof(silence))
    pool.attach(context, threads)
    Parallel(context.parallel)(ctypes.byref(context), task, closure, count)


def pieces_of(threads, count, action=lambda rank: None):
    """The first task, the end, the rank and the thread of each."""
    pieces = []

    def task(_context, _closure, begin, end, rank):
        action(rank)
        pieces.append((begin, end, rank, get_ident()))

    run_loop(threads, Task(task), count)
    return sorted(pieces)


def team_of(threads, size):
    """The threads of a loop in which none goes on until that many have come."""
    meeting, ranks = Barrier(size), set()

    def meet(rank):
        if rank not in ranks:
            ranks.add(rank)
            meeting.wait(PATIENCE_SECONDS)

    pieces = pieces_of(threads, threads, meet)
    assert ranks == set(range(size)) and not meeting.broken
    return {thread for *_, thread in pieces}


# The closure counts the threads in each rank, and then each task's runs. Sharing a rank adds more.
COUNTING = """
define void @count(ptr %context, ptr %closure, i64 %begin, i64 %end, i64 %rank) {
entry:
  %users = getelementptr i64, ptr %closure, i64 %rank
  %others = atomicrmw add ptr %users, i64 1 monotonic
  %step = add i64 %others, 1
  br label %task
task:
  %number = phi i64 [%begin, %entry], [%next, %task]
  %runs = getelementptr [1024 x i64], ptr %closure, i64 1, i64 %number
  %before = atomicrmw add ptr %runs, i64 %step monotonic
  %next = add i64 %number, 1
  %has_more = icmp slt i64 %next, %end
  br i1 %has_more, label %task, label %done
done:
  %left = atomicrmw sub ptr %users, i64 1 monotonic
  ret void
}
"""


def count_tasks(callers, loops):
    pool.usable_cores = lambda: 70
    task = interpreter.link_for_ever(COUNTING, ["count"])["count"]

    def call(seed):
        draw = random.Random(seed)
        for _ in range(int(loops)):
            threads, count = draw.randint(2, 70), int(2 ** draw.uniform(0, 14))
            counters = np.zeros(1024 + count + 1, np.int64)
            run_loop(threads, task, count, counters.ctypes.data)
            assert counters[1024:-1].all() and counters.sum() == count

    with ThreadPoolExecutor(int(callers)) as threads:
        list(threads.map(call, range(int(callers))))


@pytest.mark.parametrize(
    ("callers", "loops"),
    [(5, 100), *(pytest.param(n, 30_000 // n, marks=pytest.mark.full) for n in (1, 80))],
)
def test_each_task_runs_once_and_no_two_threads_share_a_rank(callers, loops):
    run_apart(count_tasks, callers, loops)


@pytest.mark.parametrize(("threads", "count"), [(2, 1000), (5, 3), (17, 18)])
def test_pieces_cover_the_loop_and_stay_within_the_team(threads, count):
    begins, ends, ranks, _ = zip(*pieces_of(threads, count), strict=True)
    assert (*begins, count) == (0, *ends)
    assert max(ranks) < min(threads, count)
    assert len(begins) <= 40 * threads


def test_all_sleepers_are_woken():
    for threads in (2, 6, 23):
        time.sleep(ASLEEP_SECONDS)
        assert len(team_of(threads, threads)) == threads


def test_workers_that_never_come_hold_nobody_up(monkeypatch):
    monkeypatch.setattr(interpreter, "start_thread", lambda *_: True)
    assert {rank for _, _, rank, _ in pieces_of(40, 300)} == {0}


def test_the_children_of_a_late_worker_are_woken(monkeypatch):
    start, absent = interpreter.start_thread, [True, False, True, True]
    monkeypatch.setattr(
        interpreter, "start_thread", lambda *job: (absent and absent.pop(0)) or start(*job)
    )
    pieces_of(21, 21)
    time.sleep(ASLEEP_SECONDS)
    has_come = Event()  # a child of rank 3, which is absent
    pieces_of(21, 2100, lambda rank: has_come.set() if 13 <= rank <= 16 else has_come.wait(0.05))
    assert has_come.is_set()


@pytest.mark.parametrize(("cores", "threads", "expected"), [(8, 8, 4), (16, 4, 4), (2, 2, 1)])
def test_callers_divide_the_cores(monkeypatch, cores, threads, expected):
    """The other caller stays in its loop, but keeps no worker there."""
    monkeypatch.setattr(pool, "usable_cores", lambda: cores)
    has_started, may_end = Event(), Event()

    def linger(rank):
        if not rank:
            has_started.set()
        (has_started if rank else may_end).wait(PATIENCE_SECONDS)

    with ThreadPoolExecutor(1) as other:
        other.submit(pieces_of, threads, threads, linger)
        has_started.wait(PATIENCE_SECONDS)
        pieces_of(threads, threads)  # after which the pool knows of two callers
        assert len(team_of(threads, expected)) == expected
        may_end.set()
    assert len(team_of(threads, threads)) == threads


def test_more_callers_than_boards():
    callers = 70
    with ThreadPoolExecutor(callers) as threads:
        meeting, calling = Barrier(callers), set()

        def meet(rank):
            if rank:  # a worker leaves a task to its caller
                time.sleep(0.001)
            elif get_ident() not in calling:
                calling.add(get_ident())
                meeting.wait(PATIENCE_SECONDS)

        loops = list(threads.map(lambda _: pieces_of(2, 1000, meet), range(callers)))
    assert not meeting.broken
    assert all(sum(end - begin for begin, end, *_ in pieces) == 1000 for pieces in loops)


def wait_for_a_slow_worker():
    wait, timeouts, has_started = Wait(ctypes.cast(interpreter.wait, c_void_p).value), [], Event()
    pool_wait = Wait(lambda *given: timeouts.append(given[1]) or wait(*given))
    interpreter.new_semaphore = [interpreter.new_semaphore()].pop
    interpreter.wait = pool_wait

    def dawdle(rank):
        if rank:
            has_started.set()
            time.sleep(0.2)
        has_started.wait()

    pieces_of(2, 2, dawdle)
    time.sleep(ASLEEP_SECONDS)
    assert set(timeouts) <= {-1}


def test_a_caller_waits_for_a_worker_without_a_timer():
    """Windows would round even the shortest timed wait up to about 16 ms."""
    run_apart(wait_for_a_slow_worker)
