"""Templates that give each result one thread: for any formula, and for windows over channels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product, starmap

from tilewright.kernels.gpu.binding import (
    THREADS,
    VECTOR,
    block_sizes,
    keep_in_registers,
    schedule_threads,
)
from tilewright.kernels.pointwise import is_at_most
from tilewright.kernels.taps import window_output, window_totals
from tilewright.kernels.workload import Template, Workload
from tilewright.loops import index
from tilewright.loops.expr import Const, Expr, Load
from tilewright.loops.rewrite import is_select
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.stage import Stage
from tilewright.tensors.tensor import Tensor

_MOST_UNROLLED_TAPS = 9


@dataclass(frozen=True)
class Pointwise(Template):
    threads: int = THREADS
    vector: int = VECTOR

    @classmethod
    def candidates(cls, workload: Workload) -> Iterator[Pointwise]:
        return starmap(cls, product(block_sizes(workload.gpu), (1, 2, VECTOR)))

    def schedule(self, workload: Workload) -> Schedule:
        output = workload.output(workload.anchor.shape, workload.anchor)
        schedule = workload.schedule(output)
        schedule_threads(schedule[output], workload.gpu, self.threads, self.vector)
        return schedule


@dataclass(frozen=True)
class Stages(Template):
    """For any formula: one launch for each of its tensors that takes arithmetic."""

    threads: int = THREADS

    @classmethod
    def candidates(cls, workload: Workload) -> Iterator[Stages]:
        return map(cls, block_sizes(workload.gpu))

    def schedule(self, workload: Workload) -> Schedule:
        result = workload.anchor
        output = workload.output(
            (1, *result.shape), lambda _, *i: result[i] if result.op.reducer else result.op.at(i)
        )
        schedule = workload.schedule(output)
        inline_movement(schedule)
        for tensor in [s.op.tensor for s in schedule.stages if not s.is_inlined]:
            if tensor is result:
                continue
            sums = result if tensor is output and result.op.reducer else None
            if tensor.op.reducer and tensor.ndim:
                sums = schedule.cache_write(tensor, "local")
            thread = schedule_threads(schedule[tensor], workload.gpu, self.threads, vector=1)
            if sums is not None and thread is not None:
                schedule[sums].compute_at(schedule[tensor], thread)
        return schedule


@dataclass(frozen=True)
class Channelwise(Template):
    """Depthwise convolution and pooling. Neighbouring threads take neighbouring channels."""

    threads: int = THREADS
    vector: int = VECTOR

    @classmethod
    def candidates(cls, workload: Workload) -> Iterator[Channelwise]:
        return starmap(cls, product(block_sizes(workload.gpu), (1, 2, VECTOR)))

    def schedule(self, workload: Workload) -> Schedule:
        sums = window_totals(workload, workload.anchor.shape[-1], skips_rows=False).tensor
        output = window_output(workload, sums)
        schedule = workload.schedule(output)
        thread = schedule_threads(schedule[output], workload.gpu, self.threads, self.vector)
        assert thread is not None
        keep_in_registers(schedule[sums], schedule[output], thread)
        _unroll_taps(schedule[sums], sums)
        return schedule


def _unroll_taps(stage: Stage, sums: Tensor) -> None:
    taps = sums.op.reduce_axis
    for number, tap in enumerate(taps):
        if is_at_most(index.product(inner.size for inner in taps[number:]), _MOST_UNROLLED_TAPS):
            stage.unroll(tap)


def inline_movement(schedule: Schedule) -> None:
    """A padded or transposed copy is not worth a launch."""
    for stage in schedule.stages:
        is_untouched = not (stage.steps or stage.op.reducer or stage.op.tensor in schedule.outputs)
        if is_untouched and stage.op.body is not None and _only_moves(stage.op.body):
            stage.compute_inline()


def _only_moves(formula: Expr) -> bool:
    if is_select(formula):
        return formula.operands[0].is_movable and all(map(_only_moves, formula.operands[1:]))
    return isinstance(formula, Load | Const)
