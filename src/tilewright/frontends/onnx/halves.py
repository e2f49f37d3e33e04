"""Arithmetic on 16-bit floats goes on in float32, which is faster and closer to the truth."""

from collections.abc import Sequence

import onnx

from tilewright import dtypes
from tilewright.frontends.onnx.model import OnnxNode
from tilewright.frontends.values import Plain
from tilewright.graph.ir import Node

# Where ONNX has no schema, every float result is a half if an input is. These operators mix
# types, so for each output that has an input's type, this says which. The others are float32.
_TYPE_SOURCES = {
    "LayerNormalization": {0: 1},
    "SimplifiedLayerNormalization": {0: 1},
    "com.microsoft.BranchwiseRMSNorm": {0: 0},
    "com.microsoft.ScaledSiLU": {0: 0},
    "com.microsoft.SkipLayerNormalization": {0: 0, 3: 0},
    "com.microsoft.SkipSimplifiedLayerNormalization": {0: 0, 3: 0},
}
# These multiply their own operands. Others, such as DFT, use products for work that needs float32.
_PRODUCTS = (
    "Conv", "ConvTranspose", "DeformConv", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN",
    "com.microsoft.Attention", "com.microsoft.FusedConv", "com.microsoft.FusedGemm",
    "com.microsoft.FusedMatMul", "com.microsoft.NhwcConv", "com.microsoft.TransposeMatMul",
)  # fmt: skip


def factor_type(node: OnnxNode, operands: Sequence[Plain]) -> str:
    """The type to which the node's products may round their factors, if there is one."""
    types = {x.dtype for x in operands if isinstance(x, Node)} & {*dtypes.FLOATS, *dtypes.HALVES}
    return "float16" if node.operator in _PRODUCTS and types == {"float16"} else ""


def half_results(
    node: OnnxNode, operands: Sequence[Node | None], results: Sequence[Node]
) -> dict[int, str]:
    """The outputs that share a 16-bit float type with an input, and that type."""
    halves = [x.dtype for x in operands if x and x.dtype in dtypes.HALVES]
    if not halves:
        return {}
    if not onnx.defs.has(node.operator, node.opset):
        if sources := _TYPE_SOURCES.get(node.operator):
            found = {n: operands[source] for n, source in sources.items() if n < len(results)}
            return {number: x.dtype for number, x in found.items() if x and x.dtype in halves}
        return {n: halves[0] for n, result in enumerate(results) if result.dtype == "float32"}
    schema = onnx.defs.get_schema(node.operator, node.opset)

    def type_names(formals: Sequence[onnx.defs.OpSchema.FormalParameter], count: int) -> list[str]:
        return [formals[min(number, len(formals) - 1)].type_str for number in range(count)]

    pairs = zip(type_names(schema.inputs, len(operands)), operands, strict=True)
    by_name = {name: x.dtype for name, x in pairs if x and x.dtype in dtypes.HALVES}
    names = enumerate(type_names(schema.outputs, min(len(node.outputs), len(results))))
    return {number: by_name[name] for number, name in names if name in by_name}
