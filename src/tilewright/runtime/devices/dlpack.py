"""Borrows other libraries' tensors on NVIDIA GPUs, by the DLPack protocol."""

import ctypes
import math
from typing import Any

from tilewright import dtypes
from tilewright.errors import Error

_CUDA_DEVICE_TYPES = (2, 13)  # the device's own memory, and managed memory
_DEFAULT_STREAM = 1
_READ_ONLY, _IS_COPY = 1, 2
_VERSION = (1, 0)
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_number", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_is_capsule_of = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)


def _exported(value: Any) -> Any:
    try:
        return value.__dlpack__(stream=_DEFAULT_STREAM, max_version=_VERSION)
    except TypeError:  # from a producer that knows no versions
        return value.__dlpack__(stream=_DEFAULT_STREAM)


def _content(capsule: Any) -> tuple[_Tensor, int]:
    """The tensor and its flags. A producer may give either kind, whichever was asked for."""
    if _is_capsule_of(capsule, b"dltensor"):  # which starts with the tensor, and has no flags
        return _Tensor.from_address(_capsule_pointer(capsule, b"dltensor")), 0
    managed = _VersionedTensor.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
    if managed.version[0] > _VERSION[0]:
        raise ValueError(f"it has the unknown version {managed.version[0]}")
    return managed.tensor, managed.flags


def is_on_gpu(value: Any) -> bool:
    return (
        hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in _CUDA_DEVICE_TYPES
    )


class GpuArray:
    """A dense tensor that stays where its owner has it."""

    def __init__(self, value: Any, title: str) -> None:
        try:
            # The capsule is never marked as used, so it frees what it holds when it is dropped.
            self._capsule = _exported(value)
            tensor, flags = _content(self._capsule)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            reason = str(error).rstrip(".")
            raise Error(
                f"{title} cannot be borrowed by DLPack: {reason}. Pass a NumPy array."
            ) from None
        kind = _KINDS.get(tensor.kind, f"kind {tensor.kind} of ")
        self.dtype = dtypes.to_numpy(dtypes.canonical(kind + str(tensor.bits) * (kind != "bool")))
        self.shape: tuple[int, ...] = tuple(tensor.shape[: tensor.rank]) if tensor.rank else ()
        self.ndim, self.nbytes = tensor.rank, math.prod(self.shape) * self.dtype.itemsize
        self.address: int = tensor.data + tensor.offset
        self.device_number: int = tensor.device_number
        self.is_writable = not flags & (_READ_ONLY | _IS_COPY)
        if tensor.strides and self.nbytes:
            for axis, size in enumerate(self.shape):
                if size > 1 and tensor.strides[axis] != math.prod(self.shape[axis + 1 :]):
                    raise Error(f"{title} has gaps, or another order. Pass its .contiguous().")

    def overlaps(self, other: "GpuArray") -> bool:
        start = max(self.address, other.address)
        return start < min(self.address + self.nbytes, other.address + other.nbytes)
