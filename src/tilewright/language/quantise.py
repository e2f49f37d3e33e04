"""Rewrites a float decoder to the operators that ONNX Runtime has for weights in blocks of codes.

MatMul(x, W), Gemm(x, W, b)  ->  MatMulNBits(x, codes, scales), and an Add for b
Gather(table, input_ids)     ->  GatherBlockQuantized(codes, input_ids, scales)
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import onnx

from tilewright.errors import Error
from tilewright.frontends.onnx.model import OnnxGraph, OnnxModel, OnnxNode
from tilewright.language.codes import BLOCK, coded
from tilewright.runtime.memory import Array

_DOMAIN = "com.microsoft"
_BITS = {"int4": 4, "int8": 8}
_INTEGER_PRODUCTS = (
    *("MatMulInteger", "QLinearMatMul"),
    *(f"{_DOMAIN}.{name}" for name in ("DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QGemm")),
)
# These leave token ids what they are.
_MOVES = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")

# What a name stands for: a constant, or the node that computes it.
Scope = Mapping[str, Array | OnnxNode]


def quantised(model: OnnxModel, weights: str) -> OnnxModel:
    if present := set(_widths_of_codes(model.graph)):
        if min(present) != _BITS[weights]:
            raise Error(
                f"The model is quantised to {min(present)} bits already, so it cannot have "
                f"{weights} weights. Leave that option out, or give the float model."
            )
        return model
    rewriter = _Rewriter(_BITS[weights])
    graph = rewriter.graph(model.graph, {})
    if not rewriter.constants:
        raise Error("The model has no float32 or float16 weights to quantise. Drop the option.")
    return replace(model, graph=replace(graph, constants={**graph.constants, **rewriter.constants}))


def _widths_of_codes(graph: OnnxGraph) -> Iterator[int]:
    for node in graph.nodes:
        if node.operator in (f"{_DOMAIN}.MatMulNBits", f"{_DOMAIN}.MatMulBnb4"):
            yield node.attributes.get("bits", 4)
        elif node.operator in _INTEGER_PRODUCTS:
            yield 8
        elif node.operator == "DequantizeLinear" and node.inputs[0] in graph.constants:
            yield 4 if "4" in graph.constants[node.inputs[0]].dtype.name else 8
        for inner in node.subgraphs:
            yield from _widths_of_codes(inner)


class _Matrix(NamedTuple):
    """A constant, as a node sees it."""

    stored: Array
    is_transposed: bool

    @property
    def values(self) -> Array:
        return self.stored.T if self.is_transposed else self.stored

    def transposed(self) -> "_Matrix":
        return _Matrix(self.stored, not self.is_transposed)


class _Rewriter:
    def __init__(self, bits: int) -> None:
        self._bits = bits
        self._vocabulary: int | None = None
        self.constants: dict[str, Array] = {}
        self._names: dict[tuple[int, bool], tuple[str, str]] = {}

    def graph(self, graph: OnnxGraph, outer: Scope) -> OnnxGraph:
        producers = {name: node for node in graph.nodes for name in node.outputs}
        scope = {**outer, **graph.constants, **producers}
        return replace(graph, nodes=tuple(n for old in graph.nodes for n in self.node(old, scope)))

    def node(self, node: OnnxNode, scope: Scope) -> list[OnnxNode]:
        if node.subgraphs:
            attributes = {
                key: self.graph(value, scope) if isinstance(value, OnnxGraph) else value
                for key, value in node.attributes.items()
            }
            return [replace(node, attributes=attributes)]
        if _is_plain_product(node) and (matrix := _matrix(node.inputs[1], scope)):
            is_by_rows = node.attributes.get("transB")
            return self.product(node, matrix if is_by_rows else matrix.transposed())
        if node.operator == "Gather" and not node.attributes.get("axis"):
            # Tables of positions and of angles stay exact.
            if _is_tokens(node.inputs[1], scope) and (table := _matrix(node.inputs[0], scope)):
                return [self.lookup(node, table)]
        return [node]

    def product(self, node: OnnxNode, rows: _Matrix) -> list[OnnxNode]:
        (x, _, *bias), (count, depth) = node.inputs, rows.values.shape
        attributes = {"K": depth, "N": count, "bits": self.bits(rows), "accuracy_level": 4}
        product = _reader(node, "MatMulNBits", (x, *self.coded(rows)), attributes)
        if not any(bias):
            return [product]
        unbiased = f"{node.outputs[0]} (unbiased)"
        total = replace(node, operator="Add", inputs=(unbiased, *bias), attributes={})
        return [replace(product, outputs=(unbiased,)), total]

    def lookup(self, node: OnnxNode, rows: _Matrix) -> OnnxNode:
        self._vocabulary, width = rows.values.shape
        codes, scales = self.coded(rows)
        table = f"{codes} by rows"
        self.constants[table] = self.constants[codes].reshape(self._vocabulary, -1)[:, :width]
        return _reader(node, "GatherBlockQuantized", (table, node.inputs[1], scales), {"bits": 8})

    def bits(self, rows: _Matrix) -> int:
        """In 4 bits, the matrices with a row for each token cause much of the whole loss."""
        return 8 if len(rows.values) == self._vocabulary else self._bits

    def coded(self, rows: _Matrix) -> tuple[str, str]:
        """The names of the codes and the scales, which a tied table shares with the last layer."""
        key = id(rows.stored), rows.is_transposed
        if key not in self._names:
            number = len(self._names)
            self._names[key] = f"(codes {number})", f"(scales {number})"
            arrays = coded(rows.values, self.bits(rows))
            self.constants.update(zip(self._names[key], arrays, strict=True))
        return self._names[key]


def _reader(
    old: OnnxNode, operator: str, inputs: tuple[str, ...], attributes: dict[str, Any]
) -> OnnxNode:
    attributes = {**attributes, "block_size": BLOCK}
    proto = onnx.helper.make_node(operator, inputs, old.outputs, domain=_DOMAIN, **attributes)
    return OnnxNode(f"{_DOMAIN}.{operator}", old.name, inputs, old.outputs, attributes, 1, proto)


def _matrix(name: str, scope: Scope) -> _Matrix | None:
    match found := scope.get(name):
        case OnnxNode(operator="Identity"):
            return _matrix(found.inputs[0], scope)
        case OnnxNode(operator="Transpose") if found.attributes.get("perm", (1, 0)) == (1, 0):
            matrix = _matrix(found.inputs[0], scope)
            return matrix and matrix.transposed()
        case OnnxNode():
            found = found.attributes.get("value") if found.operator == "Constant" else None
    if found is None or found.ndim != 2 or not found.size:
        return None
    return _Matrix(found, False) if found.dtype.name in ("float32", "float16") else None


def _is_plain_product(node: OnnxNode) -> bool:
    is_unscaled = node.attributes.get("alpha", 1) == node.attributes.get("beta", 1) == 1
    return node.operator in ("MatMul", "Gemm") and is_unscaled and not node.attributes.get("transA")


def _is_tokens(name: str, scope: Scope) -> bool:
    if isinstance(node := scope.get(name), OnnxNode) and node.operator in _MOVES:
        return _is_tokens(node.inputs[0], scope)
    return name == "input_ids"
