"""The dot-product instructions, as data.

In each 32-bit lane, such an instruction takes one word of narrow elements from either factor,
multiplies them in pairs, and adds the products to a total.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from tilewright import dtypes
from tilewright.hardware.processors import AVX2, AVX512, NEON, SSE2, SSE4, VectorUnit

WORD = "uint32"
SUM_OF_HALVES = "sum_of_halves"
# total + (a + b) * (c + d), and total + a * b. A back end must keep these in their order.
PAIRED_FMA, ORDERED_FMA = "paired_fma", "ordered_fma"


@dataclass(frozen=True)
class DotProduct:
    name: str
    left: str
    right: str
    total: str
    # The vector units that have it, each with the extension that this takes, if any.
    units: tuple[tuple[VectorUnit, str | None], ...] = ()
    spare_registers: int = 0  # what its steps occupy, if it is done in several
    bound: int | None = None  # it is exact only if each pair of right factors averages up to this
    # If given, each half of the lane keeps a total of its own, and `SUM_OF_HALVES` adds the two at
    # the end. That is exact only if the number of terms times the greatest is at most this.
    reach: int | None = None

    @property
    def depth(self) -> int:
        return dtypes.byte_width(WORD) // dtypes.byte_width(self.left)

    def is_exact_for(self, bound: int | None = None, reach: int | None = None) -> bool:
        """None stands for a magnitude that is not known."""
        pairs = (self.bound, bound), (self.reach, reach)
        return all(most is None or (given is not None and given <= most) for most, given in pairs)


_VNNI = ((AVX512, "avx512vnni"), (AVX2, "avxvnni"))
_SSSE3 = ((AVX512, None), (AVX2, None), (SSE4, None))

DP4A = DotProduct("dp4a", "int8", "int8", "int32")
# Best first.
DOT_PRODUCTS = (
    DotProduct("vpdpbusd", "uint8", "int8", "int32", _VNNI),
    DotProduct("vpmaddubsw.halves", "uint8", "int8", "int32", _SSSE3, 1, reach=2 * (2**15 - 1)),
    # It adds each pair of products in 16 bits, and saturates. 2 * 255 * 64 still fits.
    DotProduct("vpmaddubsw", "uint8", "int8", "int32", _SSSE3, spare_registers=2, bound=64),
    DotProduct("sdot", "int8", "int8", "int32", ((NEON, "dotprod"),)),
    DP4A,
    DotProduct("vpdpwssd", "int16", "int16", "int32", _VNNI),
    DotProduct("vpmaddwd", "int16", "int16", "int32", (*_SSSE3, (SSE2, None)), spare_registers=1),
    DotProduct("vdpbf16ps", "bfloat16", "bfloat16", "float32", ((AVX512, "avx512bf16"),)),
    DotProduct("bfdot", "bfloat16", "bfloat16", "float32", ((NEON, "bf16"),)),
)


def dot_products_of(
    unit: VectorUnit, extensions: frozenset[str], products: Iterable[DotProduct] = DOT_PRODUCTS
) -> tuple[DotProduct, ...]:
    return tuple(
        product
        for product in products
        if any(u == unit and (e is None or e in extensions) for u, e in product.units)
    )


def extensions_for(
    unit: VectorUnit, products: Iterable[DotProduct] = DOT_PRODUCTS
) -> frozenset[str]:
    return frozenset(e for product in products for u, e in product.units if e and u == unit)
