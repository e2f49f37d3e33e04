"""Depthwise convolution and pooling: windows that keep channels apart, one to each lane."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright import dtypes
from tilewright.kernels.tasks import even_step
from tilewright.kernels.workload import Template, Workload
from tilewright.loops import index
from tilewright.loops.arithmetic import cast
from tilewright.loops.expr import Expr
from tilewright.loops.rounding import nearest_integer
from tilewright.operators import windows
from tilewright.schedule.schedule import Schedule
from tilewright.tensors.tensor import Reduction, Tensor, compute, reduce

_MOST_UNROLLED_TAPS = 9
_STREAMED_PIXELS = 4
# float32 sums this many products of bytes exactly, and in half the instructions that int32 takes.
_MOST_EXACT_TAPS = 2**22 // 255**2


@dataclass(frozen=True)
class Channelwise(Template):
    tile_ow: int  # pixels in a register tile; neighbours share most of their loads
    unroll_kw: bool

    @classmethod
    def default(cls, workload: Workload) -> Channelwise:
        window = workload.attributes["window"]
        data, registers = workload.operands[0], workload.machine.vector_unit.registers
        width, most = workload.typical(workload.anchor.shape[-2]), registers // 4
        if (
            workload.typical(data.length) * dtypes.byte_width(data.dtype)
            > workload.machine.level2_bytes
        ):
            # A narrow tile reads nearly in order, which the hardware's prefetcher can follow.
            most = max(1, _STREAMED_PIXELS // window.strides[-1])
        elif width <= registers // 2:
            most = width  # in a whole row, which taps fall on the padding is known when compiling
        return cls(even_step(width, most), window.shape[-1] <= _MOST_UNROLLED_TAPS)

    @classmethod
    def candidates(cls, workload: Workload) -> Iterator[Channelwise]:
        width, registers = (
            workload.typical(workload.anchor.shape[-2]),
            workload.machine.vector_unit.registers,
        )
        for tile_ow in sorted({even_step(width, most) for most in range(1, registers // 2 + 1)}):
            yield cls(tile_ow, False)
            if workload.attributes["window"].shape[-1] <= _MOST_UNROLLED_TAPS:
                yield cls(tile_ow, True)

    def schedule(self, workload: Workload) -> Schedule:
        sums = window_totals(workload)
        output = window_output(workload, sums)
        schedule = workload.schedule(output)
        schedule[sums.op.input_tensors[0]].compute_inline()

        stage = schedule[output]
        *rows, x, channel = output.op.axis
        tile, x = stage.split(x, self.tile_ow)
        vector, channel = stage.split(channel, workload.lanes)
        stage.reorder(*rows, tile, vector, x, channel)
        stage.parallel(stage.fuse(*rows))
        stage.unroll(x)
        stage.vectorize(channel)

        inner = schedule[sums]
        *rows, x, channel = sums.op.axis
        taps = sums.op.reduce_axis
        inner.compute_at(stage, vector)
        inner.reorder(*rows, *taps, x, channel)
        is_small = workload.typical(index.product(tap.size for tap in taps)) <= _MOST_UNROLLED_TAPS
        for tap in (taps if is_small else taps[-1:]) if self.unroll_kw else ():
            inner.unroll(tap)
        inner.unroll(x)
        inner.vectorize(channel)
        return schedule


def window_totals(workload: Workload) -> Tensor:
    """The workload's anchor, with all that it reads in order along the channels."""
    data = workload.in_order(workload.operands[0])
    if workload.operator is not windows.convolution:
        return workload.operator.formula(data, **workload.attributes)
    weight, window = workload.operands[1], workload.attributes["window"]
    outputs, dtype = weight.shape[0], workload.anchor.dtype
    if workload.attributes.get("total") == "int32" and math.prod(window.shape) <= _MOST_EXACT_TAPS:
        dtype = "float32"

    def factor(*i: Expr) -> Expr:
        return cast(weight[(i[-1], 0, *i[:-1])], dtype)

    filters = workload.prepared(compute((*window.shape, outputs), factor, "filters"))
    padded, taps = window.padded(data, workload.attributes.get("fill", 0)), window.taps()
    copies = outputs // workload.attributes["groups"]

    def element(image: Expr, *i: Expr) -> Reduction:
        *position, channel = i
        tap = padded[(image, *window.source(position, taps), channel // copies)]
        return reduce("sum", cast(tap, dtype) * filters[(*taps, channel)], taps)

    return compute(workload.anchor.shape, element, "sums")


def window_output(workload: Workload, sums: Tensor) -> Tensor:
    if sums.dtype == workload.anchor.dtype:
        return workload.output(sums.shape, sums)
    return workload.output(sums.shape, lambda *i: nearest_integer(sums[i]))
