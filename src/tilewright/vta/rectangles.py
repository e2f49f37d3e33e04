"""Cuts a transfer into what one instruction moves: strided rows, with a border of zeros."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tilewright.vta.instructions import PAD_BITS, SIZE_BITS, Array
from tilewright.vta.nests import bounding_box


class Rectangle(NamedTuple):
    """In the buffer it is dense, from `sram` on. Without `dram`, it is one row of zeros."""

    sram: int
    dram: int | None
    rows: int
    columns: int
    stride: int
    pads: tuple[int, ...] = (0, 0, 0, 0)


def rectangles(near: Array, far: Array, is_padding: Array) -> Iterator[Rectangle]:
    """The arrays have each entry's address in the buffer and in DRAM, and whether it is a zero."""
    if whole := _as_one(near, far, is_padding):
        yield whole
        return
    for number in range(len(near)):
        yield from rectangles(near[number, ...], far[number, ...], is_padding[number, ...])


def _as_one(near: Array, far: Array, is_padding: Array) -> Rectangle | None:
    sram, count = int(near.flat[0]), near.size
    if not np.array_equal(near.ravel(), np.arange(sram, sram + count)) or count >> SIZE_BITS:
        return None
    if is_padding.all():
        return Rectangle(sram, None, 1, count, 0)
    # A row is the last loop or, without padding, all that lies side by side in DRAM.
    breaks = np.flatnonzero(np.diff(far.ravel()) != 1)
    width = near.shape[-1] if is_padding.any() else int(breaks[0]) + 1 if breaks.size else count
    if count % width:
        return None
    is_padding, far = is_padding.reshape(-1, width), far.reshape(-1, width)
    down, across, _ = box = bounding_box(~is_padding)
    pads = down.start, len(far) - down.stop, across.start, width - across.stop
    (rows, columns), dram = far[box].shape, int(far[box][0, 0])
    stride = int(far[box][1, 0]) - dram if rows > 1 else columns
    expected = dram + stride * np.arange(rows)[:, None] + np.arange(columns)
    fits = max(pads) < 1 << PAD_BITS and 0 <= stride < 1 << SIZE_BITS
    if not fits or is_padding[box].any() or not np.array_equal(far[box], expected):
        return None
    return Rectangle(sram, dram, rows, columns, stride, pads)
