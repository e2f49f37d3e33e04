"""A nest of loops around one statement, seen as arrays that have an axis for each loop."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.backend import (
    Block,
    Error,
    Expr,
    For,
    If,
    Load,
    LoopKind,
    Stmt,
    Var,
    evaluate,
    stride_of,
)
from tilewright.vta.instructions import Array


@dataclass(frozen=True, eq=False)
class Nest:
    loops: tuple[For, ...]
    guards: tuple[Expr, ...]
    core: Stmt

    @classmethod
    def at(cls, statement: Stmt) -> "Nest":
        """As deep as loops and tests hold nothing but each other."""
        loops, guards = [], []
        while True:
            match statement:
                case For() if statement.kind is not LoopKind.VIRTUAL:
                    loops.append(statement)
                case If(condition, _, Block(())):
                    guards.append(condition)
                case _:
                    return cls(tuple(loops), tuple(guards), statement)
            statement = statement.body

    def grid(
        self,
        outer: Mapping[Var, int],
        elements: Sequence[Load] = (),
        entry: int = 1,
        tests: Sequence[Expr] = (),
    ) -> "Grid":
        """With one position for each `entry` of the elements, which the last loops must walk."""
        steps, covered = [1] * len(self.loops), 1
        for number, loop in reversed(list(enumerate(self.loops))):
            extent, missing = _extent_of(loop), entry // covered
            if missing == 1 or extent == 1:
                continue
            is_dense = all(stride_of(x.operands[0], loop.variable) == covered for x in elements)
            is_tested = any(loop.variable in test.variables for test in (*self.guards, *tests))
            if not is_dense or is_tested or max(extent, missing) % min(extent, missing):
                break
            steps[number] = min(extent, missing)
            covered *= steps[number]
        if covered < entry:
            names = " and ".join(element.buffer.name for element in elements)
            raise Error(
                f"VTA moves {names} in entries of {entry} elements, so the innermost loops must "
                "walk whole entries, in order and without padding. Correct the layout, or put the "
                "pragma further out."
            )
        ranges = (
            np.arange(0, _extent_of(loop), step)
            for loop, step in zip(self.loops, steps, strict=True)
        )
        positions = np.meshgrid(*ranges, indexing="ij", sparse=True)
        variables = dict(zip((loop.variable for loop in self.loops), positions, strict=True))
        return Grid({**outer, **variables}, tuple(axis.size for axis in positions), self.guards)


def _extent_of(loop: For) -> int:
    return int(evaluate(loop.extent, {}))


@dataclass(frozen=True, eq=False)
class Grid:
    variables: Mapping[Var, Any]
    shape: tuple[int, ...]
    guards: Sequence[Expr]

    def values(self, value: Expr) -> Array:
        return np.broadcast_to(evaluate(value, self.variables), self.shape)

    def where_all(self, tests: Sequence[Expr]) -> Array:
        return np.logical_and.reduce([np.ones(self.shape, bool), *map(self.values, tests)])

    def boxes(self, *arrays: Array) -> Iterator[Sequence[Array]]:
        """The arrays' parts that the guards let through, without their axes of size 1."""
        return _boxes(self.where_all(self.guards), arrays)


def _boxes(is_active: Array, arrays: Sequence[Array]) -> Iterator[Sequence[Array]]:
    if not is_active.any():
        return
    box = bounding_box(is_active)
    is_active, arrays = is_active[box].squeeze(), [array[box].squeeze() for array in arrays]
    if is_active.all():
        yield arrays
        return
    for number, part in enumerate(is_active):
        yield from _boxes(np.asarray(part), [array[number, ...] for array in arrays])


def bounding_box(flags: Array) -> Any:
    """The index of the least box that holds all that are set, of which there must be one."""
    spans = (
        np.flatnonzero(flags.any(tuple(set(range(flags.ndim)) - {axis})))
        for axis in range(flags.ndim)
    )
    return (*(slice(int(span[0]), int(span[-1]) + 1) for span in spans), ...)
