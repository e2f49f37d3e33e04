"""NVIDIA GPUs, through the driver API."""

import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.devices.interface import (
    Choice,
    Launch,
    chosen_number,
    claim_driver,
    import_extra,
    out_of_memory,
)
from tilewright.runtime.memory import Array
from tilewright.runtime.program import MOST_BLOCKS, DeviceCode, Gpu

driver = import_extra("cuda.bindings.driver", "cuda")

WARP = 32
_LEAST_VERSION = 13_000  # the major version of the NVRTC in the cuda extra
_LEAST_PTX = b".version 9.0"  # the newest that a driver of that version reads
_NEW_DRIVER = "Install NVIDIA's driver, release 580 or newer."
_OLD_TRANSLATOR = (
    "The driver is too old to translate code for another GPU. Update it, or compile the model on "
    "this machine."
)
_CURES = {
    "CUDA_ERROR_NO_DEVICE": "No GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES.",
    "CUDA_ERROR_NOT_INITIALIZED": "CUDA does not survive a fork. Start processes with 'spawn'.",
    "CUDA_ERROR_OUT_OF_MEMORY": "The device's memory is used up. End other programs that use it.",
    "CUDA_ERROR_STUB_LIBRARY": f"A stub stands in for the driver. {_NEW_DRIVER}",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "The driver was updated while in use. Reboot.",
    "CUDA_ERROR_INVALID_PTX": _OLD_TRANSLATOR,
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": _OLD_TRANSLATOR,
}
# How a driver says that another form of the same code may do.
_UNSUITED = (
    "CUDA_ERROR_INVALID_IMAGE",
    "CUDA_ERROR_NO_BINARY_FOR_GPU",
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
)


class _DriverError(Error):
    def __init__(self, function: str, status: str) -> None:
        cure = _CURES.get(status, "Run `tilewright doctor` to check the GPU.")
        super().__init__(f"CUDA's {function} failed with {status}. {cure}")
        self.status = status


def _call(function: str, *arguments: Any) -> Any:
    if function != "cuDriverGetVersion":  # which alone needs no started driver
        claim_driver("CUDA")
    status, *results = getattr(driver, function)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise _DriverError(function, status.name)
    return results[0] if results else None


def open_device(choice: Choice) -> "CudaDevice":
    return _device(chosen_number(_device_names(), choice, "CUDA"))


@cache
def _device_names() -> list[str]:
    try:
        version = _call("cuDriverGetVersion")
    except RuntimeError:  # the library is not there
        raise Error(
            f"No CUDA driver was found. {_NEW_DRIVER} Without one, a model can still be compiled "
            "and saved, for a target such as 'cuda -arch=sm_80'."
        ) from None
    if version < _LEAST_VERSION:
        found = f"{version // 1000}.{version % 1000 // 10}"
        raise Error(f"The driver is too old: it has CUDA {found}, and 13 is needed. {_NEW_DRIVER}")
    _call("cuInit", 0)
    handles = [_call("cuDeviceGet", number) for number in range(_call("cuDeviceGetCount"))]
    names = (_call("cuDeviceGetName", 256, handle) for handle in handles)
    return [name.partition(b"\0")[0].decode(errors="replace") for name in names]


@cache
def _device(number: int) -> "CudaDevice":
    return CudaDevice(number)


class CudaDevice:
    def __init__(self, number: int) -> None:
        self.number, self.name = number, _device_names()[number]
        handle = _call("cuDeviceGet", number)

        def attribute(name: str) -> int:
            which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return _call("cuDeviceGetAttribute", which, handle)

        self.gpu = Gpu(
            "cuda",
            10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
            attribute("MAX_THREADS_PER_BLOCK"),
            attribute("MAX_SHARED_MEMORY_PER_BLOCK"),
            attribute("MULTIPROCESSOR_COUNT"),
            WARP,
            has_float64=True,
        )
        # The context that PyTorch and CuPy use too, so that their addresses are valid here.
        self._context = _call("cuDevicePrimaryCtxRetain", handle)

    def call(self, function: str, *arguments: Any) -> Any:
        """Leaves the thread's current context as it was."""
        _call("cuCtxPushCurrent", self._context)
        try:
            return _call(function, *arguments)
        finally:
            driver.cuCtxPopCurrent()

    def release_with(self, owner: object, function: str, handle: Any) -> None:
        def release() -> None:
            with suppress(Error):  # a context that has failed frees nothing more
                self.call(function, handle)

        weakref.finalize(owner, release).atexit = False

    def allocate(self, size: int, purpose: str) -> "_Memory":
        try:
            return _Memory(self, size)
        except _DriverError as error:
            if error.status == "CUDA_ERROR_OUT_OF_MEMORY":
                raise out_of_memory(purpose, size, self.name) from None
            raise

    def load(self, code: DeviceCode) -> list["_Function"]:
        wanted, here = code.gpu.architecture, self.gpu.architecture
        if here < wanted:
            raise Error(
                f"The model was compiled for sm_{wanted}, but {self.name} is the older sm_{here}. "
                f"Compile it again, for 'cuda -arch=sm_{here}'."
            )
        is_own_generation = here // 10 == wanted // 10
        modules = [
            _Module(self, _images(forms["cubin"] if is_own_generation else None, forms["ptx"]))
            for forms in code.modules
        ]
        return [_Function(self, modules[kernel.module], kernel.name) for kernel in code.kernels]

    def queue(self) -> "_Queue":
        return _Queue(self)


