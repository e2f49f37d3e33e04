"""Makes a kernel of what a user has written in `te`, for a custom operator or in a back end."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

from tilewright.errors import Error
from tilewright.kernels.workload import Template, Workload
from tilewright.loops import calls
from tilewright.loops.rewrite import subexpressions
from tilewright.operators.custom import CustomOperator
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.stage import Stage
from tilewright.tensors.tensor import Operation, Reducer, Routine, Scan, Tensor, in_dependency_order

_MOST_CANDIDATES = 50_000


@dataclass(frozen=True)
class Custom(Template):
    settings: tuple[tuple[str, Any], ...]

    @property
    def knobs(self) -> Mapping[str, Any]:
        return dict(self.settings)

    @classmethod
    def default(cls, workload: Workload) -> Custom:
        return cls(tuple((name, values[0]) for name, values in _written(workload, {})[1].items()))

    @classmethod
    def candidates(cls, workload: Workload) -> Iterator[Custom]:
        offered = _written(workload, {})[1]
        for values in islice(product(*offered.values()), _MOST_CANDIDATES if offered else 0):
            yield cls(tuple(zip(offered, values, strict=True)))

    def schedule(self, workload: Workload) -> Schedule:
        return as_kernel(_written(workload, self.knobs)[0], workload, str(workload.operator))


def _written(
    workload: Workload, settings: Mapping[str, Any]
) -> tuple[Schedule, Mapping[str, Sequence[Any]]]:
    assert isinstance(workload.operator, CustomOperator)
    inputs = list(map(workload.in_memory, workload.operands))
    return workload.operator.write(inputs, workload.attributes, settings)


def suits_gpu(workload: Workload) -> bool:
    """Whether a custom operator is scheduled for one, or is formulas that are not scheduled."""
    schedule, _ = _written(workload, {})
    own = [stage for stage in schedule.stages if not stage.is_inlined]
    return schedule.is_for_gpu or all(
        stage.is_untouched and not isinstance(stage.op, Routine) and not _has_calls(stage.op)
        for stage in own
    )


def as_kernel(given: Tensor | Schedule, workload: Workload, author: str) -> Schedule:
    """Adds the work that is fused with it, and schedules the stages that it has left alone."""
    schedule = (
        given if isinstance(given, Schedule) else Schedule([given] * isinstance(given, Tensor))
    )
    wanted = workload.anchor
    if [(t.shape, t.dtype) for t in schedule.outputs] != [(wanted.shape, wanted.dtype)]:
        raise Error(
            f"{author} must give one tensor like {wanted}, not {schedule.outputs or given}."
        )
    (result,) = schedule.outputs
    schedule.is_users = True
    _precompute_constants(schedule, workload)
    workload.with_operands_scheduled(schedule)
    own = next((stage for stage in schedule.stages if result in stage.op.outputs), None)
    if not workload.has_plain_result or own is None or own.is_inlined:
        if own and _is_left_alone(own, schedule) and own.op.body is not None and not own.op.reducer:
            own.compute_inline()
        output = workload.output(result.shape, result)
        schedule.outputs = [output]
        schedule.stages.append(Stage(output.op))
    for stage in schedule.stages:
        if _is_left_alone(stage, schedule) and stage.op.body is not None:
            workload.spread(stage)
    return schedule


def _is_left_alone(stage: Stage, schedule: Schedule) -> bool:
    hosts = (other.attachment[0] for other in schedule.stages if other.attachment)
    return stage.is_untouched and stage not in hosts


def _precompute_constants(schedule: Schedule, workload: Workload) -> None:
    """Stages that read only weights run when compiling, which is how a kernel has them packed."""
    in_scans = {t for s in schedule.stages if isinstance(s.op, Scan) for t in s.op.input_tensors}
    needed, kept = set(schedule.outputs), []
    for stage in reversed(schedule.stages):
        if needed.isdisjoint(stage.op.outputs):
            continue
        tensor = stage.op.tensor
        is_whole = not (
            stage.attachment or stage.is_inlined or stage.alignments or tensor in in_scans
        )
        is_plain = is_whole and stage.scope == "global" and not stage.pragmas
        sources = in_dependency_order([tensor]) if is_plain and workload.is_constant(tensor) else []
        if any(t.is_placeholder for t in sources) and all(_can_be_evaluated(t.op) for t in sources):
            workload.packed[tensor] = tensor
            schedule.given.add(tensor)
        else:
            kept.append(stage)
            needed.update(stage.op.input_tensors)
    schedule.stages = kept[::-1]


def _can_be_evaluated(op: Operation) -> bool:
    if op.body is None:
        return op.tensor.is_placeholder
    is_plain = not (op.others or isinstance(op.reducer, Reducer))
    return is_plain and not _has_calls(op)


def _has_calls(op: Operation) -> bool:
    return op.body is not None and any(map(calls.is_foreign, subexpressions(op.body)))
