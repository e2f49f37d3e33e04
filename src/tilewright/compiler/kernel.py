"""Compiles one kernel: from a fused group, or a schedule, to code for its processor."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from tilewright.backends.c.dialects import DIALECTS
from tilewright.backends.c.kernels import translate_kernels
from tilewright.backends.llvm.functions import translate_kernel
from tilewright.backends.llvm.objects import Effort, assembly
from tilewright.compiler import codes
from tilewright.compiler.choices import default_for
from tilewright.compiler.options import Options
from tilewright.errors import Error, ScheduleError
from tilewright.graph.description import describe
from tilewright.graph.fusion import Group
from tilewright.hardware.instructions import DotProduct, extensions_for
from tilewright.kernels.evenness import has_even_weights
from tilewright.kernels.workload import Alternative, Template, Workload
from tilewright.loops.arithmetic import TRUE
from tilewright.loops.expr import Expr, Load, Size, Var
from tilewright.loops.gpu.kernels import Launches, launches_of
from tilewright.loops.gpu.routines import as_grids
from tilewright.loops.prepare import prepare
from tilewright.loops.printer import format_function
from tilewright.loops.rewrite import load_rewriter
from tilewright.loops.stmt import NOTHING, Function, branch, map_expressions, size_variables_in
from tilewright.operators.operator import Kind
from tilewright.operators.routine import Filled
from tilewright.schedule.instructions import BY_NAME, dot_product
from tilewright.schedule.lower import lower
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.stage import Stage
from tilewright.target import Machine
from tilewright.tensors.tensor import (
    Tensor,
    format_tensors,
    operation_count,
    placeholder,
    size_variables,
)


class _NeedsFloat64(Error):
    pass


@dataclass(frozen=True, eq=False)
class Kernel:
    function: Function  # without its body, which the collector would scan again and again
    code: Callable[[], bytes]  # waits for LLVM
    operations: Size
    extensions: frozenset[str]  # what it needs beyond the vector unit


@dataclass(frozen=True, eq=False)
class GpuKernel:
    function: Function
    code: Callable[[], Mapping[str, bytes]]  # by form; waits for NVRTC
    operations: Size
    launches: Launches


@dataclass(frozen=True, eq=False)
class KernelCall:
    kernel: Kernel | GpuKernel
    step: int
    renamed: Callable[[Size], Expr]  # a formula of the kernel's sizes, in those of its caller

    @property
    def scratch(self) -> tuple[Expr, Expr]:
        function = self.kernel.function
        return self.renamed(function.shared_scratch), self.renamed(function.thread_scratch)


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
    on_gpu = options.machine.gpu is not None
    function = lower(schedule, arguments, name, sizes, on_gpu=on_gpu)
    if alternative:
        function = _with_alternative(function, alternative, on_gpu)
    intrinsics = [intrinsic for stage in stages for intrinsic in stage.intrinsics.values()]
    for intrinsic in intrinsics:
        if not intrinsic.runs_on(options.machine):
            names = [name for name, other in BY_NAME.items() if other.runs_on(options.machine)]
            raise ScheduleError(
                f"The target {options.machine.target} lacks {intrinsic.name}. It has {names}."
            )
    if on_gpu:
        return _compile_for_gpu(function, operations, options)
    products = [p for p in options.machine.dot_products if dot_product(p) in intrinsics]
    return _compile_for_cpu(function, operations, options, products)


def _stages(schedule: Schedule, alternative: Alternative | None) -> list[Stage]:
    return schedule.stages + (alternative.schedule.stages if alternative else [])


def _with_alternative(function: Function, alternative: Alternative, on_gpu: bool) -> Function:
    (*operands, output), (own,) = function.buffers, alternative.schedule.outputs
    arguments = [*cast(list[Tensor], operands), own]
    body = lower(alternative.schedule, arguments, function.name, on_gpu=on_gpu).body
    redirect = load_rewriter(lambda e: Load(output, e.operands) if e.buffer is own else e)
    body = branch(alternative.condition, map_expressions(body, redirect), function.body)
    return replace(function, body=body)


def compile_group(group: Group, symbol: str, options: Options) -> GroupKernel:
    """What the GPU cannot do is compiled for its host."""
    try:
        return _compile_group(group, symbol, options)
    except _NeedsFloat64:
        return _compile_group(group, symbol, replace(options, machine=options.machine.host))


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
    assert isinstance(result, Filled)
    operands = list(tensors.values())
    sizes = {*size_variables([*operands, result]), *size_variables_in(result.statement)}
    ordered = tuple(sorted(sizes, key=lambda size: size.serial))
    function = Function(symbol, (*operands, result), ordered, result.statement)
    inputs = {tensor: number for number, tensor in enumerate(operands)}
    return Plan("Routine", [*operands, result], inputs, {}, 0, partial(_compile_routine, function))


def _compile_routine(function: Function, options: Options) -> Kernel | GpuKernel:
    gpu = options.machine.gpu
    if gpu and (grids := as_grids(function.body, gpu.most_threads)):
        return _compile_for_gpu(replace(function, body=grids), 0, options)
    return _compile_for_cpu(function, 0, options)


def _compile_for_gpu(function: Function, operations: Size, options: Options) -> GpuKernel:
    gpu = options.machine.gpu
    assert gpu is not None
    launches = launches_of(function, gpu)
    if launches.uses_float64 and not gpu.has_float64:
        raise _NeedsFloat64("The kernel computes in float64, which the device lacks. Use float32.")
    source = translate_kernels(launches.programs, DIALECTS[gpu.kind])
    options.dump("loops", lambda: format_function(function))
    options.dump("cl" if gpu.kind == "opencl" else "cu", lambda: source)
    if gpu.kind == "opencl":  # the driver compiles it, for whichever device loads it
        return GpuKernel(function, lambda: {"cl": source.encode()}, operations, launches)
    code = codes.cuda_code(source, function.name, gpu.architecture)
    options.dump("ptx", lambda: code()["ptx"].decode())
    return GpuKernel(function, code, operations, launches)


def _compile_for_cpu(
    function: Function, operations: Size, options: Options, products: Sequence[DotProduct] = ()
) -> Kernel:
    prepared = prepare(function, options.machine, has_words=bool(products))
    extensions = extensions_for(options.machine.vector_unit, products)
    source = translate_kernel(prepared, options.machine, extensions)
    options.dump("loops", lambda: format_function(function))
    options.dump("ll", lambda: source)
    effort = Effort.FULL if options.leaves_vectors_to_llvm else Effort.TIDY
    options.dump("asm", lambda: assembly(source, options.machine, effort))
    code = codes.object_code(source, options.machine, effort)
    return Kernel(replace(prepared, body=NOTHING), code, operations, extensions)


def symbol_for(group: Group, machine: Machine) -> tuple[str, list[Var]]:
    """A name that two groups share exactly when one kernel serves both, and the open sizes, which
    in two such groups correspond."""
    description, sizes = describe(group)
    if group.pitches:
        description["pitches"] = group.listed_pitches
    if machine.can_pair_products:
        description["has_even_weights"] = has_even_weights(group)
    digest = hashlib.sha256(json.dumps(description).encode()).hexdigest()
    return f"{(group.anchor or group.result).operator}_{digest[:16]}", sizes
