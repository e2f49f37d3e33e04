"""Compiles one kernel: from a fused group, or a schedule, to code for its processor."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from tilewright.compiler.backend import backend_for
from tilewright.compiler.choices import default_for
from tilewright.compiler.code import Declined, GpuKernel, Kernel, Lowered
from tilewright.compiler.options import Options
from tilewright.errors import ScheduleError
from tilewright.graph.description import describe
from tilewright.graph.fusion import Group
from tilewright.kernels.evenness import has_even_weights
from tilewright.kernels.workload import Alternative, Template, Workload
from tilewright.loops.arithmetic import TRUE
from tilewright.loops.checks import asserting
from tilewright.loops.expr import Size, Var
from tilewright.loops.stmt import (
    Function,
    branch,
    redirected,
    size_variables_in,
)
from tilewright.operators.custom import CustomOperator
from tilewright.operators.operator import Kind
from tilewright.schedule.instructions import BY_NAME
from tilewright.schedule.lower import lower
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.stage import Stage
from tilewright.target import Machine
from tilewright.tensors.tensor import (
    Routine,
    Tensor,
    format_tensors,
    operation_count,
    placeholder,
    size_variables,
)


@dataclass(frozen=True, eq=False)
class GroupKernel:
    """The kernel for every group of one structure. It reads `operands`, and writes its result."""

    kernel: Kernel | GpuKernel
    template: str
    operands: list[Tensor]  # each is in `inputs` or in `packed`
    inputs: Mapping[Tensor, int]  # with their positions among the group's
    packed: Mapping[Tensor, Tensor]  # with the formulas that fill them at compile time


@dataclass(frozen=True, eq=False)
class Plan:
    """A group's kernel, scheduled but not yet lowered. The members are those of `GroupKernel`."""

    template: str
    arguments: list[Tensor]  # the operands, and then the result
    inputs: Mapping[Tensor, int]
    packed: Mapping[Tensor, Tensor]
    operations: Size
    compile: Callable[[Options], Kernel | GpuKernel]

    def with_kernel(self, kernel: Kernel | GpuKernel) -> GroupKernel:
        return GroupKernel(kernel, self.template, self.arguments[:-1], self.inputs, self.packed)


def compile_schedule(
    schedule: Schedule,
    arguments: Sequence[Tensor],
    name: str,
    operations: Size,
    options: Options,
    alternative: Alternative | None = None,
) -> Kernel | GpuKernel:
    stages = _stages(schedule, alternative)
    sizes = size_variables([*arguments, *(stage.op.tensor for stage in stages)])
    on_gpu, backend = options.machine.gpu is not None, backend_for(options.machine)
    function = lower(schedule, arguments, name, sizes, on_gpu=on_gpu)
    if alternative:
        function = _with_alternative(function, alternative, on_gpu)
    if schedule.is_users:  # an intrinsic's code may mention more
        function = replace(
            function, sizes=_oldest_first({*sizes, *size_variables_in(function.body)})
        )
    for condition, message in schedule.conditions:
        function = replace(function, body=asserting(condition, message, function.body))
    intrinsics = [intrinsic for stage in stages for intrinsic in stage.intrinsics.values()]
    for intrinsic in intrinsics:
        if not intrinsic.runs_on(options.machine):
            names = [name for name, other in BY_NAME.items() if other.runs_on(options.machine)]
            raise ScheduleError(
                f"The target {options.machine.target} lacks {intrinsic.name}. It has {names}."
            )
    is_written = any(isinstance(stage.op, Routine) for stage in stages) or any(
        each.body for each in intrinsics
    )
    lowered = Lowered(
        function, operations, intrinsics, schedule.is_users, schedule.is_users and is_written
    )
    return backend._compile(lowered, options)


def _oldest_first(sizes: Iterable[Var]) -> tuple[Var, ...]:
    return tuple(sorted(sizes, key=lambda size: size.serial))


def _stages(schedule: Schedule, alternative: Alternative | None) -> list[Stage]:
    return schedule.stages + (alternative.schedule.stages if alternative else [])


