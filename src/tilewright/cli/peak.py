"""Measures how fast this machine can multiply and add."""

import numpy as np

from tilewright.target import Machine

_ROWS, _VECTORS = 4, 3  # enough independent sums for any core, in at most 16 registers
_STEPS, _TASKS_PER_THREAD = 50_000, 8


def peak_operations_per_second(threads: int) -> float:
    """Runs a register tile whose operands never leave the level 1 cache."""
    # Imported here, so that only a profile pays for the compiler.
    from tilewright import te

    columns, tasks = _VECTORS * Machine("llvm").lanes("float32"), _TASKS_PER_THREAD * threads
    left, right = te.placeholder((_ROWS,)), te.placeholder((columns,))
    k = te.reduce_axis((0, _STEPS))
    sums = te.compute((tasks, _ROWS, columns), lambda _, i, j: te.sum(left[i] * right[j], axis=k))
    schedule = te.create_schedule(sums.op)
    stage = schedule[sums]
    task, row, column = sums.op.axis
    stage.reorder(task, k, row, column)
    stage.parallel(task)
    stage.unroll(row)
    stage.vectorize(column)
    kernel = te.build(schedule, [left, right, sums], threads=threads)
    arrays = [np.ones(shape, np.float32) for shape in (_ROWS, columns, (tasks, _ROWS, columns))]
    seconds = kernel.time_evaluator(number=1, repeat=200)(*arrays).min
    return 2 * tasks * _STEPS * _ROWS * columns / seconds
