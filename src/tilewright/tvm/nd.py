"""`tvm.nd`: devices and arrays. An array's data stays on this CPU, and each run copies it."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.runtime.literals import as_array
from tilewright.runtime.memory import Array, aligned
from tilewright.tvm.absences import Partial
from tilewright.tvm.target import Target, has_device

if TYPE_CHECKING:
    from tilewright.tuner.lab import Devices

__all__ = [
    "NDArray",
    "array",
    "cl",
    "context",
    "cpu",
    "cuda",
    "device",
    "empty",
    "ext_dev",
    "gpu",
    "opencl",
]

_KINDS = {
    "cpu": "cpu",
    "llvm": "cpu",
    "cuda": "cuda",
    "gpu": "cuda",
    "opencl": "opencl",
    "cl": "opencl",
    "ext_dev": "ext_dev",
    "vta": "ext_dev",
}
_NUMBERS = {"cpu": 1, "cuda": 2, "opencl": 4, "ext_dev": 12}


@dataclass(frozen=True, repr=False)
class Device(Partial):
    kind: str
    device_id: int = 0
    workers: Devices | None = field(default=None, compare=False)  # if it is on another machine

    @property
    def device_type(self) -> int:
        return _NUMBERS[self.kind]

    @property
    def exist(self) -> bool:
        if self.kind in ("cpu", "ext_dev"):  # which is a simulator
            return True
        if self.workers is None:
            return has_device(self.kind, self.device_id)
        return self.workers.call(float("inf"), has_device, self.kind, self.device_id)

    def sync(self) -> None:
        """Every run has ended by the time that it returns."""

    def __repr__(self) -> str:
        return f"{'remote ' * bool(self.workers)}{self.kind}({self.device_id})"


def device(dev_type: Any, dev_id: int = 0) -> Device:
    """`dev_type` is a target, the name of a device, or TVM's number for one."""
    if isinstance(dev_type, Device):
        return dev_type
    name = next((kind for kind, number in _NUMBERS.items() if number == dev_type), dev_type)
    if not isinstance(name, str) or name not in _KINDS:
        name = Target(name).kind.name
    if name not in _KINDS:
        raise Error(f"Tilewright has no {name} devices. It has cpu, cuda, opencl and ext_dev.")
    return Device(_KINDS[name], operator.index(dev_id))


def cpu(dev_id: int = 0) -> Device:
    return device("cpu", dev_id)


def cuda(dev_id: int = 0) -> Device:
    return device("cuda", dev_id)


def opencl(dev_id: int = 0) -> Device:
    return device("opencl", dev_id)


def ext_dev(dev_id: int = 0) -> Device:
    return device("ext_dev", dev_id)


context, gpu, cl = device, cuda, opencl


def chosen_device(*spellings: Any) -> Device:
    """From the arguments that different releases call `device`, `dev` or `ctx`."""
    given = next((value for value in spellings if value is not None), cpu())
    if isinstance(given, list | tuple) and len(given) == 1:
        (given,) = given
    if not isinstance(given, Device):
        raise Error(f"Expected one device such as tvm.cpu(0), not {given!r}.")
    return given


class NDArray(Partial):
    def __init__(self, data: Array, device: Device) -> None:
        self._data = data
        self.device = self.ctx = self.context = device

    @property
    def shape(self) -> tuple[int, ...]:
        return self._data.shape

    @property
    def dtype(self) -> str:
        return self._data.dtype.name

    def numpy(self) -> Array:
        return self._data.copy()

    asnumpy = numpy

    def copyfrom(self, source_array: Any) -> NDArray:
        copy_into(self._data, source_array, "The array")
        return self

    def copyto(self, target: NDArray | Device) -> NDArray:
        return target.copyfrom(self) if isinstance(target, NDArray) else array(self, target)

    def __setitem__(self, where: Any, value: Any) -> None:
        if where != slice(None):
            raise Error("An NDArray can only be assigned whole, as in array[:] = values.")
        self.copyfrom(value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._data, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"<tvm.nd.NDArray shape={self.shape}, {self.device}>\n{self._data!r}"

    def __str__(self) -> str:
        return str(self._data)


def copy_into(destination: Array, source: Any, title: str) -> None:
    """As in TVM, an array's element type gives way, though not from floats to integers."""
    values = as_array(source, title, destination.dtype.name)
    if values.shape != destination.shape:
        raise Error(f"{title} has the shape {destination.shape}, but was given {values.shape}.")
    is_held = values.dtype == destination.dtype
    if not is_held and values.dtype.kind in "biuf":
        with np.errstate(invalid="ignore"):
            is_held = "float" in destination.dtype.name or np.array_equal(
                values.astype(destination.dtype), values
            )
    if not is_held:
        raise Error(
            f"{title} is {destination.dtype}, which cannot hold these {values.dtype} values."
        )
    destination[...] = values


def empty(shape: Any, dtype: Any = "float32", device: Any = None, *, ctx: Any = None) -> NDArray:
    try:
        sizes = [operator.index(size) for size in np.ravel(shape).tolist()]
    except TypeError:
        sizes = [-1]
    if min(sizes, default=0) < 0:
        raise Error(f"A shape is a tuple of integers of at least 0, not {shape!r}.")
    return NDArray(aligned(sizes, dtypes.canonical(dtype)), chosen_device(device, ctx))


def array(arr: Any, device: Any = None, *, ctx: Any = None) -> NDArray:
    values = as_array(arr, "The array")
    return empty(values.shape, values.dtype, device, ctx=ctx).copyfrom(values)
