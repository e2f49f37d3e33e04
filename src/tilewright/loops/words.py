"""Words: 32 bits that hold several narrow elements, the first in the lowest bits."""

from collections.abc import Sequence
from functools import reduce

from tilewright import dtypes
from tilewright.hardware.instructions import WORD
from tilewright.loops import index
from tilewright.loops.arithmetic import bitwise, cast, reinterpret
from tilewright.loops.expr import Call, Expr, Load, Size
from tilewright.loops.rewrite import loads_in, rewriter
from tilewright.loops.stmt import Stmt, map_expressions

WORD_BITS = 32


def word_of(parts: Sequence[Expr]) -> Expr:
    """Parts that are wider than their share of the word must be unsigned, and fit it."""
    whole = parts[0]
    while isinstance(whole, Call) and whole.function in ("bitcast", "cast"):
        (whole,) = whole.operands
    if isinstance(whole, Call) and whole.function == "shift_right" and whole.dtype == WORD:
        if all(part is part_of(whole.operands[0], n, part.dtype) for n, part in enumerate(parts)):
            return whole.operands[0]
    bits = WORD_BITS // len(parts)
    first, *others = (cast(bits_of(part), WORD) for part in parts)
    shifted = (part * 2 ** (bits * number) for number, part in enumerate(others, start=1))
    return reduce(lambda word, part: bitwise("bit_or", word, part), shifted, first)


def part_of(word: Expr, number: Size, dtype: str) -> Expr:
    shift = cast(index.of(number * 8 * dtypes.byte_width(dtype)), WORD)
    bits = cast(bitwise("shift_right", word, shift), _unsigned(dtype))
    return bits if bits.dtype == dtype else reinterpret(bits, dtype)


def bits_of(value: Expr) -> Expr:
    return value if value.dtype in dtypes.UNSIGNED else reinterpret(value, _unsigned(value.dtype))


def read_whole_words(statement: Stmt) -> Stmt:
    """In flat buffers, a word of neighbouring elements becomes one load: `word(*elements)`."""

    def read(value: Expr) -> Expr:
        if not (isinstance(value, Call) and value.function == "bit_or" and value.dtype == WORD):
            return value
        loads = loads_in(value)
        if len(loads) < 2 or len(loads) * 8 * dtypes.byte_width(loads[0].dtype) != WORD_BITS:
            return value
        (start,) = loads[0].operands
        parts = tuple(Load(loads[0].buffer, (start + n,)) for n in range(len(loads)))
        return Call("word", parts, WORD) if value is word_of(parts) else value

    return map_expressions(statement, rewriter(read, lambda value: value.buffers))


def _unsigned(dtype: str) -> str:
    return f"uint{8 * dtypes.byte_width(dtype)}"
