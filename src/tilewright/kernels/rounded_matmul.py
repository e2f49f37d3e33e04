"""Products of coded weights with inputs that are rounded to 8 bits, as `accuracy_level=4` allows.

Each run of a row gets a step of its own, so that x is about `step * q`. The codes then meet the
dot-product instruction after one shift and one mask, and floats appear once for each run:

    sum of x * (code - zero) * scale  =  (step * sum of q * code - zero * step * sum of q) * scale
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.hardware.instructions import WORD, DotProduct
from tilewright.kernels.coded_matmul import row_count, sum_block_by_block
from tilewright.kernels.general import reduce_across_lanes
from tilewright.kernels.multiplier import Multiplier
from tilewright.kernels.tasks import Cut, even_step, share, share_panels
from tilewright.kernels.tiles import RegisterTile, in_tiles, pack_panels
from tilewright.kernels.workload import Template, Workload
from tilewright.loops import arithmetic, index
from tilewright.loops.arithmetic import bitwise, cast, choose, select
from tilewright.loops.expr import Expr
from tilewright.loops.rounding import nearest_integer
from tilewright.loops.words import WORD_BITS, word_of
from tilewright.schedule.schedule import Schedule
from tilewright.target import Machine
from tilewright.tensors.tensor import Reduction, Tensor, compute, reduce, reduce_axis

# With codes of 4 bits, the sum of this many terms still fits the 16-bit halves of a lane.
_LONGEST_RUN = 32
_GREATEST = 127
# A task has this many rows. Rounded, they stay in the level 2 cache while the panels go by.
_BLOCK_ROWS = 64
# How far ahead weights are fetched: a few kilobytes, which covers the latency of the memory.
_RUNS_AHEAD = 12
# For a mask, a pair's products, and the floats at the end of a run.
_SPARE_REGISTERS = 3
# Two vectors share each broadcast input. Taller tiles than this gain nothing, and add remainders.
_VECTORS, _MOST_ROWS = 2, 8


def has_dot_products(machine: Machine) -> bool:
    return _instruction(machine, bits=8) is not None


def _instruction(machine: Machine, bits: int) -> DotProduct | None:
    """The codes are its left factor."""
    reach = _LONGEST_RUN * (2**bits - 1) * _GREATEST
    kinds = ("uint8", "int8"), ("int8", "int8"), ("int16", "int16")
    return next(filter(None, (machine.dot_product(*kind, reach=reach) for kind in kinds)), None)


@dataclass(frozen=True)
class RoundedMatmul(Template):
    tile_rows: int
    tile_columns: int

    @classmethod
    def default(cls, workload: Workload) -> RoundedMatmul:
        most = min(_tallest(workload, _VECTORS), _MOST_ROWS)
        return cls(
            even_step(workload.typical(row_count(workload)), most), _VECTORS * workload.lanes
        )

    @classmethod
    def candidates(cls, workload: Workload) -> Iterator[RoundedMatmul]:
        for vectors in (1, 2, 4):
            most = min(workload.typical(row_count(workload)), _tallest(workload, vectors))
            for rows in range(1, most + 1):
                yield cls(rows, vectors * workload.lanes)

    def schedule(self, workload: Workload) -> Schedule:
        block, bits = workload.attributes["block"], workload.attributes["bits"]
        instruction, run = _instruction(workload.machine, bits), math.gcd(block, _LONGEST_RUN)
        assert instruction is not None
        multiplier, width = Multiplier("int32", instruction), self.tile_columns
        inputs = _RoundedRows(workload, run, instruction.right)
        weights = _PackedCodes(workload, run, instruction, width)
        factors = workload.inlined(multiplier.words(inputs.integers, -1))
        (rows, runs), columns = inputs.steps.shape, workload.anchor.shape[-1]

        def of_run(number: Expr, row: Expr, column: Expr) -> Reduction:
            word, plane = reduce_axis(weights.words, "word"), reduce_axis(weights.planes, "plane")
            factor = factors[row, number, word * weights.planes + plane]
            return multiplier.sum(weights.plane(number, word, plane, column), factor, [word, plane])

        def total(row: Expr, column: Expr) -> Reduction:
            number = reduce_axis(runs, "run")
            zero, scale = weights.zero_and_scale(number * run // block, column)
            dot, offset = cast(partial[number, row, column], "float32"), inputs.totals[row, number]
            offset = offset * -zero
            value = arithmetic.multiply_add(dot, inputs.steps[row, number], offset)
            return reduce("sum", value * scale, number)

        partial = compute((runs, rows, columns), of_run, "partial")
        sums = compute((rows, columns), total, "sums")
        output = workload.output(sums.shape, sums)
        schedule = workload.schedule(output)
        inputs.arrange(schedule, workload.lanes)
        stage = schedule[output]
        tile, panel, _, column = in_tiles(stage, RegisterTile(self.tile_rows, width))
        _, tile = share_panels(stage, tile, panel, Cut(-(-_BLOCK_ROWS // self.tile_rows), 1))
        stage.vectorize(column)
        schedule[sums].compute_at(stage, tile)
        sum_block_by_block(schedule, sums, partial)
        # Only the planes. With the words written out too, LLVM reorders the sums and spills them.
        schedule[partial].unroll(partial.op.reduce_axis[1])
        multiplier.tensorize(schedule[partial])
        for panels in weights.panels:
            schedule[sums].prefetch(panels, sums.op.reduce_axis[0], _RUNS_AHEAD)
        return schedule


class _RoundedRows:
    """The left factor as `integers` [row, run, place], with each run's step and total."""

    def __init__(self, workload: Workload, run: int, dtype: str) -> None:
        left = workload.operands[0]
        *outer, depth = left.shape
        shape = row_count(workload), index.ceil_divide(depth, run)

        def element(row: Expr, number: Expr, at: Expr) -> Expr:
            k = number * run + at
            return select(k < depth, left[(*index.unravel(row, tuple(outer)), k)], 0)

        def integer(row: Expr, number: Expr, at: Expr) -> Expr:
            step = self.steps[row, number]
            return cast(nearest_integer(select(step > 0, x[row, number, at] / step, 0)), dtype)

        x = workload.inlined(compute((*shape, run), element, "runs"))
        first, second = reduce_axis(run), reduce_axis(run)
        self._peaks = compute(shape, lambda *i: reduce("max", abs(x[(*i, first)]), first), "peaks")
        self.steps = compute(shape, lambda *i: self._peaks[i] * (1 / _GREATEST), "steps")
        self.integers = compute(x.shape, integer, "integers")
        self._sums = compute(
            shape,
            lambda *i: reduce("sum", cast(self.integers[(*i, second)], "int32"), second),
            "integer_sums",
        )
        self.totals = compute(
            shape, lambda *i: cast(self._sums[i], "float32") * self.steps[i], "totals"
        )

    def arrange(self, schedule: Schedule, lanes: int) -> None:
        for tensor in (self.steps, self.integers, self.totals):
            share(schedule[tensor], tensor.op.axis[0])
        schedule[self.integers].vectorize(self.integers.op.axis[-1])
        for reduction, reader in ((self._peaks, self.steps), (self._sums, self.totals)):
            reduce_across_lanes(schedule, reduction, lanes, schedule[reader], reader.op.axis[1])


