"""Converts a model, node by node, to a graph."""

from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from graphlib import CycleError, TopologicalSorter

import numpy as np

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx import converters  # noqa: F401 (fills the registry)
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.functions import (
    called,
    defining_schema,
    refuse_recursion,
    standard_function,
)
from tilewright.frontends.onnx.halves import half_results
from tilewright.frontends.onnx.model import OnnxGraph, OnnxModel, OnnxNode
from tilewright.frontends.onnx.registry import Converter, find_converter
from tilewright.frontends.onnx.tensors import NARROW_BITS
from tilewright.graph.ir import Node, constant
from tilewright.runtime.memory import Array

_MOST_LISTED_NODES = 3
# These count what functions expand to.
_MOST_NODES, _MOST_NESTING = 1_000_000, 24
# The last bit of an input can change their result by a whole step, so they get it rounded.
_JUMPING = ("Ceil", "Floor", "Hardmax", "Mod", "Round", "Sign", "TopK", "Unique")

# The tensors in scope. A constant stays an array until a node reads it.
Names = ChainMap[str, Node | Array | None]


def convert_model(model: OnnxModel, build: Builder, inputs: Sequence[Node]) -> dict[str, Node]:
    refuse_recursion(model.functions)
    _refuse_unsupported(_unsupported(needed_nodes(model.graph), model), model.opset)
    results = _Importer(model, build).graph(model.graph, ChainMap(), *inputs)
    return {info.name: node for info, node in zip(model.graph.outputs, results, strict=True)}


class _Importer:
    def __init__(self, model: OnnxModel, builder: Builder) -> None:
        self.functions, self.opset, self.build = model.functions, model.opset, builder
        self.node_count = self.depth = 0
        # Arithmetic on 16-bit floats goes on in float32, which is faster and closer to the truth.
        self.unrounded: dict[Node, Node] = {}

    def graph(self, graph: OnnxGraph, outer: Names, *inputs: Node | None) -> list[Node]:
        if len(inputs) != len(graph.inputs):
            raise Error(f"its graph takes {len(graph.inputs)} inputs, not {len(inputs)}")
        if self.depth > _MOST_NESTING:
            raise Error(f"graphs and functions are nested more than {_MOST_NESTING} deep")
        names = outer.new_child(dict(graph.constants))
        names.update(zip((info.name for info in graph.inputs), inputs, strict=True))
        nodes = needed_nodes(graph)
        used = {name for node in nodes for name in node.reads} | {o.name for o in graph.outputs}
        caller = self.build.name, self.build.output_count
        self.depth += 1
        try:
            for node in nodes:
                names.update(self.node(node, names, used))
        finally:
            self.depth -= 1
            self.build.name, self.build.output_count = caller
        try:
            return [_tensor(info.name, names) for info in graph.outputs]
        except Error as error:
            raise Error(f"Among the outputs, {str(error).rstrip('.')}.") from None

    def node(self, node: OnnxNode, names: Names, used: set[str]) -> dict[str, Node]:
        operands: list[Node | None] = []
        try:
            self.node_count += 1
            if self.node_count > _MOST_NODES:
                raise Error(f"the model has more than {_MOST_NODES:,} nodes")
            read = _codes if node.operator == "DequantizeLinear" else _tensor
            operands += [read(name, names) if name else None for name in node.inputs]
            self.build.name, self.build.output_count = node.name, len(node.outputs)
            if converter := find_converter(node.operator, node.opset):
                results = dict(
                    zip(node.outputs, self.convert(node, converter, operands, names), strict=False)
                )
            else:
                results = self.expand(node, operands)
            if missing := used.intersection(node.outputs) - results.keys():
                raise Error(f"its output {min(missing)!r} is not supported")
        except Error as error:
            raise self.at_node(node, operands, error) from None
        return results

    def expand(self, node: OnnxNode, operands: list[Node | None]) -> dict[str, Node]:
        function = self.functions.get(node.operator)
        if function is None and defining_schema(node.operator, node.opset) is None:
            raise Error(f"the operator is not supported in opset {node.opset}")
        body = called(function or standard_function(node, operands, self.opset), node)
        left_out = [None] * (len(body.inputs) - len(operands))
        results = self.graph(body, ChainMap(), *operands, *left_out)
        return dict(zip(filter(None, node.outputs), results, strict=True))

    def convert(
        self, node: OnnxNode, converter: Converter, operands: list[Node | None], names: Names
    ) -> Sequence[Node]:
        attributes = {
            key: partial(self.graph, value, names) if isinstance(value, OnnxGraph) else value
            for key, value in node.attributes.items()
        }
        _check_signature(converter, operands, attributes)
        build, given = self.build, operands
        if not converter.keeps_types:
            if node.operator not in _JUMPING:
                operands = [x and self.unrounded.get(x, x) for x in operands]
            operands = [
                cast(build, x, "float32") if x and x.dtype in dtypes.HALVES else x for x in operands
            ]
        found = converter.convert(build, *operands, **attributes)
        results = [found] if isinstance(found, Node) else list(found)
        halves = {} if converter.keeps_types else half_results(node, given, results)
        for number in halves:
            wide, results[number] = results[number], cast(build, results[number], halves[number])
            if wide.dtype == "float32":
                self.unrounded[results[number]] = wide
        return results

    def at_node(self, node: OnnxNode, operands: list[Node | None], error: Error) -> Error:
        tensors = filter(None, operands)
        types = ", ".join(f"{t.dtype}[{', '.join(map(self.build.text, t.shape))}]" for t in tensors)
        reason = str(error).removeprefix(f"Node {node.name!r}: ").rstrip(".")
        error.args = (f"Node {node.name!r}, {node.operator}({types}): {reason}.",)
        return error


