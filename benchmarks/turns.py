"""Times several engines against each other on a machine whose speed drifts.

Each stays loaded in its own process and is suspended while another runs, since spinning thread
pools slow each other down. They take short turns, and ratios are formed turn by turn.
"""

import math
import multiprocessing
import statistics
import sys
import time

import numpy as np
import psutil

TURNS, TURN_SECONDS = 40, 0.1
MOST_ERROR = 1e-4


class Unsupported(Exception):
    """A peer lacks an operator of the model."""


def mean_seconds(run):
    run()  # refills the caches and wakes the threads
    start, calls = time.perf_counter(), 0
    while time.perf_counter() - start < TURN_SECONDS:
        run()
        calls += 1
    return (time.perf_counter() - start) / calls


def race(jobs, turns=TURNS, measure=mean_seconds):
    """A job builds a function of no arguments. Gives each one's result, and its time by turn.

    A job that raises Unsupported has no result, and takes for ever.
    """
    context = multiprocessing.get_context("spawn")
    workers, results = [], []
    try:
        for job in jobs:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(job, measure, theirs))
            process.start()
            theirs.close()
            workers.append((psutil.Process(process.pid), ours))
            results.append(ours.recv())
            _tell(workers[-1][0], psutil.Process.suspend)
        times = [[_turn(*worker) for worker in workers] for _ in range(turns)]
    finally:
        for process, _ in workers:
            _tell(process, psutil.Process.kill)
    return results, np.array(times).T


def speedup(ours, theirs):
    return statistics.median(theirs / ours)


def milliseconds(times):
    median = statistics.median(times)
    return "unsupported" if math.isinf(median) else f"{median * 1000:.2f}"


def error(actual, expected):
    """The largest relative L2 error among the outputs."""
    pairs = zip(actual, expected, strict=True)
    return np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs])


def checked_error(actual, expected):
    """A wrong answer ends the benchmark."""
    if not (found := error(actual, expected)) <= MOST_ERROR:
        raise SystemExit(f"The result is off by {found:.1e}.")
    return found


def _tell(process, order):
    """An engine may be a program that its worker has started."""
    for member in [*process.children(), process]:
        order(member)


def _turn(process, connection):
    _tell(process, psutil.Process.resume)
    connection.send(True)
    seconds = connection.recv()
    _tell(process, psutil.Process.suspend)
    return seconds


def _serve(job, measure, connection):
    try:
        run = job()
    except Unsupported as reason:
        print(reason, file=sys.stderr, flush=True)
        connection.send(None)
        while connection.recv():
            connection.send(math.inf)
    connection.send(run())
    while connection.recv():
        connection.send(measure(run))
