"""The one walker behind every graph pass."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from tilewright.graph.ir import Graph, Node, apply
from tilewright.operators.operator import Operator


class Rewriter:
    """Rebuilds a graph from its inputs on, trying rules on each node and on what rules build.

    A rule gives an equal node, or None if it does not apply. Nodes are pure, so who else uses a
    value decides only whether a rewrite pays, never whether it is right.
    """

    def __init__(self, rules: Iterable["Rule"]) -> None:
        self.rules = list(rules)
        # Weak, so that a chain of folds holds one link's data at a time.
        self._users: WeakKeyDictionary[Node, list[Node | None]] = WeakKeyDictionary()
        self._room = math.inf
        self._name = ""

    def users(self, node: Node) -> list[Node | None]:
        """The readers, in the old graph, of what this node stands for."""
        return self._users.setdefault(node, [])

    def is_private(self, node: Node) -> bool:
        """Whether it has a single reader, so that absorbing it duplicates no work."""
        return len(self.users(node)) <= 1

    def makes_room(self, size: int, sources: Iterable[Node]) -> bool:
        """Whether a constant of that many bytes may be computed from these. If so, it counts."""
        freed = (n.data.nbytes for n in set(sources) if n.data is not None and self.is_private(n))
        if fits := (growth := size - sum(freed)) <= self._room:
            self._room -= growth
        return fits

    def apply(self, operator: Operator, /, *inputs: Node, **attributes: Any) -> Node:
        return self._improved(apply(operator, *inputs, name=self._name, **attributes), [])

    def run(self, graph: Graph) -> Graph:
        new: dict[Node, Node] = {}
        self._room, reads = graph.folding_room, Counter[Node]()
        for old in graph.nodes:
            inputs = tuple(new[source] for source in old.inputs)
            node = old if inputs == old.inputs else replace(old, inputs=inputs)
            self._name = old.name
            result = new[old] = self._improved(node, graph.users[old])
            if result is not node:
                assert (result.shape, result.dtype) == (old.shape, old.dtype), (old, result)
                if result in inputs and old in self.users(result)[:1]:
                    del self.users(result)[0]  # `old` was a no-op, and no longer reads it
                self.users(result).extend(graph.users[old])
            for source in dict.fromkeys(old.inputs):
                reads[source] += 1
                if reads[source] == len(graph.users[source]):
                    del new[source]
        return replace(graph.with_roots(new), folding_room=self._room)

    def _improved(self, node: Node, users: list[Node | None]) -> Node:
        self._users[node] = list(users)
        for rule in self.rules:
            if (result := rule(node, self)) is not None:
                return result
        return node


Rule = Callable[[Node, Rewriter], Node | None]


def rewrite(graph: Graph, *rules: Rule) -> Graph:
    return Rewriter(rules).run(graph)
