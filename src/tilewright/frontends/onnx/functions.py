"""Expands calls of functions: a model's own, and those by which ONNX defines many operators."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from graphlib import CycleError, TopologicalSorter
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, helper

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.frontends.onnx.model import OnnxGraph, OnnxNode, Reader
from tilewright.frontends.onnx.registry import NEWEST_OPSETS
from tilewright.graph.ir import Node


@cache
def defining_schema(operator: str, opset: int) -> Any:
    """The operator's schema, if that defines it as a function."""
    domain, _, name = operator.rpartition(".")
    if domain not in NEWEST_OPSETS or not onnx.defs.has(name, opset, domain):
        return None
    schema = onnx.defs.get_schema(name, opset, domain)
    is_defined = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
    return schema if is_defined else None


def refuse_recursion(functions: Mapping[str, FunctionProto]) -> None:
    keys = {(f.domain, f.name, f.overload): operator for operator, f in functions.items()}

    def callees(nodes: Iterable[onnx.NodeProto]) -> Iterator[str]:
        for node in nodes:
            if operator := keys.get((node.domain, node.op_type, node.overload)):
                yield operator
            for attribute in node.attribute:
                yield from callees(attribute.g.node)

    try:
        TopologicalSorter({name: callees(f.node) for name, f in functions.items()}).prepare()
    except CycleError as error:
        name = error.args[1][0]
        raise Error(f"The function {name!r} calls itself, which ONNX does not allow.") from None


def standard_function(node: OnnxNode, operands: Sequence[Node | None], opset: int) -> FunctionProto:
    """`opset` is the model's, which serves a body from another domain that names none."""
    schema = defining_schema(node.operator, node.opset)
    # Each body is written in one opset, which it names, and all have the same meaning.
    if versions := schema.context_dependent_function_opset_versions:
        types = [_type_of(operand).SerializeToString() for operand in operands]
        try:
            content = schema.get_context_dependent_function_with_opset_version(
                min(versions), node.proto.SerializeToString(), types
            )
        except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
            raise Error(str(error).splitlines()[0]) from None
    else:
        content = schema.get_function_with_opset_version(min(schema.function_opset_versions))
    function = FunctionProto.FromString(content)
    if not function.node:
        raise Error("ONNX defines it for other inputs or attributes than these")
    if all(entry.domain for entry in function.opset_import):
        function.opset_import.append(helper.make_opsetid("", opset))
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.name)
    function.attribute.extend(schema.attributes)
    return function


def called(function: FunctionProto, node: OnnxNode) -> OnnxGraph:
    """The function's body with the node's attributes, and as many outputs as the node uses."""
    attributes = {attribute.name: attribute for attribute in function.attribute_proto}
    if unknown := node.attributes.keys() - {*attributes, *function.attribute}:
        raise Error(f"its attribute {min(unknown)!r} is not supported")
    if len(node.inputs) > len(function.input) or len(node.outputs) > len(function.output):
        raise Error("it has more inputs or outputs than its function")
    attributes |= {attribute.name: attribute for attribute in node.proto.attribute}
    named = helper.make_empty_tensor_value_info
    outputs = [
        named(name) for name, wanted in zip(function.output, node.outputs, strict=False) if wanted
    ]
    graph = onnx.GraphProto(node=function.node, input=map(named, function.input), output=outputs)
    left_out = set(function.input) - {
        n for n, given in zip(function.input, node.inputs, strict=False) if given
    }
    _bind(graph, attributes, left_out, node.name)
    return Reader(function.opset_import, f"The function {function.name!r}").graph(graph)


def _bind(
    graph: onnx.GraphProto,
    attributes: Mapping[str, AttributeProto],
    left_out: set[str],
    caller: str,
) -> None:
    for node in graph.node:
        node.name = f"{caller}/{node.name}" if node.name else caller
        node.input[:] = ["" if name in left_out else name for name in node.input]
        for attribute in list(node.attribute):
            if attribute.type == attribute.GRAPH and not attribute.ref_attr_name:
                _bind(attribute.g, attributes, left_out, caller)
            elif attribute.ref_attr_name in attributes:
                name = attribute.name
                attribute.CopyFrom(attributes[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                node.attribute.remove(attribute)


def _type_of(node: Node | None) -> onnx.TypeProto:
    if node is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else str(size) for size in node.shape]
    return helper.make_tensor_type_proto(
        helper.np_dtype_to_tensor_dtype(dtypes.to_numpy(node.dtype)), shape
    )
