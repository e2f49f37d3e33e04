"""The taps of a direct convolution that meet only zero padding, and so can be skipped.

They are 18% of all taps for a 3x3 filter on 7x7 pixels. A register tile that stays in one row of
pixels skips a row of taps with one test. If it is the whole row, the taps beyond its ends are known
when compiling, and have no code.
"""

import math
from collections.abc import Sequence

from tilewright.kernels.workload import Workload
from tilewright.loops import index
from tilewright.loops.expr import Expr, Size
from tilewright.operators.windows import Window

# Skipping along a row takes a copy of the innermost loop for each tap.
_MOST_UNROLLED_TAPS = 7
# Where more of the taps than this meet data, the tests cost more than they save.
_MOST_SHARE = 0.98


def skipping_axes(workload: Workload, tile_pixels: int, band_rows: int) -> int:
    """Along how many spatial axes, from the first, such a tile skips taps."""
    window: Window = workload.attributes["window"]
    width, rank = workload.anchor.shape[-2], len(window.shape)
    straddles_rows = band_rows > 1 and not index.divides(tile_pixels, width)
    if rank == 1 or straddles_rows or workload.attributes.get("fill", 0):
        return 0
    is_whole_row = tile_pixels == width and window.shape[-1] <= _MOST_UNROLLED_TAPS
    axes = rank if is_whole_row and window.padding[-1] != (0, 0) else rank - 1
    return axes if _share_with_data(workload, axes) <= _MOST_SHARE else 0


def share_of_taps(workload: Workload, tile_pixels: int, band_rows: int) -> float:
    """The share that such a tile does not skip."""
    return _share_with_data(workload, skipping_axes(workload, tile_pixels, band_rows))


def tests_for_data(workload: Workload, place: Sequence[Size]) -> list[Expr]:
    """Whether a place in the padded input, given along its first spatial axes, is not padding."""
    padding, sizes = workload.attributes["window"].padding, workload.operands[0].shape[1:]
    return [
        test
        for at, (before, _), size in zip(map(index.of, place), padding, sizes, strict=False)
        for test in (at >= before, at < before + size)
    ]


def _share_with_data(workload: Workload, axes: int) -> float:
    window: Window = workload.attributes["window"]

    def share_along(axis: int) -> float:
        size, count = workload.operands[0].shape[1 + axis], workload.anchor.shape[1 + axis]
        before, stride = window.padding[axis][0], window.strides[axis]
        if not (isinstance(size, int) and isinstance(before, int)):
            return 1.0
        # For each tap, the outputs at which it reads data are one run.
        starts = [before - tap * window.dilations[axis] for tap in range(window.shape[axis])]
        runs = (
            range(
                max(-(-start // stride), 0),
                min(-(-(start + size) // stride), workload.typical(count)),
            )
            for start in starts
        )
        return max(sum(map(len, runs)), 1) / (workload.typical(count) * len(starts))

    return math.prod(map(share_along, range(axes)))
