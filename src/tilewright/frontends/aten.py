"""Corrects torch's ONNX exporter where it lacks an ATen operator, or differs from eager PyTorch.

Most such operators are made of simpler ones while a graph is traced. A decomposition that returns
NotImplemented leaves its operator as it is.
"""

from collections.abc import Callable, Sequence, Set
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar
from unittest.mock import patch

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset18 as op
from torch import Tensor
from torch._export.utils import _get_decomp_for_cia
from torch.onnx._internal.exporter import _decomp
from torch.onnx._internal.exporter._core import torch_dtype_to_onnx_dtype
from torch.onnx._internal.exporter._decomp import create_onnx_friendly_decomposition_table
from torch.utils import _pytree as pytree

aten = torch.ops.aten
Function = TypeVar("Function", bound=Callable[..., Any])
Table = dict[Any, Callable[..., Any]]

_OWN: Table = {}
_PLAIN_FRACTIONS = (0.125, 0.25, 0.5, 0.75, 1.5, 2.5)
# Torch's own decompositions of these are exact, where their translations are not.
_MISTRANSLATED = (
    aten._native_batch_norm_legit.default,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional.default,
    aten.upsample_linear1d.default,
    aten.upsample_bilinear2d.default,
    aten.upsample_bicubic2d.default,
    aten.upsample_trilinear3d.default,
)
# The exporter's functions take no notice of these, or give them another meaning.
_IGNORED = {
    aten.avg_pool2d.default: {"divisor_override"},
    aten.avg_pool3d.default: {"divisor_override"},
    aten._upsample_bilinear2d_aa.default: {"align_corners"},
    aten._upsample_bicubic2d_aa.default: {"align_corners"},
}


def decomposition_table(translated: Set[Any]) -> Table:
    """For an exporter that has functions for the `translated` operators."""
    return create_onnx_friendly_decomposition_table(translated - set(_MISTRANSLATED)) | _OWN


def correcting_exporter() -> AbstractContextManager[Any]:
    """Has `torch.onnx.export` use that table, for which it has no argument. Decomposing beforehand
    would trace the module once more."""
    name = create_onnx_friendly_decomposition_table.__name__
    layers = LAYERS | {aten.scaled_dot_product_attention.default: _attention}
    return patch.object(_decomp, name, lambda translated: decomposition_table(translated) | layers)


def calls_in(module: torch.fx.GraphModule) -> list[torch.fx.Node]:
    """Those in its branches and loops too."""
    parts = (part for part in module.modules() if isinstance(part, torch.fx.GraphModule))
    return [node for part in parts for node in part.graph.nodes if node.op == "call_function"]


def ignored_arguments(module: torch.fx.GraphModule) -> set[str]:
    """Names each argument that an operator is given, and that its translation would lose."""
    found = set()
    for node in calls_in(module):
        if lost := _IGNORED.get(node.target):
            names = (argument.name for argument in node.target._schema.arguments)
            given = dict(zip(names, node.args, strict=False)) | node.kwargs
            found |= {f"{node.target} with {name}" for name in lost if given.get(name)}
    return found


def _scalar_tensor(number: Any, *, dtype: int = -1, **_: Any) -> Any:
    """The exporter's own rounds every float to float32."""
    if isinstance(number, bool | int | float):
        wide = ir.DataType.DOUBLE if isinstance(number, float) else ir.DataType.INT64
        number = op.Constant(value=ir.tensor(number, dtype=wide))
    default = torch_dtype_to_onnx_dtype(torch.get_default_dtype())
    return op.Cast(number, to=default if dtype == -1 else dtype)


