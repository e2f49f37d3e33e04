"""ONNX's standard backend interface, as in `onnx.backend.test.BackendTest(onnx_backend)`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from tilewright.api import compile
from tilewright.errors import Error
from tilewright.frontends.onnx.registry import NEWEST_OPSET
from tilewright.runtime.literals import as_array
from tilewright.runtime.module import Module
from tilewright.target import Machine

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(base.BackendRep):
    def __init__(self, module: Module) -> None:
        self._module = module

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Takes arrays by name or in order. The result can be indexed in both ways too."""
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [info.name for info in self._module.inputs]
            if len(arrays) != len(names):
                raise Error(f"The model takes {len(names)} inputs, not {len(arrays)}: {names}.")
            inputs = dict(zip(names, arrays, strict=True))
        outputs = self._module.run(inputs)
        return base.namedtupledict("Outputs", list(outputs))(*outputs.values())


def supports_device(device: str) -> bool:
    try:
        Machine(**_placement(device))
    except Error:
        return False
    return True


def _placement(device: str) -> dict[str, Any]:
    kind, _, number = device.partition(":")
    if kind not in ("CPU", "CUDA"):
        raise Error(f"The device {device!r} is not supported. Use 'CPU' or 'CUDA'.")
    return {"target": "llvm"} if kind == "CPU" else {"target": "cuda", "device": number or None}


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
    try:
        prepare(model, device, **options)
    except Error:
        return False
    return True


def prepare(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> base.BackendRep:
    """`options` are those of `tilewright.compile`."""
    # ONNX's test runner passes its tolerances along.
    options = {key: value for key, value in options.items() if key not in ("rtol", "atol")}
    return _Prepared(compile(model, **_placement(device) | options))


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any
) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any],
    device: str = "CPU",
    outputs_info: object = None,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """`outputs_info` is part of the interface, and not needed."""
    names = list(filter(None, node.input))
    if len(inputs) != len(names):
        raise Error(f"The node takes {len(names)} inputs, not {len(inputs)}.")
    arrays = {
        n: x if _is_sequence(x) else as_array(x, f"Input {n!r}")
        for n, x in zip(names, inputs, strict=True)
    }
    declared = [_declared(name, value) for name, value in arrays.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opset = helper.make_opsetid("", opset_version or NEWEST_OPSET)
    model = helper.make_model(
        helper.make_graph([node], "node", declared, outputs), opset_imports=[opset]
    )
    return run_model(model, arrays, device, **options)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(x) is np.ndarray for x in value)


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    if not _is_sequence(value) and value.dtype == object:
        raise Error(f"The type of {name!r} is unknown. Declare it in a model, and use run_model.")
    if _is_sequence(value):
        element = helper.np_dtype_to_tensor_dtype(value[0].dtype)
        return helper.make_tensor_sequence_value_info(name, element, None)
    element = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, element, value.shape)
