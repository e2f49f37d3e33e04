"""The memory of one run in progress. Later runs reuse it."""

import ctypes
import math
from dataclasses import dataclass

import numpy as np

from tilewright import dtypes
from tilewright.runtime import abi
from tilewright.runtime.memory import Array, allocate
from tilewright.runtime.program import Program, TensorInfo


@dataclass(frozen=True, eq=False)
class Demands:
    """What a run takes at some sizes."""

    sizes: Array
    arena_bytes: int
    shared_scratch_bytes: int
    thread_scratch_bytes: int
    outputs: list[TensorInfo]  # a size that depends on the data is still a name
    operations: list[int]  # of each step


class Heap:
    """Blocks that generated code enlarges as it learns its sizes."""

    def __init__(self, slots: int) -> None:
        self.table = np.zeros((slots, 2), np.int64)
        self.failure: BaseException | None = None
        self._blocks: dict[int, Array] = {0: np.empty(0, np.uint8)}  # by address

    def grow(self, _context: int, slot: int, size: int) -> None:
        try:
            address, capacity = self.table[slot].tolist()
            # Doubling keeps a loop that appends to a slot linear.
            block = allocate(max(size % 2**64, 2 * capacity), "A tensor whose size comes from data")
            block[:capacity] = self._blocks[address]
            self._blocks[block.ctypes.data] = block
            self.table[slot] = block.ctypes.data, len(block)
            if address:
                del self._blocks[address]
        except BaseException as error:  # it cannot pass through native code
            self.failure = error

    def read(self, description: Array, dtype: str) -> Array:
        slot, *shape = description.tolist()
        size = math.prod(shape) * dtypes.byte_width(dtype)
        content = self._blocks[int(self.table[slot, 0])][:size]
        return content.view(dtypes.to_numpy(dtype)).reshape(shape).copy()


class Workspace:
    def __init__(self, program: Program) -> None:
        self.heap = Heap(program.heap_slots)
        self._grow = abi.Grow(self.heap.grow)
        self.context = abi.Context(
            heap=self.heap.table.ctypes.data, grow=ctypes.cast(self._grow, ctypes.c_void_p)
        )
        self.memory: Array = np.empty(0, np.uint8)
        self.demands: Demands | None = None
        self.first_weight = 1 + len(program.inputs) + len(program.outputs)
        addresses = [0] * self.first_weight + [weight.ctypes.data for weight in program.weights]
        self.buffers = np.array(addresses, np.uintp)

    def provide(self, demands: Demands, threads: int) -> None:
        scratch_start = demands.arena_bytes + demands.shared_scratch_bytes
        size = scratch_start + threads * demands.thread_scratch_bytes
        if size > len(self.memory):
            self.memory = allocate(size, "The model's intermediate tensors")
        self.buffers[0] = base = self.memory.ctypes.data
        self.context.shared_scratch = base + demands.arena_bytes
        self.context.thread_scratch = base + scratch_start
        self.context.thread_scratch_stride = demands.thread_scratch_bytes
        self.demands = demands
