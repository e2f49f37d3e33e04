"""A program that is linked into this process, ready to run from any number of threads."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeVar

import numpy as np

from tilewright.errors import Error
from tilewright.locks import new_lock, no_fork
from tilewright.runtime import abi, arguments, draws, host
from tilewright.runtime.arguments import Argument, Operand, Value
from tilewright.runtime.devices.dlpack import GpuArray
from tilewright.runtime.devices.interface import Choice, Device
from tilewright.runtime.devices.opening import check_choice, open_device
from tilewright.runtime.linker import link
from tilewright.runtime.memory import Array, address_of
from tilewright.runtime.offload import DeviceWorkspace, Resident
from tilewright.runtime.program import Program, TensorInfo, UnmetRequirement, shown
from tilewright.runtime.store import Store
from tilewright.runtime.structures import put_together, taken_apart
from tilewright.runtime.workspace import Demands, Workspace

T = TypeVar("T")


@dataclass(frozen=True)
class StepTime:
    seconds: float
    operations: int


class Executable:
    overridable: tuple[TensorInfo, ...] = ()
    has_fallback = False

    def __init__(self, program: Program, threads: int, device: Choice = None) -> None:
        check_choice(device, is_for_gpu=program.device is not None)
        self.program, self.threads, self._choice = program, threads, device
        self.inputs, self.outputs, self.state = program.inputs, program.outputs, program.state
        self._swapped = {tensor.output for tensor in program.state.swapped} if program.state else ()
        self.is_plain = not program.draws and all(i.is_plain for i in self.inputs + self.outputs)
        self._linking = new_lock()
        self._library: Any = None
        self._resident: Resident | None = None
        self._idle: list[Workspace] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return restored, (Executable, self.program, self.threads, self._choice)

    def link(self) -> None:
        """Put off until needed, since a program for another machine can still be saved."""
        with self._linking:
            if self._library is None:
                host.check_can_run(self.program.platform)
                host.obtain_permissions(self.program.platform)
                if code := self.program.device:
                    device = open_device(code.gpu.kind, self._choice, code.gpu.subgroup_size > 0)
                    with no_fork:  # or two threads could each make the device's one context
                        self._resident = Resident(self.program, device)
                library = link(self.program.objects, [abi.MEASURE, abi.RUN])
                self.measure_entry, self.run_entry = (
                    abi.Entry(library[abi.MEASURE]),
                    library[abi.RUN],
                )
                self._library = library

    @property
    def device(self) -> Device | None:
        self.link()
        return self._resident.device if self._resident else None

    @property
    def first_executable(self) -> "Executable":
        return self

    def whole_program(self) -> Program:
        return self.program

    def overriding(self, names: Set[str]) -> NoReturn:
        raise AssertionError("It has no defaults.")

    def for_arrays(self, arrays: Sequence[Value]) -> "Executable":
        return self

    def run(
        self,
        arrays: Sequence[Value],
        out: Mapping[str, Any] | None = None,
        turn: int | None = None,
        store: Store | None = None,
        *,
        seconds: Array | None = None,
    ) -> dict[str, Any]:
        """`arrays` are the inputs, dense and of the right types."""
        given: dict[str, Argument] = {}
        if out is not None:
            names = [info.name for info in shown(self.outputs, self.state)]
            arguments.check_names(out, names, "output", "out")
            if others := [str(i) for i in self.outputs if i.name in out and not i.is_plain]:
                raise Error(f"out= takes only tensors. Leave out {'; '.join(others)}.")
            given = {name: arguments.destination_array(out[name], name) for name in out}
        store = store or self._fresh_store(arrays)
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self.new_workspace()
        try:
            results = self._run_in(workspace, self._operands(arrays, turn), given, store, seconds)
        except UnmetRequirement:
            self._idle.append(workspace)
            raise
        # Not after any other exception, which may have come while it was half updated.
        self._idle.append(workspace)
        if not self.is_plain:
            parts = iter(results.values())
            results = {info.name: put_together(parts, info) for info in self.outputs}
        for name, array in given.items():
            if results[name] is not array and isinstance(array, np.ndarray):
                array[...] = results[name]
        return {**results, **(out or {})}

    def profile(self, arrays: Sequence[Value]) -> list[StepTime]:
        """Run once, and time each step."""
        seconds = np.zeros(len(self.program.steps))
        self.run(arrays, seconds=seconds)
        return list(map(StepTime, seconds.tolist(), self.demands(arrays).operations.tolist()))

    def demands(self, arrays: Sequence[Value], store: Store | None = None) -> Demands:
        return self._demands(self._operands(arrays), store or self._fresh_store(arrays))

    def _fresh_store(self, arrays: Sequence[Value]) -> Store | None:
        if self.state is None:
            return None
        return Store(self.state, {i.name: x for i, x in zip(self.inputs, arrays, strict=True)})

    def _operands(self, arrays: Sequence[Any], turn: int | None = None) -> Sequence[Operand]:
        if self.is_plain:
            return arrays
        operands = taken_apart(arrays, self.inputs)
        if self.program.draws:
            state = (0, 0) if turn is None else (draws.fresh_bits(), turn)
            operands.append(np.array(state, np.uint64))
        return operands

    def _demands(
        self, arrays: Sequence[Operand], store: Store | None, last: Demands | None = None
    ) -> Demands:
        program, shapes = self.program, [array.shape for array in arrays]
        if last is not None and last.shapes == shapes and not store:
            return last
        named = arguments.bind_sizes(arrays, program.operands)
        known = named | store.sizes if store else named
        sizes = [known[name] for name in program.sizes]
        if last is not None and last.sizes.tolist() == sizes:
            return last
        if self._library is None:
            self.link()
        dimensions = sum(len(info.shape) for info in program.results)
        count = abi.MEASURED_TOTALS + dimensions + (abi.MEASURED_NEEDS if store else 0)
        table = np.zeros(count + len(program.steps), np.int64)
        buffers, size_array = np.array([address_of(table)], np.uintp), np.array(sizes, np.int64)
        self.measure_entry(abi.Context(), address_of(buffers), address_of(size_array))
        numbers = iter(table[:count].tolist())
        broken, arena, shared, thread = itertools.islice(numbers, abi.MEASURED_TOTALS)
        if broken:
            values = ", ".join(f"{name} = {size}" for name, size in named.items())
            raise UnmetRequirement(f"{program.requirements[broken - 1]} Here, {values}.")
        outputs = [_measured(info, numbers) for info in program.results]
        needs, operations = list(numbers), table[count:]
        return Demands(size_array, arena, shared, thread, outputs, needs, operations, shapes)

    def new_workspace(self) -> Workspace:
        self.link()
        if self._resident:
            return DeviceWorkspace(self.program, self.threads, self._resident)
        return Workspace(self.program, self.threads, [w.ctypes.data for w in self.program.weights])

    def _run_in(
        self,
        workspace: Workspace,
        arrays: Sequence[Operand],
        out: Mapping[str, Argument],
        store: Store | None,
        seconds: Array | None,
    ) -> dict[str, Any]:
        demands = self._provide(workspace, arrays, store)
        if out:
            arguments.check_destinations(out, [info for info in demands.outputs if info.is_known])
            arguments.check_separate(out)
        results: dict[str, Any] = {
            info.name: store.destination(info)
            if store and info.name in self._swapped and info.is_known
            else _destination(info, out, arrays, workspace)
            for info in demands.outputs
        }
        workspace.call(self.run_entry, [*arrays, *results.values()], seconds)
        self._check_success(workspace.context)
        for info in demands.outputs:
            if info.is_known:
                continue
            if store and info.name in self._swapped:
                slot, *shape = results[info.name].tolist()
                address = int(workspace.heap[slot, 0])
                results[info.name] = store.taken_from(address, replace(info, shape=tuple(shape)))
            else:
                found = results[info.name] = workspace.read(results[info.name], info)
                if info.name in out:
                    arguments.check_destinations(out, [replace(info, shape=found.shape)])
        return results

    def _provide(
        self, workspace: Workspace, arrays: Sequence[Operand], store: Store | None
    ) -> Demands:
        """Makes room in the workspace and in the store."""
        demands = self._demands(arrays, store, workspace.demands)
        if store:
            if store.prepare(self._resident.device if self._resident else None, *demands.needs):
                demands = self._demands(arrays, store)
            workspace.take_caches(store.addresses)
        if demands is not workspace.demands:
            workspace.provide(demands)
        return demands

    def _check_success(self, context: abi.Context) -> None:
        if context.error < 0:
            raise UnmetRequirement(self.program.requirements[-context.error - 1])
        if context.error >= abi.FIRST_MESSAGE:
            raise Error(
                self.program.steps[context.step].messages[context.error - abi.FIRST_MESSAGE]
            )
        if context.error:
            node = self.program.steps[context.step].nodes[context.error - 1]
            raise Error(f"Node {node!r} was given an index that is out of range. Check the inputs.")


def restored(kind: Callable[..., T], program: Program, *arguments: Any) -> T:
    """Unpickles what holds a program."""
    return kind(program.resident(), *arguments)


def _measured(info: TensorInfo, numbers: Iterator[int]) -> TensorInfo:
    pairs = zip(info.shape, numbers, strict=False)
    return TensorInfo(info.name, tuple([n if n >= 0 else size for size, n in pairs]), info.dtype)


def _destination(
    info: TensorInfo, out: Mapping[str, Argument], inputs: Sequence[Operand], workspace: Workspace
) -> Any:
    if not info.is_known:
        if isinstance(out.get(info.name), GpuArray):
            raise Error(f"The shape of {info} depends on the data, so it is returned on the CPU.")
        return np.zeros(1 + len(info.shape), np.int64)
    if info.name in out and arguments.is_direct_destination(out[info.name], inputs):
        return out[info.name]
    return workspace.new_output(info)
