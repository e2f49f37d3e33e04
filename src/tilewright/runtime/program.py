"""A compiled model as plain data: what the compiler makes, and what a saved file holds."""

from dataclasses import dataclass

from tilewright.runtime.memory import Array


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output. A size that is known only at run time is given by its name."""

    name: str
    shape: tuple[int | str, ...]
    dtype: str

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Step:
    """One call of a kernel."""

    symbol: str
    template: str
    operators: tuple[str, ...]
    nodes: tuple[str, ...]  # for each operator, the name of its node in the user's model
    shape: tuple[int | str, ...]


@dataclass(frozen=True)
class Platform:
    """What object code needs of the machine that runs it."""

    target: str
    triple: str
    features: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Program:
    platform: Platform
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    sizes: tuple[str, ...]  # in the order in which the entry points take them
    requirements: tuple[str, ...]  # what to say when sizes break each one
    steps: tuple[Step, ...]
    arena_bytes: int | None  # None if it depends on the sizes
    heap_slots: int
    objects: tuple[bytes, ...]
    weights: tuple[Array, ...]  # as bytes
