"""The statements with which an entry point drives a GPU."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

from tilewright import dtypes
from tilewright.compiler.kernel import GpuKernel, Kernel
from tilewright.compiler.places import element, place, request
from tilewright.loops import index
from tilewright.loops.expr import Load, Size
from tilewright.loops.memory import aligned_bytes
from tilewright.loops.stmt import HeapBuffer, Request, Service, Stmt, block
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

    def launch(self, kernel: GpuKernel, places: Sequence[Load], step: int) -> Stmt:
        *starts, end = accumulate(kernel.launches.temporaries, initial=0)
        places = [*places, *(place(self._temporaries, start) for start in starts)]
        statements = [request(Service.RESERVE, _TEMPORARY_SLOT, end)] if starts else []
        for number, program in enumerate(kernel.launches.programs, self._first_number(kernel)):
            numbers = (number, *program.grid, *program.function.sizes)
            arguments = [places[position] for position in program.arguments]
            statements.append(_command(Command.LAUNCH, step, numbers, arguments))
        return block(statements)

    def on_host(
        self, kernel: Kernel, places: Sequence[Load], step: int, call: Callable[[list[Load]], Stmt]
    ) -> Stmt:
        """Brings the kernel's operands to the host, and its result, which is last, back."""
        buffers = kernel.function.buffers
        *starts, end = accumulate((aligned_bytes(b.length, b.dtype) for b in buffers), initial=0)
        staged = [place(self._staging, start) for start in starts]
        *inputs, output = (
            ([buffer.length * dtypes.byte_width(buffer.dtype)], [host, device])
            for buffer, host, device in zip(buffers, staged, places, strict=True)
        )
        return block(
            [
                request(Service.RESERVE, STAGING_SLOT, end),
                *(_command(Command.DOWNLOAD, step, *transfer) for transfer in inputs),
                call(staged),
                _command(Command.UPLOAD, step, *output),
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
