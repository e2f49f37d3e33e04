"""Runs a program whose kernels are on a GPU.

The entry point runs on the host, and its launches are collected. If it ends without having looked
at the device's data, then the same sizes and addresses will always give the same launches. They
are recorded, and later runs only replay them.
"""

import ctypes
import time
from collections.abc import Callable, Sequence
from itertools import groupby
from operator import itemgetter
from weakref import WeakValueDictionary

import numpy as np

from tilewright.errors import Error
from tilewright.runtime import abi
from tilewright.runtime.arguments import Operand, overlap
from tilewright.runtime.devices.dlpack import GpuArray
from tilewright.runtime.devices.interface import Device, Launch, Memory, Queue
from tilewright.runtime.memory import Array
from tilewright.runtime.program import Program
from tilewright.runtime.storage import Stored
from tilewright.runtime.workspace import NOT_ON_CUDA, SIZED_BY_DATA, Demands, Workspace, enlarged

_MOST_RECORDINGS = 64
_ALIGNMENT = 16  # of the widest load
_NO_FAILURE = np.iinfo(np.int32).max


class _Weight:
    def __init__(self, weight: Array, device: Device, queue: Queue) -> None:
        self._weight = weight  # so that no other array takes its id
        self.memory = device.allocate(len(weight), "A weight")
        if len(weight):
            queue.upload(self.memory.address, weight)


# The programs of one model may share weights, on the device too.
_weights: WeakValueDictionary[tuple[Device, int], _Weight] = WeakValueDictionary()


class Resident:
    """A program's kernels and weights, on a device."""

    def __init__(self, program: Program, device: Device) -> None:
        assert program.device is not None
        self.device, self.code = device, program.device
        self.functions = device.load(program.device)
        queue = device.queue()
        self.weights = [
            _weights.get(key := (device, id(weight)))
            or _weights.setdefault(key, _Weight(weight, device, queue))
            for weight in program.weights
        ]


