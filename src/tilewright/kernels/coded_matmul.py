"""Products with weights that stay in memory as codes of 4 or 8 bits.

A word of codes is decoded in registers, with one mask and one conversion for each code. The mask
leaves the code where it is, and so too large by a power of two, which the other factor has been
divided by. Scales and zero points are applied once for each block:

    sum of x * (code - zero) * scale  =  (sum of x * code - zero * sum of x) * scale
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.instructions import WORD
from tilewright.kernels.grouped_matmul import chosen_groups
from tilewright.kernels.pointwise import is_at_most
from tilewright.kernels.tiles import even_step, pack_panels, typical
from tilewright.kernels.workload import Template, Workload
from tilewright.loops import arithmetic, index
from tilewright.loops.arithmetic import bitwise, cast, choose, select
from tilewright.loops.expr import Expr
from tilewright.loops.words import WORD_BITS, word_of
from tilewright.operators.experts import grouped_coded_matmul
from tilewright.schedule.schedule import Schedule
from tilewright.tensors.tensor import Reduction, Tensor, compute, reduce, reduce_axis

_MOST_VECTORS = 4
# For a mask and a broadcast factor.
_SPARE_REGISTERS = 2


@dataclass(frozen=True)
class CodedMatmul(Template):
    tile_rows: int
    tile_columns: int

    @classmethod
    def default(cls, workload: Workload) -> CodedMatmul:
        """Generation has one row, so the tile is wide enough to keep the units busy with that."""
        vectors = min(_MOST_VECTORS, workload.machine.vector_unit.registers // 8)
        rows = even_step(typical(_rows(workload)), _tallest(workload, vectors))
        return cls(rows, vectors * workload.lanes)

    @classmethod
    def candidates(cls, workload: Workload) -> Iterator[CodedMatmul]:
        for vectors in range(1, _MOST_VECTORS + 1):
            for rows in range(1, min(typical(_rows(workload)), _tallest(workload, vectors)) + 1):
                yield cls(rows, vectors * workload.lanes)

    def schedule(self, workload: Workload) -> Schedule:
        left, codes, zeros, scales, *groups = workload.operands
        block, bits = workload.attributes["block"], workload.attributes["bits"]
        rows, (*stack, depth, columns), width = _rows(workload), codes.shape, self.tile_columns
        parts = WORD_BITS // bits
        blocks, words = scales.shape[-2], -(-min(block, typical(depth)) // parts)
        chosen = [chosen_groups(workload, table, *stack) for table in groups]

        def matrix_of(row: Expr) -> list[Expr]:
            return [table[row] for table in chosen]

        def in_block(number: Expr, at: Expr, value: Expr) -> Expr:
            return select((at < block) & (number * block + at < depth), value, 0)

        def word(*i: Expr) -> Expr:
            *matrix, number, position, column = i
            places = [position * parts + part for part in range(parts)]
            own = [codes[(*matrix, number * block + k, column)] for k in places]
            return word_of([in_block(number, *pair) for pair in zip(places, own, strict=True)])

        def factor(row: Expr, number: Expr, at: Expr) -> Expr:
            # The choices of a row, which follow its own axes in the result, share its factors.
            place = index.unravel(row, workload.anchor.shape[:-1])[: left.ndim - 1]
            return in_block(number, at, left[(*place, number * block + at)])

        def panels(table: Tensor) -> Tensor:
            return workload.prepared(pack_panels(tuple(stack), (blocks,), columns, width, table))

        packed = workload.prepared(pack_panels(tuple(stack), (blocks, words), columns, width, word))
        zeros, scales = panels(zeros), panels(scales)
        factors = workload.inlined(compute((rows, blocks, words * parts), factor, "factors"))
        divisors = [2.0 ** -(bits * part) for part in range(parts - 1)] + [1.0]
        scaled = workload.prepared(
            compute(
                factors.shape, lambda *i: factors[i] * choose(i[-1] % parts, divisors), "scaled"
            )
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
            steps = arithmetic.multiply_add(
                -totals[row, number], zeros[place], partial[number, row, column]
            )
            return reduce("sum", steps * scales[place], number)

        partial = compute((blocks, rows, columns), of_block, "partial")
        sums = compute((rows, columns), total, "sums")
        output = workload.output(sums.shape, sums)
        schedule = workload.schedule(output)
        stage = schedule[output]
        row, column = output.op.axis
        panel, column = stage.split(column, width)
        stage.reorder(panel, row)
        stage.parallel(panel)
        around = panel
        if not is_at_most(rows, self.tile_rows):
            around, row = stage.split(row, self.tile_rows)
        stage.vectorize(column)
        schedule[sums].compute_at(stage, around)
        schedule[partial].compute_at(schedule[sums], sums.op.reduce_axis[0])
        for tensor in (sums, partial):
            *_, row, column = tensor.op.axis
            schedule[tensor].reorder(*tensor.op.reduce_axis, row, column)
            schedule[tensor].unroll(row)
            schedule[tensor].vectorize(column)
        position, part = partial.op.reduce_axis
        schedule[partial].unroll(part)
        if not groups:
            stage.prefetch(packed, panel, 1, spread=position)
        return schedule


def _code(word: Expr, part: Expr, bits: int) -> Expr:
    """The last is shifted down, since a conversion would take its top bit for a sign."""
    masks = [(2**bits - 1) << shift for shift in range(0, WORD_BITS - bits, bits)]
    options = [bitwise("bit_and", word, arithmetic.constant(mask, WORD)) for mask in masks]
    code = choose(part, [*options, bitwise("shift_right", word, WORD_BITS - bits)])
    return cast(cast(code, "int32"), "float32")


def _rows(workload: Workload) -> Expr | int:
    return index.product(workload.anchor.shape[:-1])


def _tallest(workload: Workload, vectors: int) -> int:
    """The words stay in registers too, beside their current codes."""
    if workload.operator is grouped_coded_matmul:  # whose rows share no weights
        return 1
    return max(1, workload.machine.vector_unit.tallest_tile(vectors, vectors + _SPARE_REGISTERS))