def _antialiased(
    mode: str, x: Any, sizes: Any, _: bool, scales_h: Any = None, scales_w: Any = None
) -> Any:
    """The exporter's own goes by the sizes, even where they are the scales' rounded down."""
    attributes = {"mode": mode, "antialias": 1, "cubic_coeff_a": -0.5, "exclude_outside": 1}
    sizes = op.Concat(op.Shape(x, end=2), op.Cast(sizes, to=ir.DataType.INT64), axis=0)
    if scales_h is None or scales_w is None:
        return op.Resize(x, None, None, sizes, **attributes)
    # Rounded up, so that the result is never too small.
    given = np.array([1, 1, scales_h, scales_w])
    rounded = given.astype(np.float32)
    rounded = np.where(rounded < given, np.nextafter(rounded, np.inf), rounded)
    scales = op.Constant(value_floats=rounded.tolist())
    if any(1 < scale < 2 for scale in given):  # torch copies an axis that keeps its size
        scales = op.Where(op.Equal(sizes, op.Shape(x)), op.Constant(value_float=1.0), scales)
    resized = op.Resize(x, None, scales, **attributes)
    return op.Slice(resized, op.Constant(value_ints=[0] * 4), sizes)


# Torch 2.9 would match a plain function's parameters with the operator's, and pass over these.
TRANSLATIONS: Table = {
    aten.scalar_tensor.default: partial(_scalar_tensor),
    aten._upsample_bilinear2d_aa.default: partial(_antialiased, "linear"),
    aten._upsample_bicubic2d_aa.default: partial(_antialiased, "cubic"),
}


def _is_plain_recurrence(x: Tensor, state: Any, *arguments: Any) -> bool:
    _, _, _, dropout, is_training, _, _ = arguments
    is_projected = not isinstance(state, Tensor) and state[0].shape[2] != state[1].shape[2]
    return not is_projected and not (dropout and is_training)


def _has_plain_scales(x: Tensor, sizes: Any, *arguments: Any) -> bool:
    """With others, ONNX and torch round the sizes, or place the samples, differently."""
    *aligns_corners, scales = arguments
    fractions = () if any(aligns_corners) else _PLAIN_FRACTIONS
    return all(scale == int(scale) or scale in fractions for scale in scales or ())


# Layers that torch takes apart unless told otherwise, and that are faster whole. Each has the
# condition on its arguments under which its translation is exact.
_EXACT_LAYERS: dict[Any, Callable[..., bool]] = {
    aten.linear.default: lambda x, weight, bias=None: weight.ndim == 2,
    aten.lstm.input: _is_plain_recurrence,
    aten.gru.input: _is_plain_recurrence,
    aten.upsample_nearest2d.vec: _has_plain_scales,
    aten.upsample_bilinear2d.vec: _has_plain_scales,
    aten.upsample_bicubic2d.vec: _has_plain_scales,
}


def _layer(is_exact: Callable[..., bool], usual: Any, *arguments: Any, **options: Any) -> Any:
    return NotImplemented if is_exact(*arguments, **options) else usual(*arguments, **options)


LAYERS: Table = {
    layer: partial(_layer, is_exact, _get_decomp_for_cia(layer))
    for layer, is_exact in _EXACT_LAYERS.items()
}


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *rest: Any, **options: Any
) -> Any:
    """For a query that sees no key, the translation gives the mean of the values, and not 0."""
    if attn_mask is None or attn_mask.dtype != torch.bool:
        return NotImplemented
    bias = torch.where(attn_mask, 0, query.new_full((), torch.finfo(query.dtype).min))
    result = aten.scaled_dot_product_attention(query, key, value, bias, *rest, **options)
    return torch.where(attn_mask.any(-1, keepdim=True), result, 0)


