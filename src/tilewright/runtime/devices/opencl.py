"""OpenCL devices, through pyopencl.

OpenCL's buffers have no addresses, so each is given one: its number, above the bits of an offset.
"""

import itertools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.devices.interface import (
    Choice,
    Launch,
    chosen_number,
    claim_driver,
    compile_failure,
    import_extra,
    out_of_memory,
)
from tilewright.runtime.memory import Array, format_bytes
from tilewright.runtime.program import DeviceCode, DeviceKernel, Gpu

cl = import_extra("pyopencl", "opencl")
# For each kernel that it makes, pyopencl would unpickle a file, and only this switch stops that.
# Its variable in the environment is read just once, and would pass to every child process.
if "PYOPENCL_NO_CACHE" not in os.environ:
    cl._PYOPENCL_NO_CACHE = True

SUBGROUP = 16
_OFFSET_BITS = 38
_SUBGROUP_EXTENSIONS = {"cl_intel_subgroups", "cl_intel_required_subgroup_size"}
_NO_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)
_ENABLE_MESA = (
    "Mesa lists a GPU only if the environment variable RUSTICL_ENABLE names its driver, such as "
    "radeonsi for AMD or iris for Intel."
)


@contextmanager
def _reported() -> Iterator[None]:
    claim_driver("OpenCL")
    try:
        yield
    except cl.Error as error:
        cure = "Run `tilewright doctor` to check the device."
        if error.code in _NO_MEMORY:  # drivers put off allocating until the first use
            cure = "The device's memory is used up. Use smaller sizes, or end other programs."
        raise Error(f"OpenCL's {str(error).splitlines()[0]}. {cure}") from None


def open_device(choice: Choice, wants_subgroups: bool) -> "OpenclDevice":
    found = devices()
    if choice is not None:
        try:
            return found[chosen_number([device.name for device in found], choice, "OpenCL")]
        except Error as error:
            raise Error(f"{error}{hidden_devices()}") from None
    best = max(found, key=lambda d: (wants_subgroups and d.gpu.subgroup_size, not d.is_cpu))
    if best.is_cpu:
        warnings.warn(
            f"The OpenCL device is a CPU: {best.name}. The target 'llvm' is faster on that. "
            f"To keep it without this notice, choose the device {best.number}.{hidden_devices()}",
            stacklevel=1,
        )
    return best


@cache
def _platforms() -> list[tuple[str, list[Any]]]:
    """The name of each, and its devices."""
    found = []
    with suppress(cl.Error):  # which is how OpenCL says that there is none
        for platform in cl.get_platforms():
            handles = []
            with suppress(cl.Error):
                handles = platform.get_devices()
            found.append((platform.name, handles))
    return found


def hidden_devices() -> str:
    """A sentence to append, if Mesa is installed but lists nothing."""
    is_hiding = any("rusticl" in name.lower() and not handles for name, handles in _platforms())
    return f" {_ENABLE_MESA}" * is_hiding


@cache
def devices() -> list["OpenclDevice"]:
    if not (handles := [handle for _, own in _platforms() for handle in own]):
        raise Error(
            "No OpenCL platform with a device was found. Install the GPU maker's driver; on Debian "
            "that is intel-opencl-icd or mesa-opencl-icd, or pocl-opencl-icd to try it on a CPU. "
            + _ENABLE_MESA
        )
    with _reported():
        return [OpenclDevice(number, handle) for number, handle in enumerate(handles)]


