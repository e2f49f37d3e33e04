"""A tensor can be computed in the loops of one reader, and still serve the others."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
from random_schedules import assert_right, attempt, random_sizes, rearrange_loops

from tilewright import te


def centred_products(rows, columns, depth):
    """The reader that does not depend on the peaks comes first, and takes another row."""
    x, w = te.placeholder((rows, depth), name="x"), te.placeholder((depth, columns), name="w")
    k, p, q = (te.reduce_axis((0, size)) for size in (depth, columns, columns))
    sums = te.compute((rows, columns), lambda i, j: te.sum(x[i, k] * w[k, j], k), "sums")
    scores = te.compute((columns, rows), lambda j, i: sums[i, j] + 1, "scores")
    totals = te.compute((rows,), lambda i: te.sum(scores[p, te.max(i - 1, 0)], p), "totals")
    peaks = te.compute((rows,), lambda i: te.max(scores[q, i], axis=q), "peaks")
    out = te.compute(sums.shape, lambda i, j: totals[i] + scores[j, i] - peaks[i], "out")

    def reference(x, w):
        scores = x @ w + 1
        totals = scores.sum(1, keepdims=True)[np.maximum(np.arange(len(x)) - 1, 0)]
        return [totals + scores - scores.max(1, keepdims=True, initial=-np.inf)]

    return [x, w], [out], reference


def named_stages(*sizes):
    inputs, outputs, _ = centred_products(*sizes)
    schedule = te.create_schedule(outputs)
    stages = {stage.name: stage for stage in schedule.stages}
    return SimpleNamespace(schedule=schedule, arguments=inputs + outputs, **stages)


@pytest.mark.parametrize("seed", range(24))
def test_every_reader_finds_what_it_needs(seed):
    chance = random.Random(seed)
    sizes = random_sizes(seed, chance)
    t = named_stages(*sizes)
    for stage in t.schedule.stages:
        rearrange_loops(stage, chance)
    if seed % 3:
        loop = chance.choice(t.out.leaves)
        t.peaks.compute_at(t.out, loop)
        t.totals.compute_at(t.out, loop)
    t.scores.compute_at(t.peaks, chance.choice(t.peaks.leaves))
    attempt(t.schedule, t.arguments, t.sums, "compute_at", t.scores, chance.choice(t.scores.leaves))
    attempt(t.schedule, t.arguments, t.out, "parallel", t.out.leaves[0])
    kernel = te.build(t.schedule, t.arguments, threads=2)
    assert_right(kernel, centred_products, sizes, te.lower(t.schedule, t.arguments), seed)


@pytest.fixture
def t():
    t = named_stages(5, 7, 3)
    t.scores.compute_at(t.peaks, t.peaks.leaves[-1])
    return t


def test_one_loop_does_the_work_of_two(t):
    lines = te.lower(t.schedule, t.arguments).splitlines()
    (number,) = (n for n, line in enumerate(lines) if line.strip().startswith("scores["))
    assert lines[number + 1].strip().startswith("peaks[")


@pytest.mark.parametrize(
    ("mistake", "demand"),
    [
        (lambda t: t.scores.compute_at(t.totals, t.totals.leaves[0]), "read each element once"),
        (lambda t: t.scores.compute_at(t.out, t.out.leaves[0]), "and nothing else"),
        (lambda t: t.peaks.parallel(t.peaks.leaves[0]), "no parallel loop"),
        (lambda t: t.peaks.needed_where(t.peaks.leaves[1] < 3), "skip no more than scores"),
        (lambda t: t.peaks.compute_at(t.out, t.out.leaves[0]), "around all the readers"),
    ],
)
def test_a_reader_that_might_leave_gaps_is_refused(t, mistake, demand):
    mistake(t)
    with pytest.raises(te.ScheduleError, match=f"reads it outside that loop.*{demand}"):
        te.lower(t.schedule, t.arguments)


@pytest.mark.parametrize("span", [(0, 6), (1, 7)])
def test_a_reduction_over_a_part_is_refused(span):
    x, k = te.placeholder((7,)), te.reduce_axis(span)
    doubled = te.compute((7,), lambda i: 2 * x[i])
    total = te.compute((1,), lambda _: te.sum(doubled[k], k))
    y = te.compute((7,), lambda i: doubled[i] - total[0])
    schedule = te.create_schedule(y.op)
    schedule[doubled].compute_at(schedule[total], k)
    with pytest.raises(te.ScheduleError, match="read each element once"):
        te.lower(schedule, [x, y])


def test_a_gpu_keeps_nothing(t):
    t.out.bind(t.out.leaves[0], te.thread_axis("blockIdx.x"))
    with pytest.raises(te.ScheduleError, match="run on a CPU"):
        te.lower(t.schedule, t.arguments)
