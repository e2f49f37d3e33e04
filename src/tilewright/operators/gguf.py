"""The packed block formats of GGUF files."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tilewright.loops.arithmetic import bitwise, cast, choose, equal, reinterpret, select
from tilewright.loops.expr import Expr, Size
from tilewright.operators.operator import Kind, operator
from tilewright.tensors.tensor import Tensor, compute


@dataclass(frozen=True)
class _Block:
    """Reads the fields of one block, at offsets in bytes. Integers are given as int32."""

    rows: Tensor
    row: Expr

    def byte(self, offset: Size) -> Expr:
        return cast(self.rows[self.row, offset], "int32")

    def signed(self, offset: Size) -> Expr:
        return cast(cast(self.rows[self.row, offset], "int8"), "int32")

    def word(self, offset: int) -> Expr:
        return self.byte(offset) + self.byte(offset + 1) * 256

    def half(self, offset: int) -> Expr:
        return _real(reinterpret(cast(self.word(offset), "uint16"), "float16"))

    def code(self, offset: int, number: Expr, *, bits: int, run: int) -> Expr:
        """Codes fill the lowest free bits of `run` bytes in turn, until those bytes are full."""
        layers = 8 // bits
        byte = self.byte(offset + number // (run * layers) * run + number % run)
        shifted = bitwise("shift_right", byte, number // run % layers * bits)
        return bitwise("bit_and", shifted, 2**bits - 1)


def _real(value: Expr) -> Expr:
    return cast(value, "float32")


def _nibble(block: _Block, offset: int, at: Expr) -> Expr:
    return block.code(offset, at, bits=4, run=16)


def _five_bits(block: _Block, offset: int, at: Expr) -> Expr:
    return 16 * block.code(offset, at, bits=1, run=1) + _nibble(block, offset + 4, at)


def _q8_k(block: _Block, at: Expr) -> Expr:
    return reinterpret(block.word(0) + block.word(2) * 2**16, "float32") * block.signed(4 + at)


def _q2_k(block: _Block, at: Expr) -> Expr:
    both, code = block.byte(at // 16), block.code(16, at, bits=2, run=32)
    return block.half(80) * (both % 16) * code - block.half(82) * (both // 16)


def _q3_k(block: _Block, at: Expr) -> Expr:
    scale = block.code(96, at // 16, bits=4, run=8) + 16 * block.code(104, at // 16, bits=2, run=4)
    code = block.code(32, at, bits=2, run=32) + 4 * block.code(0, at, bits=1, run=32)
    return block.half(108) * (scale - 32) * (code - 4)


def _q4_k_or_q5_k(has_fifth_bit: bool, block: _Block, at: Expr) -> Expr:
    group = at // 32

    def six_bits(kind: int) -> Expr:
        """The scale or the minimum. The last four groups borrow the first four's spare bits."""
        byte = block.byte(4 + 4 * kind + group % 4)
        low = block.byte(12 + group % 4) // 16**kind % 16
        return select(group < 4, byte % 64, byte // 64 * 16 + low)

    code = block.code(48 if has_fifth_bit else 16, at, bits=4, run=32)
    if has_fifth_bit:
        code += 16 * block.code(16, at, bits=1, run=32)
    return block.half(0) * six_bits(0) * code - block.half(2) * six_bits(1)


def _q6_k(block: _Block, at: Expr) -> Expr:
    code = block.code(0, at, bits=4, run=64) + 16 * block.code(128, at, bits=2, run=32)
    return block.half(208) * block.signed(192 + at // 16) * (code - 32)


def _uneven_level(code: Expr) -> Expr:
    levels = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
    return choose(code, [float(level) for level in levels])


def _iq4_xs(block: _Block, at: Expr) -> Expr:
    scale = block.code(4, at // 32, bits=4, run=1) + 16 * block.code(2, at // 32, bits=2, run=1)
    return block.half(0) * (scale - 32) * _uneven_level(_nibble(block, 8, at))


def _tq1_0(block: _Block, at: Expr) -> Expr:
    """A byte is a fraction of 256, whose digits in base 3 are the codes."""
    offset = select(at < 160, at % 32, select(at < 240, 32 + at % 16, 48 + at % 4))
    place = select(at < 160, at // 32, select(at < 240, at // 16 - 10, at // 4 - 60))
    fraction = block.byte(offset) * choose(place, [3**power for power in range(5)]) % 256
    return block.half(52) * (fraction * 3 // 256 - 1)


def _doubled_four_bit_float(code: Expr) -> Expr:
    size = cast(choose(code % 8, (0, 1, 2, 3, 4, 6, 8, 12)), "int32")
    return select(code < 8, size, -size)


def _mxfp4(block: _Block, at: Expr) -> Expr:
    exponent = block.byte(0)
    bits = select(exponent < 2, (exponent + 1) * 2**21, (exponent - 1) * 2**23)
    return reinterpret(bits, "float32") * _doubled_four_bit_float(_nibble(block, 1, at))


def _nvfp4(block: _Block, at: Expr) -> Expr:
    """Each 16 codes have a scale with four bits of exponent and three of fraction."""
    byte = block.byte(at // 16)
    bits = byte % 128
    scale = select(bits < 8, _real(bits) / 512, reinterpret((bits + 120 * 8) * 2**20, "float32"))
    scale = select(equal(byte, 127), 0.0, scale / 2)
    return scale * _doubled_four_bit_float(block.code(4, at, bits=4, run=8))


@dataclass(frozen=True)
class BlockFormat:
    element_count: int
    byte_count: int
    element: Callable[[_Block, Expr], Expr]


BLOCK_FORMATS = {
    "gguf:q1_0": BlockFormat(
        128, 18, lambda b, at: b.half(0) * (2 * b.code(2, at, bits=1, run=1) - 1)
    ),
    "gguf:q2_0": BlockFormat(64, 18, lambda b, at: b.half(0) * (b.code(2, at, bits=2, run=1) - 1)),
    "gguf:q4_0": BlockFormat(32, 18, lambda b, at: b.half(0) * (_nibble(b, 2, at) - 8)),
    "gguf:q4_1": BlockFormat(32, 20, lambda b, at: b.half(0) * _nibble(b, 4, at) + b.half(2)),
    "gguf:q5_0": BlockFormat(32, 22, lambda b, at: b.half(0) * (_five_bits(b, 2, at) - 16)),
    "gguf:q5_1": BlockFormat(32, 24, lambda b, at: b.half(0) * _five_bits(b, 4, at) + b.half(2)),
    "gguf:q8_0": BlockFormat(32, 34, lambda b, at: b.half(0) * b.signed(2 + at)),
    "gguf:q8_1": BlockFormat(32, 36, lambda b, at: b.half(0) * b.signed(4 + at)),
    "gguf:q2_k": BlockFormat(256, 84, _q2_k),
    "gguf:q3_k": BlockFormat(256, 110, _q3_k),
    "gguf:q4_k": BlockFormat(256, 144, partial(_q4_k_or_q5_k, False)),
    "gguf:q5_k": BlockFormat(256, 176, partial(_q4_k_or_q5_k, True)),
    "gguf:q6_k": BlockFormat(256, 210, _q6_k),
    "gguf:q8_k": BlockFormat(256, 292, _q8_k),
    "gguf:iq4_nl": BlockFormat(32, 18, lambda b, at: b.half(0) * _uneven_level(_nibble(b, 2, at))),
    "gguf:iq4_xs": BlockFormat(256, 136, _iq4_xs),
    "gguf:tq1_0": BlockFormat(256, 54, _tq1_0),
    "gguf:tq2_0": BlockFormat(
        256, 66, lambda b, at: b.half(64) * (b.code(0, at, bits=2, run=32) - 1)
    ),
    "gguf:mxfp4": BlockFormat(32, 17, _mxfp4),
    "gguf:nvfp4": BlockFormat(64, 36, _nvfp4),
}


@operator(Kind.SELECTION)
def decode_blocks(rows: Tensor, *, format: str) -> Tensor:
    """A row of float32 for each row of bytes."""
    layout = BLOCK_FORMATS[format]
    shape = (rows.shape[0], layout.element_count)
    return compute(shape, lambda row, at: layout.element(_Block(rows, row), at), "decoded")
