"""The statements with which an entry point drives a GPU."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, starmap

from tilewright import dtypes
from tilewright.compiler.code import GpuKernel, KernelCall
from tilewright.compiler.places import element, place, request
from tilewright.loops import index
from tilewright.loops.expr import Load, Size
from tilewright.loops.memory import aligned_bytes
from tilewright.loops.stmt import (
    Allocate,
    Grid,
    HeapBuffer,
    Request,
    Service,
    Stmt,
    block,
    map_children,
    with_sizes,
)
from tilewright.runtime.abi import HOST_SLOTS, STAGING_SLOT, Command
from tilewright.runtime.program import DeviceCode, DeviceKernel, Gpu

# For what one launch of a kernel leaves to the next.
_TEMPORARY_SLOT = len(HOST_SLOTS)
OWN_SLOTS = _TEMPORARY_SLOT + 1


class Offload:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._first_numbers: dict[GpuKernel, int] = {}
        self._described: list[DeviceKernel] = []
        self._staging, self._temporaries = HeapBuffer(STAGING_SLOT), HeapBuffer(_TEMPORARY_SLOT)

    def launch(self, call: KernelCall, kernel: GpuKernel, places: Sequence[Load]) -> Stmt:
        *starts, end = accumulate(
            map(call.renamed, kernel.launches.temporaries), initial=index.of(0)
        )
        places = [*places, *(place(self._temporaries, start) for start in starts)]
        statements: list[Stmt] = [request(Service.RESERVE, _TEMPORARY_SLOT, end)] if starts else []
        programs = enumerate(kernel.launches.programs, self._first_number(kernel))
        numbered = dict(zip(kernel.launches.grids, programs, strict=True))

        def on_host(statement: Stmt) -> Stmt:
            if isinstance(statement, Allocate):
                return on_host(statement.body)
            if not isinstance(statement, Grid):
                return map_children(statement, on_host)
            number, program = numbered[statement]
            numbers: list[Size] = [number, *program.grid, *program.function.sizes]
            arguments = [places[position] for position in program.arguments]
            return _command(Command.LAUNCH, call.step, numbers, arguments)

        statements.append(with_sizes(on_host(kernel.launches.host), call.sizes))
        return block(statements)

    def on_host(
        self, call: KernelCall, places: Sequence[Load], invoke: Callable[[list[Load]], Stmt]
    ) -> Stmt:
        """Brings the kernel's operands to the host, and its result, which is last, back."""
        tensors = [(call.renamed(b.length), b.dtype) for b in call.kernel.function.buffers]
        *starts, end = accumulate(starmap(aligned_bytes, tensors), initial=0)
        staged = [place(self._staging, start) for start in starts]
        *inputs, output = (
            ([length * dtypes.byte_width(dtype)], [host, device])
            for (length, dtype), host, device in zip(tensors, staged, places, strict=True)
        )
        return block(
            [
                request(Service.RESERVE, STAGING_SLOT, end),
                *(_command(Command.DOWNLOAD, call.step, *transfer) for transfer in inputs),
                invoke(staged),
                _command(Command.UPLOAD, call.step, *output),
            ]
        )

    def fetch(self, start: Load, position: Size, dtype: str) -> tuple[Stmt, Load]:
        width, copy = dtypes.byte_width(dtype), place(self._staging)
        source = place(start.buffer, start.operands[0] + position * width)
        download = _command(Command.DOWNLOAD, -1, [width], [copy, source])
        reserve = request(Service.RESERVE, STAGING_SLOT, width)
        return block([reserve, download]), element(copy, 0, dtype)

    def code(self, filled_inputs: Sequence[int]) -> DeviceCode:
        kernels = self._first_numbers
        needs = replace(self._gpu, has_float64=any(k.launches.uses_float64 for k in kernels))
        if not any(p.is_one_subgroup for kernel in kernels for p in kernel.launches.programs):
            needs = replace(needs, subgroup_size=0)
        modules = tuple(kernel.code() for kernel in kernels)
        return DeviceCode(needs, modules, tuple(self._described), tuple(filled_inputs))

    def _first_number(self, kernel: GpuKernel) -> int:
        if kernel not in self._first_numbers:
            module = len(self._first_numbers)
            self._first_numbers[kernel] = len(self._described)
            self._described += [
                DeviceKernel(
                    p.function.name,
                    module,
                    p.block,
                    p.shared_bytes,
                    len(p.function.sizes),
                    p.may_fail,
                )
                for p in kernel.launches.programs
            ]
        return self._first_numbers[kernel]


def _command(
    command: Command, step: int, numbers: Sequence[Size], places: Sequence[Load]
) -> Request:
    words = tuple(map(index.of, (command.value, step, *numbers)))
    return Request(Service.DEVICE, words, tuple(places))
