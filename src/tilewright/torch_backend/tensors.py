"""Torch's tensors as arrays in the same memory, and back."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tilewright import dtypes
from tilewright.runtime.memory import Array

_INTEGERS = {1: torch.uint8, 2: torch.int16}  # by their width in bytes


def memory_order(example: Any) -> list[int]:
    """A tensor's axes from the outermost to the innermost, or none if they are in that order."""
    if not isinstance(example, torch.Tensor):
        return []
    sizes, strides = map(_typical, example.shape), list(map(_typical, example.stride()))
    # An axis of size 1 has the stride of the one outside it.
    keys = [(-stride, size == 1) for size, stride in zip(sizes, strides, strict=True)]
    order = sorted(range(example.ndim), key=keys.__getitem__)
    return [] if 0 in strides or order == sorted(order) else order


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _typical(size: Any) -> float:
    """Comparing a symbolic size would make Dynamo guard on the outcome."""
    if isinstance(size, int):
        return size
    return math.inf if size.node.hint is None else size.node.hint


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_array(tensor: torch.Tensor) -> Array:
    """A complex tensor gets a last axis for its two parts, as in torch's ONNX exporter."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    # Through DLPack, since `Tensor.numpy` forbids resizing the caller's tensor ever after.
    if dtypes.is_foreign(name := dtype_name(tensor.dtype)):
        return np.from_dlpack(tensor.view(_INTEGERS[tensor.itemsize])).view(dtypes.to_numpy(name))
    return np.from_dlpack(tensor)


def to_tensor(array: Array, dtype: torch.dtype) -> torch.Tensor:
    if dtype.is_complex:
        return torch.view_as_complex(torch.from_numpy(array))
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
