"""Runs a model that has several programs, of which the first that fits the inputs serves."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, TypeVar

from tilewright.runtime.arguments import Value
from tilewright.runtime.compiled import CompiledModel
from tilewright.runtime.devices.interface import Choice
from tilewright.runtime.executable import Executable, restored
from tilewright.runtime.program import Program, UnequalSizes, UnmetRequirement
from tilewright.runtime.store import Store

T = TypeVar("T")


def runnable(program: Program, threads: int, device: Choice = None) -> "Executable | Versions":
    is_alone = len(program.versions) == 1
    return (Executable if is_alone else Versions)(program, threads, device)


def first_fitting(executables: Iterable[Executable], attempt: Callable[[Executable], T]) -> T:
    """If none fits, the last one, which asks the least, says why."""
    failures: list[UnmetRequirement] = []
    for executable in executables:
        try:
            return attempt(executable)
        except UnmetRequirement as unmet:
            failures.append(unmet.with_traceback(None))
    hints = (failure for failure in failures[:-1] if isinstance(failure, UnequalSizes))
    raise UnmetRequirement(" ".join(map(str, [failures[-1], *hints])))


def tried(executable: Executable, arrays: Sequence[Value]) -> Executable:
    """Only a run tells whether a program fits, since a requirement may depend on the data."""
    executable.run(arrays)
    return executable


class Versions:
    """Each program is linked when it is first needed."""

    def __init__(self, program: Program, threads: int, device: Choice) -> None:
        self.program, self.inputs, self.outputs = program, program.inputs, program.outputs
        self.state, self._threads, self._device = program.state, threads, device
        self.has_fallback, overriding = program.fallback is not None, program.overriding
        self._executables = [
            Executable(version, threads, device)
            for version in filter(None, (program, program.fallback))
        ]
        self._overriding = runnable(overriding, threads, device) if overriding else None
        self.overridable = overriding.inputs[len(self.inputs) :] if overriding else ()

    def __reduce__(self) -> tuple[Any, ...]:
        return restored, (Versions, self.program, self._threads, self._device)

    @property
    def first_executable(self) -> Executable:
        return self._executables[0]

    def link(self) -> None:
        self.first_executable.link()

    def whole_program(self) -> Program:
        return self.program

    def overriding(self, names: Set[str]) -> tuple[CompiledModel, Mapping[str, Any]]:
        assert self._overriding is not None
        return self._overriding, self._overriding.program.defaults

    def run(
        self,
        arrays: Sequence[Value],
        out: Mapping[str, Any] | None = None,
        turn: int | None = None,
        store: Store | None = None,
    ) -> dict[str, Any]:
        return first_fitting(self._executables, lambda own: own.run(arrays, out, turn, store))

    def for_arrays(self, arrays: Sequence[Value]) -> Executable:
        return first_fitting(self._executables, lambda executable: tried(executable, arrays))
