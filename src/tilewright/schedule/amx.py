"""AMX's products, as intrinsics that take a whole matrix product.

    total[row, column] = sum of left[row, word, part] * right[word, column, part]

The rows, columns and words are any multiples of 16. The code goes through the totals in blocks of
2x2 tiles, which stay in registers for the whole depth while the other four tiles hold the factors.

Each use configures the tiles first and releases them last. The configuration belongs to the thread,
and any other library that runs there, even from a signal handler in one of our pauses, may change
it. And while tiles are in use, the system saves their 8 KiB at each switch between threads.

LLVM takes these intrinsics to read and write any memory, so it keeps them in order with each other
and with the loads and stores around them.
"""

import struct
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product as pairs_of

from tilewright import dtypes
from tilewright.hardware.amx import SIDE, TILES
from tilewright.hardware.instructions import WORD, DotProduct
from tilewright.loops import arithmetic, calls, index
from tilewright.loops.expr import Buffer, Expr, Load, Size, Var
from tilewright.loops.rewrite import substitute
from tilewright.loops.stmt import Allocate, Evaluate, For, LoopKind, Stmt, Store, block
from tilewright.loops.words import word_of
from tilewright.schedule.intrinsic import Fragment, Intrinsic, Mismatch
from tilewright.tensors.tensor import Reduction, compute, placeholder, reduce, reduce_axis

BLOCK_TILES = 2  # along each side of a block
_FIRST_LEFT, _FIRST_RIGHT = 4, 6  # the tiles before these hold the totals
_WORD_BYTES = dtypes.byte_width(WORD)
# Palette 1, and then the bytes in a row and the rows of each tile. All the rest must be zero.
_CONFIGURATION = struct.pack("<B15x8H16x8B8x", 1, *[SIDE * _WORD_BYTES] * TILES, *[SIDE] * TILES)


@cache
def amx_product(product: DotProduct) -> Intrinsic:
    rows, words, columns = Var("rows"), Var("words"), Var("columns")
    left = placeholder((rows, words, product.depth), product.left, "left")
    right = placeholder((words, columns, product.depth), product.right, "right")
    word, part = reduce_axis(words, "word"), reduce_axis(product.depth, "part")

    def element(row: Expr, column: Expr) -> Reduction:
        first, second = left[row, word, part], right[word, column, part]
        term = first.astype(product.total) * second.astype(product.total)
        return reduce("sum", term, [word, part])

    formula = compute((rows, columns), element, "total")

    def code(total: Fragment[Expr], *given: Fragment[Expr], is_first: bool) -> Stmt:
        factors = dict(zip(formula.op.input_tensors, given, strict=True))
        return _configured(_blocks(product, total, factors[left], factors[right], is_first))

    return Intrinsic(
        product.name,
        formula,
        update=partial(code, is_first=False),
        body=partial(code, is_first=True),
        runs_on=lambda machine: product in machine.amx_products,
    )


def _configured(body: Stmt) -> Stmt:
    values = struct.unpack("<8Q", _CONFIGURATION)
    buffer = Buffer("configuration", (len(values),), "uint64")
    stores = [
        Store(Load(buffer, (index.of(number),)), arithmetic.constant(value, buffer.dtype))
        for number, value in enumerate(values)
    ]
    start = _instruction("ldtilecfg", calls.pointer(stores[0].element, is_writable=False))
    return Allocate(buffer, block([*stores, start, body, _instruction("tilerelease")]))


def _blocks(
    product: DotProduct,
    total: Fragment[Expr],
    left: Fragment[Expr],
    right: Fragment[Expr],
    is_first: bool,
) -> Stmt:
    rows, columns = map(_fixed_tiles, total.variables)
    step = Var("step", _tiles(left.variables[1]))

    def steps(tops: list[Expr], sides: list[Expr]) -> Iterator[Stmt]:
        """Each factor is loaded just before its first use, so that loads overlap products."""
        for (down, top), (across, side) in pairs_of(enumerate(tops), enumerate(sides)):
            first, second = _FIRST_LEFT + down, _FIRST_RIGHT + across
            if across == 0:
                yield _load(first, left, top, step * SIDE)
            if down == 0:
                yield _load(second, right, step * SIDE, side)
            yield _instruction(product.name, down * len(sides) + across, first, second)

    def one_block(sides: list[Expr], tops: list[Expr]) -> Stmt:
        corners = list(enumerate(pairs_of(tops, sides)))
        starts = (
            _instruction("tilezero", tile) if is_first else _load(tile, total, *corner)
            for tile, corner in corners
        )
        stores = (
            _instruction("tilestored64", tile, *_place(total, *corner, is_writable=True))
            for tile, corner in corners
        )
        return block([*starts, For(step, LoopKind.SERIAL, block(steps(tops, sides))), *stores])

    return _in_blocks(columns, lambda sides: _in_blocks(rows, partial(one_block, sides)))


