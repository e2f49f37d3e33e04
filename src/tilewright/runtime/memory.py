"""Large, aligned blocks of memory."""

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress
from ctypes import c_size_t
from itertools import accumulate
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from tilewright import dtypes
from tilewright.errors import Error

Array = NDArray[Any]

_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64
_OBJECT_HEADER = object.__basicsize__


def address_of(array: Array) -> int:
    """As `array.ctypes.data`, which takes six times as long.

    NumPy's C interface fixes the address as the first field after an object's header.
    """
    return c_size_t.from_address(id(array) + _OBJECT_HEADER).value


def format_bytes(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} bytes" if unit == "bytes" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:,.1f} TiB"


def check_fits(size: int, purpose: str) -> None:
    """Refuse early: the system would promise the memory, and kill the process on its first use."""
    if size > _HUGE_PAGE and size > (total := psutil.virtual_memory().total):
        raise Error(
            f"{purpose} would take {format_bytes(size)}, but this machine has "
            f"{format_bytes(total)} of memory. Use smaller sizes."
        )


def allocate(size: int, purpose: str) -> Array:
    """Zeroed bytes that start on a cache line."""
    check_fits(size, purpose)
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE // 2 else _CACHE_LINE
    try:
        block = _pages(-(-size // alignment) * alignment + alignment)
    except (MemoryError, OSError):
        raise _unavailable(size, purpose) from None
    start = -block.ctypes.data % alignment
    return block[start : start + size]


def allocate_untouched(size: int, purpose: str) -> Array:
    """Like `allocate`, but in small pages, so that the parts never written take no memory."""
    if size < mmap.PAGESIZE or not hasattr(mmap, "MADV_NOHUGEPAGE"):
        return allocate(size, purpose)
    check_fits(size, purpose)
    try:
        return _mapped(size, mmap.MADV_NOHUGEPAGE)
    except OSError:
        raise _unavailable(size, purpose) from None


def _unavailable(size: int, purpose: str) -> Error:
    return Error(f"{purpose} would take {format_bytes(size)}, which is not available.")


def aligned(shape: Sequence[int], dtype: str) -> Array:
    """Zeros that lie in memory as a model's own tensors do."""
    size = math.prod(shape) * dtypes.byte_width(dtype)
    return allocate(size, "A tensor").view(dtypes.to_numpy(dtype)).reshape(shape)


def allocate_all(sizes: Sequence[int], purpose: str) -> list[Array]:
    """Several blocks, one after another, so that a prefetch runs on from each into the next."""
    starts = list(accumulate((size + -size % _CACHE_LINE for size in sizes), initial=0))
    whole = allocate(starts[-1], purpose)
    return [whole[start : start + size] for start, size in zip(starts, sizes, strict=False)]


def _pages(size: int) -> Array:
    if size < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return np.zeros(size, np.uint8)
    # Huge pages spare the TLB misses of streaming through weights, and let prefetches run on.
    return _mapped(size, mmap.MADV_HUGEPAGE)


def _mapped(size: int, advice: int) -> Array:
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # the system may have been built without huge pages
        pages.madvise(advice)
    return np.frombuffer(pages, np.uint8)


def new_array(shape: Sequence[int], dtype: str, purpose: str) -> Array:
    try:
        return np.empty(shape, dtypes.to_numpy(dtype))
    except (MemoryError, ValueError):
        raise Error(f"{purpose}, {dtype}{list(shape)}, does not fit in memory.") from None
