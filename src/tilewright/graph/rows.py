"""Computes only the rows that a slice keeps, such as the scores for a text's last position.

(norm(x) @ w + b)[:, -1:]   ->   norm(x[:, -1:]) @ w + b
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from tilewright.graph.ir import Graph, Node, apply
from tilewright.graph.rewrite import Rewriter, rewrite
from tilewright.loops import index
from tilewright.loops.expr import Shape, Size
from tilewright.operators import movement, quantisation, reductions
from tilewright.operators.operator import Kind, replace_at


@dataclass(frozen=True)
class _Cut:
    """Of every `length` rows, the `count` from `start` on. Rows lie along the last axis but one,
    which has several such runs where a reshape has merged it with the batch."""

    length: Size
    start: Size
    count: Size

    @classmethod
    def of(cls, node: Node) -> _Cut | None:
        """What a slice keeps, if it drops rows and nothing else."""
        if node.operator is not movement.slice_ or node.rank < 2:
            return None
        whole, count = node.inputs[0].shape, node.shape[-2]
        keeps_the_rest = node.shape == replace_at(whole, node.rank - 2, count)
        if not keeps_the_rest or whole[-2] in (0, 1) or set(node.attributes["steps"]) != {1}:
            return None
        return cls(whole[-2], node.attributes["starts"][-2], count)

    def fits(self, node: Node) -> bool:
        return node.rank >= 2 and index.divides(self.length, node.shape[-2])

    def shape(self, node: Node) -> Shape:
        return replace_at(node.shape, node.rank - 2, self._runs(node) * self.count)

    def taken_from(self, node: Node) -> Node:
        *batch, _, width = node.shape
        outer = (*batch, self._runs(node))
        runs = apply(movement.reshape, node, shape=(*outer, self.length, width))
        starts, steps = (*[0] * len(outer), self.start, 0), (1,) * runs.rank
        sizes = (*outer, self.count, width)
        kept = apply(movement.slice_, runs, starts=starts, steps=steps, sizes=sizes)
        return apply(movement.reshape, kept, shape=self.shape(node))

    def _runs(self, node: Node) -> Size:
        return index.plain(index.floor_divide(node.shape[-2], self.length))


def _row_operands(node: Node, cut: _Cut) -> list[int]:
    """The places of the operands from whose row i alone the node computes its row i."""
    match node.operator:
        case reductions.matmul | quantisation.coded_matmul:
            return [0]
        case reductions.rms_norm | reductions.layer_norm:
            return [0]
        case movement.reshape | movement.assume_shape:
            (source,) = node.inputs
            return [0] if cut.fits(source) and source.shape[-1] == node.shape[-1] else []
        case operator if operator.kind is Kind.ELEMENTWISE:
            return [place for place, source in enumerate(node.inputs) if cut.fits(source)]
    return []


def _private_producers(node: Node, cut: _Cut, rewriter: Rewriter) -> list[Node]:
    """Those whose other rows nothing reads, each after its inputs."""
    found, reads, pending = [], Counter[Node](), [*node.inputs]
    while pending:
        reads[source := pending.pop()] += 1
        places = _row_operands(source, cut)
        if places and reads[source] == len(rewriter.users(source)):
            found.append(source)
            pending += dict.fromkeys(source.inputs[place] for place in places)
    return found[::-1]


def cut_before_producers(node: Node, rewriter: Rewriter) -> Node | None:
    """slice(f(x)) -> f(slice(x)), as far up as each row is computed by itself."""
    if (cut := _Cut.of(node)) is None:
        return None
    parts: dict[Node, Node] = {}
    for producer in _private_producers(node, cut, rewriter):
        inputs, attributes = list(producer.inputs), dict(producer.attributes)
        for place in _row_operands(producer, cut):
            if (source := producer.inputs[place]) not in parts:
                parts[source] = cut.taken_from(source)
            inputs[place] = parts[source]
        if producer.operator.kind is Kind.VIEW:
            attributes["shape"] = cut.shape(producer)
        parts[producer] = apply(producer.operator, *inputs, name=producer.name, **attributes)
    return parts.get(node.inputs[0])


def drop_unread_rows(graph: Graph) -> Graph:
    return rewrite(graph, cut_before_producers)
