"""A counter-based generator: each number is a hash of a key and a position, so threads need no
state, and their count cannot change a result."""

from tilewright.loops import arithmetic
from tilewright.loops.expr import Expr
from tilewright.operators.elementwise import lift


def _scramble(key: Expr, counter: Expr) -> Expr:
    """Number `counter` of the SplitMix64 sequence that starts from `key`. All three are uint64."""

    def folded(x: Expr, shift: int) -> Expr:
        return arithmetic.bitwise("bit_xor", x, arithmetic.bitwise("shift_right", x, shift))

    state = key + (counter + 1) * 0x9E3779B97F4A7C15
    return folded(folded(folded(state, 30) * 0xBF58476D1CE4E5B9, 27) * 0x94D049BB133111EB, 31)


def _fraction(bits: Expr, *, dtype: str) -> Expr:
    """In [0, 1), from as many of the leading bits as the type holds exactly."""
    digits, whole = (24, "int32") if dtype == "float32" else (53, "int64")
    leading = arithmetic.bitwise("shift_right", bits, 64 - digits)
    return leading.astype(whole).astype(dtype) * 2.0**-digits


scramble = lift("scramble", _scramble)
fraction = lift("fraction", _fraction)
