"""Depthwise convolution and pooling as the formulas that their templates schedule."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tilewright.kernels.workload import Workload
from tilewright.loops import index
from tilewright.loops.arithmetic import cast
from tilewright.loops.expr import Expr, Size
from tilewright.loops.rounding import nearest_integer
from tilewright.operators import windows
from tilewright.operators.windows import Window
from tilewright.tensors.tensor import Axis, Tensor, compute, define, reduce

# float32 sums this many products of bytes exactly, and in half the instructions that int32 takes.
_MOST_EXACT_TAPS = 2**22 // 255**2


@dataclass(frozen=True)
class Totals:
    """A reduction over windows, whose terms may be read only where `needs` hold."""

    tensor: Tensor
    needs: list[Expr]


def window_totals(workload: Workload, panel: Size, *, skips_rows: bool) -> Totals:
    """The workload's anchor, with all that it reads in order along the channels.

    The weights for each `panel` of channels lie together.
    """
    data, window = workload.in_order(workload.operands[0]), workload.attributes["window"]
    if workload.operator is windows.pool:
        return pool_totals(workload, data, window, skips_rows)
    weight, dtype = workload.operands[1], workload.anchor.dtype
    if workload.attributes.get("total") == "int32" and math.prod(window.shape) <= _MOST_EXACT_TAPS:
        dtype = "float32"
    outputs, fill = weight.shape[0], workload.attributes.get("fill", 0)

    def factor(number: Expr, *i: Expr) -> Expr:
        channel = index.minimum(number * panel + i[-1], outputs - 1)
        return cast(weight[(channel, 0, *i[:-1])], dtype)

    shape = (index.ceil_divide(outputs, panel), *window.shape, panel)
    filters = workload.prepared(compute(shape, factor, "filters"))
    read = _Reader(workload, data, window, fill, skips_rows and not fill)
    channel = Axis("channel", outputs)
    tap = read(channel // (outputs // workload.attributes["groups"]))
    term = cast(tap, dtype) * filters[(channel // panel, *read.taps, channel % panel)]
    return read.totals("sum", term, channel)


def pool_totals(
    workload: Workload, data: Tensor, window: Window, skips_rows: bool = True
) -> Totals:
    reducer, channel = workload.attributes["reducer"], Axis("channel", data.shape[-1])
    read = _Reader(workload, data, window, windows.pool_fill(reducer, data.dtype), skips_rows)
    return read.totals(reducer, read(channel), channel)


class _Reader:
    """Reads the taps of a window. If it `skips_rows`, only the last axis has padding to read."""

    def __init__(
        self, workload: Workload, data: Tensor, window: Window, fill: float, skips_rows: bool
    ) -> None:
        sizes = data.shape[1:-1]
        skipped = len(sizes) - 1 if skips_rows else 0
        kept = replace(window, padding=((0, 0),) * skipped + window.padding[skipped:])
        self.padded, self.taps = workload.inlined(kept.padded(data, fill)), window.taps()
        self.axes = [Axis("pixel", size) for size in (data.shape[0], *window.output_sizes(sizes))]
        self.place = window.source(self.axes[1:], self.taps)
        self.needs: list[Expr] = []
        for axis in range(skipped):
            at = self.place[axis] = index.of(self.place[axis] - window.padding[axis][0])
            if window.padding[axis] != (0, 0):
                self.needs += [at >= 0, at < sizes[axis]]

    def __call__(self, channel: Expr) -> Expr:
        return self.padded[(self.axes[0], *self.place, channel)]

    def totals(self, reducer: str, term: Expr, channel: Axis) -> Totals:
        reduction = reduce(reducer, term, self.taps)
        return Totals(define("sums", (*self.axes, channel), reduction), self.needs)


def window_output(workload: Workload, sums: Tensor) -> Tensor:
    if sums.dtype == workload.anchor.dtype:
        return workload.output(sums.shape, sums)
    return workload.output(sums.shape, lambda *i: nearest_integer(sums[i]))
