"""Measures how fast a processor can multiply and add."""

from collections.abc import Callable

import numpy as np

from tilewright.runtime.executable import Executable
from tilewright.target import Machine

_ROWS, _VECTORS = 4, 3  # enough independent sums for any core, in at most 16 registers
_STEPS, _TASKS_PER_THREAD = 50_000, 8
_GPU_STEPS, _BLOCKS_PER_UNIT, _GPU_THREADS = 2_000, 16, 256


def multiply_add_meter(executable: Executable) -> Callable[[], list[float]]:
    """Each call of the result gives operations per second, in short runs of a register tile whose
    operands never leave the level 1 cache. The greatest is the peak."""
    # Imported here, so that only a profile pays for the compiler.
    from tilewright import te

    if device := executable.device:
        threads = min(_GPU_THREADS, device.gpu.most_threads)
        tasks, steps, columns = device.gpu.units * _BLOCKS_PER_UNIT * threads, _GPU_STEPS, _ROWS
    else:
        tasks, steps = _TASKS_PER_THREAD * executable.threads, _STEPS
        columns = _VECTORS * Machine("llvm").lanes("float32")
    # A sum of its own for each task keeps a driver's compiler from doing the work only once.
    shapes = (tasks, _ROWS), (columns,), (tasks, _ROWS, columns)
    left, right = map(te.placeholder, shapes[:2])
    k = te.reduce_axis((0, steps))
    sums = te.compute(shapes[2], lambda t, i, j: te.sum(left[t, i] * right[j], axis=k))
    schedule = te.create_schedule(sums.op)
    tile = schedule[schedule.cache_write(sums, "local")]
    stage, task = schedule[sums], sums.op.axis[0]
    if device:
        block, task = stage.split(task, threads)
        stage.bind(block, te.thread_axis("blockIdx.x"))
        stage.bind(task, te.thread_axis("threadIdx.x"))
    else:
        stage.parallel(task)
    tile.compute_at(stage, task)
    _, row, column = tile.op.axis
    tile.reorder(k, row, column)
    tile.unroll(row)
    tile.vectorize(column)
    target, number = (device.gpu.kind, device.number) if device else ("llvm", None)
    tensors = [left, right, sums]
    kernel = te.build(schedule, tensors, target, threads=executable.threads, device=number)
    arrays = [np.ones(shape, np.float32) for shape in shapes]
    timer = kernel.time_evaluator(number=1, repeat=10 if device else 200)
    operations = 2 * tasks * steps * _ROWS * columns
    return lambda: [operations / seconds for seconds in timer(*arrays).results]
