"""Prefetching the next span of a tensor, a few cache lines in each iteration of an inner loop."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tilewright import dtypes
from tilewright.loops import index
from tilewright.loops.expr import Buffer, Expr, Load, Size, Var
from tilewright.loops.memory import CACHE_LINE
from tilewright.loops.stmt import For, LoopKind, Prefetch, Stmt, block
from tilewright.schedule.regions import Box
from tilewright.schedule.stage import PrefetchRequest

_MOST_UNROLLED_LINES, _MOST_VARYING_LINES = 8, 4


@dataclass(frozen=True, eq=False)
class Stream:
    """`length` elements to fetch over `turns` iterations, of which this is number `turn`."""

    request: PrefetchRequest
    start: Expr
    length: Size
    turn: Size = 0
    turns: Size = 1

    @classmethod
    def after(cls, box: Box, request: PrefetchRequest) -> Stream:
        tensor = request.tensor
        length = index.plain(tensor.offset([span.extent - 1 for span in box]) + 1)
        start = tensor.offset([span.start for span in box])
        return cls(request, start + request.offset * length, length)

    def within_loop(self, position: Size, extent: Size) -> Stream:
        turn = index.plain(self.turn * extent + position)
        return replace(self, turn=turn, turns=index.product([self.turns, extent]))

    def fetch_share(self, buffer: Buffer) -> Stmt:
        def fetch(position: Expr) -> Stmt:
            leading = [index.of(0)] * (len(buffer.shape) - 1)
            return Prefetch(Load(buffer, (*leading, position)))

        line = CACHE_LINE // dtypes.byte_width(buffer.dtype)
        if not isinstance(self.turns, int):
            # A share that varies would need a loop of its own, inside the innermost one. So it is
            # the share for a middling number of turns, and stops at the end.
            middling = math.sqrt(max(self.turns.low, 1) * max(self.turns.high, 1))
            wanted = math.ceil(max(index.of(self.length).low, 0) / line / middling)
            count = min(max(wanted, 1), _MOST_VARYING_LINES)
            start = self.start + index.minimum(self.turn * count * line, self.length)
            return block(fetch(start + number * line) for number in range(count))
        share = index.ceil_divide(self.length, max(self.turns, 1))
        start = self.start + self.turn * share
        lines = index.ceil_divide(share, line)
        if isinstance(lines, int) and lines <= _MOST_UNROLLED_LINES:
            return block(fetch(start + number * line) for number in range(lines))
        number = Var("line", lines)
        return For(number, LoopKind.SERIAL, fetch(start + number * line))