class DeviceWorkspace(Workspace):
    def __init__(self, program: Program, threads: int, resident: Resident) -> None:
        super().__init__(program, threads, [weight.memory.address for weight in resident.weights])
        self._resident, self._device = resident, resident.device
        self._queue = self._device.queue()
        self._input_count = len(program.operands)
        self._own: dict[int, Memory] = {}  # by position among the entry point's buffers
        self._slots: dict[int, Memory] = {}
        self._recordings: dict[bytes, Callable[[], None]] = {}
        self._pending: list[tuple[int, Launch]] = []  # each with its step
        self._is_replayable = True
        # Then no two runs have the same sizes.
        self._grows = any(cache.grows for cache in program.state.caches) if program.state else False
        self._seconds: Array | None = None
        self._host_step_start = 0.0
        self._may_fail = any(kernel.may_fail for kernel in resident.code.kernels)
        self._failure_word = self._device.allocate(4, "A word")
        self._clear_failure()

    def provide(self, demands: Demands) -> None:
        self.buffers[0] = self._buffer(0, demands.arena_bytes, "The model's intermediate tensors")
        self.provide_host(demands, 0)

    def call(self, entry: int, arrays: Sequence[Operand], seconds: Array | None) -> None:
        assert self.demands is not None
        inputs, results = arrays[: self._input_count], []
        # An output whose shape is still unknown is only described, in the host's memory.
        is_tensor = [True] * len(inputs) + [info.is_known for info in self.demands.outputs]
        for number, array in enumerate(arrays):
            is_result = number >= len(inputs) or number in self._resident.code.filled_inputs
            if not is_tensor[number]:
                assert isinstance(array, np.ndarray)
                address = array.ctypes.data
            elif isinstance(array, Stored):
                address = array.memory.address
            elif self._is_usable(array, [a for a in inputs if is_result and a is not array]):
                assert isinstance(array, GpuArray)
                address = array.address
            else:
                address = self._buffer(1 + number, array.nbytes, "An input or output")
                if is_result:
                    results.append((array, address))
                else:
                    self._send(address, array)
            self.buffers[1 + number] = address
        self._seconds = seconds
        try:
            self._execute(entry, may_record=all(is_tensor) and seconds is None and not self._grows)
            self._check_failure()
            for array, address in () if self.context.error else results:
                self._receive(array, address)
        finally:
            self._queue.finish()  # borrowed tensors go back to their owners

    def copy_slot(self, slot: int, destination: Array) -> None:
        self._receive(destination, int(self.heap[slot, 0]))

    def move_slot(self, slot: int, size: int) -> int:
        if slot in abi.HOST_SLOTS:
            return super().move_slot(slot, size)
        self._flush()
        self._recordings.clear()
        address, capacity = self.heap[slot].tolist()
        memory = self._device.allocate(size, SIZED_BY_DATA)
        if capacity:
            self._queue.copy(memory.address, address, capacity)
            self._queue.finish()
            del self._slots[address]
        self._slots[memory.address] = memory
        return memory.address

    def _buffer(self, position: int, size: int, purpose: str) -> int:
        if position not in self._own or self._own[position].size < size:
            self._recordings.clear()
            # First, since the device may not hold both.
            size = enlarged(self._own.pop(position).size, size) if position in self._own else size
            self._own[position] = self._device.allocate(size, purpose)
        return self._own[position].address

    def _is_usable(self, array: Operand, others: Sequence[Operand]) -> bool:
        """Whether kernels can work on the array where it is."""
        if not isinstance(array, GpuArray):
            return False
        if self._device.gpu.kind != "cuda":
            raise Error(NOT_ON_CUDA)
        if array.device_number != self._device.number:
            raise Error(
                f"A tensor is on GPU {array.device_number}, but the model is on GPU "
                f"{self._device.number}. Move the tensor, or choose that device."
            )
        return array.address % _ALIGNMENT == 0 and not any(overlap(array, o) for o in others)

    def _send(self, address: int, array: Operand) -> None:
        if array.nbytes and isinstance(array, GpuArray):
            self._queue.copy(address, array.address, array.nbytes)
        elif array.nbytes and isinstance(array, np.ndarray):
            self._queue.upload(address, array)

    def _receive(self, array: Operand, address: int) -> None:
        if array.nbytes and isinstance(array, GpuArray):
            self._queue.copy(array.address, address, array.nbytes)
        elif array.nbytes and isinstance(array, np.ndarray):
            self._queue.download(array, address)

    def _execute(self, entry: int, may_record: bool) -> None:
        assert self.demands is not None
        key = self.demands.sizes.tobytes() + self.buffers[: self.first_weight].tobytes()
        replay = self._recordings.pop(key, None) if may_record else None
        if replay is None:
            self._pending, self._is_replayable = [], may_record
            self.enter(entry)
            if self.context.error or not self._is_replayable or not self._pending:
                self._flush()
                return
            replay = self._queue.recorded([launch for _, launch in self._pending])
        self._recordings[key] = replay  # as the latest
        if len(self._recordings) > _MOST_RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        self.context.error = 0
        replay()

    def _flush(self) -> None:
        pending, self._pending, self._is_replayable = self._pending, [], False
        if self._seconds is None:
            for _, launch in pending:
                self._queue.launch(launch)
        elif pending:
            steps = [list(own) for _, own in groupby(pending, itemgetter(0))]
            times = self._queue.timed([[launch for _, launch in own] for own in steps])
            for ((step, _), *_), seconds in zip(steps, times, strict=True):
                self._seconds[step] += seconds

    def on_command(self, address: int, count: int) -> None:
        command, step, *words = (ctypes.c_int64 * count).from_address(address)
        if command == abi.Command.CALL:
            super().on_command(address, count)
        elif command == abi.Command.LAUNCH:
            self._add_launch(step, words[0], words[1:4], words[4:])
        else:
            self._transfer(command, step, *words)

    def _add_launch(self, step: int, number: int, grid: list[int], words: list[int]) -> None:
        kernel = self._resident.code.kernels[number]
        sizes, addresses = words[: kernel.size_count], words[kernel.size_count :]
        if kernel.may_fail:
            sizes.append(step)
            addresses.append(self._failure_word.address)
        if min(grid) > 0:
            function = self._resident.functions[number]
            self._pending.append((step, Launch(function, grid, kernel.block, addresses, sizes)))

    def _transfer(self, command: int, step: int, size: int, host: int, device: int) -> None:
        self._flush()
        array = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(host))
        if command == abi.Command.DOWNLOAD:
            self._check_failure()  # before the host acts on what a failed kernel has left
            self._receive(array, device)
            self._host_step_start = time.perf_counter()
            return
        if self._seconds is not None:
            self._seconds[step] += time.perf_counter() - self._host_step_start
        self._send(device, array)

    def _check_failure(self) -> None:
        if self._may_fail:
            word = np.empty(1, np.int32)
            self._queue.download(word, self._failure_word.address)
            if word[0] != _NO_FAILURE:
                self.context.step, self.context.error = divmod(int(word[0]), abi.CODES_PER_STEP)
                self._clear_failure()

    def _clear_failure(self) -> None:
        self._queue.upload(self._failure_word.address, np.array([_NO_FAILURE], np.int32))
