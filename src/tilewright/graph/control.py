"""Control flow: nodes that run graphs of their own.

Such a graph is closed. What it reads from outside arrives as its last inputs, which stand for the
node's last operands. It may mention any size that is known where the node runs.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tilewright.graph.ir import INPUT, Graph, Node, no_formula
from tilewright.graph.rewrite import rewrite
from tilewright.loops.expr import Shape
from tilewright.operators.operator import Kind, Operator

# branch(condition, *captured) runs one of two regions, whose outputs are its results.
BRANCH = Operator("branch", Kind.CONTROL, no_formula)
# loop(*state, *captured) replaces the state with its region's first outputs for as long as the
# state's first tensor, a bool, is true. The second, an int64, counts the iterations from 0. Its
# results are the last state, and then each further output of every iteration, stacked.
LOOP = Operator("loop", Kind.CONTROL, no_formula)
# result(branch or loop) is the one with the given `number`.
RESULT = Operator("result", Kind.CONTROL, no_formula)


@dataclass(frozen=True, eq=False)
class Region:
    graph: Graph
    title: str
    # Nodes whose attributes are spelled alike get merged, and titles may repeat.
    serial: int = field(default_factory=itertools.count().__next__)

    def __repr__(self) -> str:
        return f"region {self.serial} ({self.title})"

    def given(self, operands: Sequence[Node]) -> Graph:
        """The graph, with those of its last inputs whose operands are constants replaced."""
        pairs = zip(reversed(self.graph.inputs), reversed(operands), strict=False)
        constants = {inner: outer for inner, outer in pairs if outer.is_constant}
        return rewrite(self.graph, lambda node, _: constants.get(node))


def control(
    operator: Operator, operands: Sequence[Node], graphs: Sequence[Graph], since: int, name: str
) -> Node:
    """A branch or a loop, whose graphs may still read the nodes with serials below `since`."""
    stand_ins: dict[Node, Node] = {}
    closed = [_closed(graph, since, stand_ins) for graph in graphs]
    roles = ("then", "else") if operator is BRANCH else ("body",)
    regions = tuple(
        Region(replace(graph, inputs=(*graph.inputs, *stand_ins.values())), f"{role} of {name!r}")
        for graph, role in zip(closed, roles, strict=True)
    )
    attributes = {"regions": regions, "captured": len(stand_ins)}
    return Node(operator, (), "bool", name, (*operands, *stand_ins), attributes)


def result(source: Node, number: int, shape: Shape, dtype: str) -> Node:
    return Node(RESULT, shape, dtype, source.name, (source,), {"number": number})


def _closed(graph: Graph, since: int, stand_ins: dict[Node, Node]) -> Graph:
    inner, pending = set(), graph.roots
    new: dict[Node, Node] = {}
    while pending:
        node = pending.pop()
        if node.serial >= since:
            if node not in inner:
                inner.add(node)
                pending += node.inputs
        elif node.inputs or node.operator is INPUT:
            name = f"outer {len(stand_ins)}: {node.name}"
            new[node] = stand_ins.setdefault(node, Node(INPUT, node.shape, node.dtype, name))
        else:
            new[node] = node
    for node in sorted(inner, key=lambda node: node.serial):
        inputs = tuple(new[source] for source in node.inputs)
        new[node] = node if inputs == node.inputs else replace(node, inputs=inputs)
    return graph.with_roots(new)
