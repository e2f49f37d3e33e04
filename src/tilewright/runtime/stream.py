"""A series of runs, each of which takes up the state that the last one left."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.locks import new_lock
from tilewright.runtime.arguments import check_shape, input_array
from tilewright.runtime.compiled import CompiledModel, checked
from tilewright.runtime.program import TensorInfo
from tilewright.runtime.state import NEW_LENGTH
from tilewright.runtime.store import Store


class Stream:
    """From `Module.stream`. Threads that use one stream at once take turns."""

    def __init__(self, compiled: CompiledModel, turn: int = 0) -> None:
        assert compiled.state is not None
        self._compiled, self._state, self._turn = compiled, compiled.state, turn
        self._inputs = {info.name: info for info in compiled.inputs}
        self._store: Store | None = None  # until a run has succeeded
        self._lock = new_lock()

    def run(
        self, inputs: Mapping[str, Any], *, out: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """As `Module.run`, and moves the state on. A run that fails leaves it as it was."""
        with self._lock:
            compiled, given = checked(self._compiled, self._completed(inputs))
            store = self._store_for(given)
            values = {**given, **store.swapped}
            arrays = [values[info.name] for info in compiled.inputs]
            results = compiled.run(arrays, out, self._turn, store)
            swapped = {tensor.output: results.pop(tensor.output) for tensor in self._state.swapped}
            store.advance(results.pop(NEW_LENGTH).item(), swapped)
            self._store, self._turn = store, self._turn + 1
        return results

    def reset(self) -> None:
        """Go back to the start, and free the state's memory."""
        with self._lock:
            self._store = None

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

    def _completed(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """With any mask and positions that it lacks."""
        state = self._state
        if state.tokens is None or not isinstance(inputs, Mapping) or state.tokens not in inputs:
            return inputs
        tokens = input_array(inputs[state.tokens], info := self._inputs[state.tokens])
        check_shape(tokens, info)
        batch, count = tokens.shape[:2]
        length = self._store.length if self._store else 0
        completed = dict(inputs)
        for name in state.masks:
            if name not in inputs:
                completed[name] = _filled(self._inputs[name], (batch, length + count), 1)
        for name in state.positions:
            if name not in inputs:
                following = np.arange(length, length + count)
                completed[name] = _filled(self._inputs[name], (batch, count), following)
        return completed

    def _store_for(self, inputs: Mapping[str, Any]) -> Store:
        for name, _ in self._state.sources.values():
            check_shape(inputs[name], self._inputs[name])
        if self._store is None:
            return Store(self._state, inputs)
        for size, (name, axis) in self._state.sources.items():
            have, want = inputs[name].shape[axis], self._store.open_sizes[size]
            if have != want and any(size in cache.shape for cache in self._state.caches):
                raise Error(
                    f"The size {size!r} is {have} in {name!r}, but {want} in the stream's state. "
                    "Reset the stream, or use another."
                )
        return self._store


def _filled(info: TensorInfo, shape: tuple[int, int], values: Any) -> Any:
    """With the last of those sizes, as many as it has axes."""
    array = np.empty(shape[-len(info.shape) :], dtypes.to_numpy(info.dtype))
    array[...] = values
    return array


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
