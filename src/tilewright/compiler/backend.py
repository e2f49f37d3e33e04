"""The interface of a back end. The target names one, and the CPU runs whatever that leaves."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright.compiler.code import Declined, GpuKernel, Kernel, Lowered
from tilewright.compiler.native import native_kernel
from tilewright.compiler.options import Options
from tilewright.errors import Error
from tilewright.graph.fusion import Group
from tilewright.hardware.instructions import DotProduct
from tilewright.kernels.workload import Template, Workload
from tilewright.kernels.written import as_kernel
from tilewright.loops import arithmetic, calls, index
from tilewright.loops.expr import Load, Operand, Size
from tilewright.loops.memory import flatten_buffers
from tilewright.loops.printer import format_function
from tilewright.loops.stmt import Evaluate, Function, Stmt
from tilewright.operators.custom import CustomOperator
from tilewright.operators.operator import Kind
from tilewright.plugins import backend_named
from tilewright.schedule.bounds import requirements_of
from tilewright.schedule.schedule import Schedule
from tilewright.target import Machine
from tilewright.tensors.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Layer:
    """The main operator of one of a model's kernels. What is fused with it stays on the CPU."""

    operator: str
    inputs: tuple[Tensor, ...]
    attributes: Mapping[str, Any]
    constants: frozenset[Tensor]  # those of the inputs that are known when compiling
    result: Tensor  # by the operator's own formula


@dataclass(frozen=True, eq=False)
class Run:
    """So many elements of a buffer, from `start` on. `Backend.run` gets them as an array."""

    start: Load
    length: Size


class Backend:
    """Subclass it, and name the class in an entry point of the group "tilewright.backends".

    Its device is driven from the CPU: `lower` turns loops into calls, and `run` receives them.
    """

    # The two types of byte that it multiplies, to which a quantised model's products are brought.
    factor_types: tuple[str, str] | None = None

    def __init__(self, name: str) -> None:
        self.name = name

    def check_target(self, options: Mapping[str, str]) -> None:
        """May refuse the options of a target string, such as its "model"."""

    def implement(self, layer: Layer) -> Tensor | Schedule | None:
        """The layer's result, or a schedule for it, in `te`. None leaves the layer to the CPU."""
        return None

    def lower(self, body: Stmt) -> Stmt:
        """A kernel's loops, with `call`s in place of what the device does. Its buffers are flat."""
        return body

    def call(self, *arguments: Run | str | Operand) -> Stmt:
        """The statement that calls `run`."""
        callee = calls.Callee(calls.Convention.BACKEND, self.name)
        return Evaluate(callee(list(map(_operand, arguments)), "int32"))

    def run(self, *arguments: Any) -> None:
        """Several threads may be here at once. A saved model gets here too, in its own process."""
        raise Error(f"The back end {self.name!r} is called, but has no method `run`.")

    # The rest is the same in the compiler's own terms, in which our CPUs and GPUs answer.

    def _dot_products(self, machine: Machine) -> Sequence[DotProduct]:
        if self.factor_types is None:
            return machine.dot_products
        return [DotProduct(self.name, *self.factor_types, "int32")]

    def _takes(self, group: Group, options: Options) -> bool:
        operator = (group.anchor or group.result).operator
        if operator.kind is Kind.ROUTINE or isinstance(operator, CustomOperator):
            return False
        return self.implement(_layer(Workload(group, options.machine))) is not None

    def _default_template(self, workload: Workload, options: Options) -> Template:
        return _Implemented(self)

    def _candidate_templates(self, workload: Workload, options: Options) -> Iterable[Template]:
        return ()

    def _compile(self, lowered: Lowered, options: Options) -> Kernel | GpuKernel:
        options.dump("loops", lambda: format_function(lowered.function))
        function = flatten_buffers(lowered.function)
        function = replace(function, body=self.lower(function.body))
        kernel = native_kernel(replace(lowered, function=function), options.on_host)
        return replace(kernel, place=self.name)

    def _compile_routine(self, function: Function, options: Options) -> Kernel | GpuKernel:
        return self._compile(Lowered(function), options)


def backend_for(machine: Machine) -> Backend:
    return backend_named(machine.kind)


@dataclass(frozen=True, repr=False)
class _Implemented(Template):
    backend: Backend

    def schedule(self, workload: Workload) -> Schedule:
        if (given := self.backend.implement(_layer(workload))) is None:
            raise Declined(f"{self} has changed its mind about {workload.operator}.")
        schedule = as_kernel(given, workload, f"The back end {self.backend.name!r}")
        schedule.conditions = requirements_of(
            given.outputs if isinstance(given, Schedule) else [given]
        )
        return schedule

    def __repr__(self) -> str:
        return type(self.backend).__name__


def _layer(workload: Workload) -> Layer:
    inputs = tuple(map(workload.in_memory, workload.operands))
    attributes = dict(workload.attributes)
    result = workload.operator.formula(*inputs, **attributes)
    if window := attributes.pop("window", None):
        attributes |= vars(window)
    constants = frozenset(filter(workload.is_constant, inputs))
    return Layer(workload.operator.name, inputs, attributes, constants, result)


def _operand(argument: Run | str | Operand) -> Any:
    if isinstance(argument, Run):
        return calls.array(argument.start, (index.plain(argument.length),), (1,), is_writable=True)
    return calls.text(argument) if isinstance(argument, str) else arithmetic.expression(argument)
