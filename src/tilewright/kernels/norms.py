"""Templates for softmax and the norms, along rows or down columns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.kernels.general import VECTOR_COUNTS, reduce_across_lanes
from tilewright.kernels.pointwise import is_at_most, schedule_pointwise, streaming_cycles
from tilewright.kernels.tasks import share
from tilewright.kernels.workload import Template, Workload
from tilewright.loops import index
from tilewright.loops.expr import Size
from tilewright.operators.columns import down_columns
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.stage import Stage
from tilewright.tensors.tensor import Axis, Tensor, between, compute


def in_rows(workload: Workload) -> tuple[Schedule, Stage, Axis, Axis]:
    """A schedule, its output's stage, and that stage's two loops: over rows, and along one."""
    result = workload.anchor
    # The leading axis gives even a single row a loop to be computed in.
    output = workload.output((1, *result.shape), lambda _, *i: result.op.at(i))
    schedule = workload.schedule(output)
    stage = schedule[output]
    *rows, column = output.op.axis
    return schedule, stage, stage.fuse(*rows), column


@dataclass(frozen=True)
class Rows(Template):
    """Softmax and the norms: every stage of the formula runs on one row while that is in cache."""

    vectors: int = 4

    @classmethod
    def candidates(cls, workload: Workload) -> Iterator[Rows]:
        return map(cls, VECTOR_COUNTS)

    def schedule(self, workload: Workload) -> Schedule:
        result, (source,) = workload.anchor, workload.operands
        if _has_short_rows(workload):
            return self._across_rows(workload)
        schedule, stage, row, column = in_rows(workload)
        stage.vectorize(column)
        row = share(stage, row, cycles=_cycles(result))
        for tensor in between([source], result):
            if tensor.op.reducer is not None:
                reduce_across_lanes(schedule, tensor, self.vectors * workload.lanes, stage, row)
            else:
                schedule[tensor].compute_at(stage, row)
                if tensor.ndim == result.ndim:
                    schedule[tensor].vectorize(tensor.op.axis[-1])
        return schedule

    def _across_rows(self, workload: Workload) -> Schedule:
        """With one row in each lane, on a transposed copy of a block."""
        (source,) = workload.operands
        *outer, length = source.shape
        count = index.product(outer)
        block = compute(
            (1, length, count), lambda _, k, row: source[(*index.unravel(row, tuple(outer)), k)]
        )
        result = down_columns.formula(block, norm=workload.operator, **workload.attributes)
        output = workload.output((1, count, length), lambda n, row, k: result.op.at((n, k, row)))
        schedule = workload.schedule(output)
        image, row, k = output.op.axis
        width = self.vectors * workload.lanes
        task = _down_columns(schedule, between([block], result), (image, k, row), width)
        _by_columns(schedule[block], schedule[output], task)
        return schedule


def _has_short_rows(workload: Workload) -> bool:
    """Whether a row's lanes would be partly idle, and take longer to combine than to fill."""
    *outer, length = workload.anchor.shape
    is_short = is_at_most(length, 2 * workload.lanes - 1)
    return is_short and not is_at_most(index.product(outer), workload.lanes - 1)


@dataclass(frozen=True)
class Columns(Template):
    """A task takes a block of columns through every stage of the formula."""

    vectors: int = 4  # in a block; independent sums hide the latency of an addition

    @classmethod
    def candidates(cls, workload: Workload) -> Iterator[Columns]:
        return map(cls, VECTOR_COUNTS)

    def schedule(self, workload: Workload) -> Schedule:
        result = workload.anchor
        output = workload.output(result.shape, lambda *i: result.op.at(i))
        schedule = workload.schedule(output)
        width = self.vectors * workload.lanes
        _down_columns(schedule, between(workload.operands, result), output.op.axis, width)
        return schedule


def _down_columns(
    schedule: Schedule, intermediates: list[Tensor], axes: Sequence[Axis], width: int
) -> Axis:
    """Gives the output's loop over blocks of columns."""
    stage, (image, row, column) = schedule[schedule.outputs[0]], axes
    block, column = stage.split(column, width)
    stage.reorder(image, block, row, column)
    task = share(stage, image, block, cycles=_cycles(stage.op.tensor))
    stage.vectorize(column)
    for tensor in intermediates:
        if tensor.ndim == len(axes):
            schedule[tensor].compute_inline()
        else:
            _by_columns(schedule[tensor], stage, task)
    return task


@dataclass(frozen=True)
class Bands(Template):
    """Group norms: a task measures a block of one band, and a second parallel loop applies them."""

    vectors: int = 8  # as many sums as two multiply-adders keep in flight

    @classmethod
    def candidates(cls, workload: Workload) -> Iterator[Bands]:
        return map(cls, VECTOR_COUNTS)

    def schedule(self, workload: Workload) -> Schedule:
        result = workload.anchor
        output = workload.output(result.shape, lambda *i: result.op.at(i))
        schedule = workload.schedule(output)
        intermediates = between(workload.operands, result)
        (moments,) = (tensor for tensor in intermediates if tensor.ndim == 4)
        stage = schedule[moments]
        image, band, kind, column = moments.op.axis
        block, column = stage.split(column, self.vectors * workload.lanes)
        stage.reorder(block, kind, column)
        task = share(stage, image, band, block, cycles=streaming_cycles(result.shape))
        stage.partition(task)
        stage.unroll(kind)
        stage.vectorize(column)
        for tensor in (*intermediates, output):
            if tensor.ndim == 3 and tensor is not output:
                _by_columns(schedule[tensor], stage, task)
            elif tensor is not moments:
                schedule_pointwise(schedule[tensor], workload.machine, workload.expanded)
        return schedule


def _cycles(result: Tensor) -> Size:
    """Of all the stages: two that measure, and one that applies."""
    return streaming_cycles((3, *result.shape))


def _by_columns(stage: Stage, parent: Stage, task: Axis) -> None:
    column = stage.op.axis[-1]
    stage.compute_at(parent, task)
    stage.reorder(*stage.op.reduce_axis, column)
    stage.vectorize(column)
