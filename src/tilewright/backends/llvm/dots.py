"""The dot-product instructions in LLVM's spelling."""

from collections.abc import Callable

from tilewright.backends.llvm.text import Value, Writer, vector_literal
from tilewright.hardware.instructions import ORDERED_FMA, PAIRED_FMA, SUM_OF_HALVES

# These take a writer, a total and any words, which are each one register.
_Spelling = Callable[..., Value]

_X86_PAIRS = {
    "vpmaddwd": {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"},
    "vpmaddubsw": {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"},
}


def _as(writer: Writer, words: Value, dtype: str, depth: int) -> Value:
    assert words.lanes is not None
    narrow = Value("", dtype, words.lanes * depth)
    return writer.let(f"bitcast {words} to {narrow.type}", dtype, narrow.lanes)


def _accumulating(intrinsic: str, dtype: str = "uint32", depth: int = 1) -> _Spelling:
    def spell(writer: Writer, total: Value, *words: Value) -> Value:
        assert total.lanes is not None
        name = intrinsic.format(bits=32 * total.lanes)
        factors = (_as(writer, word, dtype, depth) for word in words)
        return writer.call(f"llvm.{name}", total, *factors, dtype=total.dtype, lanes=total.lanes)

    return spell


def _pair_sums(writer: Writer, name: str, dtype: str, left: Value, right: Value) -> Value:
    assert left.lanes is not None
    lanes = left.lanes // 2
    intrinsic = _X86_PAIRS[name][lanes if dtype == "int32" else lanes // 2]
    return writer.call(f"llvm.x86.{intrinsic}", left, right, dtype=dtype, lanes=lanes)


def _vpmaddwd(writer: Writer, total: Value, *words: Value) -> Value:
    factors = (_as(writer, word, "int16", 2) for word in words)
    return writer.binary("add", total, _pair_sums(writer, "vpmaddwd", "int32", *factors))


def _byte_pairs(writer: Writer, *words: Value) -> Value:
    return _pair_sums(writer, "vpmaddubsw", "int16", *(_as(writer, w, "int8", 4) for w in words))


def _sum_of_halves(writer: Writer, halves: Value) -> Value:
    ones = Value("splat (i16 1)", "int16", halves.lanes)
    return _pair_sums(writer, "vpmaddwd", "int32", halves, ones)


def _vpmaddubsw(writer: Writer, total: Value, *words: Value) -> Value:
    return writer.binary("add", total, _sum_of_halves(writer, _byte_pairs(writer, *words)))


def _vpmaddubsw_in_halves(writer: Writer, total: Value, *words: Value) -> Value:
    halves = writer.binary("add", _as(writer, total, "int16", 2), _byte_pairs(writer, *words))
    return writer.let(f"bitcast {halves} to {total.type}", total.dtype, total.lanes)


def _in_order(text: str, temporaries: int = 0) -> _Spelling:
    """As x86 assembly, which LLVM leaves in its place. It would reorder plain arithmetic until the
    tile's sums spill. The operands are the total, the temporaries, the total again and the rest."""

    def spell(writer: Writer, total: Value, *factors: Value) -> Value:
        constraints = ",".join(["=v", *["=&v"] * temporaries, "0", *["v"] * len(factors)])
        results = ", ".join([total.type] * (1 + temporaries))
        operands = ", ".join(map(str, (total, *factors)))
        call = f'asm sideeffect inteldialect "{text}", "{constraints}"({operands}) nounwind'
        if not temporaries:
            return writer.let(f"call {results} {call}", total.dtype, total.lanes)
        every = writer.let(f"call {{{results}}} {call}", total.dtype)
        return writer.let(f"extractvalue {{{results}}} {every.name}, 0", total.dtype, total.lanes)

    return spell


SPELLINGS: dict[str, _Spelling] = {
    PAIRED_FMA: _in_order(r"vaddps $1, $4, $5\0Avaddps $2, $6, $7\0Avfmadd231ps $0, $1, $2", 2),
    ORDERED_FMA: _in_order("vfmadd231ps $0, $2, $3"),
    "vpdpbusd": _accumulating("x86.avx512.vpdpbusd.{bits}"),
    "vpdpwssd": _accumulating("x86.avx512.vpdpwssd.{bits}"),
    "vdpbf16ps": _accumulating("x86.avx512bf16.dpbf16ps.{bits}", "bfloat", 2),
    "sdot": _accumulating("aarch64.neon.sdot.v4i32.v16i8", "int8", 4),
    "bfdot": _accumulating("aarch64.neon.bfdot.v4f32.v8bf16", "bfloat", 2),
    "vpmaddwd": _vpmaddwd,
    "vpmaddubsw": _vpmaddubsw,
    "vpmaddubsw.halves": _vpmaddubsw_in_halves,
    SUM_OF_HALVES: lambda writer, total: _sum_of_halves(writer, _as(writer, total, "int16", 2)),
}


def translate_dot(writer: Writer, name: str, operands: list[Value], native: int) -> Value:
    """On any number of lanes, a register of `native` ones at a time."""
    lanes = operands[0].lanes
    if lanes is None:
        result = translate_dot(writer, name, [writer.broadcast(x, 1) for x in operands], native)
        return writer.let(f"extractelement {result}, i64 0", result.dtype)
    if lanes == native:
        return SPELLINGS[name](writer, *operands)
    half = max(native, (1 << (lanes - 1).bit_length()) // 2)
    first, *rest = (
        translate_dot(writer, name, [writer.slice(x, start, half) for x in operands], native)
        for start in range(0, lanes, half)
    )
    if not rest:
        return writer.slice(first, 0, lanes)
    order = vector_literal(list(range(lanes)), "int32")
    return writer.let(f"shufflevector {first}, {rest[0]}, {order}", first.dtype, lanes)
