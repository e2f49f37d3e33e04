"""The few names of `tvm.topi` that schedules written by hand lean on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tilewright import te
from tilewright.errors import Error
from tilewright.loops.expr import Expr, Size
from tilewright.runtime.memory import Array
from tilewright.te.formulas import whole_number
from tilewright.tensors.tensor import Tensor
from tilewright.tvm.imports import namespace

__all__ = ["nn", "testing", "util", "utils"]


def pad(
    data: Tensor,
    pad_before: Sequence[Size],
    pad_after: Sequence[Size] | None = None,
    pad_value: Any = 0.0,
    name: str = "PadInput",
) -> Tensor:
    pad_after = pad_after or pad_before
    if not len(pad_before) == len(pad_after) == data.ndim:
        raise Error(f"{data} needs an amount of padding for each of its {data.ndim} axes.")
    fill = pad_value if isinstance(pad_value, Expr) else te.const(pad_value, data.dtype)

    def element(*i: Expr) -> Expr:
        place = [at - before for at, before in zip(i, pad_before, strict=True)]
        tests = (te.all(at >= 0, at < size) for at, size in zip(place, data.shape, strict=True))
        return te.if_then_else(te.all(*tests), data[place], fill)

    return te.compute(
        list(map(sum, zip(data.shape, pad_before, pad_after, strict=True))), element, name
    )


def get_const_tuple(in_tuple: Sequence[Any]) -> tuple[Size, ...]:
    return tuple(map(whole_number, in_tuple))


def conv2d_nchw_python(
    a_np: Array, w_np: Array, stride: Any, padding: Any, groups: int = 1
) -> Array:
    """A reference for tests. `padding` is "SAME", "VALID", or one, two or four amounts."""
    taps, strides = w_np.shape[2:], np.broadcast_to(stride, 2)
    if isinstance(padding, str):
        totals = (np.array(taps) - 1) * (padding.upper() == "SAME")
        padding = [*(totals + 1) // 2, *totals // 2]
    top, left, bottom, right = np.resize(padding, 4)
    padded = np.pad(a_np, ((0, 0), (0, 0), (top, bottom), (left, right))).astype(np.float64)
    windows = sliding_window_view(padded, taps, (2, 3))[:, :, :: strides[0], :: strides[1]]
    parts = zip(np.split(windows, groups, 1), np.split(w_np, groups), strict=True)
    sums = [np.einsum("ncyxij,ocij->noyx", *pair, optimize=True) for pair in parts]
    return np.concatenate(sums, 1).astype(a_np.dtype)


nn = namespace("topi.nn", pad=pad)
testing = namespace("topi.testing", conv2d_nchw_python=conv2d_nchw_python)
util = utils = namespace("topi.utils", get_const_tuple=get_const_tuple, get_const_int=whole_number)
