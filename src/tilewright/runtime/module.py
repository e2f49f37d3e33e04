"""The compiled model that users hold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tilewright.errors import Error
from tilewright.files import PathLike, Sources, check_outputs
from tilewright.locks import new_lock
from tilewright.runtime.archive import write_program
from tilewright.runtime.compiled import CompiledModel, prepared
from tilewright.runtime.program import TensorInfo, shown
from tilewright.runtime.stream import Stream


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
        return shown(self._compiled.inputs, self._compiled.state)

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return shown(self._compiled.outputs, self._compiled.state)

    def run(
        self, inputs: Mapping[str, Any], *, out: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """The outputs by name, in the model's order: new arrays, or those that `out` gives.

        With state, this is the first run of a new stream.
        """
        with self._counting:
            turn, self._turn = self._turn, self._turn + 1
        if self._compiled.state:
            return Stream(self._compiled, turn).run(inputs, out=out)
        compiled, arrays = prepared(self._compiled, inputs)
        return compiled.run(arrays, out, turn)

    def stream(self) -> Stream:
        """A new series of runs that pass the state on. All streams share the weights."""
        if not self._compiled.state:
            raise Error("The model has no state. Compile it with state=, or --state.")
        return Stream(self._compiled)

    def save(self, path: PathLike) -> None:
        """Write the code and the weights as one file, which `load` reads without compiling."""
        check_outputs([path], self._sources)
        write_program(self._compiled.whole_program(), path)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, side)) for side in (self.inputs, self.outputs))
        return f"<Module ({inputs}) -> ({outputs})>"
