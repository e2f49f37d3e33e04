"""The one part of ONNX Runtime's tools without which optimum cannot be imported."""

from typing import Any

from tilewright import dtypes
from tilewright.ort.elements import dtype_of


class TypeHelper:
    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return dtypes.to_numpy(dtype_of(ort_type)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        import torch

        return getattr(torch, dtype_of(ort_type))
