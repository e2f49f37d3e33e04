"""Intel's AMX, as data.

It has eight tile registers of up to 16 rows of 16 words. One instruction multiplies two of them as
matrices of words, each pair of words as a dot product does, and adds the result to a third.
"""

from tilewright.hardware.instructions import DotProduct, extensions_for
from tilewright.hardware.processors import AVX2, AVX512, VectorUnit

TILES = 8
SIDE = 16  # a tile's rows, and the words in each
PRODUCT_CYCLES = 16  # between two products of whole tiles

_BASE = "amx-tile"  # the registers alone, on which the other extensions build
# Tiles meet vectors only in memory, so they need no AVX-512, although every CPU with them has it.
_UNITS = (AVX512, AVX2)
_INT8, _BF16 = (tuple((unit, name) for unit in _UNITS) for name in ("amx-int8", "amx-bf16"))

AMX_PRODUCTS = (
    DotProduct("tdpbusd", "uint8", "int8", "int32", _INT8),
    DotProduct("tdpbssd", "int8", "int8", "int32", _INT8),
    DotProduct("tdpbsud", "int8", "uint8", "int32", _INT8),
    DotProduct("tdpbuud", "uint8", "uint8", "int32", _INT8),
    DotProduct("tdpbf16ps", "bfloat16", "bfloat16", "float32", _BF16),
)
# Their code has never run on real hardware, so no processor has them unless -mattr names them.
AMX_EXTENSIONS = extensions_for(AVX512, AMX_PRODUCTS) | {_BASE}


def nameable_extensions(unit: VectorUnit) -> frozenset[str]:
    """Those that -mattr can add to the unit."""
    return extensions_for(unit) | (AMX_EXTENSIONS if unit in _UNITS else frozenset())


def lost_with(feature: str) -> frozenset[str]:
    """What goes when -mattr removes it."""
    return AMX_EXTENSIONS if feature == _BASE else frozenset({feature})
