"""Layers that make their own weights, named after the layer."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tilewright.frontends.relay.syntax import Expr, Function, Var, free_vars
from tilewright.tvm.relay.expr import var
from tilewright.tvm.relay.operators import nn
from tilewright.tvm.relay.testing.init import UnknownSetting

__all__ = [
    "batch_norm_infer", "conv2d", "conv2d_transpose", "conv3d", "conv_kernel_layout",
    "dense_add_bias",
]  # fmt: skip

_KERNEL_LAYOUTS = {"NCHW": "OIHW", "NHWC": "HWIO", "NCDHW": "OIDHW", "NDHWC": "DHWIO"}


def batch_norm_infer(
    data: Expr,
    gamma: Expr | None = None,
    beta: Expr | None = None,
    moving_mean: Expr | None = None,
    moving_var: Expr | None = None,
    *,
    name: str,
    **attributes: Any,
) -> Expr:
    given = {"gamma": gamma, "beta": beta, "moving_mean": moving_mean, "moving_var": moving_var}
    vectors = (vector or Var(f"{name}_{role}") for role, vector in given.items())
    return nn.batch_norm(data, *vectors, **attributes)[0]


def _convolution(
    operator: Any, data: Expr, weight: Expr | None = None, *, name: str, **attributes: Any
) -> Expr:
    return operator(data, weight or Var(f"{name}_weight"), **attributes)


conv2d, conv3d, conv2d_transpose = (
    partial(_convolution, operator) for operator in (nn.conv2d, nn.conv3d, nn.conv2d_transpose)
)


def dense_add_bias(
    data: Expr,
    weight: Expr | None = None,
    bias: Expr | None = None,
    units: int | None = None,
    *,
    name: str,
) -> Expr:
    product = nn.dense(data, weight or Var(f"{name}_weight"), units)
    return nn.bias_add(product, bias or Var(f"{name}_bias"), axis=-1)


def conv_kernel_layout(data_layout: str, is_depthwise: bool = False) -> str:
    layout = chosen(_KERNEL_LAYOUTS, data_layout, "layout")
    return "HWOI" if is_depthwise and layout == "HWIO" else layout


def biased_convolution(x: Expr, name: str, layout: str = "NCHW", **attributes: Any) -> Expr:
    x = conv2d(
        x, name=name, data_layout=layout, kernel_layout=conv_kernel_layout(layout), **attributes
    )
    return nn.bias_add(x, Var(f"{name}_bias"), axis=layout.index("C"))


def images(batch_size: int, image_shape: Sequence[int], dtype: str) -> Expr:
    return var("data", shape=(batch_size, *image_shape), dtype=dtype)


def network(result: Expr) -> Function:
    return Function(free_vars(result), result)


def chosen(table: dict[Any, Any], key: Any, role: str) -> Any:
    if key not in table:
        raise UnknownSetting(f"The {role} must be one of {list(table)}, not {key!r}.")
    return table[key]
