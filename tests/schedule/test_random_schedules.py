"""Any schedule that is accepted computes what NumPy computes, and writes nowhere else."""

import random
from functools import partial

import numpy as np
import pytest
import random_schedules
from random_schedules import FORMULAS, add_stages, assert_right, random_sizes, rearrange_loops

from tilewright import te
from tilewright.runtime import host
from tilewright.target import Machine

TARGETS = ["llvm", "llvm -mcpu=haswell", "llvm -mcpu=x86-64"]


def random_schedule(inputs, outputs, chance):
    schedule = te.create_schedule(outputs)
    add_stages(schedule, chance)
    for stage in schedule.stages:
        rearrange_loops(stage, chance)

    attempt = partial(random_schedules.attempt, schedule, inputs + outputs)
    for number, stage in reversed(list(enumerate(schedule.stages))):
        later = [s for s in schedule.stages[number + 1 :] if not s.is_inlined]
        if chance.random() < 0.2:
            attempt(stage, "compute_inline")
        for _ in range(2):
            if later and not (stage.attachment or stage.is_inlined):
                parent = chance.choice(later)
                attempt(stage, "compute_at", parent, chance.choice(parent.leaves))
    unrolled = 0
    for stage in chance.sample(schedule.stages, len(schedule.stages)):
        if chance.random() < 0.6:
            attempt(stage, "vectorize", chance.choice(stage.leaves[-2:]))
        if chance.random() < 0.3:
            attempt(stage, "parallel", chance.choice(stage.leaves))
        axis = chance.choice(stage.leaves)
        if unrolled < 2 and isinstance(axis.size, int) and axis.size <= 5:
            attempt(stage, "unroll", axis)
            unrolled += 1
        if chance.random() < 0.2:
            attempt(stage, "storage_align", chance.choice(stage.op.axis), 8, chance.randrange(3))
        if chance.random() < 0.2:
            axis, spread = (stage.leaves[0], chance.choice(stage.leaves))
            tensor = chance.choice(stage.op.input_tensors)
            attempt(stage, "prefetch", tensor, axis, 1, spread=spread)
    return schedule


def check(formula, seed):
    chance = random.Random(f"{formula.__name__} {seed}")
    target = TARGETS[seed % len(TARGETS)]
    if target != "llvm":
        is_x86 = host.architecture(host.triple()) == "x86_64"
        if not (is_x86 and Machine(target).vector_unit.features <= host.features()):
            pytest.skip(f"This CPU cannot run {target}")
    sizes = random_sizes(seed, chance)
    inputs, outputs, _ = formula(*sizes)
    schedule = random_schedule(inputs, outputs, chance)
    kernel = te.build(schedule, inputs + outputs, target, threads=2)
    assert_right(kernel, formula, sizes, te.lower(schedule, inputs + outputs), seed)


@pytest.mark.parametrize("seed", range(18))
@pytest.mark.parametrize("formula", FORMULAS)
def test_random_schedule(formula, seed):
    check(formula, seed)


@pytest.mark.full
@pytest.mark.parametrize("seed", range(18, 200))
@pytest.mark.parametrize("formula", FORMULAS)
def test_many_random_schedules(formula, seed):
    check(formula, seed)


@pytest.mark.parametrize("is_summed", [False, True])
def test_a_remainder_in_halves(is_summed):
    n = te.var()
    x, k = te.placeholder((n, 3), "int32"), te.reduce_axis((0, n if is_summed else 3))
    if is_summed:
        y = te.compute((3,), lambda i: te.sum(x[k, i], axis=k))
    else:
        sums = te.compute((n,), lambda i: te.sum(x[i, k], axis=k))
        y = te.compute((n,), lambda i: sums[i])
    schedule = te.create_schedule(y.op)
    tile, row = schedule[y].split(k if is_summed else y.op.axis[0], 12, tail="halve")
    schedule[y].unroll(row)
    if not is_summed:
        schedule[sums].compute_at(schedule[y], tile)
    assert str(te.lower(schedule, [x, y])).count("unrolled(") == 4  # of 12, 8, 4 and 2
    kernel = te.build(schedule, [x, y])
    for rows in range(26):
        values = np.arange(3 * rows, dtype=np.int32).reshape(rows, 3)
        kernel(values, result := np.full(3 if is_summed else rows, -1, np.int32))
        np.testing.assert_array_equal(result, values.sum(axis=0 if is_summed else 1))


@pytest.mark.parametrize("tails", [("peel", "mask"), ("mask", "peel"), ("peel", "peel")])
def test_a_tail_within_a_tail_is_summed_once(tails):
    x, k = te.placeholder((23,), "int32"), te.reduce_axis((0, 23))
    total = te.compute((1,), lambda _: te.sum(x[k], axis=k))
    schedule = te.create_schedule(total.op)
    outer, _ = schedule[total].split(k, 5, tail=tails[0])
    schedule[total].split(outer, 3, tail=tails[1])
    result = np.zeros(1, np.int32)
    te.build(schedule, [x, total])(np.arange(23, dtype=np.int32), result)
    assert result == sum(range(23))