class _Memory:
    def __init__(self, device: CudaDevice, size: int) -> None:
        self.size, self.address = size, int(device.call("cuMemAlloc", max(size, 1)))
        device.release_with(self, "cuMemFree", self.address)


def _images(cubin: bytes | None, ptx: bytes) -> Iterator[bytes]:
    """The forms of a module that a driver may take, best first."""
    if cubin:  # Jetson's GPUs take only their very own, and not that of their generation
        yield cubin
    yield ptx
    # NVRTC labels PTX with its own version, whatever the code uses, and has no option for that.
    # The driver still checks each instruction against the label.
    yield re.sub(rb"(?m)^\.version \S+", _LEAST_PTX, ptx, count=1)


class _Module:
    def __init__(self, device: CudaDevice, images: Iterator[bytes]) -> None:
        for image in images:
            content = np.frombuffer(image + b"\0", np.uint8)
            try:
                self.handle = device.call("cuModuleLoadData", content.ctypes.data)
                break
            except _DriverError as error:
                if error.status not in _UNSUITED:
                    raise
                refusal = error
        else:
            raise refusal
        device.release_with(self, "cuModuleUnload", self.handle)


class _Function:
    def __init__(self, device: CudaDevice, module: _Module, name: str) -> None:
        self._module = module
        self.handle = device.call("cuModuleGetFunction", module.handle, name.encode())


class _Parameters:
    """A launch's arguments as the driver takes them: an array of pointers to 64-bit values."""

    def __init__(self, launch: Launch) -> None:
        if any(count > most for count, most in zip(launch.grid, MOST_BLOCKS, strict=True)):
            raise Error(
                f"A kernel would need {list(launch.grid)} blocks, but CUDA allows "
                f"{list(MOST_BLOCKS)}. Use smaller sizes."
            )
        self._values = np.array([*launch.addresses, *launch.sizes], np.int64)
        offsets = self._values.itemsize * np.arange(len(self._values), dtype=np.int64)
        self._pointers = self._values.ctypes.data + offsets
        self.address = self._pointers.ctypes.data


class _Event:
    def __init__(self, device: CudaDevice) -> None:
        self.handle = device.call("cuEventCreate", 0)
        device.release_with(self, "cuEventDestroy", self.handle)


class _Graph:
    """It is built node by node, since capturing a stream would disturb other threads' work."""

    def __init__(self, device: CudaDevice, stream: Any, work: Sequence[Launch | _Event]) -> None:
        self._device, self._stream = device, stream
        graph = device.call("cuGraphCreate", 0)
        last: list[Any] = []
        try:
            for item in work:
                last = [self._add(item, graph, last, len(last))]
            self._handle = device.call("cuGraphInstantiate", graph, 0)
        finally:
            device.call("cuGraphDestroy", graph)
        device.release_with(self, "cuGraphExecDestroy", self._handle)

    def _add(self, item: Launch | _Event, *place: Any) -> Any:
        if isinstance(item, _Event):
            return self._device.call("cuGraphAddEventRecordNode", *place, item.handle)
        parameters, node = _Parameters(item), driver.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.kernelParams = item.function.handle, parameters.address
        node.gridDimX, node.gridDimY, node.gridDimZ = item.grid
        node.blockDimX, node.blockDimY, node.blockDimZ = item.block
        return self._device.call("cuGraphAddKernelNode", *place, node)

    def upload(self) -> None:
        """Otherwise the first launch does it."""
        self._device.call("cuGraphUpload", self._handle, self._stream)

    def __call__(self) -> None:
        self._device.call("cuGraphLaunch", self._handle, self._stream)


class _Queue:
    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        # A stream of this kind waits for the default one, on which borrowed tensors become ready.
        self._stream = device.call("cuStreamCreate", driver.CUstream_flags.CU_STREAM_DEFAULT)
        device.release_with(self, "cuStreamDestroy", self._stream)

    def upload(self, address: int, source: Array) -> None:
        self._device.call(
            "cuMemcpyHtoDAsync", address, source.ctypes.data, source.nbytes, self._stream
        )
        self.finish()  # pinned memory is read only when its turn comes

    def download(self, destination: Array, address: int) -> None:
        self._device.call(
            "cuMemcpyDtoHAsync", destination.ctypes.data, address, destination.nbytes, self._stream
        )
        self.finish()

    def copy(self, destination: int, source: int, size: int) -> None:
        self._device.call("cuMemcpyDtoDAsync", destination, source, size, self._stream)

    def launch(self, launch: Launch) -> None:
        parameters = _Parameters(launch)
        shape = *launch.grid, *launch.block
        self._device.call(
            "cuLaunchKernel", launch.function.handle, *shape, 0, self._stream, parameters.address, 0
        )

    def timed(self, steps: Sequence[Sequence[Launch]]) -> list[float]:
        """The events are nodes of one graph, so the device never waits for Python between two."""
        events = [_Event(self._device) for _ in range(len(steps) + 1)]
        work: list[Launch | _Event] = [events[0]]
        for launches, end in zip(steps, events[1:], strict=True):
            work += [*launches, end]
        graph = _Graph(self._device, self._stream, work)
        graph.upload()
        graph()
        self.finish()
        return [
            self._device.call("cuEventElapsedTime", start.handle, end.handle) / 1000
            for start, end in pairwise(events)
        ]

    def recorded(self, launches: Sequence[Launch]) -> Callable[[], None]:
        return _Graph(self._device, self._stream, launches)

    def finish(self) -> None:
        self._device.call("cuStreamSynchronize", self._stream)
