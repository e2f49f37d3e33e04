"""Builds a program's two entry points, which `runtime.abi` describes."""

from collections.abc import Mapping, Sequence
from functools import partial, reduce

from tilewright.backends.llvm.entries import translate_entries
from tilewright.backends.llvm.objects import Effort, object_code
from tilewright.compiler.code import GpuKernel, Kernel, KernelCall
from tilewright.compiler.offload import OWN_SLOTS, Offload
from tilewright.compiler.options import Options
from tilewright.compiler.places import element, place, request
from tilewright.graph.ir import Requirement
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Buffer, Load, Shape, Size, Var
from tilewright.loops.printer import format_function
from tilewright.loops.stmt import (
    NOTHING,
    Define,
    Function,
    HeapBuffer,
    Invoke,
    Request,
    Service,
    Stmt,
    Store,
    block,
    branch,
    map_children,
)
from tilewright.runtime import abi
from tilewright.runtime.program import DeviceCode, Platform
from tilewright.target import Machine


class Entries:
    """Collects what the entry points have to know."""

    def __init__(
        self, sizes: Sequence[Var], machine: Machine, derived: Mapping[Var, Size] | None = None
    ) -> None:
        """The caller gives the `sizes`, and both entry points compute the `derived` from them."""
        self.sizes, derived = tuple(sizes), derived or {}
        self._known = {*sizes, *derived}
        self._definitions = [Define(size, index.of(value)) for size, value in derived.items()]
        self._calls: list[KernelCall] = []
        self.offload = Offload(machine.gpu) if machine.gpu else None
        self.heap_slots = OWN_SLOTS if machine.gpu else 1  # the first is for scratch
        self.requirements: list[Requirement] = []
        self._measured_checks: list[Stmt] = []
        self._table = Buffer("table", (0,), "int64")

    def is_measurable(self, *values: Size) -> bool:
        """Whether the values are known before the run."""
        return all(index.of(value).variables <= self._known for value in values)

    def new_slot(self) -> HeapBuffer:
        self.heap_slots += 1
        return HeapBuffer(self.heap_slots - 1)

    def invoke(
        self,
        kernel: Kernel | GpuKernel,
        places: Sequence[Load],
        sizes: Mapping[Var, Var] | None = None,
    ) -> Stmt:
        """`places` has the first byte of each argument, and `sizes` other names for its sizes."""
        renamed = {own: new for own, new in (sizes or {}).items() if own is not new}
        call = KernelCall(kernel, len(self._calls), renamed)
        self._calls.append(call)
        if isinstance(kernel, GpuKernel):
            assert self.offload is not None
            return self.offload.launch(call, kernel, places)
        if self.offload:
            return self.offload.on_host(call, places, partial(self._call, call))
        return self._call(call, places)

    def readable(self, start: Load, position: Size, dtype: str) -> tuple[Stmt, Load]:
        """An element of a tensor, and what must be done before the entry point reads it."""
        if self.offload:
            return self.offload.fetch(start, position, dtype)
        return NOTHING, element(start, position, dtype)

    def platform(self, machine: Machine) -> Platform:
        extensions = (kernel.extensions for kernel in self._cpu_kernels())
        features = machine.vector_unit.features.union(*extensions)
        return Platform(str(machine.target), machine.triple, tuple(sorted(features)))

    @property
    def callbacks(self) -> tuple[str, ...]:
        return tuple(name for kernel in self._cpu_kernels() for name in kernel.callbacks)

    def device_code(self, filled_inputs: Sequence[int] = ()) -> DeviceCode | None:
        return self.offload.code(filled_inputs) if self.offload else None

    def _call(self, call: KernelCall, places: Sequence[Load]) -> Stmt:
        function = call.kernel.function
        sizes = tuple(map(call.renamed, function.sizes))
        invoke = Invoke(function.name, tuple(places), sizes, call.step)
        if self.is_measurable(*call.scratch):
            return invoke
        return block([request(Service.SCRATCH, *call.scratch), invoke])

    def check_before_run(self, requirement: Requirement) -> None:
        self.requirements.append(requirement)
        failure = self._store(0, len(self.requirements))
        # The first one's store comes last, and so prevails.
        self._measured_checks.insert(
            0, branch(arithmetic.logical_not(requirement.condition), failure)
        )

    def check(self, requirement: Requirement) -> Stmt:
        self.requirements.append(requirement)
        failure = request(Service.FAIL, len(self.requirements))
        return branch(arithmetic.logical_not(requirement.condition), failure)

    def objects(
        self,
        body: Stmt,
        buffers: Sequence[Buffer],
        arena_bytes: Size,
        output_shapes: Sequence[Shape],
        options: Options,
    ) -> tuple[bytes, ...]:
        """The object code of the kernels and of the entry points."""
        needs = [call.scratch for call in self._calls if isinstance(call.kernel, Kernel)]
        scratch = [
            reduce(index.maximum, filter(self.is_measurable, dict.fromkeys(sizes)), index.of(0))
            for sizes in ([shared for shared, _ in needs], [own for _, own in needs])
        ]
        operations = (call.renamed(call.kernel.operations) for call in self._calls)
        measured = [
            arena_bytes,
            *scratch,
            *(
                size if self.is_measurable(size) else -1
                for shape in output_shapes
                for size in shape
            ),
            *(count if self.is_measurable(count) else 0 for count in operations),
        ]
        stores = [self._store(position, value) for position, value in enumerate(measured, start=1)]
        measure = Function(
            options.symbol_prefix + abi.MEASURE,
            (self._table,),
            self.sizes,
            block([*self._definitions, *self._measured_checks, *stores]),
        )
        start = block([request(Service.START), *self._definitions])
        body = block([start, _with_least_scratch(body, scratch)])
        run = Function(options.symbol_prefix + abi.RUN, tuple(buffers), self.sizes, body)
        options.dump("loops", lambda: format_function(run))
        source = translate_entries([measure, run], options.machine)
        # Calls gain nothing from optimisation, whose time grows faster than their number.
        entries = object_code(source, options.machine, Effort.NONE)
        return *(kernel.code() for kernel in self._cpu_kernels()), entries

    def _cpu_kernels(self) -> list[Kernel]:
        kernels = dict.fromkeys(call.kernel for call in self._calls)
        return [kernel for kernel in kernels if isinstance(kernel, Kernel)]

    def _store(self, position: int, value: Size) -> Store:
        return Store(place(self._table, position), arithmetic.cast(value, "int64"))


def _with_least_scratch(statement: Stmt, least: Sequence[Size]) -> Stmt:
    """Once the scratch areas have moved, they must still serve the kernels that ask for none."""
    if isinstance(statement, Request) and statement.service is Service.SCRATCH:
        return request(Service.SCRATCH, *map(index.maximum, statement.numbers, least))
    return map_children(statement, lambda child: _with_least_scratch(child, least))
