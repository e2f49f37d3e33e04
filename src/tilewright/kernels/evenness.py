"""Tells the weights that can be balanced from those that cannot.

With fewer multiplications, each result has the rounding error of its row's usual ones. That is
harmless if every result draws on most of the row, as in a trained layer. But a filter bank or a
selection matrix gives small results beside large ones, and each must keep its own digits.
"""

import numpy as np

from tilewright.graph.fusion import Group
from tilewright.operators.reductions import matmul
from tilewright.operators.windows import convolution

# Normal weights have 4% of their elements below this share of their mean magnitude.
_NEGLIGIBLE = 1 / 16
# Less than half, so that triangular matrices and those of two blocks count as uneven.
_MOST_NEGLIGIBLE_SHARE = 0.4


def has_even_weights(group: Group) -> bool:
    """Whether it is a float32 product with a constant matrix that has no sparse column."""
    anchor = group.anchor
    if anchor is None or anchor.operator not in (matmul, convolution):
        return False
    weights = anchor.inputs[1].data
    if weights is None or weights.dtype != np.float32 or not weights.size:
        return False
    if anchor.operator is convolution:
        if set(weights.shape[2:]) != {1}:
            return False
        weights = weights.reshape(weights.shape[:2]).T
    sizes = np.abs(weights)
    with np.errstate(all="ignore"):
        levels = sizes.mean(axis=-1, keepdims=True)
        is_used = levels >= np.finfo(np.float32).tiny
        sizes *= np.where(is_used, 1 / levels, 0)
        is_large = sizes >= _NEGLIGIBLE * sizes.mean(axis=-2, keepdims=True)
    least = (1 - _MOST_NEGLIGIBLE_SHARE) * is_used.sum(axis=-2)
    return bool(np.isfinite(levels).all() and (np.count_nonzero(is_large, axis=-2) >= least).all())
