"""Matrix products and convolutions of narrow factors, on Intel's AMX.

A task copies its rows of the left factor, which for a convolution are its pixels' windows, and
multiplies them by some panels of weights in one use of the intrinsic. The epilogue then takes the
sums from memory. The copy and the panels are filled up to whole tiles with zeros.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright import dtypes
from tilewright.hardware.amx import PRODUCT_CYCLES, SIDE
from tilewright.hardware.instructions import WORD, DotProduct
from tilewright.kernels.multiplier import Multiplier
from tilewright.kernels.product import Product
from tilewright.kernels.tasks import block_size, even_step, share
from tilewright.kernels.tiles import even_steps, pack_panels
from tilewright.kernels.workload import Template, Traits, Workload
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Expr, Size
from tilewright.operators.reductions import matmul
from tilewright.operators.windows import convolution, is_depthwise
from tilewright.schedule.amx import BLOCK_TILES, amx_product
from tilewright.schedule.schedule import Schedule
from tilewright.tensors.broadcasting import broadcast_indices
from tilewright.tensors.tensor import Reduction, compute, reduce_axis

_BLOCK = BLOCK_TILES * SIDE
# Tiles do at least eight times the products of vectors in a cycle. With half the rows and half the
# columns of one, they still do twice as many, which is left to pay for the copy.
_LEAST_ROWS = _LEAST_COLUMNS = SIDE // 2
# With less than a tile of depth, storing the sums and reading them back outweighs the products.
_LEAST_WORDS = SIDE
# A window is copied a tap at a time, which is slow if each has only an image's few channels.
_LEAST_WORDS_AT_A_TAP = 4
# A task's columns, in tiles. The least pay for its copy and for configuring the tiles, and the sums
# of the most still fit the level 1 cache.
_LEAST_PANELS, _MOST_PANELS = 8, 16


def suits_amx(workload: Workload, instruction: DotProduct | None) -> bool:
    """Whether it is a product that fills enough of the tiles, given factors of that kind."""
    if instruction is None or workload.operator not in (matmul, convolution):
        return False
    if instruction.total != workload.anchor.dtype:
        return False
    if workload.operator is convolution:
        if is_depthwise(workload.operands[1].shape, workload.attributes["groups"]):
            return False
    product = Product.of(_in_words_of(workload, instruction))
    rows, words, columns = product.sizes(workload)
    is_deep = words >= max(_LEAST_WORDS, _LEAST_WORDS_AT_A_TAP * _taps(workload))
    return is_deep and rows >= _LEAST_ROWS and columns >= _LEAST_COLUMNS


@dataclass(frozen=True)
class AmxMatmul(Template):
    block_rows: int  # a task's, in whole tiles
    block_columns: int
    is_panel_major: bool  # whether neighbouring tasks share their weights, or else their rows

    @classmethod
    def default(cls, workload: Workload) -> AmxMatmul | None:
        if not suits_amx(workload, _instruction(workload)):
            return None
        product = Product.of(_in_words(workload))
        rows, words, columns = product.sizes(workload)
        block_rows = even_step(rows, _BLOCK, SIDE)
        panels = block_size(
            -(-columns // SIDE),
            _cycles(workload, product, SIDE, SIDE),
            most=_MOST_PANELS,
            least=_LEAST_PANELS,
            across=_matrices(workload, product) * -(-rows // block_rows),
        )
        weight_bytes = words * columns * dtypes.byte_width(WORD)
        is_panel_major = weight_bytes > workload.machine.level2_bytes // 2
        return cls(block_rows, panels * SIDE, is_panel_major)

    @classmethod
    def candidates(cls, workload: Workload) -> Iterator[AmxMatmul]:
        if not suits_amx(workload, _instruction(workload)):
            return
        rows, _, columns = Product.of(_in_words(workload)).sizes(workload)
        for block_rows in even_steps(rows, _BLOCK, most=4):
            for block_columns in even_steps(columns, _BLOCK, most=16):
                for is_panel_major in (False, True) if block_columns < columns else (False,):
                    yield cls(block_rows, block_columns, is_panel_major)

    def traits(self, workload: Workload) -> Traits:
        product = Product.of(_in_words(workload))
        rows, words, columns = product.sizes(workload)
        blocks = -(-rows // self.block_rows) * -(-columns // self.block_columns)
        cache = workload.machine.level2_bytes / dtypes.byte_width(WORD)
        return {
            "rows": rows,
            "depth": words,
            "columns": columns,
            "cycles": _cycles(workload, product, self.block_rows, self.block_columns),
            "tasks": _matrices(workload, product) * blocks,
            "panel_in_cache": words * self.block_columns / cache,
            "block_in_cache": words * self.block_rows / cache,
        }

    def schedule(self, workload: Workload) -> Schedule:
        workload = _in_words(workload)
        product = Product.of(workload, copies_words=True)
        height, width = self.block_rows, self.block_columns
        words = _filled_up(product.depth, SIDE)

        def weight(*i: Expr) -> Expr:
            is_inside = arithmetic.all_of([i[-2] < product.depth, i[-1] < product.columns])
            return _or_zero(is_inside, product.right(*i))

        def datum(*i: Expr) -> Expr:
            *batch, block, row, k = i
            row = block * height + row
            is_inside = arithmetic.all_of([row < product.rows, k < product.depth])
            return _or_zero(is_inside, product.left(*batch, row, k))

        panels = workload.prepared(
            pack_panels(
                product.right_batch, (words,), _filled_up(product.columns, width), SIDE, weight
            )
        )
        blocks = (*product.batch, index.ceil_divide(product.rows, height))
        copy, k = compute((*blocks, height, words), datum, "rows"), reduce_axis(words)

        def element(*i: Expr) -> Reduction:
            *batch, block, strip, row, column = i
            matrix = broadcast_indices(product.right_batch, batch)
            factor = panels[(*matrix, (strip * width + column) // SIDE, k, column % SIDE)]
            return workload.multiplier.sum(copy[(*batch, block, row, k)], factor, [k])

        strips = index.ceil_divide(product.columns, width)
        sums = compute((*blocks, strips, height, width), element, "sums")

        def result(*i: Expr) -> Expr:
            *batch, row, column = (*i[1:-1], i[0], i[-1]) if product.has_rows_first else i
            return sums[(*batch, row // height, column // width, row % height, column % width)]

        outer = [*product.batch]
        outer.insert(0 if product.has_rows_first else len(outer), product.rows)
        output = workload.output((*outer, product.columns), result)
        schedule = workload.schedule(output)
        stage = schedule[output]
        *batch, column = output.op.axis
        # Padded splits make every task ask for whole tiles of sums, even at the edges.
        block, row = stage.split(batch.pop(0 if product.has_rows_first else -1), height, tail="pad")
        strip, column = stage.split(column, width, tail="pad")
        loops = [*batch, *([strip, block] if self.is_panel_major else [block, strip])]
        stage.reorder(*loops, row, column)
        task = share(stage, *loops)
        stage.vectorize(column)

        assert workload.multiplier.instruction is not None
        schedule[sums].compute_at(stage, task)
        schedule[sums].tensorize(sums.op.axis[-2], amx_product(workload.multiplier.instruction))

        copying, (*_, row, run) = schedule[copy], copy.op.axis
        copying.compute_at(stage, task)
        # An odd number of cache lines apart, a tile's rows do not compete for the same sets.
        copying.storage_align(row, 2 * SIDE, SIDE)
        if isinstance(product.depth, int):
            _, run = copying.split(run, product.depth // _taps(workload))
        copying.vectorize(run)
        return schedule


def _instruction(workload: Workload) -> DotProduct | None:
    if workload.operator not in (matmul, convolution):
        return None
    return workload.machine.amx_product(*(operand.dtype for operand in workload.operands[:2]))


def _in_words(workload: Workload) -> Workload:
    instruction = _instruction(workload)
    assert instruction is not None
    return _in_words_of(workload, instruction)


def _in_words_of(workload: Workload, instruction: DotProduct) -> Workload:
    return workload.with_multiplier(Multiplier(instruction.total, instruction))


def _taps(workload: Workload) -> int:
    is_convolution = workload.operator is convolution
    return math.prod(workload.attributes["window"].shape) if is_convolution else 1


def _matrices(workload: Workload, product: Product) -> int:
    return workload.typical(index.product(product.batch))


def _cycles(workload: Workload, product: Product, height: int, width: int) -> int:
    """Of the products alone, in blocks of that size."""
    sizes = zip(product.sizes(workload), (height, SIDE, width), strict=True)
    tiles = math.prod(-(-size // step) * step // SIDE for size, step in sizes)
    return _matrices(workload, product) * tiles * PRODUCT_CYCLES


def _filled_up(size: Size, step: int) -> Size:
    return index.plain(index.ceil_divide(size, step) * step)


def _or_zero(is_inside: Expr, word: Expr) -> Expr:
    return arithmetic.cast(arithmetic.select(is_inside, word, 0), word.dtype)
