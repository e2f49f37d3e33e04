"""Orders the three queues with tokens, wherever two instructions touch the same memory.

A token goes from one instruction to a later one, so the queues cannot wait for each other in a
circle. Each queue runs in order, so one token covers all that came before it.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.vta.configuration import Memory
from tilewright.vta.instructions import Array, Instruction, Opcode, Queue

_NONE = -1


class Access(NamedTuple):
    space: Hashable  # a buffer on the chip, or a window of DRAM
    start: int
    stop: int
    is_write: bool


class Stream:
    """The instructions, in the order in which they are fetched."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self._latest = [_NONE] * len(Queue)
        # For each pair of neighbours, the latest instruction of the one that the other has awaited.
        self._awaited: dict[tuple[Queue, Queue], int] = defaultdict(lambda: _NONE)
        # For each place, the latest instruction of each queue to touch it, and to write it.
        self._records: dict[Hashable, Array] = {}

    def track(self, space: Hashable, length: int) -> None:
        """Accesses to any other space are taken to need no order."""
        self._records[space] = np.full((2, len(Queue), length), _NONE, np.int32)

    def add(self, instruction: Instruction, accesses: Sequence[Access] = ()) -> None:
        accesses = [access for access in accesses if access.space in self._records]
        needs = np.full(len(Queue), _NONE)
        for space, start, stop, is_write in accesses:
            needs = np.maximum(
                needs, self._records[space][int(not is_write), :, start:stop].max(axis=1)
            )
        self._append(instruction, needs.tolist())
        for space, start, stop, is_write in accesses:
            self._records[space][: 1 + is_write, instruction.queue, start:stop] = (
                len(self.instructions) - 1
            )

    def finish(self) -> None:
        self._append(Instruction(Opcode.FINISH), self._latest)

    def _append(self, instruction: Instruction, needs: Sequence[int]) -> None:
        """`needs` has the instruction of each queue that must be done first."""
        own, needs = instruction.queue, list(needs)
        far = Queue(Queue.STORE - own)
        if far is not own and needs[far] != _NONE:
            # Loads and stores meet only through the compute queue: an empty load there relays it.
            relay = Instruction(Opcode.LOAD, {"memory": Memory.MICRO_OPS})
            self._append(relay, [needs[queue] if queue is far else _NONE for queue in Queue])
            needs[Queue.COMPUTE] = len(self.instructions) - 1
        for other in (queue for queue in Queue if abs(queue - own) == 1):
            if needs[other] > self._awaited[other, own]:
                self._awaited[other, own] = needs[other]
                self.instructions[needs[other]].fields[
                    "push_next" if other < own else "push_prev"
                ] = 1
                instruction.fields["pop_prev" if other < own else "pop_next"] = 1
        self._latest[own] = len(self.instructions)
        self.instructions.append(instruction)
