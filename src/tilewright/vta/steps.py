"""The accelerator's work before it has addresses. Every position counts entries."""

from dataclasses import dataclass
from typing import NamedTuple

from tilewright.backend import Buffer, Expr
from tilewright.vta.configuration import Memory
from tilewright.vta.instructions import Array, Operation


@dataclass(eq=False)
class Tile:
    """A buffer on the chip, for one execution of its allocation."""

    name: str
    memory: Memory
    entries: int
    start: int = 0


@dataclass(eq=False)
class Window:
    """The part of a buffer in DRAM that one program reaches. These count its elements."""

    buffer: Buffer
    origin: Expr  # which the host's loops may move
    low: int
    high: int
    address: int = 0  # in bytes


class Places(NamedTuple):
    """An entry of a tile for each iteration of some loops, with an axis for each loop."""

    tile: Tile
    entries: Array

    @property
    def addresses(self) -> Array:
        return self.entries + self.tile.start


@dataclass(frozen=True, eq=False)
class Transfer:
    memory: Memory  # OUTPUTS for a store
    near: Places
    window: Window
    far: Array  # each entry's first element, from the window's origin
    is_padding: Array


@dataclass(frozen=True, eq=False)
class Product:
    """Without factors, it resets the totals."""

    totals: Places
    factors: tuple[Places, ...] = ()


@dataclass(frozen=True, eq=False)
class Arithmetic:
    """result = operation(left, right). The ALU itself can only overwrite `left`."""

    result: Places
    operation: Operation
    left: Places
    right: Places | int


Step = Transfer | Product | Arithmetic


def written_by(step: Step) -> list[Places]:
    if isinstance(step, Transfer):
        return [] if step.memory is Memory.OUTPUTS else [step.near]
    return [step.totals if isinstance(step, Product) else step.result]


def read_by(step: Step) -> list[Places]:
    if isinstance(step, Transfer):
        return [step.near] if step.memory is Memory.OUTPUTS else []
    if isinstance(step, Product):
        return [step.totals, *step.factors] if step.factors else []
    return [step.left] if isinstance(step.right, int) else [step.left, step.right]