def _with_alternative(function: Function, alternative: Alternative, on_gpu: bool) -> Function:
    (*operands, output), (own,) = function.buffers, alternative.schedule.outputs
    arguments = [*cast(list[Tensor], operands), own]
    body = lower(alternative.schedule, arguments, function.name, on_gpu=on_gpu).body
    body = branch(alternative.condition, redirected(body, {own: output}), function.body)
    return replace(function, body=body)


def compile_group(group: Group, symbol: str, options: Options) -> GroupKernel:
    """For the target's back end, or for the CPU if that turns out to be unable."""
    try:
        return _compile_group(group, symbol, options)
    except Declined:
        return _compile_group(group, symbol, options.on_host)


def _compile_group(group: Group, symbol: str, options: Options) -> GroupKernel:
    plan = plan_group(group, template_for(group, symbol, options), symbol, options)
    return plan.with_kernel(plan.compile(options))


def compile_template(
    template: Template, workload: Workload, symbol: str, options: Options
) -> GroupKernel:
    plan = _plan_template(template, workload, symbol, options)
    return plan.with_kernel(plan.compile(options))


def template_for(group: Group, symbol: str, options: Options) -> Template | None:
    """None for a routine."""
    if group.result.operator.kind is Kind.ROUTINE:
        return None
    workload = Workload(group, options.machine)
    chosen = options.choices and options.choices.template_for(symbol, group, workload, options)
    return chosen or default_for(workload, options)


def plan_group(group: Group, template: Template | None, symbol: str, options: Options) -> Plan:
    if template is None:
        return _plan_routine(group, symbol)
    return _plan_template(template, Workload(group, options.machine), symbol, options)


def _plan_template(template: Template, workload: Workload, symbol: str, options: Options) -> Plan:
    alternative = template.alternative(workload)
    if alternative and alternative.condition is TRUE:
        schedule, alternative = alternative.schedule, None
    else:
        schedule = template.schedule(workload)
    outputs = schedule.outputs + (alternative.schedule.outputs if alternative else [])
    options.dump("te", lambda: f"# {symbol}: {template}\n{format_tensors(outputs)}")
    read = {tensor for stage in _stages(schedule, alternative) for tensor in stage.op.input_tensors}
    operands = [tensor for tensor in (*workload.inputs, *workload.packed) if tensor in read]
    operations = operation_count(workload.anchor, workload.operands)
    arguments = [*operands, *schedule.outputs]
    build = partial(
        compile_schedule, schedule, arguments, symbol, operations, alternative=alternative
    )
    return Plan(str(template), arguments, workload.inputs, workload.packed, operations, build)


def _plan_routine(group: Group, symbol: str) -> Plan:
    node = group.result
    tensors = {n: placeholder(n.shape, n.dtype, f"x{i}") for i, n in enumerate(group.inputs)}
    result = node.operator.formula(*map(tensors.get, node.inputs), **node.attributes)
    assert isinstance(result.op, Routine)
    operands = list(tensors.values())
    sizes = tuple(size_variables([*operands, result]))
    function = Function(symbol, (*operands, result), sizes, result.op.statement)
    inputs = {tensor: number for number, tensor in enumerate(operands)}
    return Plan("Routine", [*operands, result], inputs, {}, 0, partial(_compile_routine, function))


def _compile_routine(function: Function, options: Options) -> Kernel | GpuKernel:
    return backend_for(options.machine)._compile_routine(function, options)


def symbol_for(group: Group, machine: Machine) -> tuple[str, list[Var]]:
    """A name that two groups share exactly when one kernel serves both, and the open sizes, which
    in two such groups correspond."""
    description, sizes = describe(group)
    if group.pitches:
        description["pitches"] = group.listed_pitches
    if machine.can_pair_products:
        description["has_even_weights"] = has_even_weights(group)
    digest = hashlib.sha256(json.dumps(description).encode()).hexdigest()
    operator = (group.anchor or group.result).operator
    return f"{'custom' if isinstance(operator, CustomOperator) else operator}_{digest[:16]}", sizes
