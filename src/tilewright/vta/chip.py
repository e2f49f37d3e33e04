"""The simulator's memories, and what each instruction does to them."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tilewright.backend import Error
from tilewright.vta.configuration import Memory
from tilewright.vta.datapath import datapath
from tilewright.vta.hazards import Clock, Watch
from tilewright.vta.instructions import (
    OPERANDS,
    PADS,
    Array,
    Instruction,
    Opcode,
    Operation,
    decode_micro_ops,
)
from tilewright.vta.micro_ops import has_hazard
from tilewright.vta.program import Program

BYTE_COUNTS = {
    Memory.INPUTS: "inp_load_nbytes",
    Memory.WEIGHTS: "wgt_load_nbytes",
    Memory.ACCUMULATORS: "acc_load_nbytes",
    Memory.WIDENED: "acc_load_nbytes",
    Memory.MICRO_OPS: "uop_load_nbytes",
    Memory.OUTPUTS: "out_store_nbytes",
}
# The model behind "cycles". The ALU reads two accumulators through one port.
_BUS_BYTES, _CYCLES_TO_START, _CYCLES_PER_ROW = 8, 8, 16
_CYCLES_PER_MICRO_OP = {Opcode.GEMM: 1, Opcode.ALU: 2}


class Chip:
    def __init__(self, program: Program, arrays: Sequence[Array]) -> None:
        self._configuration = configuration = program.configuration
        self._addresses = [0, *program.addresses]
        self._dram = [
            np.frombuffer(program.micro_ops, np.uint8),
            *(x.view(np.uint8) for x in arrays),
        ]
        self._granule = configuration.entry_bytes(Memory.OUTPUTS)
        self._sram = {
            memory: np.zeros(
                (configuration.entries(memory), *configuration.entry_shape(memory)),
                memory.dram_type,
            )
            for memory in Memory
            if memory.holder is memory
        }
        self._watch = Watch()
        for memory, held in self._sram.items():
            self._watch.track(memory, len(held))
        for number, array in enumerate(self._dram):
            self._watch.track(("dram", number), -(-len(array) // self._granule))
        self.counts: Counter[str] = Counter()

    def execute(self, instruction: Instruction, clock: Clock) -> int:
        """Gives the cycles that it takes."""
        if instruction.opcode in OPERANDS:
            return _CYCLES_TO_START + self._compute(instruction, clock)
        if instruction.opcode is Opcode.FINISH or not instruction["columns"]:
            return _CYCLES_TO_START
        return _CYCLES_TO_START + self._transfer(instruction, clock)

    def _transfer(self, instruction: Instruction, clock: Clock) -> int:
        is_store, pads = instruction.opcode is Opcode.STORE, [instruction[side] for side in PADS]
        if (
            instruction["memory"] > max(Memory)
            or is_store != (instruction["memory"] == Memory.OUTPUTS)
            or (is_store and any(pads))
        ):
            raise Error("a store takes the outputs, without padding, and a load any other buffer")
        memory, rows, columns = (
            Memory(instruction["memory"]),
            instruction["rows"],
            instruction["columns"],
        )
        top, bottom, left, right = pads
        shape, start = (top + rows + bottom, left + columns + right), instruction["sram"]
        near = self._sram[memory.holder][span := slice(start, start + shape[0] * shape[1])]
        size = self._configuration.entry_bytes(memory)
        number = bisect_right(self._addresses, instruction["dram"] * size) - 1
        first = instruction["dram"] - self._addresses[number] // size
        entries = first + instruction["stride"] * np.arange(rows)[:, None] + np.arange(columns)
        count = len(self._dram[number]) // size
        if len(near) < span.stop - start or entries.max(initial=0) >= count:
            raise Error("it reaches outside its memory")
        granules = (entries[..., None] * size + np.arange(0, size, self._granule)) // self._granule
        self._watch.note(("dram", number), granules, is_store, instruction.queue, clock)
        self._watch.note(memory.holder, span, not is_store, instruction.queue, clock)
        far = (
            self._dram[number][: count * size]
            .view(memory.dram_type)
            .reshape(count, *near.shape[1:])
        )
        near = near.reshape(*shape, *near.shape[1:])
        if is_store:
            far[entries] = near.astype(np.int8)
        else:
            near[...] = 0
            near[top : top + rows, left : left + columns] = far[entries]
        self.counts[BYTE_COUNTS[memory]] += entries.size * size
        return entries.size * size // _BUS_BYTES + rows * _CYCLES_PER_ROW

    def _compute(self, instruction: Instruction, clock: Clock) -> int:
        words = self._sram[Memory.MICRO_OPS][instruction["first"] : instruction["last"]].ravel()
        micro_ops, opcode = decode_micro_ops(words, self._configuration), instruction.opcode
        if has_hazard(micro_ops[0]) or instruction["operation"] > max(Operation):
            raise Error("its operation is unknown, or micro-ops in a row have one destination")
        is_unary = instruction["reset"] or instruction["use_immediate"]
        outer, inner = (
            np.arange(instruction["outer"])[:, None, None],
            np.arange(instruction["inner"])[:, None],
        )
        addresses: list[Array] = []
        for (name, memory), own in zip(
            OPERANDS[opcode][: 1 if is_unary else None], micro_ops, strict=False
        ):
            places = (
                outer * instruction[f"{name}_outer"] + inner * instruction[f"{name}_inner"] + own
            ).ravel()
            if places.max(initial=0) >= len(self._sram[memory]):
                raise Error("it reaches outside its buffer")
            self._watch.note(memory, places, not addresses, instruction.queue, clock)
            addresses.append(places)
        totals, units, count = (
            self._sram[Memory.ACCUMULATORS],
            datapath(self._configuration),
            len(addresses[0]),
        )
        if instruction["reset"]:
            totals[addresses[0]] = 0
        elif opcode is Opcode.GEMM:
            units.gemm(*addresses, self._sram[Memory.INPUTS], self._sram[Memory.WEIGHTS], totals)
            self.counts["gemm_counter"] += count
        else:
            settings = (
                instruction["operation"],
                bool(instruction["use_immediate"]),
                instruction["immediate"],
            )
            units.alu(addresses[0], addresses[-1], *settings, totals)
            self.counts["alu_counter"] += count
        return count * _CYCLES_PER_MICRO_OP[opcode]
