"""Runs encoded instructions on three queues, and counts their work.

It refuses a program that hardware could run wrongly: one that lacks a token, or would hang.
"""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Sequence

from tilewright.backend import Error
from tilewright.vta.chip import BYTE_COUNTS, Chip
from tilewright.vta.hazards import Clock, Race
from tilewright.vta.instructions import (
    Array,
    Instruction,
    Opcode,
    Queue,
    decode,
)
from tilewright.vta.program import Program

__all__ = ["clear_stats", "stats"]

_KEYS = (*dict.fromkeys(BYTE_COUNTS.values()), "gemm_counter", "alu_counter", "cycles")

_totals: Counter[str] = Counter()
_counting = threading.Lock()


def stats() -> dict[str, int]:
    """The totals of all runs in this process since `clear_stats`."""
    return {key: _totals[key] for key in _KEYS}


def clear_stats() -> None:
    _totals.clear()


def run(program: Program, arrays: Sequence[Array]) -> None:
    chip = Chip(program, arrays)
    chip.counts["cycles"] = _run_queues(decode(program.code, program.configuration), chip)
    with _counting:
        _totals.update(chip.counts)


def _run_queues(instructions: Sequence[Instruction], chip: Chip) -> int:
    """Gives the cycle in which the last one ends."""
    queues = [[n for n, each in enumerate(instructions) if each.queue is queue] for queue in Queue]
    clocks, times = [[0] * len(Queue) for _ in Queue], [0] * len(Queue)
    tokens: dict[tuple[int, int], deque[tuple[Clock, int]]] = defaultdict(
        deque
    )  # by sender and receiver

    def named(queue: int, position: int) -> str:
        return f"instruction {queues[queue][position]}, `{instructions[queues[queue][position]]}`"

    def advance(own: Queue) -> bool:
        if (position := clocks[own][own]) == len(queues[own]):
            return False
        instruction = instructions[queues[own][position]]
        awaited = [
            tokens[own + side, own]
            for name, side in (("pop_prev", -1), ("pop_next", 1))
            if instruction[name]
        ]
        if not all(awaited):
            return False
        for clock, time in [waiting.popleft() for waiting in awaited]:
            clocks[own], times[own] = list(map(max, clocks[own], clock)), max(times[own], time)
        clocks[own][own] += 1
        try:
            times[own] += chip.execute(instruction, clocks[own])
        except Race as race:
            other = named(race.args[0], race.args[1] - 1)
            raise Error(
                f"VTA lacks a token: {named(own, position)} could overtake {other}."
            ) from None
        except Error as error:
            raise Error(f"VTA cannot run {named(own, position)}: {error}.") from None
        if instruction.opcode is Opcode.FINISH and clocks[own] != list(map(len, queues)):
            raise Error("VTA lacks a token: it could finish before all its queues are done.")
        for name, side in (("push_prev", -1), ("push_next", 1)):
            if instruction[name]:
                tokens[own, own + side].append((list(clocks[own]), times[own]))
        return True

    while any(map(advance, Queue)):
        pass
    if stuck := [
        named(queue, clocks[queue][queue])
        for queue in Queue
        if clocks[queue][queue] < len(queues[queue])
    ]:
        raise Error(f"VTA is deadlocked. No token comes for {'; nor for '.join(stuck)}.")
    if any(tokens.values()) or not instructions or instructions[-1].opcode is not Opcode.FINISH:
        raise Error("VTA's program must take every token that it sends, and end with FINISH.")
    return max(times)
