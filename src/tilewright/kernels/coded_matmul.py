"""Products with weights that stay in memory as codes of 4 or 8 bits.

A word of codes is decoded in registers, with one mask and one conversion for each code. The mask
leaves the code where it is, and so too large by a power of two, which the other factor has been
divided by. Scales and zero points are applied once for each block:

    sum of x * (code - zero) * scale  =  (sum of x * code - zero * sum of x) * scale

That suits a few rows. For many, each task decodes a panel once and uses the ordinary tile.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tilewright.hardware.instructions import WORD
from tilewright.kernels.grouped_matmul import chosen_groups
from tilewright.kernels.pointwise import is_at_most
from tilewright.kernels.tasks import Cut, even_step, share, share_panels
from tilewright.kernels.tiles import (
    RegisterTile,
    in_tiles,
    pack_panels,
    schedule_tiles,
)
from tilewright.kernels.workload import Alternative, Template, Workload
from tilewright.loops import arithmetic, index
from tilewright.loops.arithmetic import FALSE, bitwise, cast, choose, multiply_add, select
from tilewright.loops.expr import Expr, Size
from tilewright.loops.words import WORD_BITS, word_of
from tilewright.operators.experts import grouped_coded_matmul
from tilewright.schedule.schedule import Schedule
from tilewright.tensors.tensor import Reduction, Tensor, compute, reduce, reduce_axis

_MOST_VECTORS = 4
# For a mask and a broadcast factor.
_SPARE_REGISTERS = 2
# Beyond this many rows, decoding a panel into memory costs less than decoding it for each tile.
_MOST_FEW_ROWS = 12
# A decoded panel serves this many rows. Decoding then takes a few percent of the time.
_DECODED_ROWS = 192
_LEAST_HEIGHT, _MOST_HEIGHT = 4, 6


@dataclass(frozen=True)
class CodedMatmul(Template):
    tile_rows: int
    tile_columns: int

    @classmethod
    def default(cls, workload: Workload) -> CodedMatmul:
        """Generation has one row, so the tile is wide enough to keep the units busy with that."""
        vectors = min(_MOST_VECTORS, workload.machine.vector_unit.registers // 8)
        rows = even_step(workload.typical(row_count(workload)), _tallest(workload, vectors))
        return cls(rows, vectors * workload.lanes)

    @classmethod
    def candidates(cls, workload: Workload) -> Iterator[CodedMatmul]:
        for vectors in range(1, _MOST_VECTORS + 1):
            for rows in range(
                1, min(workload.typical(row_count(workload)), _tallest(workload, vectors)) + 1
            ):
                yield cls(rows, vectors * workload.lanes)

    def alternative(self, workload: Workload) -> Alternative | None:
        are_many = index.less(_MOST_FEW_ROWS, row_count(workload))
        if are_many is FALSE or workload.operator is grouped_coded_matmul:
            return None
        return Alternative(are_many, self._decoding_panels(workload))

    def schedule(self, workload: Workload) -> Schedule:
        left, codes, _, _, *groups = workload.operands
        block, bits = workload.attributes["block"], workload.attributes["bits"]
        rows, (*stack, depth, columns), width = row_count(workload), codes.shape, self.tile_columns
        packed, zeros, scales = workload.once(coded_panels, width)
        (blocks, words), parts = packed.shape[-3:-1], WORD_BITS // bits
        chosen = [chosen_groups(workload, table, *stack) for table in groups]

        def matrix_of(row: Expr) -> list[Expr]:
            return [table[row] for table in chosen]

        def factor(row: Expr, number: Expr, at: Expr) -> Expr:
            # The choices of a row, which follow its own axes in the result, share its factors.
            place = index.unravel(row, workload.anchor.shape[:-1])[: left.ndim - 1]
            k = number * block + at
            return select((at < block) & (k < depth), left[(*place, k)], 0)

        factors = workload.inlined(compute((rows, blocks, words * parts), factor, "factors"))
        scaled = workload.prepared(
            compute(factors.shape, lambda *i: factors[i] * _divisor(i[-1] % parts, bits), "scaled")
        )
        k = reduce_axis(words * parts)
        totals = workload.prepared(
            compute((rows, blocks), lambda *i: reduce("sum", factors[(*i, k)], k), "totals")
        )

        def of_block(number: Expr, row: Expr, column: Expr) -> Reduction:
            position, part = reduce_axis(words, "word"), reduce_axis(parts, "part")
            place = *matrix_of(row), column // width, number, position, column % width
            code = _code(packed[place], part, bits)
            term = scaled[row, number, position * parts + part] * code
            return reduce("sum", term, [position, part])

        def total(row: Expr, column: Expr) -> Reduction:
            number = reduce_axis(blocks, "block")
            place = *matrix_of(row), column // width, number, column % width
            steps = multiply_add(-totals[row, number], zeros[place], partial[number, row, column])
            return reduce("sum", steps * scales[place], number)

        partial = compute((blocks, rows, columns), of_block, "partial")
        sums = compute((rows, columns), total, "sums")
        output = workload.output(sums.shape, sums)
        schedule = workload.schedule(output)
        stage = schedule[output]
        row, column = output.op.axis
        panel, column = stage.split(column, width)
        stage.reorder(panel, row)
        share(stage, panel)
        around = panel
        if not is_at_most(rows, self.tile_rows):
            around, row = stage.split(row, self.tile_rows)
        stage.vectorize(column)
        schedule[sums].compute_at(stage, around)
        sum_block_by_block(schedule, sums, partial)
        position, part = partial.op.reduce_axis
        schedule[partial].unroll(part)
        if not groups:
            stage.prefetch(packed, panel, 1, spread=position)
        return schedule

    def _decoding_panels(self, workload: Workload) -> Schedule:
        """For many rows. A task decodes its columns once, and then runs an ordinary product."""
        left, codes, *_ = workload.operands
        block, bits = workload.attributes["block"], workload.attributes["bits"]
        packed, zeros, scales = workload.once(coded_panels, self.tile_columns)
        (depth, columns), parts = codes.shape, WORD_BITS // bits
        unit, vectors = workload.machine.vector_unit, self.tile_columns // workload.lanes
        vectors //= 1 if unit.tallest_tile(vectors) >= _LEAST_HEIGHT else 2
        height, width = min(unit.tallest_tile(vectors), _MOST_HEIGHT), vectors * workload.lanes

        def weight(k: Expr, column: Expr) -> Expr:
            panel, lane = column // self.tile_columns, column % self.tile_columns
            number, word, part = k // block, k % block // parts, k % block % parts
            code = _code(packed[panel, number, word, lane], part, bits)
            steps = multiply_add(code, _divisor(part, bits), -zeros[panel, number, lane])
            return steps * scales[panel, number, lane]

        def element(row: Expr, column: Expr) -> Reduction:
            k = reduce_axis(depth)
            factor = left[(*index.unravel(row, left.shape[:-1]), k)]
            return reduce("sum", factor * weights[k, column], k)

        weights = compute((depth, index.round_up(columns, width)), weight, "weights")
        sums = compute((row_count(workload), columns), element, "sums")
        output = workload.output(sums.shape, sums)
        schedule = workload.schedule(output)
        stage = schedule[output]
        tile, panel, row, column = in_tiles(stage, RegisterTile(height, width))
        task, _ = share_panels(stage, tile, panel, Cut(-(-_DECODED_ROWS // height), 1))
        schedule_tiles(schedule, output, sums, row, column, height)
        decoding = schedule[weights]
        decoding.compute_at(stage, task)
        _, at = decoding.split(weights.op.axis[0], block)
        decoding.unroll(decoding.split(at, parts)[1])
        decoding.vectorize(weights.op.axis[1])
        return schedule


def coded_panels(workload: Workload, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """The codes as [*stack, panel, block, word, column], their zero points and their scales."""
    _, codes, zeros, scales, *_ = workload.operands
    block, parts = workload.attributes["block"], WORD_BITS // workload.attributes["bits"]
    *stack, depth, columns = codes.shape
    blocks, words = scales.shape[-2], -(-min(block, workload.typical(depth)) // parts)

    def word(*i: Expr) -> Expr:
        *matrix, number, position, column = i

        def code(at: Expr) -> Expr:
            k = number * block + at
            return select((at < block) & (k < depth), codes[(*matrix, k, column)], 0)

        return word_of([code(position * parts + part) for part in range(parts)])

    def panels(element: Callable[..., Expr], *layout: Size) -> Tensor:
        return workload.prepared(pack_panels(tuple(stack), layout, columns, width, element))

    return panels(word, blocks, words), panels(zeros, blocks), panels(scales, blocks)


def sum_block_by_block(schedule: Schedule, sums: Tensor, partial: Tensor) -> None:
    """Both are register tiles: `partial` of one block's terms, and `sums` of the blocks."""
    schedule[partial].compute_at(schedule[sums], sums.op.reduce_axis[0])
    for tensor in (sums, partial):
        *_, row, column = tensor.op.axis
        schedule[tensor].reorder(*tensor.op.reduce_axis, row, column)
        schedule[tensor].unroll(row)
        schedule[tensor].vectorize(column)


def _divisor(part: Expr, bits: int) -> Expr:
    """What makes up for the place in its word where `_code` leaves a code."""
    return choose(part, [*(2.0**-shift for shift in range(0, WORD_BITS - bits, bits)), 1.0])


def _code(word: Expr, part: Expr, bits: int) -> Expr:
    """The last is shifted down, since a conversion would take its top bit for a sign."""
    masks = [(2**bits - 1) << shift for shift in range(0, WORD_BITS - bits, bits)]
    options = [bitwise("bit_and", word, arithmetic.constant(mask, WORD)) for mask in masks]
    code = choose(part, [*options, bitwise("shift_right", word, WORD_BITS - bits)])
    return cast(cast(code, "int32"), "float32")


def row_count(workload: Workload) -> Size:
    return index.product(workload.anchor.shape[:-1])


def _tallest(workload: Workload, vectors: int) -> int:
    """The words stay in registers too, beside their current codes."""
    if workload.operator is grouped_coded_matmul:  # whose rows share no weights
        return 1
    return max(1, workload.machine.vector_unit.tallest_tile(vectors, vectors + _SPARE_REGISTERS))
