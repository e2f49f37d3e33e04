"""What a model carries from one run to the next, as plain data. docs/state.md describes it.

A swapped tensor is an input and an output of the program, like any other. A cache is neither: the
entry point gets its buffer, and writes rows into that. If those may land on rows that are in use,
it also gets a journal, from which the runtime puts the old rows back after a failed run.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tilewright.locks import cached_property

# The sizes that a stream gives to each run: the rows that its growing caches hold, the rows that
# they have room for, and the entries of each journal.
STREAM_SIZES = LENGTH, CAPACITY, JOURNAL_LENGTH = (
    "the stream's length",
    "the stream's capacity",
    "the stream's journal length",
)
# The program's last output, an int64. If nothing grows it is 1, which tells later runs from
# the first.
NEW_LENGTH = "the stream's new length"


@dataclass(frozen=True)
class Carried:
    """An input that takes the last run's output."""

    input: str
    output: str
    dtype: str  # in which it is stored
    shape: tuple[int | str, ...]  # of the zeros that it starts as; `State.sources` has the names


@dataclass(frozen=True)
class Cache(Carried):
    """One that neither grows nor overwrites is filled by a stream's first run, and then kept."""

    axis: int = 0  # along which its rows lie
    grows: bool = False
    overwrites: bool = False


@dataclass(frozen=True, eq=False)
class State:
    swapped: tuple[Carried, ...]
    caches: tuple[Cache, ...]
    sources: Mapping[str, tuple[str, int]]  # for each open size, the input and axis that give it
    # A stream supplies the masks and positions that a run leaves out. The first two axes of the
    # input `tokens` are the batch and the new rows.
    tokens: str | None = None
    masks: tuple[str, ...] = ()
    positions: tuple[str, ...] = ()

    @cached_property
    def journaled(self) -> tuple[Cache, ...]:
        return tuple(cache for cache in self.caches if cache.overwrites)

    @cached_property
    def binding_sizes(self) -> set[str]:
        """The open sizes that later runs cannot change."""
        return {size for cache in self.caches for size in cache.shape if isinstance(size, str)}

    @property
    def supplied(self) -> tuple[str, ...]:
        return self.masks + self.positions

    @property
    def buffer_count(self) -> int:
        """The caches, then each journal's marks, then each journal's rows."""
        return len(self.caches) + 2 * len(self.journaled)

    @cached_property
    def hidden(self) -> set[str]:
        """The program's inputs and outputs that its user does not see."""
        return {NEW_LENGTH, *(name for x in self.swapped for name in (x.input, x.output))}


def sized(shape: Iterable[int | str], sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else sizes[size] for size in shape)
