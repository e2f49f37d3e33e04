"""Memory that outlasts a run, where a model's kernels are: on the host, or on a GPU."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tilewright import dtypes
from tilewright.runtime.devices.interface import Device, Memory
from tilewright.runtime.memory import Array, allocate_untouched

_PURPOSE = "The stream's state"

# The addresses of a destination and a source, and a number of bytes.
Move = tuple[int, int, int]


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor at the start of a storage's memory."""

    shape: tuple[int, ...]
    dtype: str
    memory: Memory

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return byte_count(self.shape, self.dtype)


def byte_count(shape: Sequence[int], dtype: str) -> int:
    return math.prod(shape) * dtypes.byte_width(dtype)


class Storage(Protocol):
    """Its work is done when a call returns."""

    def allocate(self, size: int) -> Memory: ...

    def clear(self, memory: Memory) -> None: ...

    def read(self, memory: Memory) -> Array:
        """As bytes."""

    def copy(self, moves: Sequence[Move]) -> None: ...


def storage_on(device: Device | None) -> Storage:
    return _DeviceStorage(device) if device else _HostStorage()


class _HostMemory:
    def __init__(self, size: int) -> None:
        self._block = allocate_untouched(size, _PURPOSE)
        self.address, self.size = self._block.ctypes.data, size


class _HostStorage:
    def allocate(self, size: int) -> Memory:
        return _HostMemory(size)

    def clear(self, memory: Memory) -> None:
        ctypes.memset(memory.address, 0, memory.size)

    def read(self, memory: Memory) -> Array:
        return np.frombuffer(ctypes.string_at(memory.address, memory.size), np.uint8)

    def copy(self, moves: Sequence[Move]) -> None:
        for move in moves:
            ctypes.memmove(*move)


class _DeviceStorage:
    def __init__(self, device: Device) -> None:
        self._device, self._queue = device, device.queue()

    def allocate(self, size: int) -> Memory:
        return self._device.allocate(size, _PURPOSE)

    def clear(self, memory: Memory) -> None:
        if memory.size:
            self._queue.upload(memory.address, np.zeros(memory.size, np.uint8))
            self._queue.finish()

    def read(self, memory: Memory) -> Array:
        content = np.empty(memory.size, np.uint8)
        if memory.size:
            self._queue.download(content, memory.address)
        return content

    def copy(self, moves: Sequence[Move]) -> None:
        try:
            for destination, source, size in moves:
                if size:
                    self._queue.copy(destination, source, size)
        finally:
            self._queue.finish()  # before either side can be freed
