"""What translates each ATen operator to ONNX: nearly always a function of torch's exporter."""

from functools import cache
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset23 as op
from torch.onnx._internal.exporter import _core, _registration

from tilewright.frontends.torch import silenced

aten = torch.ops.aten

OPSET = 23  # the first with Attention
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
# The exporter's functions take no notice of these.
_IGNORED = {
    aten.avg_pool2d.default: {"divisor_override"},
    aten.avg_pool3d.default: {"divisor_override"},
    aten._upsample_bilinear2d_aa.default: {"scales_h", "scales_w"},
    aten._upsample_bicubic2d_aa.default: {"scales_h", "scales_w"},
}


@cache
def registry() -> Any:
    with silenced():
        known = _registration.ONNXRegistry.from_torchlib(OPSET)
    known.register_op(ATTENTION, _attention)
    known.register_op(aten.scalar_tensor.default, _scalar_tensor)
    return known


def ignored_arguments(node: torch.fx.Node) -> set[str]:
    """Those that the node is given, and that its translation would lose."""
    if node.target not in _IGNORED:
        return set()
    names = (argument.name for argument in node.target._schema.arguments)
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    return {name for name in _IGNORED[node.target] if given.get(name) is not None}


def _attention(
    query: Any,
    key: Any,
    value: Any,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Any = None,
    scale: float | None = None,
) -> Any:
    """Torch chooses this operator only without dropout. Its second result is for gradients."""
    return op.Attention(query, key, value, attn_mask, scale=scale, is_causal=is_causal)[:1]


def _scalar_tensor(number: Any, *, dtype: int = -1, **_: Any) -> Any:
    """The exporter's own rounds every float to float32."""
    if isinstance(number, bool | int | float):
        wide = ir.DataType.DOUBLE if isinstance(number, float) else ir.DataType.INT64
        number = op.Constant(value=ir.tensor(number, dtype=wide))
    default = _core.torch_dtype_to_onnx_dtype(torch.get_default_dtype())
    return op.Cast(number, to=default if dtype == -1 else dtype)
