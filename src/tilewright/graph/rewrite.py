"""The one walker behind every graph pass."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from tilewright.graph.ir import Graph, Node, apply
from tilewright.operators.operator import Operator


class Rewriter:
    """Rebuilds a graph from its inputs on, trying rules on each node and on what rules build.

    A rule gives an equal node, or None if it does not apply. Nodes are pure, so who else uses a
    value decides only whether a rewrite pays, never whether it is right.
    """

    def __init__(self, rules: Iterable["Rule"]) -> None:
        self.rules = list(rules)
        self._users: dict[Node, list[Node | None]] = defaultdict(list)
        self._name = ""

    def users(self, node: Node) -> list[Node | None]:
        """The readers, in the old graph, of what this node stands for."""
        return self._users[node]

    def is_private(self, node: Node) -> bool:
        """Whether it has a single reader, so that absorbing it duplicates no work."""
        return len(self._users[node]) <= 1

    def apply(self, operator: Operator, /, *inputs: Node, **attributes: Any) -> Node:
        return self._improved(apply(operator, *inputs, name=self._name, **attributes), [])

    def run(self, graph: Graph) -> Graph:
        new: dict[Node, Node] = {}
        for old in graph.nodes:
            inputs = tuple(new[source] for source in old.inputs)
            node = old if inputs == old.inputs else replace(old, inputs=inputs)
            self._name = old.name
            result = new[old] = self._improved(node, graph.users[old])
            if result is not node:
                assert (result.shape, result.dtype) == (old.shape, old.dtype), (old, result)
                if result in inputs and old in self._users[result][:1]:
                    del self._users[result][0]  # `old` was a no-op, and no longer reads it
                self._users[result] += graph.users[old]
        return graph.with_roots(new)

    def _improved(self, node: Node, users: list[Node | None]) -> Node:
        self._users[node] = list(users)
        for rule in self.rules:
            if (result := rule(node, self)) is not None:
                return result
        return node


Rule = Callable[[Node, Rewriter], Node | None]


def rewrite(graph: Graph, *rules: Rule) -> Graph:
    return Rewriter(rules).run(graph)
