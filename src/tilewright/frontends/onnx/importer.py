"""Converts a model, node by node, to a graph."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from graphlib import CycleError, TopologicalSorter

from tilewright.errors import Error
from tilewright.frontends.onnx import converters  # noqa: F401 (fills the registry)
from tilewright.frontends.onnx.builder import Builder, NeedsFixedSizes
from tilewright.frontends.onnx.model import Model, OnnxGraph, OnnxNode
from tilewright.frontends.onnx.registry import Converter, find_converter
from tilewright.graph.ir import INPUT, Graph, Node, constant
from tilewright.loops.expr import Var
from tilewright.runtime.program import TensorInfo

_MOST_LISTED_NODES = 3


def import_graph(model: Model) -> Graph:
    nodes = _needed_nodes(model.graph)
    find = cache(lambda operator: find_converter(operator, model.opset))
    _refuse_unsupported([node for node in nodes if find(node.operator) is None], model.opset)
    variables = _size_variables(model.graph.inputs)
    inputs = tuple(
        Node(
            INPUT,
            tuple(variables[s] if isinstance(s, str) else s for s in info.shape),
            info.dtype,
            info.name,
        )
        for info in model.graph.inputs
    )
    values = {node.name: node for node in inputs}

    def value(name: str) -> Node:
        if name not in values:
            if name not in model.graph.constants:
                raise Error(f"nothing gives the tensor {name!r}")
            values[name] = constant(model.graph.constants[name], name)
        return values[name]

    builder = Builder({variable: label for label, variable in variables.items()})
    used = {name for node in nodes for name in node.inputs} | {o.name for o in model.graph.outputs}
    for node in nodes:
        operands: list[Node | None] = []
        try:
            operands += [value(name) if name else None for name in node.inputs]
            results = _convert(node, find(node.operator), operands, builder)
            if missing := used.intersection(filter(None, node.outputs[len(results) :])):
                raise Error(f"its output {min(missing)!r} is not supported")
        except Error as error:
            raise _at_node(node, operands, error, builder) from None
        values.update(zip(node.outputs, results, strict=False))
    try:
        outputs = {info.name: value(info.name) for info in model.graph.outputs}
    except Error as error:
        raise Error(f"Among the model's outputs, {error}.") from None
    return Graph(inputs, outputs, builder.sizes, tuple(builder.requirements.values()))


def _convert(
    node: OnnxNode, converter: Converter | None, operands: list[Node | None], builder: Builder
) -> Sequence[Node]:
    assert converter is not None
    parameters = converter.signature.parameters
    for key in node.attributes:
        if key not in parameters or parameters[key].kind is not parameters[key].KEYWORD_ONLY:
            raise Error(f"its attribute {key!r} is not supported")
    is_variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters.values())
    if is_variadic and None in operands:
        raise Error("none of its inputs may be left out")
    try:
        converter.signature.bind(builder, *operands, **node.attributes)
    except TypeError as error:
        raise Error(f"its inputs or attributes do not fit: {error}") from None
    builder.name, builder.output_count = node.name, len(node.outputs)
    results = converter.convert(builder, *operands, **node.attributes)
    return [results] if isinstance(results, Node) else results


def _at_node(node: OnnxNode, operands: list[Node | None], error: Error, builder: Builder) -> Error:
    tensors = [operand for operand in operands if operand is not None]
    types = ", ".join(f"{t.dtype}[{', '.join(map(builder.text, t.shape))}]" for t in tensors)
    reason = str(error).removeprefix(f"Node {node.name!r}: ").rstrip(".")
    message = f"Node {node.name!r}, {node.operator}({types}): {reason}."
    return NeedsFixedSizes(message) if isinstance(error, NeedsFixedSizes) else Error(message)


def _needed_nodes(graph: OnnxGraph) -> list[OnnxNode]:
    """The nodes that the outputs depend on, in an order in which they can run."""
    producers: dict[str, OnnxNode] = {}
    given = {*graph.constants, *(info.name for info in graph.inputs)}
    for node in graph.nodes:
        for name in filter(None, node.outputs):
            if name in given or producers.setdefault(name, node) is not node:
                raise Error(f"Node {node.name!r} writes {name!r}, which the model already defines.")
    sources: dict[OnnxNode, list[OnnxNode]] = {}
    pending = [producers[info.name] for info in graph.outputs if info.name in producers]
    while pending:
        if (node := pending.pop()) not in sources:
            sources[node] = [producers[name] for name in node.inputs if name in producers]
            pending += sources[node]
    try:
        return list(
            TopologicalSorter({n: sources[n] for n in graph.nodes if n in sources}).static_order()
        )
    except CycleError as error:
        raise Error(f"Node {error.args[1][0].name!r} depends on its own result.") from None


def _refuse_unsupported(nodes: Iterable[OnnxNode], opset: int) -> None:
    names: dict[str, list[str]] = defaultdict(list)
    for node in nodes:
        names[node.operator].append(repr(node.name))
    lines = []
    for operator, users in sorted(names.items()):
        others = len(users) - _MOST_LISTED_NODES
        listed = ", ".join(users[:_MOST_LISTED_NODES]) + (
            f" and {others} more" if others > 0 else ""
        )
        lines.append(f"  {operator}, in {listed}")
    if lines:
        raise Error(
            "\n".join([f"These operators are not supported (the model has opset {opset}):", *lines])
        )


def _size_variables(inputs: Iterable[TensorInfo]) -> Mapping[str, Var]:
    """A variable for each open size. Its name is plain and unique, since code is keyed by it."""
    labels = dict.fromkeys(size for info in inputs for size in info.shape if isinstance(size, str))
    return {
        label: Var(f"{re.sub('[^A-Za-z]+', '_', label)[:24]}{number}")
        for number, label in enumerate(labels)
    }
