"""Sequences of tensors, built from tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.graph.ir import Node, constant
from tilewright.graph.sizes import tensor_of_sizes
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Shape, Size
from tilewright.operators import movement, reductions
from tilewright.runtime.memory import new_array
from tilewright.runtime.program import MOST_ITEM_RANK

# The sizes that all items of one rank share, and None for the others.
Pattern = tuple[int | None, ...]

_COLUMNS = 1 + MOST_ITEM_RANK


@dataclass(frozen=True, eq=False)
class Listed:
    """A sequence whose length is known when compiling. It costs nothing in a run."""

    dtype: str
    items: tuple[Node, ...]

    @property
    def length(self) -> int:
        return len(self.items)


@dataclass(frozen=True, eq=False)
class Packed:
    """A sequence of any length, laid out as `runtime.structures` says."""

    elements: Node
    shapes: Node
    patterns: Mapping[int, Pattern]  # for each rank that an item may have

    @property
    def dtype(self) -> str:
        return self.elements.dtype

    @property
    def length(self) -> Size:
        return self.shapes.shape[0]

    def admitting(self, patterns: Mapping[int, Pattern]) -> Packed:
        return replace(self, patterns=_merged([*self.patterns.values(), *patterns.values()]))


def packed(build: Builder, sequence: Listed | Packed) -> Packed:
    if isinstance(sequence, Packed):
        return sequence
    vectors = [build.reshape(item, (item.size,)) for item in sequence.items]
    rows = [shape_row(item.shape) for item in sequence.items]
    return Packed(
        _stacked(build, [constant(new_array([0], sequence.dtype, "A sequence")), *vectors]),
        _stacked(build, [tensor_of_sizes((), (0, _COLUMNS), "int64"), *rows]),
        _merged(pattern_of(item.shape) for item in sequence.items),
    )


def shape_row(shape: Shape) -> Node:
    """An item's row in the table of shapes."""
    if len(shape) > MOST_ITEM_RANK:
        raise Error(f"the tensors in a sequence may have up to {MOST_ITEM_RANK} axes")
    row = (len(shape), *shape, *[1] * (MOST_ITEM_RANK - len(shape)))
    return tensor_of_sizes(row, (1, _COLUMNS), "int64")


def pattern_of(shape: Shape) -> Pattern:
    return tuple(size if isinstance(size, int) else None for size in shape)


def joined(build: Builder, sequences: Sequence[Packed]) -> Packed:
    return Packed(
        _stacked(build, [sequence.elements for sequence in sequences]),
        _stacked(build, [sequence.shapes for sequence in sequences]),
        _merged(pattern for sequence in sequences for pattern in sequence.patterns.values()),
    )


def cut(build: Builder, sequence: Packed, start: Size, stop: Size) -> Packed:
    """The items from `start` to before `stop`, which must exist."""
    first, end = (_offset(build, sequence, position) for position in (start, stop))
    return Packed(
        _rows(build, sequence.elements, first, build.natural(end - first, "element count")),
        _rows(build, sequence.shapes, start, build.natural(stop - start, "length")),
        sequence.patterns,
    )


def item_shape(build: Builder, sequence: Packed, position: Size) -> Callable[[], Shape]:
    """Of an item that must exist. Calling the result decides its rank."""
    if not (ranks := list(sequence.patterns)):
        raise Error("its sequence is always empty")
    rank, *sizes = build.read_sizes(_rows(build, sequence.shapes, position, 1))
    is_foreseen = arithmetic.any_of(index.equal(rank, known) for known in ranks)
    listed = " or ".join(map(str, ranks))
    build.require(is_foreseen, f"the tensors in its sequence to have {listed} axes")

    def shape() -> Shape:
        found = next((r for r in ranks[:-1] if build.decide(index.equal(rank, r))), ranks[-1])
        pairs = zip(sequence.patterns[found], sizes, strict=False)
        return tuple(size if known is None else known for known, size in pairs)

    return shape


def item(build: Builder, sequence: Packed, position: Size, shape: Shape) -> Node:
    first = _offset(build, sequence, position)
    return build.reshape(_rows(build, sequence.elements, first, index.product(shape)), shape)


def _offset(build: Builder, sequence: Packed, position: Size) -> Size:
    """Of an item's first element."""
    if position == 0 or position == sequence.length:
        return 0 if position == 0 else sequence.elements.size
    extent = (index.plain(position), MOST_ITEM_RANK)
    sizes = build(movement.slice_, sequence.shapes, starts=(0, 1), steps=(1, 1), sizes=extent)
    counts = build(reductions.reduce, sizes, axes=(1,), reducer="prod")
    return build.read_sizes(build(reductions.reduce, counts, axes=(0,), reducer="sum"))[0]


def _rows(build: Builder, x: Node, start: Size, count: Size) -> Node:
    starts, sizes = (index.plain(start), *[0] * (x.rank - 1)), (index.plain(count), *x.shape[1:])
    return build(movement.slice_, x, starts=starts, steps=(1,) * x.rank, sizes=sizes)


def _stacked(build: Builder, parts: Sequence[Node]) -> Node:
    filled = [part for part in parts if part.shape[0] != 0] or parts[:1]
    return filled[0] if len(filled) == 1 else build.concatenate(filled, 0)


def _merged(patterns: Iterable[Pattern]) -> dict[int, Pattern]:
    merged: dict[int, Pattern] = {}
    for pattern in patterns:
        pairs = zip(merged.get(len(pattern), pattern), pattern, strict=True)
        merged[len(pattern)] = tuple(a if a == b else None for a, b in pairs)
    return dict(sorted(merged.items()))
