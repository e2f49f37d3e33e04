"""Element types, spelled as NumPy spells them."""

from functools import cache
from typing import Any

import numpy as np

from tilewright.errors import Error

# Sizes and positions. They never overflow, so unlike int64 data they obey ordinary algebra.
INDEX = "index"
BOOL = "bool"
FLOATS = ("float32", "float64")
SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
# These are only stored and converted. Arithmetic on them is done in float32.
HALVES = ("float16", "bfloat16")
STORABLE = (BOOL, *SIGNED, *UNSIGNED, *HALVES, *FLOATS)


def canonical(dtype: Any) -> str:
    """The name of an element type that tensors may hold."""
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = str(dtype)
    if name not in STORABLE:
        raise Error(f"The element type {name} is not supported. Use one of {', '.join(STORABLE)}.")
    return name


def is_float(dtype: str) -> bool:
    return dtype in FLOATS


def is_integer(dtype: str) -> bool:
    return dtype in SIGNED or dtype in UNSIGNED


@cache
def to_numpy(dtype: str) -> np.dtype[Any]:
    if dtype == "bfloat16":
        import ml_dtypes  # slow to load, and rarely needed

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype("int64" if dtype == INDEX else dtype)


def byte_width(dtype: str) -> int:
    return to_numpy(dtype).itemsize


def value_range(dtype: str) -> tuple[float, float]:
    """The least and the greatest value, which for floats are the infinities."""
    if is_float(dtype) or dtype in HALVES:
        return -np.inf, np.inf
    if dtype == BOOL:
        return False, True
    limits = np.iinfo(to_numpy(dtype))
    return limits.min, limits.max


def finite_range(dtype: str) -> tuple[float, float]:
    if not is_float(dtype) and dtype not in HALVES:
        return value_range(dtype)
    greatest = float(np.nextafter(*np.array([np.inf, 0], to_numpy(dtype))))
    return -greatest, greatest
