"""Divides a nest's loops between an instruction's two counters and its list of micro-ops."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from tilewright.vta.instructions import COUNT_BITS, Array

# A micro-op must not have the destination of either of the two before it, still under way.
PIPELINE_DEPTH = 2


class Loop(NamedTuple):
    extent: int
    steps: tuple[int, ...]  # for each operand


class Kernel(NamedTuple):
    loops: Sequence[Loop]  # at most two
    micro_ops: Sequence[Array]  # for each operand


def kernels(operands: Sequence[Array], capacity: int) -> Iterator[Kernel]:
    """The destinations come first. Sums of integers are the same in any order, so any will do."""
    operands = _merged(operands)
    loops = {axis: loop for axis in range(operands[0].ndim) if (loop := _counted(operands, axis))}
    choices = [axes for count in (2, 1, 0) for axes in combinations(loops, count)]
    repeats = [
        axis for axis in range(operands[0].ndim) if not np.diff(operands[0], axis=axis).any()
    ]
    for counted in sorted(
        choices, key=lambda axes: -math.prod(loops[axis].extent for axis in axes)
    ):
        # Loops that return to the same destinations go outside.
        rest = sorted(
            set(range(operands[0].ndim)) - set(counted), key=lambda a: (a not in repeats, a)
        )
        listed = [
            x.transpose(*counted, *rest)[(0,) * len(counted) + (...,)].ravel() for x in operands
        ]
        if len(listed[0]) <= capacity and not has_hazard(listed[0]):
            yield Kernel([loops[axis] for axis in counted], listed)
            return
    axis = min(repeats, key=operands[0].shape.__getitem__, default=0)
    for position in range(operands[0].shape[axis]):
        yield from kernels([np.asarray(x.take(position, axis)) for x in operands], capacity)


def has_hazard(destinations: Array) -> bool:
    return any(
        (destinations[gap:] == destinations[:-gap]).any() for gap in range(1, PIPELINE_DEPTH + 1)
    )


def _counted(operands: Sequence[Array], axis: int) -> Loop | None:
    """The axis as a counter's loop, if each of its steps moves each operand equally far forward."""
    differences = [np.diff(operand, axis=axis) for operand in operands]
    steps = tuple(int(own.flat[0]) for own in differences)
    is_even = all(
        step >= 0 and (own == step).all() for own, step in zip(differences, steps, strict=True)
    )
    extent = operands[0].shape[axis]
    return Loop(extent, steps) if is_even and extent < 1 << COUNT_BITS else None


def _merged(operands: Sequence[Array]) -> Sequence[Array]:
    """With one axis for any neighbours that one counter can run."""
    for axis in reversed(range(operands[0].ndim - 1)):
        shape = operands[0].shape
        joined = [x.reshape(*shape[:axis], -1, *shape[axis + 2 :]) for x in operands]
        operands = joined if _counted(joined, axis) else operands
    return operands
