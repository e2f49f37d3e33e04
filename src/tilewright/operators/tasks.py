"""How routines share their work among threads and vector lanes."""

from collections.abc import Iterator

from tilewright.loops import arithmetic, index
from tilewright.loops.builder import Code
from tilewright.loops.expr import Expr, Shape, Size
from tilewright.loops.stmt import LoopKind

# Fewer elements than this cost more to hand to threads than to work through.
_LEAST_SHARED = 8192


def shared_if_large(shape: Shape) -> LoopKind:
    """The kind of the outer loop over a tensor of this shape."""
    is_small = index.of(index.product(shape)).high <= _LEAST_SHARED
    return LoopKind.INDEPENDENT if is_small else LoopKind.PARALLEL


def blocks(size: Size, most: int) -> tuple[Size, int]:
    """How many blocks of at most `most` elements cover `size`, and their width."""
    width = max(min(size, most), 1) if isinstance(size, int) else most
    return index.ceil_divide(size, width), width


def lanes(code: Code, start: Expr, width: int, stop: Size) -> Iterator[Expr]:
    """A vector loop over a block's offsets, up to `stop`.

    It yields twice, so that the body is written once for whole blocks and once for the last.
    """
    is_whole = start + width <= stop
    with code.when(is_whole), code.loop(width, LoopKind.VECTOR) as lane:
        yield lane
    with (
        code.when(arithmetic.logical_not(is_whole)),
        code.loop(index.plain(stop % width), LoopKind.VECTOR) as lane,
    ):
        yield lane
