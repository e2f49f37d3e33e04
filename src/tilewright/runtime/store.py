"""The state of one stream. A run changes it only when it has succeeded, and then all at once."""

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tilewright import dtypes
from tilewright.runtime.devices.interface import Device, Memory
from tilewright.runtime.memory import Array, aligned
from tilewright.runtime.program import TensorInfo
from tilewright.runtime.state import CAPACITY, JOURNAL_LENGTH, LENGTH, Cache, State, sized
from tilewright.runtime.storage import Storage, Stored, byte_count, storage_on

SPARE_ROWS = 32


@dataclass(frozen=True, eq=False)
class _Moment:
    """How things stand between two runs."""

    length: int
    swapped: Mapping[str, Array | Stored]  # by input
    spares: dict[str, Memory] = field(default_factory=dict)  # by output


class _Journal(NamedTuple):
    """A mark is 0, or the number, from 1, of the cache's row that its entry has saved."""

    marks: Memory
    rows: Memory
    length: int  # the entries for each cache
    stride: int  # the bytes of those entries' rows


class Store:
    def __init__(self, state: State, inputs: Mapping[str, Any]) -> None:
        """A stream's start. Its first `inputs` give the open sizes."""
        self.state = state
        self.open_sizes: dict[str, int] = {
            size: inputs[name].shape[axis] for size, (name, axis) in state.sources.items()
        }
        zeros = {t.input: aligned(sized(t.shape, self.open_sizes), t.dtype) for t in state.swapped}
        self._moment = _Moment(0, zeros)
        self._storage: Storage = storage_on(None)
        self._device: Device | None = None
        self._caches: dict[str, Stored] = {}
        self._capacity = -1  # until all the caches have the same
        self._journal: _Journal | None = None
        # That at which the last run began. If it is still the present one, the run failed.
        self._journaled_moment: _Moment | None = None
        self.addresses = np.zeros(state.buffer_count, np.uintp)

    @property
    def length(self) -> int:
        return self._moment.length

    @property
    def swapped(self) -> Mapping[str, Array | Stored]:
        return self._moment.swapped

    @property
    def sizes(self) -> dict[str, int]:
        entries = self._journal.length if self._journal else 0
        return {LENGTH: self.length, CAPACITY: max(self._capacity, 0), JOURNAL_LENGTH: entries}

    def prepare(self, device: Device | None, rows: int, entries: int) -> bool:
        """Makes room for a run, and tells whether that has changed the `sizes`."""
        if device is not self._device:
            self._storage, self._device = storage_on(device), device
        self._undo_failure()
        if is_changed := rows > self._capacity:
            caches = (c for c in self.state.caches if c.grows or c.input not in self._caches)
            self._move(caches, with_room(max(rows, self.length)))
        if self.state.journaled:
            if self._journal is None or self._journal.length != entries:
                self._journal, is_changed = self._new_journal(entries), True
            self._storage.clear(self._journal.marks)
            self._journaled_moment = self._moment
        return is_changed

    def destination(self, output: TensorInfo) -> Stored:
        """For a swapped tensor: if it fits, the memory that the last run read it from."""
        name, shape = output.name, sized(output.shape, {})
        spares, size = self._moment.spares, byte_count(shape, output.dtype)
        if name not in spares or spares[name].size < size:
            # One that has had to grow will probably do so again.
            spares[name] = self._storage.allocate(size + size // 2 * (name in spares))
        return Stored(shape, output.dtype, spares[name])

    def taken_from(self, address: int, output: TensorInfo) -> Stored:
        tensor = self.destination(output)
        self._storage.copy([(tensor.memory.address, address, tensor.nbytes)])
        return tensor

    def advance(self, length: int, outputs: Mapping[str, Stored]) -> None:
        old = {tensor.output: self.swapped[tensor.input] for tensor in self.state.swapped}
        self._moment = _Moment(
            length,
            {tensor.input: outputs[tensor.output] for tensor in self.state.swapped},
            {name: tensor.memory for name, tensor in old.items() if isinstance(tensor, Stored)},
        )

    def cut(self, length: int) -> None:
        self._undo_failure()
        self._moment = replace(self._moment, length=length)

    def copy(self) -> "Store":
        """Of a store that has been through a run."""
        self._undo_failure()
        other = copy.copy(self)
        other._storage, other._journal = storage_on(self._device), None
        other._caches, other.addresses = dict(self._caches), self.addresses.copy()
        other._move(self.state.caches, with_room(self.length))
        other._moment = _Moment(
            self.length, {name: other._duplicate(x) for name, x in self.swapped.items()}
        )
        return other

    def _duplicate(self, tensor: Array | Stored) -> Stored:
        assert isinstance(tensor, Stored)
        memory = self._storage.allocate(tensor.nbytes)
        self._storage.copy([(memory.address, tensor.memory.address, tensor.nbytes)])
        return replace(tensor, memory=memory)

    def _move(self, caches: Iterable[Cache], capacity: int) -> None:
        """One at a time, so that little memory is held twice."""
        self._capacity = -1
        for cache in caches:
            self._caches[cache.input] = self._moved(cache, self._caches.get(cache.input), capacity)
        self.addresses[: len(self._caches)] = [x.memory.address for x in self._caches.values()]
        self._capacity = capacity

    def _moved(self, cache: Cache, old: Stored | None, capacity: int) -> Stored:
        """New memory, with the old rows."""
        shape, axis = sized(cache.shape, self.open_sizes), cache.axis
        if cache.grows:
            shape = (*shape[:axis], capacity, *shape[axis + 1 :])
        memory = self._storage.allocate(byte_count(shape, cache.dtype))
        if old is not None:
            row, kept = self._row_bytes(cache), self.length if cache.grows else shape[axis]
            start, old_start = memory.address, old.memory.address
            stride, old_stride = shape[axis] * row, old.shape[axis] * row
            runs = range(math.prod(shape[:axis]))
            self._storage.copy(
                [(start + n * stride, old_start + n * old_stride, kept * row) for n in runs]
            )
        elif not cache.grows:
            self._storage.clear(memory)
        return Stored(shape, cache.dtype, memory)

    def _row_bytes(self, cache: Cache) -> int:
        return byte_count(sized(cache.shape[cache.axis + 1 :], self.open_sizes), cache.dtype)

    def _new_journal(self, entries: int) -> _Journal:
        self._journal = None
        caches, mark = self.state.journaled, dtypes.byte_width("int64")
        stride = entries * -(-max(map(self._row_bytes, caches)) // mark) * mark
        marks, rows = (self._storage.allocate(len(caches) * n) for n in (entries * mark, stride))
        self.addresses[len(self.state.caches) :] = [
            memory.address + number * step
            for memory, step in ((marks, entries * mark), (rows, stride))
            for number in range(len(caches))
        ]
        return _Journal(marks, rows, entries, stride)

    def _undo_failure(self) -> None:
        """Put off until the state is next used, so that no second interrupt can prevent it."""
        if self._journaled_moment is not self._moment or (journal := self._journal) is None:
            return
        caches = self.state.journaled
        table = (
            self._storage.read(journal.marks).view(np.int64).reshape(len(caches), journal.length)
        )
        for number, (cache, marks) in enumerate(zip(caches, table.tolist(), strict=True)):
            row, saved = self._row_bytes(cache), journal.rows.address + number * journal.stride
            start = self._caches[cache.input].memory.address
            entries = ((entry, mark - 1) for entry, mark in enumerate(marks) if mark)
            self._storage.copy([(start + at * row, saved + n * row, row) for n, at in entries])
        self._journaled_moment = None


def with_room(rows: int) -> int:
    """Growing by a share of the length keeps the cost of moving in proportion to it."""
    return rows + rows // 2 + SPARE_ROWS
