"""Builds a program's two entry points, which `runtime.abi` describes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from tilewright.backends.llvm.functions import translate_entries
from tilewright.backends.llvm.objects import object_code
from tilewright.compiler.kernel import Kernel
from tilewright.compiler.options import Options
from tilewright.graph.ir import Requirement
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Buffer, Load, Shape, Size, Var
from tilewright.loops.printer import format_function
from tilewright.loops.stmt import Function, Invoke, Store, block, branch
from tilewright.runtime import abi
from tilewright.runtime.program import Platform
from tilewright.target import Machine


@dataclass(frozen=True, eq=False)
class KernelCall:
    kernel: Kernel
    places: tuple[Load, ...]  # the first byte of each argument


def byte_buffer(name: str) -> Buffer:
    """Memory that the runtime provides, and whose length the entry points need not know."""
    return Buffer(name, (0,), "uint8")


def place(buffer: Buffer, offset: Size = 0) -> Load:
    return Load(buffer, (index.of(offset),))


def platform_of(machine: Machine) -> Platform:
    return Platform(
        str(machine.target), machine.triple, tuple(sorted(machine.vector_unit.features))
    )


def program_objects(
    calls: Sequence[KernelCall],
    buffers: Sequence[Buffer],
    sizes: Sequence[Var],
    requirements: Sequence[Requirement],
    arena_bytes: Size,
    output_shapes: Sequence[Shape],
    options: Options,
) -> tuple[bytes, ...]:
    """The object code of the kernels, and of entry points that make `calls` in turn."""
    kernels = list(dict.fromkeys(call.kernel for call in calls))
    body = block(
        Invoke(call.kernel.function.name, call.places, call.kernel.function.sizes) for call in calls
    )
    run = Function(abi.RUN, tuple(buffers), tuple(sizes), body)
    measured = [
        arena_bytes,
        reduce(index.maximum, {k.function.shared_scratch: 0 for k in kernels}, index.of(0)),
        reduce(index.maximum, {k.function.thread_scratch: 0 for k in kernels}, index.of(0)),
        *(size for shape in output_shapes for size in shape),
        *(call.kernel.operations for call in calls),
    ]
    source = translate_entries([_measure(sizes, requirements, measured), run], options.machine)
    options.dump("loops", lambda: format_function(run))
    # Straight-line calls gain nothing from optimisation, whose time grows faster than their number.
    return (
        *(kernel.code() for kernel in kernels),
        object_code(source, options.machine, optimise=False),
    )


def _measure(
    sizes: Sequence[Var], requirements: Sequence[Requirement], values: Sequence[Size]
) -> Function:
    table = Buffer("table", (1 + len(values),), "int64")

    def store(position: int, value: Size) -> Store:
        return Store(place(table, position), arithmetic.cast(value, "int64"))

    checks = [
        branch(arithmetic.logical_not(requirement.condition), store(0, number))
        for number, requirement in enumerate(requirements, start=1)
    ]
    stores = [store(position, value) for position, value in enumerate(values, start=1)]
    return Function(abi.MEASURE, (table,), tuple(sizes), block([*reversed(checks), *stores]))
