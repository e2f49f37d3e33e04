"""What modules and streams ask of a compiled model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from typing import Any, Protocol

from tilewright.runtime.arguments import Value, input_arrays
from tilewright.runtime.executable import Executable
from tilewright.runtime.program import Program, TensorInfo, shown
from tilewright.runtime.state import State
from tilewright.runtime.store import Store


class CompiledModel(Protocol):
    """One executable, or a way to get the one that suits each run."""

    inputs: tuple[TensorInfo, ...]  # like the outputs, with those that a stream keeps to itself
    outputs: tuple[TensorInfo, ...]
    overridable: tuple[TensorInfo, ...]  # the inputs with defaults, which are not among `inputs`
    has_fallback: bool  # though it may not be compiled yet
    state: State | None

    @property
    def program(self) -> Program:
        """The one that is tried first."""

    def whole_program(self) -> Program:
        """With every version that a run may need, as a saved model must be."""

    def overriding(self, names: Set[str]) -> tuple[CompiledModel, Mapping[str, Any]]:
        """A model that has these among its inputs, and the defaults of any others that it adds."""

    def run(
        self,
        arrays: Sequence[Value],
        out: Mapping[str, Any] | None = None,
        turn: int | None = None,
        store: Store | None = None,
    ) -> dict[str, Any]:
        """`turn` numbers a user's runs. A run without one always draws the same numbers, and one
        without a `store` starts with empty caches."""

    def for_arrays(self, arrays: Sequence[Value]) -> Executable: ...


def checked(
    compiled: CompiledModel, inputs: Mapping[str, Any]
) -> tuple[CompiledModel, dict[str, Value]]:
    """What serves a user's inputs, and those in the form that it reads."""
    if compiled.overridable and isinstance(inputs, Mapping):
        if overridden := {info.name for info in compiled.overridable if info.name in inputs}:
            compiled, defaults = compiled.overriding(overridden)
            inputs = {**defaults, **inputs}
    infos = shown(compiled.inputs, compiled.state)
    arrays = input_arrays(inputs, infos)
    return compiled, {info.name: array for info, array in zip(infos, arrays, strict=True)}


def prepared(
    compiled: CompiledModel, inputs: Mapping[str, Any]
) -> tuple[CompiledModel, list[Value]]:
    """What serves these inputs, and its arguments. Any state is as it starts."""
    compiled, values = checked(compiled, inputs)
    if compiled.state:
        values.update(Store(compiled.state, values).swapped)
    return compiled, [values[info.name] for info in compiled.inputs]
