"""`tvm.relay.frontend`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import EncodeError

from tilewright.errors import Error
from tilewright.frontends.onnx.model import OnnxGraph, parse_model
from tilewright.frontends.relay.converters.foreign import ONNX_MODEL
from tilewright.frontends.relay.model import infer_types
from tilewright.frontends.relay.syntax import AnySize, Constant, Function, IRModule, Op
from tilewright.frontends.signature import read_shape
from tilewright.runtime.arguments import check_names
from tilewright.runtime.memory import Array
from tilewright.tvm import nd
from tilewright.tvm.models import refuse_structures
from tilewright.tvm.relay.expr import var

__all__ = ["from_onnx"]

# Their float inputs decide a shape, so they stay in the model, as all integers do.
_SHAPING = ("Dropout", "OneHot", "Range", "Resize", "Upsample")


def from_onnx(
    model: onnx.ModelProto,
    shape: Mapping[str, Sequence[Any]] | None = None,
    dtype: str | Mapping[str, str] = "float32",
    opset: int | None = None,
    freeze_params: bool = True,
) -> tuple[IRModule, dict[str, nd.NDArray]]:
    """As in TVM, one `dtype` for all inputs gives way to those that the model states."""
    if not isinstance(model, onnx.ModelProto):
        raise Error(f"from_onnx takes what onnx.load gives, not a {type(model).__name__}.")
    content = _serialised(model)
    if opset is not None:
        content = _serialised(_altered(content, {}, opset))
    graph = parse_model(memoryview(content), "The model").graph
    refuse_structures(graph.inputs + graph.outputs)
    weights = {} if freeze_params else _weights(graph)
    if weights:
        content = _serialised(_altered(content, weights, None))

    shapes, types = {} if shape is None else shape, dtype if isinstance(dtype, Mapping) else {}
    for given, argument in ((shapes, "shape"), (types, "dtype")):
        check_names(given, [info.name for info in graph.inputs], "input", argument)
    if unknown := sorted(graph.unranked - shapes.keys()):
        raise Error(f"The model gives no shape for {unknown}. Pass shape=.")
    inputs = [
        var(
            i.name,
            shape=_sizes(i.name, shapes.get(i.name), i.shape),
            dtype=types.get(i.name, i.dtype),
        )
        for i in graph.inputs
    ]
    inputs += [var(name, shape=array.shape, dtype=array.dtype) for name, array in weights.items()]
    file = Constant(np.frombuffer(content, np.uint8))
    module = IRModule.from_expr(Function(inputs, Op(ONNX_MODEL)(file, *inputs)))
    infer_types(module)
    return module, {name: nd.array(array) for name, array in weights.items()}


def _serialised(model: onnx.ModelProto) -> bytes:
    try:
        return model.SerializeToString()
    except (EncodeError, ValueError):
        raise Error("The model is over 2 GB. Give its path to tilewright.compile.") from None


def _weights(graph: OnnxGraph) -> dict[str, Array]:
    shaping = {name for node in graph.nodes if node.operator in _SHAPING for name in node.reads}
    floats = {name: a for name, a in graph.constants.items() if "float" in a.dtype.name}
    return {name: array for name, array in floats.items() if name not in shaping}


def _altered(content: bytes, weights: Mapping[str, Array], opset: int | None) -> onnx.ModelProto:
    """The weights become its last inputs."""
    model = onnx.ModelProto.FromString(content)
    graph = model.graph
    for entries in (graph.initializer, graph.input):
        for position in reversed(range(len(entries))):
            if entries[position].name in weights:
                del entries[position]
    graph.input.extend(map(onnx.helper.make_empty_tensor_value_info, weights))
    for entry in model.opset_import:
        if opset is not None and entry.domain in ("", "ai.onnx"):
            entry.version = opset
    return model


def _sizes(name: str, given: Any, declared: Sequence[int | str]) -> list[int | AnySize]:
    sizes: Sequence[Any] = declared
    if given is not None:
        is_listed = isinstance(given, Sequence)
        sizes = read_shape(
            name, [-1 if s == AnySize() else s for s in given] if is_listed else given
        )
    return [size if isinstance(size, int) else AnySize() for size in sizes]
