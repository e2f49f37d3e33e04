"""`nearest_byte` on x86, whose packing instructions clamp and narrow two registers at once.

LLVM's own narrowing takes a register at a time, and about twice the instructions.
"""

from tilewright.backends.llvm.operations import convert, intrinsic
from tilewright.backends.llvm.text import Value, Writer, literal

# By the number of float32 lanes in a register.
_ROUND = {4: "sse2.cvtps2dq", 8: "avx.cvt.ps2dq.256", 16: "avx512.mask.cvtps2dq.512"}
_PACK = {4: "sse2.pack{}.128", 8: "avx2.pack{}", 16: "avx512.pack{}.512"}
_CURRENT_ROUNDING = 4
# Packing works within each 128 bits, so it interleaves its registers in runs of this many lanes.
_RUN = 4
_REGISTERS = 4  # of floats, for one of bytes


def translate_nearest_byte(writer: Writer, steps: Value, zero: Value, native: int) -> Value:
    """On as many lanes as the bytes of one register, at most. It has `native` float32 lanes."""
    if (lanes := steps.lanes) is None:
        single = (writer.broadcast(value, 1) for value in (steps, zero))
        result = translate_nearest_byte(writer, next(single), next(single), native)
        return writer.let(f"extractelement {result}, i64 0", result.dtype)
    # What does not fit int32 becomes its least value. That suits NaN, but not a large number.
    limit = literal(256, steps.dtype, lanes)
    steps = writer.select(writer.binary("fcmp olt", limit, steps), limit, steps)
    wholes = [_rounded(writer, writer.slice(steps, at, native)) for at in range(0, lanes, native)]
    # One zero point for all is widened first, or LLVM would insert it lane by lane.
    zeros = writer.broadcast(convert(writer, zero, "int16"), lanes)
    halves = []
    for first in range(0, len(wholes), 2):
        packed = _packed(writer, "ssdw", "int16", wholes[first : first + 2])
        order = [(first * native + lane) % lanes for lane in _interleaved(2, native)]
        halves.append(intrinsic(writer, "sadd.sat", packed, writer.shuffle(zeros, order)))
    codes = _packed(writer, "uswb" if zero.dtype == "uint8" else "sswb", zero.dtype, halves)
    return writer.shuffle(codes, list(map(_interleaved(_REGISTERS, native).index, range(lanes))))


def _rounded(writer: Writer, floats: Value) -> Value:
    assert floats.lanes is not None
    unmasked = literal(0, "int32", 16), literal(-1, "int16"), literal(_CURRENT_ROUNDING, "int32")
    name, options = _ROUND[floats.lanes], unmasked if floats.lanes == 16 else ()
    return writer.call(f"llvm.x86.{name}", floats, *options, dtype="int32", lanes=floats.lanes)


def _packed(writer: Writer, kind: str, dtype: str, pair: list[Value]) -> Value:
    """A register that lacks a partner is taken twice."""
    lanes = pair[0].lanes
    assert lanes is not None
    name = _PACK[lanes if dtype == "int16" else lanes // 2].format(kind)
    return writer.call(f"llvm.x86.{name}", pair[0], pair[-1], dtype=dtype, lanes=2 * lanes)


def _interleaved(registers: int, native: int) -> list[int]:
    """Which of the registers' lanes, counted through, each place holds after packing."""
    return [
        register * native + run + lane
        for run in range(0, native, _RUN)
        for register in range(registers)
        for lane in range(_RUN)
    ]
