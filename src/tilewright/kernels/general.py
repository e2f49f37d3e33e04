"""Templates for elementwise work, for reductions, and for operators that normalise rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.kernels.pointwise import TASK_ELEMENTS, is_at_most, schedule_pointwise
from tilewright.kernels.workload import Template, Workload
from tilewright.loops import index
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.stage import Stage
from tilewright.tensors.tensor import Axis, Tensor

VECTOR_COUNTS = (1, 2, 4, 8)


@dataclass(frozen=True)
class Pointwise(Template):
    def schedule(self, workload: Workload) -> Schedule:
        output = workload.output(workload.anchor.shape, workload.anchor)
        schedule = workload.schedule(output)
        schedule_pointwise(schedule[output], workload.machine, workload.expanded)
        return schedule


@dataclass(frozen=True)
class Stages(Template):
    """For any formula: each of its tensors in turn, in parallel and vectorised."""

    def schedule(self, workload: Workload) -> Schedule:
        result = workload.anchor
        output = workload.output(
            result.shape, result if result.op.reducer else lambda *i: result.op.at(i)
        )
        schedule = workload.schedule(output)
        for stage in schedule.stages:
            if not stage.is_inlined:
                schedule_pointwise(stage, workload.machine, workload.expanded)
        return schedule


@dataclass(frozen=True)
class Reduce(Template):
    vectors: int = 4  # independent sums, which hide the latency of an addition

    @classmethod
    def candidates(cls, workload: Workload) -> Iterator[Reduce]:
        return map(cls, VECTOR_COUNTS)

    def schedule(self, workload: Workload) -> Schedule:
        totals, source = workload.anchor, workload.operands[0]
        output = workload.output(totals.shape, totals)
        schedule = workload.schedule(output)
        stage = schedule[output]
        width = self.vectors * workload.lanes
        last = max((axis for axis, size in enumerate(source.shape) if size != 1), default=0)
        if last in workload.attributes["axes"]:
            task = stage.fuse(*output.op.axis)
            reduce_across_lanes(schedule, totals, width, stage, task)
        else:
            *outer, column = output.op.axis[: last + 1]
            block, column = stage.split(column, width)
            task = stage.fuse(*outer, block)
            stage.vectorize(column)
            inner = schedule[totals]
            inner.compute_at(stage, task)
            inner.reorder(*totals.op.reduce_axis, totals.op.axis[last])
            inner.vectorize(totals.op.axis[last])
        if not is_at_most(index.product(source.shape), 2 * TASK_ELEMENTS):
            stage.parallel(task)
        return schedule


def reduce_across_lanes(
    schedule: Schedule, totals: Tensor, width: int, parent: Stage, loop: Axis
) -> None:
    """Reduce a contiguous axis: into `width` partial results side by side, and then those."""
    stage = schedule[totals]
    _, lane = stage.split(stage.op.reduce_axis[-1], width)
    partial = schedule.rfactor(totals, lane, factor_axis=-1)
    producer = schedule[partial]
    producer.reorder(*partial.op.reduce_axis, partial.op.axis[-1])
    producer.partition(partial.op.reduce_axis[-1])
    producer.vectorize(partial.op.axis[-1])
    producer.compute_at(parent, loop)
    # Halving the width at each step takes a few vector operations, not a chain of scalar ones.
    while (remaining := stage.op.reduce_axis[0]).size not in (0, 1, 2):
        assert isinstance(remaining.size, int)
        _, lane = stage.split(remaining, -(-remaining.size // 2))
        producer = schedule[schedule.rfactor(totals, lane, factor_axis=-1)]
        producer.reorder(*producer.op.reduce_axis, producer.op.axis[-1])
        producer.unroll(producer.op.reduce_axis[0])
        producer.vectorize(producer.op.axis[-1])
        producer.compute_at(parent, loop)
    stage.unroll(remaining)
    stage.compute_at(parent, loop)
