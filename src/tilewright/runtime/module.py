"""The compiled model that users hold."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from tilewright.files import PathLike
from tilewright.runtime.archive import write_program
from tilewright.runtime.arguments import Argument, input_arrays
from tilewright.runtime.executable import Executable
from tilewright.runtime.memory import Array
from tilewright.runtime.program import Program, TensorInfo


class CompiledModel(Protocol):
    """One executable, or a way to get the one for each shape."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]

    @property
    def program(self) -> Program: ...

    def run(
        self, arrays: Sequence[Argument], out: Mapping[str, Any] | None
    ) -> dict[str, Array]: ...

    def for_arrays(self, arrays: Sequence[Argument]) -> Executable: ...


class Module:
    """A compiled model, from `compile` or `load`. Several threads may run it at once."""

    def __init__(self, compiled: CompiledModel) -> None:
        self._compiled = compiled

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """Each has a `name`, a `dtype` and a `shape`, in which an open size is a string."""
        return self._compiled.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._compiled.outputs

    def run(
        self, inputs: Mapping[str, Any], *, out: Mapping[str, Any] | None = None
    ) -> dict[str, Array]:
        """The outputs by name, in the model's order: new arrays, or those that `out` gives."""
        arrays = input_arrays(inputs, self.inputs)
        return self._compiled.run(arrays, out)

    def save(self, path: PathLike) -> None:
        """Write the code and the weights as one file, which `load` reads without compiling."""
        write_program(self._compiled.program, path)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, side)) for side in (self.inputs, self.outputs))
        return f"<Module ({inputs}) -> ({outputs})>"