def _tensor(name: str, names: Names) -> Node:
    scope = next((scope for scope in names.maps if name in scope), {})
    if (value := scope.get(name)) is None:
        raise Error(f"nothing gives the tensor {name!r}")
    if not isinstance(value, Node):
        value = scope[name] = constant(value, name)
    return value


def _codes(name: str, names: Names) -> Node:
    """A constant of fewer than 8 bits is read as bytes, where only its values matter."""
    value = names.get(name)
    if isinstance(value, np.ndarray) and value.dtype.name in NARROW_BITS:
        return constant(value.astype(np.uint8 if "uint" in value.dtype.name else np.int8), name)
    return _tensor(name, names)


def _check_signature(
    converter: Converter, operands: Sequence[Node | None], attributes: Mapping[str, object]
) -> None:
    parameters = converter.signature.parameters
    # A converter with **attributes takes those of ONNX's schema, which the reader has checked.
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    for key in () if takes_all else attributes:
        if key not in parameters or parameters[key].kind is not parameters[key].KEYWORD_ONLY:
            raise Error(f"its attribute {key!r} is not supported")
    try:
        arguments = converter.signature.bind(None, *operands, **attributes).arguments
    except TypeError as error:
        raise Error(f"its inputs or attributes do not fit: {error}") from None
    for name, parameter in parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL and None in arguments.get(name, ()):
            raise Error("none of its inputs may be left out")
        # ONNX's checker knows only the standard operators.
        is_single = parameter.kind is not parameter.VAR_POSITIONAL and name in arguments
        if is_single and parameter.annotation is Node and arguments[name] is None:
            raise Error(f"its input {name!r} may not be left out")
        if is_single and parameter.annotation in (int, float, str):
            if not isinstance(arguments[name], parameter.annotation):
                raise Error(
                    f"its attribute {name!r} must be of type {parameter.annotation.__name__}"
                )


def needed_nodes(graph: OnnxGraph) -> list[OnnxNode]:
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
            sources[node] = [producers[name] for name in node.reads if name in producers]
            pending += sources[node]
    try:
        return list(
            TopologicalSorter({n: sources[n] for n in graph.nodes if n in sources}).static_order()
        )
    except CycleError as error:
        raise Error(f"Node {error.args[1][0].name!r} depends on its own result.") from None


def _unsupported(nodes: Iterable[OnnxNode], model: OnnxModel) -> Iterator[OnnxNode]:
    """Those in subgraphs and in the model's functions too."""
    pending, expanded = list(nodes), set()
    for node in pending:
        pending += (inner for graph in node.subgraphs for inner in needed_nodes(graph))
        if find_converter(node.operator, node.opset) or node.operator in expanded:
            continue
        if function := model.functions.get(node.operator):
            expanded.add(node.operator)
            with suppress(Error):  # converting the node says what is wrong with the call
                pending += needed_nodes(called(function, node))
        elif not defining_schema(node.operator, node.opset):
            yield node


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
