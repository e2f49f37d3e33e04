"""The values that candidates are checked on, and the check."""

import zlib

import numpy as np

from tilewright.runtime.memory import Array, aligned
from tilewright.tuner.tasks import Operand

# An element may be off by this share of its own size and the typical one.
_TOLERANCES = {"float64": 1e-9, "float32": 5e-4}
_HALF_TOLERANCE = 3e-2


def sample(operand: Operand) -> Array:
    """Floats have so few bits that sums of products are exact, in whatever order they are added."""
    random = np.random.default_rng(zlib.crc32(operand.name.encode()))
    values = aligned(operand.shape, operand.dtype)
    numbers = random.integers(-8, 8, operand.shape, np.int8)
    if "float" in operand.dtype:
        values[...] = 2 * numbers + 1
        values *= values.dtype.type(1 / 256 if operand.is_weight and values.ndim > 1 else 1 / 16)
    elif operand.dtype in ("int8", "uint8"):
        values[...] = numbers * 15
    else:
        values[...] = numbers & 1  # valid as an index and as a mask
    return values


def difference(actual: Array, expected: Array, is_rounded: bool = False) -> str | None:
    """How a result differs from the default's, if by more than rounding."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        found, wanted = (f"{a.dtype}{list(a.shape)}" for a in (actual, expected))
        return f"The result is {found}, but the default's is {wanted}."
    is_right = np.atleast_1d(actual == expected)
    if is_right.all():
        return None
    if "float" in expected.dtype.name:
        tolerance = _TOLERANCES.get("" if is_rounded else expected.dtype.name, _HALF_TOLERANCE)
        wide = "float64" if expected.itemsize == 8 else "float32"
        ours, theirs = (
            np.atleast_1d(array).astype(wide, copy=False) for array in (actual, expected)
        )
        with np.errstate(all="ignore"):
            sizes = np.abs(theirs)
            is_finite = np.isfinite(sizes)
            typical = sizes.mean(where=is_finite) if is_finite.any() else 0
            is_right |= is_finite & (np.abs(ours - theirs) <= tolerance * (sizes + typical))
        is_right |= np.isnan(ours) & np.isnan(theirs)
    if is_right.all():
        return None
    first = tuple(map(int, np.unravel_index(np.argmin(is_right), is_right.shape)))[: actual.ndim]
    return (
        f"{np.count_nonzero(~is_right)} of {is_right.size} elements differ from the default's. "
        f"The first, at {list(first)}, is {actual[first]} in place of {expected[first]}."
    )