class OpenclDevice:
    def __init__(self, number: int, handle: Any) -> None:
        self.number, self._handle = number, handle
        self.name = f"{handle.name.strip()} ({handle.platform.name.strip()})"
        self.is_cpu = not handle.type & (cl.device_type.GPU | cl.device_type.ACCELERATOR)
        extensions = set(handle.extensions.split())
        self.gpu = Gpu(
            "opencl",
            0,
            min(handle.max_work_group_size, handle.max_work_item_sizes[0]),
            handle.local_mem_size,
            handle.max_compute_units,
            SUBGROUP if extensions >= _SUBGROUP_EXTENSIONS else 0,
            "cl_khr_fp64" in extensions,
        )
        self._numbers = itertools.count(1)
        self._memories: WeakValueDictionary[int, _Memory] = WeakValueDictionary()

    @property
    def _context(self) -> Any:
        return _context_of(self._handle)

    @_reported()
    def allocate(self, size: int, purpose: str) -> "_Memory":
        if size > (most := min(self._handle.max_mem_alloc_size, 1 << _OFFSET_BITS)):
            raise Error(
                f"{purpose} would take {format_bytes(size)}, but {self.name} allows "
                f"{format_bytes(most)} in one piece. Use smaller sizes."
            )
        try:
            buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, max(size, 1))
        except cl.Error:
            raise out_of_memory(purpose, size, self.name) from None
        number = next(self._numbers)
        memory = self._memories[number] = _Memory(buffer, number << _OFFSET_BITS, size)
        return memory

    def locate(self, address: int) -> tuple[Any, int]:
        """The buffer and the offset in it. A tensor without elements may have no buffer."""
        number, offset = divmod(address, 1 << _OFFSET_BITS)
        return (self._memories[number].buffer if number else None), offset

    @_reported()
    def load(self, code: DeviceCode) -> list[tuple[Any, str]]:
        self._check_can_run(code)
        names = {kernel.module: kernel.name for kernel in reversed(code.kernels)}
        programs = [
            _built(self._handle, m["cl"].decode(), names[n]) for n, m in enumerate(code.modules)
        ]
        for kernel in code.kernels:
            self._check_block(kernel, cl.Kernel(programs[kernel.module], kernel.name))
        return [(programs[kernel.module], kernel.name) for kernel in code.kernels]

    def queue(self) -> "_Queue":
        with _reported():
            profiling = cl.command_queue_properties.PROFILING_ENABLE
            return _Queue(self, cl.CommandQueue(self._context, properties=profiling))

    def _check_can_run(self, code: DeviceCode) -> None:
        threads = max((int(np.prod(kernel.block)) for kernel in code.kernels), default=1)
        shared = max((kernel.shared_bytes for kernel in code.kernels), default=0)
        widest = np.max([(1, 1, 1), *(kernel.block for kernel in code.kernels)], axis=0)
        is_too_wide = any(widest > self._handle.max_work_item_sizes[:3])
        for is_lacking, what in (
            (code.gpu.subgroup_size > self.gpu.subgroup_size, "Intel's subgroups"),
            (code.gpu.has_float64 and not self.gpu.has_float64, "float64"),
            (threads > self.gpu.most_threads, f"work-groups of {threads}"),
            (is_too_wide, f"work-groups that span {widest.tolist()}"),
            (shared > self.gpu.shared_bytes, f"{format_bytes(shared)} of local memory"),
        ):
            if is_lacking:
                raise Error(
                    f"The model needs {what}, which {self.name} lacks. Choose another device, or "
                    "compile the model on this one."
                )

    def _check_block(self, kernel: DeviceKernel, function: Any) -> None:
        most = function.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._handle)
        if most < np.prod(kernel.block):
            raise Error(
                f"{self.name} runs at most {most} threads of the kernel {kernel.name} in a group. "
                f"Add -max_num_threads={most} to the target."
            )


# Some drivers take seconds for each kernel and keep nothing, and a model may be loaded many times.
@lru_cache(maxsize=512)
def _built(handle: Any, source: str, name: str) -> Any:
    options = ["-w"]
    if handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")
    # pyopencl's public way to build warns of whatever the driver logs, even of its success.
    program = cl._cl._Program(_context_of(handle), source)
    try:
        program._build(options=" ".join(options).encode())
    except cl.Error as error:
        log = program.get_build_info(handle, cl.program_build_info.LOG)
        raise compile_failure(name, source, f"{log}\n{error}", ".cl") from None
    return program


@cache
def _context_of(handle: Any) -> Any:
    with _reported():
        return cl.Context([handle])


class _Memory:
    def __init__(self, buffer: Any, address: int, size: int) -> None:
        self.buffer, self.address, self.size = buffer, address, size


class _Queue:
    def __init__(self, device: OpenclDevice, queue: Any) -> None:
        self._device, self._queue = device, queue
        # A kernel object holds its arguments, so no two queues may share one.
        self._kernel = cache(cl.Kernel)

    @_reported()
    def upload(self, address: int, source: Array) -> None:
        buffer, offset = self._device.locate(address)
        cl.enqueue_copy(self._queue, buffer, _bytes(source), dst_offset=offset)

    @_reported()
    def download(self, destination: Array, address: int) -> None:
        buffer, offset = self._device.locate(address)
        cl.enqueue_copy(self._queue, _bytes(destination), buffer, src_offset=offset)

    @_reported()
    def copy(self, destination: int, source: int, size: int) -> None:
        (target, start), (origin, offset) = map(self._device.locate, (destination, source))
        cl.enqueue_copy(
            self._queue, target, origin, byte_count=size, src_offset=offset, dst_offset=start
        )

    @_reported()
    def launch(self, launch: Launch) -> None:
        self._prepared(launch)()

    @_reported()
    def timed(self, steps: Sequence[Sequence[Launch]]) -> list[float]:
        events = [[self._prepared(launch)() for launch in launches] for launches in steps]
        self._queue.finish()
        return [sum(e.profile.end - e.profile.start for e in own) / 1e9 for own in events]

    def recorded(self, launches: Sequence[Launch]) -> Callable[[], None]:
        with _reported():
            enqueues = list(map(self._prepared, launches))

        @_reported()
        def replay() -> None:
            for enqueue in enqueues:
                enqueue()

        return replay

    @_reported()
    def finish(self) -> None:
        self._queue.finish()

    def _prepared(self, launch: Launch) -> Callable[[], Any]:
        places = map(self._device.locate, launch.addresses)
        arguments = [part for buffer, offset in places for part in (buffer, np.int64(offset))]
        extents = tuple(count * size for count, size in zip(launch.grid, launch.block, strict=True))
        kernel = self._kernel(*launch.function)
        shape = extents, tuple(launch.block)
        return partial(kernel, self._queue, *shape, *arguments, *map(np.int64, launch.sizes))


def _bytes(array: Array) -> Array:
    """Python's buffer protocol knows no bfloat16."""
    return array.reshape(-1).view(np.uint8)
