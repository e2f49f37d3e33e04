"""A series of runs, each of which takes up the state that the last one left."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.locks import new_lock
from tilewright.runtime.compiled import CompiledModel, checked
from tilewright.runtime.shortcut import Shortcut, shortcut_for
from tilewright.runtime.state import NEW_LENGTH
from tilewright.runtime.store import Store


class Stream:
    """From `Module.stream`. Threads that use one stream at once take turns."""

    def __init__(self, compiled: CompiledModel, turn: int = 0) -> None:
        assert compiled.state is not None
        self._compiled, self._state, self._turn = compiled, compiled.state, turn
        self._store: Store | None = None  # until a run has succeeded
        self._shapes: dict[str, Any] | None = None  # of the last run's inputs
        self._shortcut: Shortcut | None = None
        self._lock = new_lock()

    def run(
        self, inputs: Mapping[str, Any], *, out: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """As `Module.run`, and moves the state on. A run that fails leaves it as it was."""
        with self._lock:
            # It is put back only after a success, since anything else may leave it out of date.
            shortcut, self._shortcut = self._shortcut, None
            shortcut = (shortcut or self._new_shortcut(inputs)) if out is None else None
            if shortcut and (results := shortcut.run(inputs)) is not None:
                self._shortcut = shortcut
                return results
            return self._run_in_full(inputs, out)

    def reset(self) -> None:
        """Go back to the start, and free the state's memory."""
        with self._lock:
            self._store = self._shortcut = None

    def copy(self) -> Stream:
        """A stream that goes on from the same point, with state of its own."""
        with self._lock:
            other = Stream(self._compiled, self._turn)
            other._store = self._store and self._store.copy()
        return other

    def __copy__(self) -> Stream:
        return self.copy()

    def __deepcopy__(self, _: object) -> Stream:
        return self.copy()

    def _run_in_full(
        self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None
    ) -> dict[str, Any]:
        compiled, given = checked(self._compiled, inputs, self._store.length if self._store else 0)
        store = self._store_for(given)
        values = {**given, **store.swapped}
        results = compiled.run([values[i.name] for i in compiled.inputs], out, self._turn, store)
        swapped = {tensor.output: results.pop(tensor.output) for tensor in self._state.swapped}
        self._shapes = {name: getattr(given[name], "shape", None) for name in inputs}
        store.advance(results.pop(NEW_LENGTH).item(), swapped)
        self._store, self._turn = store, self._turn + 1
        return results

    def _new_shortcut(self, inputs: Mapping[str, Any]) -> Shortcut | None:
        """For arrays that are like those of the last run."""
        if self._store is None or type(inputs) is not dict or _shapes(inputs) != self._shapes:
            return None
        compiled, values = checked(self._compiled, inputs, self._store.length)
        executable = compiled.first_executable if compiled is self._compiled else None
        return shortcut_for(executable, self._store, values, inputs) if executable else None

    def _store_for(self, inputs: Mapping[str, Any]) -> Store:
        if self._store is None:
            return Store(self._state, inputs)
        for size in self._state.binding_sizes:
            name, axis = self._state.sources[size]
            have, want = inputs[name].shape[axis], self._store.open_sizes[size]
            if have != want:
                raise Error(
                    f"The size {size!r} is {have} in {name!r}, but {want} in the stream's state. "
                    "Reset the stream, or use another."
                )
        return self._store


def _shapes(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: type(array) is np.ndarray and array.shape for name, array in inputs.items()}


def rewind(stream: Stream, length: int) -> bool:
    """Cuts the growing caches back to `length` rows. False, with nothing changed, if they are
    shorter, or if the rest of the state cannot go back with them."""
    with stream._lock:
        state, store = stream._state, stream._store
        if length == 0:
            stream.reset()
            return True
        changes = [cache.grows for cache in state.caches if cache.grows or cache.overwrites]
        if store is None or state.swapped or set(changes) != {True}:
            return False
        if is_reachable := 0 < length <= store.length:
            store.cut(length)
        return is_reachable