class _PackedCodes:
    """Panels of words. Each part that the instruction sees in a word has a code of each plane."""

    def __init__(self, workload: Workload, run: int, instruction: DotProduct, width: int) -> None:
        _, codes, zeros, scales = workload.operands
        (depth, columns), bits = codes.shape, workload.attributes["bits"]
        parts = instruction.depth
        self.planes = WORD_BITS // bits // parts
        self.words = run // (self.planes * parts)
        self._bits, self._width = bits, width
        self._mask = Multiplier("int32", instruction).repeated(2**bits - 1)
        # A signed byte holds the codes of 8 bits only if they are moved down, with their zero.
        self._shift = 128 if (instruction.left, bits) == ("int8", 8) else 0

        def code(k: Expr, column: Expr) -> Expr:
            return select(k < depth, codes[k, column], 0) - self._shift

        def word(number: Expr, position: Expr, column: Expr) -> Expr:
            start = number * run + position * self.planes * parts
            offsets = (plane * parts + n for n in range(parts) for plane in range(self.planes))
            return word_of([code(start + offset, column) for offset in offsets])

        def panels(table: Tensor) -> Tensor:
            return workload.prepared(pack_panels((), table.shape[:1], columns, width, table))

        layout = index.ceil_divide(depth, run), self.words
        self.packed = workload.prepared(pack_panels((), layout, columns, width, word))
        self._zeros, self._scales = panels(zeros) if zeros.ndim else zeros, panels(scales)
        self.panels = [self.packed, self._scales, *[self._zeros] * bool(zeros.ndim)]

    def plane(self, run: Expr, word: Expr, plane: Expr, column: Expr) -> Expr:
        whole = self.packed[column // self._width, run, word, column % self._width]
        if self.planes == 1:
            return whole
        shifted = (bitwise("shift_right", whole, self._bits * n) for n in range(1, self.planes))
        mask = arithmetic.constant(self._mask, WORD)
        return bitwise("bit_and", choose(plane, [whole, *shifted]), mask)

    def zero_and_scale(self, block: Expr, column: Expr) -> tuple[Expr, Expr]:
        place = column // self._width, block, column % self._width
        zero = cast(self._zeros[place if self._zeros.ndim else ()], "float32")
        return zero - self._shift if self._shift else zero, cast(self._scales[place], "float32")


def _tallest(workload: Workload, vectors: int) -> int:
    """The words stay in registers too, beside their current codes."""
    return max(1, workload.machine.vector_unit.tallest_tile(vectors, vectors + _SPARE_REGISTERS))