def _decomposes(*targets: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        _OWN.update(dict.fromkeys(targets, function))
        return function

    return register


@_decomposes(aten.copy.default)
def _copy(destination: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    """The translation does not broadcast."""
    if source.shape == destination.shape:
        return NotImplemented
    return aten.copy.default(destination, source.expand(destination.shape))


@_decomposes(aten.convolution.default)
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Any:
    """ONNX needs numbers for the strides and the like. Asking makes Dynamo guard on them."""
    if not any(isinstance(size, torch.SymInt) for size in pytree.tree_leaves(geometry)):
        return NotImplemented
    return aten.convolution(x, weight, bias, *pytree.tree_map_only(torch.SymInt, int, geometry))


@_decomposes(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide(x: Tensor, y: Any, *, rounding_mode: str | None) -> Any:
    """The translation takes integers through float32."""
    if rounding_mode is None:
        return x / y
    if torch.result_type(x, y).is_floating_point:
        return NotImplemented
    return torch.floor_divide(x if rounding_mode == "floor" else x - torch.fmod(x, y), y)


def _scaled(target: Any, x: Any, number: Any) -> Any:
    """The translation would round the number to 16 bits, where it may overflow."""
    is_half = isinstance(x, Tensor) and x.dtype in (torch.float16, torch.bfloat16)
    if not is_half or isinstance(number, Tensor | complex):
        return NotImplemented
    return target(x.float(), number).to(x.dtype)


_OWN |= {
    target: partial(_scaled, target)
    for target in (aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar)
}


@_decomposes(aten.full.default)
def _full(shape: Sequence[int], number: Any, **options: Any) -> Any:
    """The translation takes floats through float32."""
    if options.get("dtype") != torch.float64:
        return NotImplemented
    return torch.scalar_tensor(number, dtype=torch.float64).expand(shape).contiguous()


def _extreme(target: Any, x: Tensor, axes: Sequence[int] = (), keepdim: bool = False) -> Any:
    """The translation needs the axes."""
    return NotImplemented if axes or not x.ndim else target(x, list(range(x.ndim)), keepdim)


_OWN |= {target: partial(_extreme, target) for target in (aten.amax.default, aten.amin.default)}


@_decomposes(aten.scatter_reduce.two)
def _scatter_mean(
    x: Tensor, axis: int, indices: Tensor, values: Tensor, kind: str, *, include_self: bool = True
) -> Any:
    """The translation takes the last value for the mean."""
    if kind != "mean":
        return NotImplemented
    sums, counts = (
        whole.scatter_reduce(axis, indices, parts, "sum", include_self=include_self)
        for whole, parts in [(x, values), (torch.ones_like(x), torch.ones_like(values))]
    )
    return sums / counts if x.is_floating_point() else sums // counts


@_decomposes(aten.aminmax.default)
def _extremes(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Any:
    axes = list(range(x.ndim)) if dim is None else [dim]
    return x.amin(axes, keepdim), x.amax(axes, keepdim)


@_decomposes(aten.sort.stable)
def _sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    """Tilewright's sort is always stable."""
    return aten.sort.default(x, dim, descending)


@_decomposes(aten._cdist_forward.default)
def _distances(x: Tensor, y: Tensor, order: float, _: int | None) -> Any:
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), order, dim=-1)


@_decomposes(aten.adaptive_max_pool2d.default)
def _adaptive_max_pool(x: Tensor, sizes: Sequence[int]) -> Any:
    pairs = list(zip(x.shape[-2:], sizes, strict=True))
    if any(whole % count for whole, count in pairs):
        return NotImplemented
    return aten.max_pool2d_with_indices(x, [int(whole // count) for whole, count in pairs])


@_decomposes(aten.diagonal_scatter.default)
def _diagonal_scatter(x: Tensor, values: Tensor, *diagonal: int) -> Any:
    return _scattered(x, values, lambda positions: positions.diagonal(*diagonal))


@_decomposes(aten.as_strided_scatter.default)
def _strided_scatter(x: Tensor, values: Tensor, *layout: Any) -> Any:
    if not x.is_contiguous() or x.storage_offset() != 0:
        return NotImplemented
    return _scattered(x, values, lambda positions: positions.as_strided(*layout))


def _scattered(x: Tensor, values: Tensor, view: Callable[[Tensor], Tensor]) -> Tensor:
    """`x`, with `values` in a view of it."""
    positions = view(torch.arange(x.numel()).view(x.shape))
    return aten.copy(x, x.flatten().index_put([positions], values.to(x.dtype)).view(x.shape))
