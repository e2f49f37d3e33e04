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
from tilewright.runtime.memory import Array, new_array
from tilewright.runtime.program import Program, TensorInfo
from tilewright.runtime.workspace import Demands, Workspace


class UnmetRequirement(Error):
    """The sizes of a run break an assumption that the program was compiled under."""


@dataclass(frozen=True)
class StepTime:
    seconds: float
    operations: int


class Executable:
    def __init__(self, program: Program, threads: int) -> None:
        self.program, self.threads = program, threads
        self.inputs, self.outputs = program.inputs, program.outputs
        self._library: Any = None
        self._idle: list[Workspace] = []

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
            workspace = Workspace(self.program)
        try:
            demands = self.demands(arrays, workspace.demands)
            if demands is not workspace.demands:
                workspace.provide(demands, self.threads)
            known = [info for info in demands.outputs if _is_known(info)]
            if out is not None:
                arguments.check_names(out, [info.name for info in self.outputs], "output", "out")
                arguments.check_destinations(out, known)
            results = {info.name: _destination(info, out or {}, arrays) for info in demands.outputs}
            self._call(workspace, demands, [*arrays, *results.values()], ticks)
            for info in demands.outputs:
                if not _is_known(info):
                    found = results[info.name] = workspace.heap.read(results[info.name], info.dtype)
                    arguments.check_destinations(out or {}, [replace(info, shape=found.shape)])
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
        counts = zip(ticks[1:].tolist(), self.demands(arrays).operations, strict=True)
        seconds_per_tick = self._profiled_seconds / max(int(ticks[1:].sum()), 1)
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
        outputs = [
            replace(info, shape=tuple(_measured(size, next(numbers)) for size in info.shape))
            for info in program.outputs
        ]
        return Demands(size_array, arena, shared, thread, outputs, list(numbers))

    def _call(
        self, workspace: Workspace, demands: Demands, arrays: list[Array], ticks: Array | None
    ) -> None:
        context = workspace.context
        workspace.buffers[1 : workspace.first_weight] = [array.ctypes.data for array in arrays]
        context.error = 0
        context.ticks = None if ticks is None else ticks.ctypes.data
        pool.attach(context, self.threads)
        start = time.perf_counter()
        self._run(context, workspace.buffers.ctypes.data, demands.sizes.ctypes.data)
        self._profiled_seconds = time.perf_counter() - start
        if failure := workspace.heap.failure:
            workspace.heap.failure = None
            raise failure
        if context.error < 0:
            raise UnmetRequirement(self.program.requirements[-context.error - 1])
        if context.error:
            node = self.program.steps[context.step].nodes[context.error - 1]
            raise Error(f"Node {node!r} was given an index that is out of range. Check the inputs.")


def _measured(size: int | str, number: int) -> int | str:
    return number if number >= 0 else size


def _is_known(info: TensorInfo) -> bool:
    return all(isinstance(size, int) for size in info.shape)


def _destination(info: TensorInfo, out: Mapping[str, Array], inputs: Sequence[Array]) -> Array:
    if not _is_known(info):
        return np.zeros(1 + len(info.shape), np.int64)
    if info.name in out and arguments.is_direct_destination(out[info.name], inputs):
        return out[info.name]
    return new_array(list(map(int, info.shape)), info.dtype, f"Output {info.name!r}")
