"""The parameters of one design of the accelerator, under the names that its own files use."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from enum import IntEnum
from typing import Any

from tilewright.backend import Error

_SIMULATORS = ("sim", "unknown")
_FIXED = {"LOG_INP_WIDTH": 3, "LOG_WGT_WIDTH": 3, "LOG_ACC_WIDTH": 5}
MICRO_OP_BITS = 32
_MOST_ADDRESS_BITS = 16


class Memory(IntEnum):
    """The buffers on the chip, by their numbers in a transfer."""

    MICRO_OPS = 0
    WEIGHTS = 1
    INPUTS = 2
    ACCUMULATORS = 3
    OUTPUTS = 4  # the low bytes of the accumulators
    WIDENED = 5  # the accumulators, loaded from bytes

    @property
    def holder(self) -> "Memory":
        return min(self, Memory.ACCUMULATORS)

    @property
    def dram_type(self) -> str:
        return {Memory.MICRO_OPS: "uint32", Memory.ACCUMULATORS: "int32"}.get(self, "int8")


SCOPES = {
    "local.inp_buffer": Memory.INPUTS,
    "local.wgt_buffer": Memory.WEIGHTS,
    "local.acc_buffer": Memory.ACCUMULATORS,
}


def refuse_boards(name: object) -> None:
    if name not in _SIMULATORS:
        raise Error(f"The VTA target {name!r} is not supported. Use the simulator, 'sim'.")


@dataclass(frozen=True)
class Configuration:
    """Each is a logarithm to base 2. The buffers' sizes count bytes."""

    LOG_BATCH: int = 0
    LOG_BLOCK: int = 4
    LOG_UOP_BUFF_SIZE: int = 15
    LOG_INP_BUFF_SIZE: int = 15
    LOG_WGT_BUFF_SIZE: int = 18
    LOG_ACC_BUFF_SIZE: int = 17

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Configuration":
        """From what a vta_config.json holds."""
        refuse_boards(settings.get("TARGET", "sim"))
        names = [field.name for field in fields(cls)]
        for key, value in settings.items():
            if key in _FIXED and value != _FIXED[key]:
                raise Error(f"{key} must be {_FIXED[key]}: factors are int8, and sums int32.")
            if key not in (*names, *_FIXED, "TARGET", "HW_VER"):
                raise Error(f"VTA has no setting {key!r}. It has {', '.join(names)}.")
            if key in names and not (isinstance(value, int) and 0 <= value < 32):
                raise Error(f"{key} is a logarithm, and cannot be {value!r}.")
        return cls(**{key: settings[key] for key in names if key in settings})

    def __post_init__(self) -> None:
        bits = [self.address_bits(memory) for memory in list(Memory)[:4]]
        if not all(1 < count <= _MOST_ADDRESS_BITS for count in bits):
            raise Error(
                f"Each of VTA's buffers must have from 4 to 65,536 entries, unlike in {self}."
            )
        if sum(self.micro_op_fields) > MICRO_OP_BITS:
            raise Error(f"A micro-op cannot address the buffers of {self}. Make them smaller.")

    @property
    def settings(self) -> dict[str, int]:
        return _FIXED | asdict(self)

    @property
    def batch(self) -> int:
        return 1 << self.LOG_BATCH

    @property
    def block(self) -> int:
        return 1 << self.LOG_BLOCK

    def entry_shape(self, memory: Memory) -> tuple[int, int]:
        """An entry is what one address holds."""
        if memory is Memory.MICRO_OPS:
            return 1, 1
        return self.block if memory is Memory.WEIGHTS else self.batch, self.block

    def entry_elements(self, memory: Memory) -> int:
        rows, columns = self.entry_shape(memory)
        return rows * columns

    def entry_bytes(self, memory: Memory) -> int:
        """In DRAM."""
        return self.entry_elements(memory) * (1 if memory.dram_type == "int8" else 4)

    def address_bits(self, memory: Memory) -> int:
        sizes = (
            self.LOG_UOP_BUFF_SIZE,
            self.LOG_WGT_BUFF_SIZE,
            self.LOG_INP_BUFF_SIZE,
            self.LOG_ACC_BUFF_SIZE,
        )
        return sizes[memory.holder] - self.entry_bytes(memory.holder).bit_length() + 1

    def entries(self, memory: Memory) -> int:
        return 1 << self.address_bits(memory)

    @property
    def micro_op_fields(self) -> tuple[int, int, int]:
        """The bits of the destination, the source and the weight."""
        totals, inputs = self.address_bits(Memory.ACCUMULATORS), self.address_bits(Memory.INPUTS)
        return totals, max(totals, inputs), self.address_bits(Memory.WEIGHTS)
