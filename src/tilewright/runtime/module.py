"""The compiled model that users hold."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from typing import Any, Protocol

from tilewright.files import PathLike, Sources, check_outputs
from tilewright.locks import new_lock
from tilewright.runtime.archive import write_program
from tilewright.runtime.arguments import Value, input_arrays
from tilewright.runtime.executable import Executable
from tilewright.runtime.program import Program, TensorInfo


class CompiledModel(Protocol):
    """One executable, or a way to get the one that suits each run."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    overridable: tuple[TensorInfo, ...]  # the inputs with defaults, which are not among `inputs`
    has_fallback: bool  # though it may not be compiled yet

    @property
    def program(self) -> Program:
        """The one that is tried first."""

    def whole_program(self) -> Program:
        """With every version that a run may need, as a saved model must be."""

    def overriding(self, names: Set[str]) -> tuple[CompiledModel, Mapping[str, Any]]:
        """A model that has these among its inputs, and the defaults of any others that it adds."""

    def run(
        self, arrays: Sequence[Value], out: Mapping[str, Any] | None = None, turn: int | None = None
    ) -> dict[str, Any]:
        """`turn` numbers a user's runs. A run without one always draws the same numbers."""

    def for_arrays(self, arrays: Sequence[Value]) -> Executable: ...


def prepared(
    compiled: CompiledModel, inputs: Mapping[str, Any]
) -> tuple[CompiledModel, list[Value]]:
    """What serves these inputs, and its arguments."""
    if compiled.overridable and isinstance(inputs, Mapping):
        if overridden := {info.name for info in compiled.overridable if info.name in inputs}:
            compiled, defaults = compiled.overriding(overridden)
            inputs = {**defaults, **inputs}
    return compiled, input_arrays(inputs, compiled.inputs)


class Module:
    """A compiled model, from `compile` or `load`. Several threads may run it at once."""

    def __init__(self, compiled: CompiledModel, sources: Sources | None = None) -> None:
        self._compiled, self._sources = compiled, sources or {}
        self._turn, self._counting = 0, new_lock()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not self._counting}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _counting=new_lock())

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """Each has a `name`, a `dtype` and a `shape`, in which an open size is a string."""
        return self._compiled.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._compiled.outputs

    def run(
        self, inputs: Mapping[str, Any], *, out: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """The outputs by name, in the model's order: new arrays, or those that `out` gives."""
        compiled, arrays = prepared(self._compiled, inputs)
        with self._counting:
            turn, self._turn = self._turn, self._turn + 1
        return compiled.run(arrays, out, turn)

    def save(self, path: PathLike) -> None:
        """Write the code and the weights as one file, which `load` reads without compiling."""
        check_outputs([path], self._sources)
        write_program(self._compiled.whole_program(), path)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, side)) for side in (self.inputs, self.outputs))
        return f"<Module ({inputs}) -> ({outputs})>"
