"""A program that is linked into this process, ready to run from any number of threads."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.runtime import abi, arguments, host, llvm, pool
from tilewright.runtime.linker import link
from tilewright.runtime.memory import Array, allocate, new_array
from tilewright.runtime.program import Program, TensorInfo


class UnmetRequirement(Error):
    """The sizes of a run break an assumption that the program was compiled under."""


@dataclass(frozen=True, eq=False)
class Demands:
    """What a run takes at some sizes."""

    sizes: Array
    arena_bytes: int
    shared_scratch_bytes: int
    thread_scratch_bytes: int
    outputs: list[TensorInfo]
    operations: list[int]  # of each step


@dataclass(frozen=True)
class StepTime:
    seconds: float
    operations: int


class _Workspace:
    """The memory of one run in progress. Later runs reuse it."""

    def __init__(self, program: Program) -> None:
        self.context = abi.Context()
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


class Executable:
    def __init__(self, program: Program, threads: int) -> None:
        self.program, self.threads = program, threads
        self.inputs, self.outputs = program.inputs, program.outputs
        self._library: Any = None
        self._idle: list[_Workspace] = []

    def link(self) -> None:
        """Put off until needed, since a program for another machine can still be saved."""
        with llvm.lock():
            if self._library is None:
                host.check_can_run(self.program.platform)
                library = link(self.program.objects, [abi.MEASURE, abi.RUN])
                self._measure, self._run = (
                    abi.Entry(library[abi.MEASURE]),
                    abi.Entry(library[abi.RUN]),
                )
                self._library = library

    def for_arrays(self, arrays: Sequence[Array]) -> "Executable":
        return self

    def run(
        self,
        arrays: Sequence[Array],
        out: Mapping[str, Any] | None = None,
        ticks: Array | None = None,
    ) -> dict[str, Array]:
        """`arrays` are the inputs, dense and of the right types."""
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace(self.program)
        try:
            demands = self.demands(arrays, workspace.demands)
            if demands is not workspace.demands:
                workspace.provide(demands, self.threads)
            if out is not None:
                arguments.check_destinations(out, demands.outputs)
            results = {info.name: _destination(info, out or {}, arrays) for info in demands.outputs}
            self._call(workspace, demands, [*arrays, *results.values()], ticks)
        finally:
            self._idle.append(workspace)
        for name, array in (out or {}).items():
            if results[name] is not array:
                array[...] = results[name]
                results[name] = array
        return results

    def profile(self, arrays: Sequence[Array]) -> list[StepTime]:
        """Run once, and time each step."""
        ticks = np.zeros(len(self.program.steps) + 1, np.int64)
        self.run(arrays, ticks=ticks)
        counts = zip(np.diff(ticks).tolist(), self.demands(arrays).operations, strict=True)
        seconds_per_tick = self._profiled_seconds / max(int(ticks[-1] - ticks[0]), 1)
        return [StepTime(count * seconds_per_tick, operations) for count, operations in counts]

    def demands(self, arrays: Sequence[Array], last: Demands | None = None) -> Demands:
        program = self.program
        named = arguments.bind_sizes(arrays, program.inputs)
        sizes = [named[name] for name in program.sizes]
        if last is not None and last.sizes.tolist() == sizes:
            return last
        if self._library is None:
            self.link()
        dimensions = sum(len(info.shape) for info in program.outputs)
        table = np.zeros(abi.MEASURED_TOTALS + dimensions + len(program.steps), np.int64)
        buffers, size_array = np.array([table.ctypes.data], np.uintp), np.array(sizes, np.int64)
        self._measure(abi.Context(), buffers.ctypes.data, size_array.ctypes.data)
        numbers = iter(table.tolist())
        broken, arena, shared, thread = islice(numbers, abi.MEASURED_TOTALS)
        if broken:
            values = ", ".join(f"{name} = {size}" for name, size in named.items())
            raise UnmetRequirement(f"{program.requirements[broken - 1]} Here, {values}.")
        outputs = [replace(o, shape=tuple(islice(numbers, len(o.shape)))) for o in program.outputs]
        return Demands(size_array, arena, shared, thread, outputs, list(numbers))

    def _call(
        self, workspace: _Workspace, demands: Demands, arrays: list[Array], ticks: Array | None
    ) -> None:
        context = workspace.context
        workspace.buffers[1 : workspace.first_weight] = [array.ctypes.data for array in arrays]
        context.error = context.step = 0
        context.ticks = None if ticks is None else ticks.ctypes.data
        pool.attach(context, self.threads)
        start = time.perf_counter()
        self._run(context, workspace.buffers.ctypes.data, demands.sizes.ctypes.data)
        self._profiled_seconds = time.perf_counter() - start
        if context.error:
            node = self.program.steps[context.step - 2].nodes[context.error - 1]
            raise Error(f"Node {node!r} was given an index that is out of range. Check the inputs.")


def _destination(info: TensorInfo, out: Mapping[str, Array], inputs: Sequence[Array]) -> Array:
    if info.name in out and arguments.is_direct_destination(out[info.name], inputs):
        return out[info.name]
    return new_array(list(map(int, info.shape)), info.dtype, f"Output {info.name!r}")
