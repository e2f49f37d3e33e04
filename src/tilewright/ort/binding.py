"""IO binding: inputs and outputs that stay in the caller's memory from run to run."""

import math
from collections.abc import Sequence
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilewright.errors import did_you_mean
from tilewright.ort import elements
from tilewright.ort.errors import WrongUse, WrongValue
from tilewright.ort.values import OrtValue, check_device
from tilewright.runtime.memory import Array


class IOBinding:
    def __init__(self, session: Any) -> None:
        self._session = session
        arguments = session.get_inputs() + session.get_overridable_initializers()
        self._input_names = {argument.name for argument in arguments}
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue] = {}  # in the order in which they were bound
        self._destinations: dict[str, Array] = {}  # of those whose memory the caller has given

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._input_names:
            advice = did_you_mean(name, self._input_names)
            raise WrongUse(f"The model has no input named {name!r}.{advice}")
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        check_device(device_type)
        self.bind_cpu_input(name, _array_at(buffer_ptr, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without an address, each run gives a new array."""
        check_device(device_type)
        if buffer_ptr is None:
            self._outputs[name] = OrtValue(None)
            self._destinations.pop(name, None)
        elif element_type is None or shape is None:
            raise WrongValue(f"The memory for {name!r} needs an element_type and a shape too.")
        else:
            self.bind_ortvalue_output(name, OrtValue(_array_at(buffer_ptr, element_type, shape)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._destinations[name], self._outputs[name] = ortvalue.numpy(), ortvalue

    def get_outputs(self) -> list[OrtValue]:
        return list(self._outputs.values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [deepcopy(value._content) for value in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._destinations.clear()

    def synchronize_inputs(self) -> None:
        """Nothing is ever in flight on a CPU."""

    def synchronize_outputs(self) -> None:
        """Nothing is ever in flight on a CPU."""


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    dtype, sizes = elements.numpy_type(element_type), tuple(shape)
    if min(sizes, default=0) < 0:
        raise WrongUse(f"Bound memory cannot have the shape {list(sizes)}.")
    if not (count := math.prod(sizes) * dtype.itemsize):
        return np.empty(sizes, dtype)
    if not address:
        raise WrongUse("The address of bound memory cannot be 0.")
    layout = {"data": (address, False), "shape": (count,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=layout)).view(dtype).reshape(sizes)
