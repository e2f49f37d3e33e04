"""`OrtValue`, which here holds NumPy arrays, and the one device that they can be on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.ort import elements
from tilewright.ort.errors import WrongType, WrongUse
from tilewright.runtime.memory import Array


def check_device(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise WrongUse(f"Tilewright's sessions have no memory on {device_type!r}. Use 'cpu'.")


@dataclass(frozen=True)
class OrtDevice:
    _number: int = 0

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        check_device(ort_device_name)
        return OrtDevice(device_id)

    @staticmethod
    def cpu() -> int:
        return 0

    def device_type(self) -> int:
        return self.cpu()

    def device_id(self) -> int:
        return self._number


class OrtValue:
    """A tensor, a sequence of them, or nothing."""

    def __init__(self, content: Array | list[Array] | None) -> None:
        self._content = content

    @classmethod
    def ortvalue_from_numpy(
        cls, array: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """It shares the array's memory, if that is contiguous."""
        check_device(device_type)
        if not isinstance(array, np.ndarray):
            raise WrongUse(f"An OrtValue is made from a NumPy array, not {type(array).__name__}.")
        return cls(np.asarray(array, elements.numpy_type(array.dtype), order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """Reads the array's bits as another type of the same width."""
        return cls(np.asarray(data, order="C").view(_of_same_width(onnx_element_type, data)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        check_device(device_type)
        return cls(np.zeros(shape, elements.numpy_type(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> Array:
        if not isinstance(self._content, np.ndarray):
            raise WrongUse("This OrtValue holds no tensor.")
        return self._content

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def device_name(self) -> str:
        return "cpu"

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        if isinstance(items := self._content, list):
            return f"seq({elements.tensor_type(items[0].dtype.name if items else '')})"
        return elements.tensor_type(self.numpy().dtype.name)

    def element_type(self) -> int:
        return elements.number_of(self.numpy().dtype)

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def update_inplace(self, data: Array | OrtValue) -> None:
        if not isinstance(data, np.ndarray | OrtValue):
            raise WrongType(f"The data must be an array or an OrtValue, not {type(data).__name__}.")
        own, new = self.numpy(), np.asarray(data)
        if (new.dtype, new.size) != (own.dtype, own.size):
            raise WrongUse(
                f"The OrtValue has {own.size} elements of {own.dtype}, so it cannot take "
                f"{new.size} of {new.dtype}."
            )
        own[...] = new.reshape(own.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()


def _of_same_width(element_type: int, data: Array) -> np.dtype[Any]:
    dtype = elements.numpy_type(element_type)
    if dtypes.bit_width(dtype.name) != 8 * data.itemsize:
        raise WrongUse(
            f"An array of {data.dtype} cannot be read as {dtype}, whose width differs. "
            "Make one of that type with ml_dtypes."
        )
    return dtype
