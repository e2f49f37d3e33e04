"""Notices when weights change, at a small part of the cost of reading them.

Torch counts the writes to a tensor, but not those through `.data` or NumPy, nor any to an
inference tensor. So some of the values are compared too.
"""

import weakref
from collections.abc import Callable, Mapping
from types import SimpleNamespace

import numpy as np
import torch

from tilewright.runtime.memory import Array

Weights = Mapping[str, torch.Tensor]

# The smallest weights are compared in full, up to this many bytes of them.
_WHOLE_BYTES = 1 << 20


class Snapshot:
    """Of some weights, which it does not keep alive."""

    def __init__(
        self, weights: Weights, on_freed: Callable[["Snapshot"], object] | None = None
    ) -> None:
        """`on_freed` is called, in any thread, when the memory of one of them goes."""
        own = weakref.ref(self)

        def freed(_: object) -> None:
            if on_freed and (snapshot := own()):
                on_freed(snapshot)

        self._marks: dict[str, _Mark] = {}
        total = 0
        for name in sorted(weights, key=lambda name: weights[name].nbytes):
            total += weights[name].nbytes
            self._marks[name] = _Mark(weights[name], total <= _WHOLE_BYTES, freed)

    def matches(self, weights: Weights) -> bool:
        return all(mark.matches(weights[name]) for name, mark in self._marks.items())

    def unchanged(self, weights: Weights) -> Weights:
        marks = self._marks.items()
        return {name: weights[name] for name, mark in marks if mark.matches(weights[name])}

    def is_of_same_module(self, weights: Weights) -> bool:
        """Whether most of them lie where they did. Two modules may share a few."""
        kept = sum(mark.address == weights[name].data_ptr() for name, mark in self._marks.items())
        return 2 * kept > len(self._marks)


class _Mark:
    def __init__(
        self, tensor: torch.Tensor, is_whole: bool, on_freed: Callable[[object], None]
    ) -> None:
        self.address, self._version = tensor.data_ptr(), _version(tensor)
        self._storage = weakref.ref(tensor.untyped_storage(), on_freed)
        elements = _borrowed(tensor)
        self._probes = [elements] if is_whole or tensor.ndim < 2 else _cross(elements)
        self._values = self._read()

    def matches(self, tensor: torch.Tensor) -> bool:
        # The address comes first, since it tells that the probes can be read. Dynamo has already
        # checked the type, the shape and the strides.
        return (
            tensor.data_ptr() == self.address
            and self._storage() is not None
            and _version(tensor) == self._version
            and self._read() == self._values
        )

    def _read(self) -> list[bytes]:
        # On strided elements, `tobytes` alone waits for each cache miss in turn.
        return [np.ascontiguousarray(probe).tobytes() for probe in self._probes]


def _version(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def _borrowed(tensor: torch.Tensor) -> Array:
    """Its elements as plain bits, in an array that does not keep their memory alive."""
    width = tensor.itemsize
    if tensor.numel() == 0:
        return np.zeros((1,) * tensor.ndim)
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"c{width}" if tensor.is_complex() else f"u{width}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * width for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _cross(elements: Array) -> list[Array]:
    """The middle row and column, which meet every other column and row."""
    middle = [size // 2 for size in elements.shape]
    return [elements[middle[0]], elements[:, *middle[1:]]]
