"""What modules and streams ask of a compiled model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from typing import Any, Protocol

import numpy as np

from tilewright.runtime.arguments import Value, check_shape, input_array, input_arrays
from tilewright.runtime.executable import Executable
from tilewright.runtime.memory import new_array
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

    @property
    def first_executable(self) -> Executable | None:
        """That program's, unless each shape needs its own."""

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
    compiled: CompiledModel, inputs: Mapping[str, Any], length: int = 0
) -> tuple[CompiledModel, dict[str, Value]]:
    """As `prepared`, for a stream of that length. It gives the arguments but for the state's."""
    compiled, inputs = _with_defaults(compiled, inputs)
    state = compiled.state
    assert state is not None
    infos = {info.name: info for info in shown(compiled.inputs, state)}
    if isinstance(inputs, Mapping):
        inputs = _with_supplies(inputs, infos, state, length)
    values = dict(zip(infos, input_arrays(inputs, list(infos.values())), strict=True))
    for name, _ in state.sources.values():
        check_shape(values[name], infos[name])
    return compiled, values


def _with_defaults(
    compiled: CompiledModel, inputs: Mapping[str, Any]
) -> tuple[CompiledModel, Mapping[str, Any]]:
    if compiled.overridable and isinstance(inputs, Mapping):
        if overridden := {info.name for info in compiled.overridable if info.name in inputs}:
            compiled, defaults = compiled.overriding(overridden)
            inputs = {**defaults, **inputs}
    return compiled, inputs


def _with_supplies(
    inputs: Mapping[str, Any], infos: Mapping[str, TensorInfo], state: State, length: int
) -> Mapping[str, Any]:
    """Masks of ones, and the positions that follow `length`, wherever those are missing."""
    missing = [infos[name] for name in state.supplied if name not in inputs]
    if not missing or state.tokens is None or state.tokens not in inputs:
        return inputs
    tokens = input_array(inputs[state.tokens], infos[state.tokens])
    check_shape(tokens, infos[state.tokens])
    (batch, count), completed = tokens.shape[:2], dict(inputs)
    for info in missing:
        is_mask = info.name in state.masks
        shape = (batch, length + count if is_mask else count)[-len(info.shape) :]
        array = completed[info.name] = new_array(shape, info.dtype, f"Input {info.name!r}")
        array[...] = 1 if is_mask else np.arange(length, length + count)
    return completed


def prepared(
    compiled: CompiledModel, inputs: Mapping[str, Any]
) -> tuple[CompiledModel, list[Value]]:
    """What serves these inputs, and its arguments. Any state is as it starts."""
    if (state := compiled.state) is None:
        compiled, inputs = _with_defaults(compiled, inputs)
        return compiled, input_arrays(inputs, compiled.inputs)
    compiled, values = checked(compiled, inputs)
    values.update(Store(state, values).swapped)
    return compiled, [values[info.name] for info in compiled.inputs]
