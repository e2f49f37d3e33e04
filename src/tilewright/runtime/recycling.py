"""Reuses the memory of large outputs that the caller has dropped.

The system gives fresh memory a page at a time, which can take longer than computing its content.
Nothing happens at the moment when an array is dropped: a later run finds that it is gone. So there
is no finalizer that could interrupt a run or swallow Ctrl-C.
"""

import math
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright import dtypes
from tilewright.runtime.memory import Array, new_array

# Below this, malloc keeps its own freed blocks.
_LEAST_BYTES = 64 << 10
# A loop still holds one run's outputs during the next.
_MOST_BLOCKS = 2


class _Loan(NamedTuple):
    block: Array
    # The base of the array that was given out, which all of its views and exports keep alive.
    borrower: weakref.ref[object]


class Recycler:
    """The latest blocks of one output. It serves one run at a time, and so needs no lock."""

    def __init__(self) -> None:
        self._loans: list[_Loan] = []

    def new_array(self, shape: Sequence[int], dtype: str, purpose: str) -> Array:
        """As `memory.new_array`."""
        size = math.prod(shape) * dtypes.byte_width(dtype)
        if size < _LEAST_BYTES:
            self._loans.clear()
            return new_array(shape, dtype, purpose)
        try:
            block = self._free_block(size)
        except (MemoryError, ValueError):  # the exact size may still fit
            return new_array(shape, dtype, purpose)
        lent = np.frombuffer(block.data, np.uint8, size)
        self._loans = [*self._loans, _Loan(block, weakref.ref(lent.base))][-_MOST_BLOCKS:]
        return lent.view(dtypes.to_numpy(dtype)).reshape(shape)

    def _free_block(self, size: int) -> Array:
        # Blocks of the wrong size are forgotten, so that no array holds on to one far larger.
        self._loans = [loan for loan in self._loans if size <= len(loan.block) <= 2 * size]
        for number, loan in enumerate(self._loans):
            if loan.borrower() is None:
                return self._loans.pop(number).block
        # With room for a cache to grow. Pages that are never touched cost nothing.
        return np.empty(size + size // 4, np.uint8)
