"""The memory of one run in progress. Later runs reuse it."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.runtime import abi, callbacks, interpreter, pool
from tilewright.runtime.arguments import Operand
from tilewright.runtime.memory import Array, address_of, allocate
from tilewright.runtime.program import Program, TensorInfo
from tilewright.runtime.recycling import Recycler
from tilewright.runtime.storage import Stored

SIZED_BY_DATA = "A tensor whose size comes from data"
NOT_ON_CUDA = (
    "A tensor is on an NVIDIA GPU, but the model was not compiled for 'cuda'. Copy the tensor to "
    "the CPU, or change the target."
)


@dataclass(frozen=True, eq=False)
class Demands:
    """What a run takes at some sizes."""

    sizes: Array
    arena_bytes: int
    shared_scratch_bytes: int
    thread_scratch_bytes: int
    outputs: list[TensorInfo]  # a size that depends on the data is still a name
    needs: list[int]  # of a stream: its capacity and its journal length
    operations: Array  # of each step
    shapes: list[tuple[int, ...]]  # of the operands


class Workspace:
    """For a CPU. Its heap has slots that generated code enlarges as it learns its sizes."""

    def __init__(self, program: Program, threads: int, weights: Sequence[int]) -> None:
        """`weights` has their addresses."""
        self.threads = threads
        self.demands: Demands | None = None
        self.heap = np.zeros((program.heap_slots, 2), np.int64)
        self.context = interpreter.new_context(self)
        self.context.heap = self.heap.ctypes.data
        self._first_cache = 1 + len(program.operands) + len(program.results)
        self.first_weight = self._first_cache + (program.state.buffer_count if program.state else 0)
        self.buffers = np.array([*[0] * self.first_weight, *weights], np.uintp)
        self._memory: Array = np.empty(0, np.uint8)
        self._blocks: dict[int, Array] = {0: self._memory}  # of the heap, by address
        self._recyclers: dict[str, Recycler] = defaultdict(Recycler)  # by output
        self._raised: list[BaseException] = []  # by callbacks

    def provide(self, demands: Demands) -> None:
        self.buffers[0] = self.provide_host(demands, demands.arena_bytes)

    def provide_host(self, demands: Demands, arena_bytes: int) -> int:
        """Makes room for an arena and the scratch areas, and gives the arena's address."""
        scratch_start = arena_bytes + demands.shared_scratch_bytes
        size = scratch_start + self.threads * demands.thread_scratch_bytes
        if size > len(self._memory):
            self._memory = allocate(
                enlarged(len(self._memory), size), "The model's intermediate tensors"
            )
        base = self._memory.ctypes.data
        self.context.shared_scratch = base + arena_bytes
        self.context.thread_scratch = base + scratch_start
        self.context.thread_scratch_stride = demands.thread_scratch_bytes
        self.demands = demands
        return base

    def take_caches(self, addresses: Array) -> None:
        self.buffers[self._first_cache : self.first_weight] = addresses

    def call(self, entry: int, arrays: Sequence[Operand], seconds: Array | None) -> None:
        """Runs on the inputs and outputs in `arrays`. `seconds` receives each step's time."""
        self.buffers[1 : self._first_cache] = list(map(_host_address, arrays))
        if seconds is None:
            self.enter(entry)
            return
        ticks, start = np.zeros(len(seconds) + 1, np.int64), time.perf_counter()
        self.enter(entry, ticks)
        seconds[:] = ticks[1:] * (time.perf_counter() - start) / max(int(ticks[1:].sum()), 1)

    def enter(self, entry: int, ticks: Array | None = None) -> None:
        assert self.demands is not None
        self.context.error = 0
        self.context.ticks = None if ticks is None else ticks.ctypes.data
        pool.attach(self.context, self.threads)
        sizes = self.demands.sizes
        interpreter.call(entry, self.context, address_of(self.buffers), address_of(sizes))
        if self._raised:
            raised, self._raised = self._raised, []
            raise raised[0]

    def new_output(self, info: TensorInfo) -> Array:
        shape: Any = info.shape  # which is known by now
        return self._recyclers[info.name].new_array(shape, info.dtype, f"Output {info.name!r}")

    def read(self, description: Array, info: TensorInfo) -> Array:
        """An output whose shape the run has found."""
        slot, *shape = (number for number in description.tolist() if number != abi.NO_AXIS)
        output = self.new_output(replace(info, shape=tuple(shape)))
        self.copy_slot(slot, output.reshape(-1).view(np.uint8))
        return output

    def copy_slot(self, slot: int, destination: Array) -> None:
        destination[:] = self._blocks[int(self.heap[slot, 0])][: len(destination)]

    def move_slot(self, slot: int, size: int) -> int:
        """Moves a slot's content to a larger block, and gives that block's address."""
        address, capacity = self.heap[slot].tolist()
        block = allocate(size, SIZED_BY_DATA)
        block[:capacity] = self._blocks.pop(address) if address else 0
        self._blocks[block.ctypes.data] = block
        return block.ctypes.data

    def on_command(self, address: int, count: int) -> None:
        try:
            callbacks.call(address, count)
        except BaseException as error:  # which would be lost with a pool thread's state
            self._raised.append(error)
            self.context.error = 1

    def on_grow(self, slot: int, size: int) -> None:
        # Doubling keeps a loop that appends to a slot linear.
        size = max(size % 2**64, 2 * int(self.heap[slot, 1]))
        self.heap[slot] = self.move_slot(slot, size), size


def enlarged(old: int, needed: int) -> int:
    """A stream's runs need a little more each time, and must not get new memory each time."""
    return max(needed, old + old // 4)


def _host_address(array: Operand) -> int:
    if isinstance(array, np.ndarray):
        return address_of(array)
    if isinstance(array, Stored):
        return array.memory.address
    raise Error(NOT_ON_CUDA)
