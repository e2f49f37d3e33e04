"""Python's numbers, and lists of them, as arrays.

They have no width of their own, so they take any type that holds them. A float may be rounded on
the way, but an integer never changes, and nothing overflows.
"""

import math
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.runtime.memory import Array

# NumPy makes float64 of a list that no one integer type holds, which is exact only below this.
_EXACT_LIMIT = 2.0**53


def as_array(value: Any, title: str, dtype: str | None = None) -> Array:
    """Numbers get `dtype`, or else NumPy's choice. What has a type of its own keeps it."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"{title} is not an array: {error}") from None
    if hasattr(value, "dtype") or not _holds_numbers(array):
        return array
    dtype = dtype or array.dtype.name.replace("object", "int64")
    if array.dtype.name == dtype != "float64":
        return array
    try:
        with np.errstate(all="ignore"):
            return _converted(value, array.astype(np.float64), dtype, title)
    except OverflowError:
        raise Error(f"{title} has an integer that is too large for any element type.") from None


def _holds_numbers(array: Array) -> bool:
    if array.dtype == object:
        return all(isinstance(x, int | float | np.integer | np.floating) for x in array.flat)
    return array.dtype.kind in "biuf"


def _converted(value: Any, wide: Array, dtype: str, title: str) -> Array:
    """Converts all at once, and then one by one those numbers for which that may be wrong."""
    result = wide.astype(dtypes.to_numpy(dtype))
    is_right = (result.astype(np.float64) == wide) & (abs(wide) < _EXACT_LIMIT)
    least, most = dtypes.finite_range(dtype)
    if "float" in dtype:
        is_right |= (wide != np.floor(wide)) & (least <= wide) & (wide <= most)
    if is_right.all():
        return result
    numbers = np.array(value, object)
    for position in np.flatnonzero(~is_right):
        number = np.asarray(numbers.flat[position]).item()
        if "float" in dtype:
            is_held = _is_near(float(result.flat[position]), number, dtype)
        elif is_held := least <= number <= most and number == int(number):
            result.flat[position] = int(number)
        if not is_held:
            raise Error(
                f"{title} must be {dtype}, which cannot hold {number!r}. To have that rounded or "
                "cut, pass an array of the type."
            )
    return result


def _is_near(stored: float, number: float, dtype: str) -> bool:
    if isinstance(number, int) or math.isinf(number):
        return stored == number
    if math.isnan(number):
        return math.isnan(stored)
    least, most = dtypes.value_range(dtype)  # the types without an infinity may saturate
    return math.isfinite(stored) and least <= number <= most
