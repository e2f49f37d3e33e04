"""Gives each tile its place on the chip, and has the ALU work in place."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tilewright.backend import Error
from tilewright.vta.configuration import SCOPES, Configuration
from tilewright.vta.instructions import Operation
from tilewright.vta.steps import Arithmetic, Places, Product, Step, Tile, read_by, written_by

Uses = Mapping[Tile, Sequence[int]]  # by the steps' numbers


def allocated(steps: Sequence[Step], configuration: Configuration) -> list[Step]:
    """Afterwards each tile has its start, and each result of the ALU lies on its left operand."""
    uses: dict[Tile, list[int]] = defaultdict(list)
    for number, step in enumerate(steps):
        for tile in dict.fromkeys(places.tile for places in (*read_by(step), *written_by(step))):
            uses[tile].append(number)
    owners: dict[Tile, Tile] = {}
    for tile, (first, *_) in uses.items():
        sources = read_by(steps[first]) if isinstance(steps[first], Arithmetic) else []
        source = next((x.tile for x in sources if _may_overwrite(tile, x.tile, steps, uses)), None)
        owners[tile] = owners[source] if source and source in owners else tile
    _place(
        {owners[tile]: numbers[0] for tile, numbers in reversed(uses.items())},
        owners,
        uses,
        configuration,
    )
    return [
        new
        for step in steps
        for new in (_in_place(step) if isinstance(step, Arithmetic) else [step])
    ]


def refuse_unwritten(steps: Sequence[Step]) -> None:
    written: set[Tile] = set()
    for step in steps:
        for places in (places for places in read_by(step) if places.tile not in written):
            raise Error(
                f"VTA would read {places.tile.name} before anything is loaded or computed there."
            )
        written.update(places.tile for places in written_by(step))


def _may_overwrite(tile: Tile, source: Tile, steps: Sequence[Step], uses: Uses) -> bool:
    """Whether, once `tile` is begun, each entry of `source` is read only to make its own there."""
    first, last = uses[tile][0], uses[source][-1]
    taken = []
    for number in sorted({n for n in (*uses[tile], *uses[source]) if first <= n <= last}):
        step = steps[number]
        own = [places for places in read_by(step) if places.tile is source]
        if not own and all(places.tile not in (tile, source) for places in written_by(step)):
            continue
        if not (own and isinstance(step, Arithmetic) and step.result.tile is tile):
            return False
        is_left = step.left.tile is source or step.operation is not Operation.SHIFT
        if not is_left or not all(np.array_equal(x.entries, step.result.entries) for x in own):
            return False
        taken.append(step.result.entries.ravel())
    entries = np.concatenate(taken)
    return (
        tile is not source
        and tile.entries <= source.entries
        and len(np.unique(entries)) == len(entries)
    )


def _place(
    firsts: Mapping[Tile, int],
    owners: Mapping[Tile, Tile],
    uses: Uses,
    configuration: Configuration,
) -> None:
    """Each goes into the first gap, so that a virtual thread keeps returning to its own."""
    lasts = dict.fromkeys(firsts, 0)
    for tile, owner in owners.items():
        lasts[owner] = max(lasts[owner], uses[tile][-1])
    live: list[Tile] = []
    for tile in sorted(firsts, key=firsts.__getitem__):
        live = [other for other in live if lasts[other] >= firsts[tile]]
        neighbours = sorted((x for x in live if x.memory is tile.memory), key=lambda x: x.start)
        for other in neighbours:
            if other.start < tile.start + tile.entries:
                tile.start = max(tile.start, other.start + other.entries)
        if tile.start + tile.entries > (capacity := configuration.entries(tile.memory)):
            scope = next(scope for scope, memory in SCOPES.items() if memory is tile.memory)
            needs = ", ".join(f"{each.name} {each.entries}" for each in (*neighbours, tile))
            raise Error(
                f"{scope} has {capacity} entries, and cannot hold these at once: {needs}. Use "
                "smaller tiles, or compute_at a loop further in. Each virtual thread has its own."
            )
        live.append(tile)
    for tile, owner in owners.items():
        tile.start = owner.start


def _in_place(step: Arithmetic) -> Iterator[Step]:
    def is_result(operand: Places | int) -> bool:
        if isinstance(operand, int):
            return False
        is_same = np.array_equal(operand.addresses, step.result.addresses)
        if not is_same and np.isin(operand.addresses, step.result.addresses).any():
            raise Error(f"VTA's ALU cannot move entries within {step.result.tile.name}.")
        return is_same

    is_left, is_right = is_result(step.left), is_result(step.right)
    if is_right and not is_left and isinstance(step.right, Places):
        if step.operation is Operation.SHIFT:
            raise Error(f"VTA's ALU cannot shift by {step.result.tile.name} and overwrite that.")
        step = replace(step, left=step.right, right=step.left)
    elif not is_left:
        if len(np.unique(step.result.entries)) < step.result.entries.size:
            raise Error(f"{step.result.tile.name} is overwritten again and again under one pragma.")
        yield Product(step.result)
        yield Arithmetic(step.result, Operation.ADD, step.result, step.left)
    is_idle = (
        isinstance(step.right, int)
        and step.right == 0
        and step.operation in (Operation.ADD, Operation.SHIFT)
    )
    if not is_idle:
        yield replace(step, left=step.result)
