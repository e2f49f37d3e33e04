"""Finds accesses that no token orders, whichever of them happened to come first in this run.

Each queue has a clock: for every queue, how many of its instructions are known to be done. A token
carries its sender's clock.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from tilewright.vta.instructions import Array, Queue

Clock = Sequence[int]


class Race(Exception):
    """Its arguments are the other instruction's queue, and its number in that, from 1."""


class Watch:
    def __init__(self) -> None:
        # For each place, the latest instruction of each queue to touch it, and to write it.
        self._records: dict[Hashable, Array] = {}

    def track(self, space: Hashable, length: int) -> None:
        self._records[space] = np.zeros((2, len(Queue), length), np.int32)

    def note(
        self, space: Hashable, places: Any, is_write: bool, queue: Queue, clock: Clock
    ) -> None:
        if (record := self._records.get(space)) is None:
            return
        for other in (other for other in Queue if other is not queue):
            if (latest := int(record[int(not is_write), other][places].max(initial=0))) > clock[
                other
            ]:
                raise Race(other, latest)
        for kind in range(1 + is_write):
            record[kind, queue][places] = clock[queue]
