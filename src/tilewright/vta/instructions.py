"""The instruction set, and its encoding in 128 bits."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.backend import Error
from tilewright.vta.configuration import Configuration, Memory

Array = NDArray[Any]

BYTES, _WORD_BITS = 16, 64
COUNT_BITS, SIZE_BITS, PAD_BITS, IMMEDIATE_BITS = 14, 16, 4, 16
TOKENS = ("pop_prev", "pop_next", "push_prev", "push_next")
PADS = ("top", "bottom", "left", "right")


class Opcode(IntEnum):
    LOAD = 0
    STORE = 1
    GEMM = 2
    FINISH = 3
    ALU = 4


class Operation(IntEnum):
    """Of the ALU. A shift to the right by a negative amount is one to the left."""

    MIN = 0
    MAX = 1
    ADD = 2
    SHIFT = 3
    MULTIPLY = 4


class Queue(IntEnum):
    """Each runs its instructions in order. Only neighbours exchange tokens."""

    LOAD = 0
    COMPUTE = 1
    STORE = 2


# What each step of a micro-op loop moves, for the two loops that an instruction has.
OPERANDS = {
    Opcode.GEMM: (
        ("total", Memory.ACCUMULATORS),
        ("input", Memory.INPUTS),
        ("weight", Memory.WEIGHTS),
    ),
    Opcode.ALU: (("total", Memory.ACCUMULATORS), ("source", Memory.ACCUMULATORS)),
}


@dataclass(eq=False)
class Instruction:
    opcode: Opcode
    fields: dict[str, int] = field(default_factory=dict)  # one that is left out is 0

    def __getitem__(self, name: str) -> int:
        return self.fields.get(name, 0)

    @property
    def queue(self) -> Queue:
        if self.opcode is Opcode.LOAD and self["memory"] in (Memory.INPUTS, Memory.WEIGHTS):
            return Queue.LOAD
        return Queue.STORE if self.opcode is Opcode.STORE else Queue.COMPUTE

    def __str__(self) -> str:
        words = [self.opcode.name]
        key, kinds = ("operation", Operation) if self.opcode is Opcode.ALU else ("memory", Memory)
        if self.opcode in (Opcode.LOAD, Opcode.STORE, Opcode.ALU):
            names = {kind.value: kind.name.lower() for kind in kinds}
            words.append(names.get(self[key], str(self[key])))
        unnamed = (*TOKENS, "memory", "operation")
        words += [
            f"{name}={value}"
            for name, value in self.fields.items()
            if value and name not in unnamed
        ]
        return " ".join([*words, *(name for name in TOKENS if self[name])])


@cache
def layouts(configuration: Configuration) -> dict[Opcode, dict[str, tuple[int, int]]]:
    """The first bit and the width of each field."""
    header = {"opcode": 3, **dict.fromkeys(TOKENS, 1)}
    transfer = {"memory": 3, "sram": 16, "dram": 32}
    transfer |= dict.fromkeys(("rows", "columns", "stride"), SIZE_BITS) | dict.fromkeys(
        PADS, PAD_BITS
    )
    micro_op_bits = configuration.address_bits(Memory.MICRO_OPS)
    loops = {"reset": 1, "first": micro_op_bits, "last": micro_op_bits + 1}
    loops |= {"outer": COUNT_BITS, "inner": COUNT_BITS}
    gemm, alu = (
        {
            f"{name}_{loop}": configuration.address_bits(memory)
            for name, memory in OPERANDS[opcode]
            for loop in ("outer", "inner")
        }
        for opcode in (Opcode.GEMM, Opcode.ALU)
    )
    widths = {
        Opcode.LOAD: transfer,
        Opcode.STORE: transfer,
        Opcode.GEMM: loops | gemm,
        Opcode.FINISH: {},
        Opcode.ALU: loops | alu | {"operation": 3, "use_immediate": 1, "immediate": IMMEDIATE_BITS},
    }
    return {opcode: dict(_packed(header | own, configuration)) for opcode, own in widths.items()}


def _packed(
    widths: dict[str, int], configuration: Configuration
) -> Iterator[tuple[str, tuple[int, int]]]:
    """From the lowest bit on. No field straddles two words."""
    start = 0
    for name, width in widths.items():
        if start < _WORD_BITS < start + width:
            start = _WORD_BITS
        if start + width > 8 * BYTES:
            raise Error(
                f"An instruction cannot address the buffers of {configuration}. Make them smaller."
            )
        yield name, (start, width)
        start += width


def encode(instructions: Iterable[Instruction], configuration: Configuration) -> bytes:
    def word(instruction: Instruction) -> int:
        layout, bits = layouts(configuration)[instruction.opcode], int(instruction.opcode)
        for name, value in instruction.fields.items():
            start, width = layout[name]
            if not 0 <= value + (1 << width - 1) * (name == "immediate") < 1 << width:
                raise Error(f"In `{instruction}`, {name} does not fit in its {width} bits.")
            bits |= (value & (1 << width) - 1) << start
        return bits

    return b"".join(word(instruction).to_bytes(BYTES, "little") for instruction in instructions)


def decode(code: bytes, configuration: Configuration) -> list[Instruction]:
    def instruction(bits: int) -> Instruction:
        if bits % 8 > max(Opcode):
            raise Error(f"VTA has no opcode {bits % 8}.")
        _, *layout = layouts(configuration)[opcode := Opcode(bits % 8)].items()
        fields = {name: bits >> start & (1 << width) - 1 for name, (start, width) in layout}
        if fields.get("immediate", 0) >> IMMEDIATE_BITS - 1:
            fields["immediate"] -= 1 << IMMEDIATE_BITS
        return Instruction(opcode, fields)

    return [
        instruction(int.from_bytes(code[at : at + BYTES], "little"))
        for at in range(0, len(code), BYTES)
    ]


def encode_micro_ops(indices: Sequence[Array], configuration: Configuration) -> Array:
    """From the destinations, and any sources and weights."""
    starts = np.cumsum([0, *configuration.micro_op_fields])
    parts = (own << start for own, start in zip(indices, starts, strict=False))
    return np.asarray(sum(parts), np.uint32)


def decode_micro_ops(words: Array, configuration: Configuration) -> list[Array]:
    widths = configuration.micro_op_fields
    starts = np.cumsum([0, *widths])
    return [
        words.astype(np.int64) >> start & (1 << width) - 1
        for start, width in zip(starts, widths, strict=False)
    ]
