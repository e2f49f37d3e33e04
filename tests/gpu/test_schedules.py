"""Users' own schedules on a GPU."""

import random
from functools import partial

import numpy as np
import pytest
import random_schedules
from random_schedules import FORMULAS, add_stages, assert_right, random_sizes, rearrange_loops

from tilewright import te

BLOCKS = ["blockIdx.x", "blockIdx.y", "blockIdx.z"]
THREADS = ["threadIdx.x", "threadIdx.y", "threadIdx.z"]


def random_schedule(inputs, outputs, chance):
    schedule = te.create_schedule(outputs)
    add_stages(schedule, chance)
    attempt = partial(random_schedules.attempt, schedule, inputs + outputs)
    for number, stage in reversed(list(enumerate(schedule.stages))):
        rearrange_loops(stage, chance)
        later = [s for s in schedule.stages[number + 1 :] if not s.is_inlined]
        for _ in range(3):
            if later and not stage.attachment:
                parent = chance.choice(later)
                attempt(stage, "compute_at", parent, chance.choice(parent.leaves))
        if chance.random() < 0.6:
            attempt(stage, "set_scope", chance.choice(["shared", "shared", "warp"]))
        if chance.random() < 0.4:
            stage.double_buffer()
        for tag in chance.sample(BLOCKS, 2) + THREADS[: chance.randint(1, 2)]:
            axis = chance.choice(stage.leaves)
            if tag in BLOCKS or (isinstance(axis.size, int) and axis.size <= 19):
                attempt(stage, "bind", axis, te.thread_axis(tag))
        if chance.random() < 0.4:
            attempt(stage, "vectorize", stage.leaves[-1])
    return schedule


def check(formula, seed, options):
    chance = random.Random(f"{formula.__name__} {seed}")
    while True:
        sizes = random_sizes(seed, chance)
        inputs, outputs, _ = formula(*sizes)
        schedule = random_schedule(inputs, outputs, chance)
        try:
            kernel = te.build(schedule, inputs + outputs, **options)
            break
        except te.ScheduleError as error:  # what only the device's limits rule out
            assert "constant" in str(error) or "the limit is" in str(error)
    assert_right(kernel, formula, sizes, te.lower(schedule, inputs + outputs), seed)


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.full) for n in range(3, 30))]
)
@pytest.mark.parametrize("formula", FORMULAS)
def test_random_cuda_schedule(formula, seed, cuda):
    check(formula, seed, {"target": "cuda"})


@pytest.mark.parametrize("formula", FORMULAS)
def test_random_opencl_schedule(formula, pocl):
    check(formula, 100, pocl)


def doubling(size=37):
    x = te.placeholder((size,), name="x")
    y = te.compute(x.shape, lambda i: x[i] * 2, "y")
    return te.create_schedule(y.op), x, y


def test_a_kernel_is_timed_by_the_device(gpu):
    schedule, x, y = doubling()
    for axis, tag in zip(schedule[y].split(y.op.axis[0], 8), (BLOCKS[0], THREADS[0]), strict=True):
        schedule[y].bind(axis, te.thread_axis(tag))
    values, results = np.arange(37, dtype=np.float32), np.zeros(37, np.float32)
    assert te.build(schedule, [x, y], **gpu).time_evaluator(number=2)(values, results).mean > 0
    assert np.array_equal(results, 2 * values)


@pytest.mark.parametrize(
    ("target", "size", "change", "reason"),
    [
        ("llvm", 37, lambda s, i: s.bind(i, te.thread_axis(BLOCKS[0])), "the target is a CPU"),
        ("cuda -arch=sm_80", 37, lambda s, i: s.parallel(i), "Use bind"),
        ("cuda -arch=sm_80", 37, lambda s, i: s.set_scope("shared"), "Use compute_at"),
        ("cuda -arch=sm_80", 37, lambda s, i: s.bind(i, THREADS[0]), "te.thread_axis"),
        ("cuda -arch=sm_80", 2000, lambda s, i: s.bind(i, te.thread_axis(THREADS[0])), "is 1024"),
        ("cuda -arch=sm_80", 65, lambda s, i: s.bind(i, te.thread_axis(THREADS[2])), "is 64"),
        ("cuda -arch=sm_80", te.var(), lambda s, i: s.bind(i, te.thread_axis(THREADS[0])), "Split"),
    ],
)
def test_refusals(target, size, change, reason):
    schedule, x, y = doubling(size)
    with pytest.raises(te.ScheduleError, match=reason):
        change(schedule[y], y.op.axis[0])
        te.build(schedule, [x, y], target)


def test_a_user_tensorizes_for_the_tensor_cores(gpu):
    a, b = te.placeholder((16, 20), "float16", "a"), te.placeholder((8, 20), "float16", "b")
    k = te.reduce_axis((0, 20), "k")
    c = te.compute((16, 8), lambda i, j: te.sum(a[i, k] * b[j, k], k), "c")
    s = te.create_schedule(c.op)
    group, member, i, j = s[c].tile(*c.op.axis, 2, 2)
    step, k = s[c].split(k, 8)
    s[c].reorder(step, k, i, j)
    s[c].bind(s[c].fuse(group, member), te.thread_axis("threadIdx.x"))
    s[c].tensorize(k, "mma.m16n8k8")
    left, right = (np.float16(np.random.default_rng(n).integers(-9, 9, (n, 20))) for n in (16, 8))
    result = np.empty((16, 8), np.float32)
    te.build(s, [a, b, c], **gpu)(left, right, result)
    np.testing.assert_array_equal(result, np.float32(left) @ np.float32(right).T)
