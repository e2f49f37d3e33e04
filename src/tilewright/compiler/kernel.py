"""Compiles one kernel: from a fused group, or a schedule, to object code."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.backends.llvm.functions import translate_kernel
from tilewright.backends.llvm.objects import assembly
from tilewright.compiler import cache
from tilewright.compiler.options import Options
from tilewright.graph.fusion import Group
from tilewright.kernels.selection import default_template
from tilewright.kernels.workload import Workload
from tilewright.loops.expr import Size, Var
from tilewright.loops.prepare import prepare
from tilewright.loops.printer import format_function
from tilewright.loops.stmt import Function
from tilewright.schedule.lower import lower
from tilewright.schedule.schedule import Schedule
from tilewright.tensors.tensor import Tensor, format_tensors, operation_count, size_variables


@dataclass(frozen=True, eq=False)
class Kernel:
    function: Function
    code: Callable[[], bytes]  # waits for LLVM
    operations: Size


@dataclass(frozen=True, eq=False)
class GroupKernel:
    """The kernel for every group of one structure. It reads `operands`, and writes its result."""

    kernel: Kernel
    template: str
    workload: Workload
    operands: list[Tensor]  # each is in workload.inputs or in workload.packed


def compile_schedule(
    schedule: Schedule, arguments: Sequence[Tensor], name: str, operations: Size, options: Options
) -> Kernel:
    tensors = [*arguments, *(stage.op.tensor for stage in schedule.stages)]
    sizes: list[Var] = size_variables(tensors)
    scheduled = lower(schedule, arguments, name, sizes)
    function = prepare(scheduled, options.machine)
    source = translate_kernel(function, options.machine)
    options.dump("loops", lambda: format_function(scheduled))
    options.dump("ll", lambda: source)
    options.dump("asm", lambda: assembly(source, options.machine))
    return Kernel(function, cache.object_code(source, options.machine), operations)


def compile_group(group: Group, symbol: str, options: Options) -> GroupKernel:
    workload = Workload(group, options.machine)
    template = default_template(workload, allow_winograd=options.opt_level >= 3)
    schedule = template.schedule(workload)
    options.dump("te", lambda: f"# {symbol}: {template}\n{format_tensors(schedule.outputs)}")
    read = {tensor for stage in schedule.stages for tensor in stage.op.input_tensors}
    operands = [tensor for tensor in (*workload.inputs, *workload.packed) if tensor in read]
    operations = operation_count(workload.anchor, workload.operands)
    kernel = compile_schedule(schedule, [*operands, *schedule.outputs], symbol, operations, options)
    return GroupKernel(kernel, str(template), workload, operands)


def symbol_for(group: Group) -> str:
    """A name that two groups share exactly when one kernel serves both."""
    inputs = group.inputs
    numbers = {node: number for number, node in enumerate([*inputs, *group.nodes])}
    structure = (
        [(node.shape, node.dtype, node.is_constant, node.scalar) for node in inputs],
        [
            (node.operator, [numbers[n] for n in node.inputs], node.attributes)
            for node in group.nodes
        ],
    )
    digest = hashlib.sha256(repr(structure).encode()).hexdigest()
    return f"{(group.anchor or group.result).operator}_{digest[:16]}"
