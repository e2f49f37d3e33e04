"""Looks through the operators that only rearrange a tensor."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tilewright.graph.ir import Node
from tilewright.graph.rewrite import Rewriter
from tilewright.operators import movement

_MOST_MOVES = 8
_REARRANGING = (
    movement.reshape, movement.transpose, movement.broadcast, movement.assume_shape, movement.slice_
)  # fmt: skip


def only_rearranges(node: Node) -> bool:
    return node.operator in _REARRANGING


@dataclass(frozen=True)
class Moves:
    source: Node
    steps: tuple[Node, ...]  # in the order in which they run

    @classmethod
    def behind(cls, node: Node, is_move: Callable[[Node], bool] = only_rearranges) -> Moves:
        steps: list[Node] = []
        while is_move(node) and len(steps) < _MOST_MOVES:
            steps.insert(0, node)
            (node,) = node.inputs
        return cls(node, tuple(steps))

    def repeat_on(self, node: Node, rewriter: Rewriter) -> Node:
        for step in self.steps:
            node = rewriter.apply(step.operator, node, **step.attributes)
        return node


def is_transposed(node: Node) -> bool:
    """Whether its last axis may not be the last in memory."""
    return any(step.operator is movement.transpose for step in Moves.behind(node).steps)
