"""What open sizes are taken to be when knobs are chosen. Knobs affect speed only, so any is safe.

A size's value follows from the axes that derive from it: a recording whose length is divided by
320 must be long, and the side of an image is divided by at most 32.
"""

from collections.abc import Iterable, Mapping

from tilewright.loops import index
from tilewright.loops.expr import Expr, Shape, Size, Var
from tilewright.loops.rewrite import substitute

# Tokens in a text, or frames in a recording: enough rows for any register tile and for Winograd.
LENGTH = 128
# Between a classifier's 224 pixels and a detector's 640.
_IMAGE_SIDE = 384
# An open batch is mostly 1, but its tiles must serve larger ones too.
_IMAGES = 2
# More than any network shortens its input by.
_LONGEST = LENGTH << 16


def sizes_of_windows(result: Shape) -> dict[Var, int]:
    """For a convolution or a pool, whose result is (batch, *spatial, channels)."""
    batch, *spatial, _ = result
    sizes = dict.fromkeys(index.of(batch).variables, _IMAGES)
    if len(spatial) == 2:
        return sizes | {v: _IMAGE_SIDE for side in spatial for v in index.of(side).variables}
    return sizes | sizes_of_lengths(spatial)


def sizes_of_lengths(extents: Iterable[Size]) -> dict[Var, int]:
    """Values that make each of the extents long."""
    sizes: dict[Var, int] = {}
    for extent in (extent for extent in extents if isinstance(extent, Expr)):
        value = _for_length(extent)
        sizes |= {size: max(value, sizes.get(size, 0)) for size in extent.variables}
    return sizes


def value_at(size: Size, sizes: Mapping[Var, int]) -> int:
    """At least 1. An open size that `sizes` lacks is a length."""
    if isinstance(size, Expr):
        size = int(substitute(size, {v: sizes.get(v, LENGTH) for v in size.variables}).low)
    return max(size, 1)


def _for_length(extent: Expr) -> int:
    value = LENGTH
    while value < _LONGEST:
        if value_at(extent, dict.fromkeys(extent.variables, value)) > LENGTH // 2:
            return value
        value *= 2
    return LENGTH  # the extent is bounded