def _in_blocks(tiles: int, code: Callable[[list[Expr]], Stmt]) -> Stmt:
    """`code` gets the position where each of a block's tiles starts."""
    count, rest = divmod(tiles, BLOCK_TILES)

    def starting_at(number: Size, size: int) -> Stmt:
        return code([index.of((number * BLOCK_TILES + tile) * SIDE) for tile in range(size)])

    parts: list[Stmt] = []
    if count:
        number = Var("block", count)
        parts.append(For(number, LoopKind.SERIAL, starting_at(number, BLOCK_TILES)))
    if rest:
        parts.append(starting_at(count, rest))
    return block(parts)


def _tiles(loop: Var) -> Size:
    assert loop.extent is not None
    if not index.divides(SIDE, loop.extent):
        raise Mismatch(f"the extent of {loop} must be a multiple of {SIDE}. Split it, or pad")
    return index.plain(loop.extent // SIDE)


def _fixed_tiles(loop: Var) -> int:
    if not isinstance(count := _tiles(loop), int):
        raise Mismatch(f"the extent of {loop} must be a constant. Split it")
    return count


def _load(tile: int, matrix: Fragment[Expr], top: Expr, side: Expr) -> Stmt:
    return _instruction("tileloadd64", tile, *_place(matrix, top, side, is_writable=False))


def _place(matrix: Fragment[Expr], top: Expr, side: Expr, is_writable: bool) -> tuple[Expr, Expr]:
    """The address of the tile with this corner, and the bytes from one of its rows to the next."""
    down, across = Var("down", SIDE), Var("across", SIDE)
    word = _word(matrix, top + down, side + across)
    offset, width = word.buffer.offset(word.operands), dtypes.byte_width(word.dtype)
    stride = index.stride_of(offset, down)
    is_even = stride is not None and across not in index.of(stride).variables
    if stride is None or not is_even or index.stride_of(offset, across) != _WORD_BYTES // width:
        raise Mismatch(
            f"{matrix.element} must lie in evenly spaced rows, each with {SIDE} steps of "
            f"{matrix.variables[1]} that are {_WORD_BYTES} bytes apart. Pack it first"
        )
    corner = substitute(word, {down: 0, across: 0})
    assert isinstance(corner, Load)
    return calls.pointer(corner, is_writable), arithmetic.cast(index.of(stride * width), "int64")


def _word(matrix: Fragment[Expr], row: Expr, column: Expr) -> Load:
    """The element where a word starts. Its parts are neighbours in memory, or cut from one word."""
    if len(matrix.variables) == 2:
        parts = [matrix(row, column)]
    else:
        parts = [matrix(row, column, part) for part in range(int(matrix.variables[2].high) + 1)]
    word = parts[0] if isinstance(parts[0], Load) else word_of(parts)
    if not isinstance(word, Load) or word.may_fail:
        raise Mismatch(f"{matrix.element} must be in memory. Do not inline it")
    offsets = [part.buffer.offset(part.operands) for part in parts if isinstance(part, Load)]
    if any(offset is not offsets[0] + number for number, offset in enumerate(offsets)):
        raise Mismatch(
            f"the elements {matrix.element} must lie side by side along {matrix.variables[2]}. "
            "Pack them first"
        )
    return word


def _instruction(name: str, *operands: int | Expr) -> Stmt:
    """A plain integer is the number of a tile."""
    arguments = [arithmetic.constant(x, "int8") if isinstance(x, int) else x for x in operands]
    return Evaluate(calls.Callee(calls.Convention.EXTERN, f"llvm.x86.{name}")(arguments, "int32"))
