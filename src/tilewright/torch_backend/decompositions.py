"""Which ATen operators are made of simpler ones while Dynamo's graph is traced."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.onnx._internal.exporter import _decomp

from tilewright.frontends.aten import LAYERS, Table, aten, decomposition_table
from tilewright.torch_backend import fused
from tilewright.torch_backend.operators import ATTENTION, registry

_FUSED: Table = {
    aten._native_multi_head_attention.default: fused.multi_head_attention,
    aten._transformer_encoder_layer_fwd.default: fused.encoder_layer,
}


@cache
def decompositions() -> Table:
    kept = set(_decomp.get_onnx_implemented_overloads(registry()))
    # `torch.tensor` passes that one a real tensor, on which its decomposition cannot be traced.
    table = decomposition_table(kept | {aten.lift_fresh.default})
    return {target: table[target] for target in table if not is_random(target)} | _FUSED


def is_random(target: Any) -> bool:
    """Attention and recurrent layers have the tag for their dropout, and are kept only without."""
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
    return is_tagged and target is not ATTENTION and target not in LAYERS


def keeping_layers_whole() -> AbstractContextManager[None]:
    """Torch would take them apart before any decomposition saw them."""
    return _override_composite_implicit_decomp(LAYERS)
