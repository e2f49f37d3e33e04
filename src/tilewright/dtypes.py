"""Element types, spelled as NumPy spells them."""

import re
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.locks import no_fork

# Sizes and positions. They never overflow, so unlike int64 data they obey ordinary algebra.
INDEX = "index"
BOOL = "bool"
FLOATS = ("float32", "float64")
SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
# These are only stored and converted. Arithmetic on them is done in float32.
HALVES = ("float16", "bfloat16")
# These are only stored and converted too, and have no arithmetic at all. An element takes a whole
# byte, of which it uses this many bits.
TINY_INTEGERS = {"int4": 4, "uint4": 4, "int2": 2, "uint2": 2}
TINY_FLOATS = {
    "float8_e4m3fn": 8, "float8_e4m3fnuz": 8, "float8_e5m2": 8, "float8_e5m2fnuz": 8,
    "float8_e8m0fnu": 8, "float6_e2m3fn": 6, "float6_e3m2fn": 6, "float4_e2m1fn": 4,
}  # fmt: skip
TINY = TINY_INTEGERS | TINY_FLOATS
ORDINARY = (BOOL, *SIGNED, *UNSIGNED, *HALVES, *FLOATS)
STORABLE = (*ORDINARY, *TINY)


def canonical(dtype: Any) -> str:
    """The name of an element type that tensors may hold."""
    try:
        name = _name_of(np.dtype(dtype))
    except TypeError:
        name = str(dtype)
    if name not in STORABLE:
        raise Error(f"The element type {name} is not supported. Use one of {', '.join(ORDINARY)}.")
    return name


def with_lanes(dtype: Any) -> tuple[str, int]:
    """The element type and the number of lanes, of a type that may be written as "int8x64"."""
    vector = re.fullmatch(r"(\w+)x([1-9]\d{0,3})", str(dtype))
    return (
        (vector[1], int(vector[2])) if vector and vector[1] in ORDINARY else (canonical(dtype), 1)
    )


_name_of = cache(attrgetter("name"))  # which NumPy works out anew each time, in Python


def is_float(dtype: str) -> bool:
    return dtype in FLOATS


def is_integer(dtype: str) -> bool:
    return dtype in SIGNED or dtype in UNSIGNED


def working_type(dtype: str) -> str:
    """The type itself if it has arithmetic, or else the one that its conversions go through."""
    if dtype in TINY_INTEGERS:
        return "uint8" if dtype.startswith("u") else "int8"
    return "float32" if dtype in HALVES or dtype in TINY_FLOATS else dtype


def is_foreign(dtype: str) -> bool:
    """Whether NumPy has the type only through ml_dtypes."""
    return dtype == "bfloat16" or dtype in TINY


def _ml_dtypes() -> Any:
    with no_fork:
        import ml_dtypes  # slow to load, and rarely needed

    return ml_dtypes


@cache
def to_numpy(dtype: str) -> np.dtype[Any]:
    if is_foreign(dtype):
        return np.dtype(getattr(_ml_dtypes(), dtype))
    return np.dtype("int64" if dtype == INDEX else dtype)


def byte_width(dtype: str) -> int:
    if is_foreign(dtype):  # without loading ml_dtypes
        return 1 if dtype in TINY else 2
    return to_numpy(dtype).itemsize


def bit_width(dtype: str) -> int:
    return TINY.get(dtype) or 8 * byte_width(dtype)


def bits_of(value: float, dtype: str) -> int:
    return int(np.array(value, to_numpy(dtype)).view(f"u{byte_width(dtype)}"))


def value_range(dtype: str) -> tuple[float, float]:
    """The least and the greatest value. For floats that are not tiny, they are the infinities."""
    if dtype in TINY_FLOATS:
        floats = _ml_dtypes().finfo(dtype)
        return float(floats.min), float(floats.max)
    if is_float(dtype) or dtype in HALVES:
        return -np.inf, np.inf
    if dtype == BOOL:
        return False, True
    limits = (_ml_dtypes() if dtype in TINY else np).iinfo(to_numpy(dtype))
    return limits.min, limits.max


def finite_range(dtype: str) -> tuple[float, float]:
    if not is_float(dtype) and dtype not in HALVES:
        return value_range(dtype)
    greatest = float(np.nextafter(*np.array([np.inf, 0], to_numpy(dtype))))
    return -greatest, greatest
