"""From steps whose tiles have their places to a program."""

from collections.abc import Sequence

import numpy as np

from tilewright.backend import Error
from tilewright.vta.configuration import Configuration, Memory
from tilewright.vta.instructions import (
    OPERANDS,
    PADS,
    Instruction,
    Opcode,
    encode,
    encode_micro_ops,
)
from tilewright.vta.micro_ops import kernels
from tilewright.vta.program import Program
from tilewright.vta.rectangles import rectangles
from tilewright.vta.steps import Arithmetic, Places, Product, Step, Transfer, Window
from tilewright.vta.tokens import Access, Stream

# DRAM starts with the program's micro-ops, and any zeros that it needs. This is room for them.
_CONSTANT_BYTES = 1 << 28


def assembled(
    steps: Sequence[Step], windows: Sequence[Window], configuration: Configuration
) -> Program:
    """A run is given an array for each window."""
    assembler = _Assembler(configuration)
    stored = {
        step.window
        for step in steps
        if isinstance(step, Transfer) and step.memory is Memory.OUTPUTS
    }
    alignment = max(map(configuration.entry_bytes, Memory))
    address = _CONSTANT_BYTES
    for window in windows:
        if any(other.buffer is window.buffer for other in stored - {window}):
            raise Error(
                f"VTA reaches {window.buffer.name} at places that may overlap, and writes one."
            )
        if window in stored:
            assembler.stream.track(window, -(-(window.high - window.low) // assembler.granule))
        window.address = address
        size = (window.high - window.low) * np.dtype(window.buffer.dtype).itemsize
        address += size + -size % alignment + alignment
    for step in steps:
        assembler.add(step)
    assembler.stream.finish()
    code = encode(assembler.stream.instructions, configuration)
    return Program(
        configuration, code, bytes(assembler.constants), tuple(w.address for w in windows)
    )


class _Assembler:
    def __init__(self, configuration: Configuration) -> None:
        self._configuration, self.stream = configuration, Stream()
        self.granule = configuration.entry_elements(Memory.OUTPUTS)
        for memory in (Memory.INPUTS, Memory.WEIGHTS, Memory.ACCUMULATORS):
            self.stream.track(memory, configuration.entries(memory))
        self.constants = bytearray()
        self._in_dram: dict[bytes, int] = {}
        self._on_chip: dict[bytes, int] = {}  # the lists of micro-ops that are loaded now
        self._free = 0

    def add(self, step: Step) -> None:
        match step:
            case Transfer():
                self._transfer(step)
            case Product(totals, factors):
                self._compute(Opcode.GEMM, [totals, *factors], reset=not factors)
            case Arithmetic(result, operation, _, Places() as source):
                self._compute(Opcode.ALU, [result, source], operation=operation)
            case Arithmetic(result, operation, _, int(number)):
                self._compute(
                    Opcode.ALU, [result], operation=operation, use_immediate=1, immediate=number
                )

    def _transfer(self, step: Transfer) -> None:
        memory, window, is_store = step.memory, step.window, step.memory is Memory.OUTPUTS
        width, size = (
            self._configuration.entry_elements(memory),
            self._configuration.entry_bytes(memory),
        )
        far, rest = np.divmod(step.far - window.low, width)
        if rest[~step.is_padding].any():
            raise Error(
                f"VTA reaches {window.buffer.name} in entries of {width} elements. Align them."
            )
        for sram, dram, rows, columns, stride, pads in rectangles(
            step.near.addresses, far, step.is_padding
        ):
            top, bottom, left, right = pads
            count = (top + rows + bottom) * (left + columns + right)
            accesses = [Access(memory.holder, sram, sram + count, not is_store)]
            if dram is None:
                base, rows, columns = self._constant(bytes(size), size), columns, 1
            else:
                base, end = window.address // size + dram, dram + (rows - 1) * stride + columns
                scale = width // self.granule
                accesses.append(Access(window, dram * scale, end * scale, is_store))
            fields = {
                "memory": memory,
                "sram": sram,
                "dram": base,
                "rows": rows,
                "columns": columns,
            }
            fields |= {"stride": stride, **dict(zip(PADS, pads, strict=True))}
            self.stream.add(
                Instruction(Opcode.STORE if is_store else Opcode.LOAD, fields), accesses
            )

    def _compute(self, opcode: Opcode, operands: Sequence[Places], **settings: int) -> None:
        capacity = self._configuration.entries(Memory.MICRO_OPS)
        for loops, micro_ops in kernels([operand.addresses for operand in operands], capacity):
            first = self._loaded(
                encode_micro_ops(micro_ops, self._configuration).astype("<u4").tobytes()
            )
            fields = {
                **settings,
                "first": first,
                "last": first + len(micro_ops[0]),
                "outer": 1,
                "inner": 1,
            }
            for level, (extent, steps) in zip(("outer", "inner"), loops, strict=False):
                names = (f"{name}_{level}" for name, _ in OPERANDS[opcode])
                fields |= {level: extent, **dict(zip(names, steps, strict=False))}
            accesses = []
            for number, (operand, own) in enumerate(zip(operands, micro_ops, strict=True)):
                reach = sum((extent - 1) * steps[number] for extent, steps in loops)
                accesses.append(
                    Access(
                        operand.tile.memory, int(own.min()), int(own.max()) + reach + 1, number == 0
                    )
                )
            self.stream.add(
                Instruction(opcode, {key: int(value) for key, value in fields.items()}), accesses
            )

    def _loaded(self, words: bytes) -> int:
        """Where the micro-ops are on the chip. Once that is full, it starts afresh."""
        size = self._configuration.entry_bytes(Memory.MICRO_OPS)
        if words not in self._on_chip:
            if self._free + (count := len(words) // size) > self._configuration.entries(
                Memory.MICRO_OPS
            ):
                self._on_chip, self._free = {}, 0
            fields = {
                "memory": Memory.MICRO_OPS,
                "sram": self._free,
                "dram": self._constant(words, size),
            }
            self.stream.add(
                Instruction(Opcode.LOAD, fields | {"rows": 1, "columns": count, "stride": count})
            )
            self._on_chip[words], self._free = self._free, self._free + count
        return self._on_chip[words]

    def _constant(self, content: bytes, entry_bytes: int) -> int:
        """Its address in DRAM, in entries."""
        if content not in self._in_dram or self._in_dram[content] % entry_bytes:
            self.constants += bytes(-len(self.constants) % entry_bytes)
            self._in_dram[content] = len(self.constants)
            self.constants += content
        if len(self.constants) > _CONSTANT_BYTES:
            raise Error("The kernel has too many different micro-ops for VTA. Divide it.")
        return self._in_dram[content] // entry_bytes
