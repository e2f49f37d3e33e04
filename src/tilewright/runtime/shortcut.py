"""Repeats a stream's brief runs on a CPU with little work in Python.

A decoder's step sweeps the CPU's caches, so checking and placing its tensors anew would take a
tenth as long as the step. While the inputs keep their shapes, only the stream's length changes.
"""

import ctypes
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.runtime import abi
from tilewright.runtime.arguments import Value
from tilewright.runtime.executable import Executable
from tilewright.runtime.memory import Array
from tilewright.runtime.program import TensorInfo, UnmetRequirement, shown
from tilewright.runtime.state import CAPACITY, LENGTH, NEW_LENGTH, sized
from tilewright.runtime.storage import Stored, byte_count
from tilewright.runtime.store import Store
from tilewright.runtime.workspace import Demands

# Of inputs and outputs, and of intermediate tensors. A run that has more needs no shortcut.
_MOST_CROSSING_BYTES, _MOST_ARENA_BYTES = 1 << 20, 16 << 20


def shortcut_for(
    executable: Executable, store: Store, values: Mapping[str, Value], given: Collection[str]
) -> "Shortcut | None":
    """`values` are for the stream's next run. It has supplied those that are not `given`."""
    if executable.device or not executable.is_plain:
        return None
    state, operands = store.state, executable.program.operands
    arrays: Mapping[str, Any] = {**values, **store.swapped}
    try:
        demands = executable.demands([arrays[info.name] for info in operands], store)
    except UnmetRequirement:
        return None
    outputs = {info.name: info for info in demands.outputs}
    masks = [info for info in operands if info.name in state.masks and info.name not in given]
    steady = {size for info in operands if info not in masks for size in info.shape}
    if (
        not all(info.is_known for info in demands.outputs)
        or any(outputs[x.output].shape != arrays[x.input].shape for x in state.swapped)
        or any(mask.shape[1] in steady for mask in masks)
    ):
        return None
    crossing = sum(arrays[name].nbytes for name in given)
    crossing += sum(byte_count(sized(i.shape, {}), i.dtype) for i in shown(demands.outputs, state))
    if crossing > _MOST_CROSSING_BYTES or demands.arena_bytes > _MOST_ARENA_BYTES:
        return None
    return Shortcut(executable, store, demands, _Inputs(store, arrays, given), masks)


class _Inputs:
    """Arrays whose addresses stay as they are."""

    def __init__(self, store: Store, arrays: Mapping[str, Array], given: Collection[str]) -> None:
        state, capacity = store.state, store.sizes[CAPACITY]
        self._given = {name: arrays[name].copy() for name in given}
        self._positions = {n: arrays[n].copy() for n in state.positions if n not in given}
        self._first_position = store.length
        # Any first part of a vector of ones is a mask.
        masks = {n: np.ones(len(arrays[n]) * capacity, arrays[n].dtype) for n in state.masks}
        self.arrays = masks | self._positions | self._given

    def take(self, inputs: Any, length: int) -> bool:
        """False if they are unlike the last ones."""
        if type(inputs) is not dict or len(inputs) != len(self._given):
            return False
        for name, own in self._given.items():
            array = inputs.get(name)
            if (
                type(array) is not np.ndarray
                or array.shape != own.shape
                or array.dtype != own.dtype
            ):
                return False
            own[...] = array
        for own in self._positions.values():
            own += length - self._first_position
        self._first_position = length
        return True


class Shortcut:
    """It has a workspace to itself, in which most addresses are set once."""

    def __init__(
        self,
        executable: Executable,
        store: Store,
        demands: Demands,
        inputs: _Inputs,
        masks: Sequence[TensorInfo],
    ) -> None:
        self._executable, self._store, self._inputs = executable, store, inputs
        self._workspace = executable.new_workspace()
        self._provide(demands)
        self._new_length = np.zeros((), np.int64)
        self._place_tensors()
        growing = {LENGTH, *(mask.shape[1] for mask in masks)}
        self._excesses = [  # over the stream's length
            (place, int(demands.sizes[place]) - store.length)
            for place, size in enumerate(executable.program.sizes)
            if size in growing
        ]
        self._dimensions = [size for info in demands.outputs for size in info.shape]
        self._count = abi.MEASURED_TOTALS + len(self._dimensions) + abi.MEASURED_NEEDS
        self._table = (ctypes.c_int64 * (self._count + len(demands.operations)))()
        buffers = (ctypes.c_void_p * 1)(ctypes.addressof(self._table))
        self._measuring = abi.Context(), buffers, demands.sizes.ctypes.data

    def _place_tensors(self) -> None:
        """Sets the addresses that stay, and finds where among the buffers the others go."""
        state, operands = self._store.state, self._executable.program.operands
        outputs = {info.name: info for info in self._demands.outputs}
        reads = {info.name: place for place, info in enumerate(operands, 1)}
        writes = {name: place for place, name in enumerate(outputs, 1 + len(operands))}
        self._workspace.take_caches(self._store.addresses)
        self._workspace.buffers[writes[NEW_LENGTH]] = self._new_length.ctypes.data
        for name, array in self._inputs.arrays.items():
            self._workspace.buffers[reads[name]] = array.ctypes.data
        self._swapped = [
            (x.input, reads[x.input], outputs[x.output], writes[x.output]) for x in state.swapped
        ]
        self._outputs = [
            (info.name, sized(info.shape, {}), dtypes.to_numpy(info.dtype), writes[info.name])
            for info in shown(self._demands.outputs, state)
        ]

    def run(self, inputs: Any) -> dict[str, Array] | None:
        """None leaves the run to the usual way, which also says what is wrong with it."""
        if not (self._inputs.take(inputs, self._store.length) and self._makes_room()):
            return None
        store, workspace, buffers = self._store, self._workspace, self._workspace.buffers
        results, swapped = {}, {}
        for name, shape, dtype, place in self._outputs:
            array = results[name] = np.empty(shape, dtype)
            buffers[place] = array.ctypes.data
        for name, source, output, place in self._swapped:
            past = store.swapped[name]
            assert isinstance(past, Stored)
            present = swapped[output.name] = store.destination(output)
            buffers[source], buffers[place] = past.memory.address, present.memory.address
        workspace.enter(self._executable.run_entry)
        if workspace.context.error:
            return None
        store.advance(self._new_length.item(), swapped)
        return results

    def _makes_room(self) -> bool:
        """False if the sizes break a requirement, or change an output, or move the state."""
        room, length = self._demands, self._store.length
        for place, excess in self._excesses:
            room.sizes[place] = length + excess
        self._executable.measure_entry(*self._measuring)
        broken, arena, shared, thread, *dimensions, rows, entries = self._table[: self._count]
        if broken or dimensions != self._dimensions:
            return False
        if (
            arena > room.arena_bytes
            or shared > room.shared_scratch_bytes
            or thread > room.thread_scratch_bytes
            or self._workspace.context.shared_scratch != self._scratch  # a run may move that
        ):
            # Twice as much, since each run needs a little more than the last.
            self._provide(
                replace(
                    room,
                    arena_bytes=2 * arena,
                    shared_scratch_bytes=2 * shared,
                    thread_scratch_bytes=2 * thread,
                )
            )
        return not self._store.prepare(None, rows, entries)

    def _provide(self, demands: Demands) -> None:
        self._workspace.provide(demands)
        self._demands, self._scratch = demands, self._workspace.context.shared_scratch
