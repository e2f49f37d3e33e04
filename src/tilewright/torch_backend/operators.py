"""What translates each ATen operator to ONNX: nearly always a function of torch's exporter."""

from functools import cache
from typing import Any

from onnxscript import opset23 as op
from torch.onnx._internal.exporter import _registration

from tilewright.frontends.aten import TRANSLATIONS, aten
from tilewright.frontends.torch import silenced

OPSET = 23  # the first with Attention
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default


@cache
def registry() -> Any:
    with silenced():
        known = _registration.ONNXRegistry.from_torchlib(OPSET)
    for target, function in {**TRANSLATIONS, ATTENTION: _attention}.items():
        known.register_op(target, function)
    return known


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
