"""Rounds a matrix to codes of 4 or 8 bits, with a scale for each block of a row."""

from typing import NamedTuple

import numpy as np

from tilewright.runtime.memory import Array

BLOCK = 32
_BLOCKS_IN_CACHE = 2048


class Coded(NamedTuple):
    """A weight is (code - 2 ** (bits - 1)) * scale, laid out as MatMulNBits takes it."""

    codes: Array  # uint8 [rows, blocks, bytes], from each byte's lowest bits on
    scales: Array  # [rows, blocks], of the matrix's type but exact in float16


def coded(matrix: Array, bits: int) -> Coded:
    rows, depth = matrix.shape
    blocks = -(-depth // BLOCK)
    codes = np.empty((rows, blocks, BLOCK * bits // 8), np.uint8)
    scales = np.empty((rows, blocks), matrix.dtype)
    step = max(1, _BLOCKS_IN_CACHE // blocks)
    for part in (slice(start, start + step) for start in range(0, rows, step)):
        padded = np.pad(matrix[part].astype(np.float32), ((0, 0), (0, -depth % BLOCK)))
        # With a block in each column, its sums and its scale run along NumPy's vectors.
        columns = np.ascontiguousarray(padded.reshape(-1, BLOCK).T)
        with np.errstate(all="ignore"):  # a weight that is not finite gives such a scale
            fitted = _fitted_scales(columns, bits)
            own = (_levels(columns, fitted, bits).T + 2 ** (bits - 1)).astype(np.uint8)
        packed = own if bits == 8 else own[:, 0::2] | own[:, 1::2] << 4
        codes[part], scales[part] = packed.reshape(codes[part].shape), fitted.reshape(-1, blocks)
    return Coded(codes, scales)


def _levels(columns: Array, scales: Array, bits: int) -> Array:
    levels = np.rint(columns / np.where(scales == 0, np.float32(np.inf), scales))
    return np.clip(levels, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, out=levels)


def _fitted_scales(columns: Array, bits: int) -> Array:
    """A scale's sign puts the largest weight on the negative side, which has one level more."""
    highest, lowest = columns.max(0), columns.min(0)
    largest = np.where(highest > -lowest, highest, lowest)
    levels = _levels(columns, largest / -(2 ** (bits - 1)), bits)
    # Least squares, for these levels. Scales that clip would err less, and predict text worse.
    scales = (levels * columns).sum(0) / np.maximum((levels * levels).sum(0), 1)
    return scales.astype(np.float16).astype(np.float32)
