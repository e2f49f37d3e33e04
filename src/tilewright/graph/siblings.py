"""Merges the products that share their left operand, such as a layer's queries, keys and values.

    x @ v + a,  x @ w + b   ->   two slices of  x @ [v, w] + [a, b]

With few rows a product is short, so that starting it and preparing x are much of its time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.graph.ir import Graph, Node, apply, constant
from tilewright.graph.moves import Moves, only_rearranges
from tilewright.graph.rewrite import Rewriter, rewrite
from tilewright.operators.elementwise import add
from tilewright.operators.movement import slice_
from tilewright.operators.quantisation import coded_matmul
from tilewright.operators.reductions import matmul


@dataclass(frozen=True, eq=False)
class _Layer:
    """A product with constant weights of its own, and the bias that its only reader adds."""

    product: Node
    bias: Node | None

    @classmethod
    def of(cls, node: Node, graph: Graph) -> _Layer | None:
        if node.operator not in (matmul, coded_matmul) or not dtypes.is_float(node.dtype):
            return None
        # Weights that another node reads too would be stored twice.
        if not all(x.is_constant for x in node.inputs[1:]) or graph.users[node.inputs[1]] != [node]:
            return None
        reader, *others = graph.users[node]
        if others or reader is None or reader.operator is not add or reader.shape != node.shape:
            return cls(node, None)
        bias = reader.inputs[1]
        is_by_column = bias.is_constant and all(size == 1 for size in bias.shape[:-1])
        return cls(node, bias if is_by_column else None)

    @property
    def columns(self) -> Any:
        return self.product.shape[-1]

    @property
    def family(self) -> Hashable:
        """Equal for the layers that can be merged."""
        left, *weights = self.product.inputs
        types = tuple((weight.shape[:-1], weight.dtype) for weight in weights)
        return self.product.operator, left, types, repr(self.product.attributes)

    @property
    def addends(self) -> Any:
        """Adding -0 changes no number, not even -0."""
        nothing = np.array(-0.0, dtypes.to_numpy(self.product.dtype))
        values: Any = nothing if self.bias is None else self.bias.data
        return np.broadcast_to(values.reshape(-1), self.columns)


def _side_by_side(arrays: Iterable[Any]) -> Node:
    return constant(np.concatenate(list(arrays), axis=-1))


def _merged(left: Node, layers: Sequence[_Layer]) -> Node:
    first = layers[0].product
    alike = zip(*(layer.product.inputs[1:] for layer in layers), strict=True)
    weights = (_side_by_side(part.data for part in parts) for parts in alike)
    product = apply(first.operator, left, *weights, name=first.name, **first.attributes)
    if all(layer.bias is None for layer in layers):
        return product
    return apply(add, product, _side_by_side(layer.addends for layer in layers))


class _Merger:
    def __init__(self, graph: Graph) -> None:
        self._families: dict[Hashable, list[_Layer]] = defaultdict(list)
        # By their weights, which stay the same nodes while the others are rebuilt.
        self._layers: dict[Node, _Layer] = {}
        for layer in filter(None, (_Layer.of(node, graph) for node in graph.nodes)):
            self._families[layer.family].append(layer)
            self._layers[layer.product.inputs[1]] = layer
        self._merged: dict[Hashable, Node] = {}
        self._wholes: set[Node] = set()

    def take_columns(self, node: Node, _: Rewriter) -> Node | None:
        """A layer, with its bias if it has one -> its columns of the merged product."""
        product = node.inputs[0] if node.operator is add else node
        layer = self._layers.get(product.inputs[1]) if len(product.inputs) > 1 else None
        if layer is None or (layer.bias is None) != (node is product):
            return None
        if len(siblings := self._families[layer.family]) == 1:
            return None
        if layer.family not in self._merged:
            self._merged[layer.family] = _merged(product.inputs[0], siblings)
        self._wholes.add(whole := self._merged[layer.family])
        start = sum(sibling.columns for sibling in siblings[: siblings.index(layer)])
        starts, steps = (*[0] * (node.rank - 1), start), (1,) * node.rank
        return apply(slice_, whole, name=node.name, starts=starts, steps=steps, sizes=node.shape)

    def read_in_place(self, node: Node, rewriter: Rewriter) -> Node | None:
        """Each reader gets a slice of its own, since one that two kernels read would be copied."""
        if only_rearranges(node):
            return None
        inputs = tuple(
            moves.repeat_on(moves.source, rewriter) if moves.source in self._wholes else source
            for source, moves in ((source, Moves.behind(source)) for source in node.inputs)
        )
        return None if inputs == node.inputs else replace(node, inputs=inputs)


def merge_sibling_products(graph: Graph) -> Graph:
    merger = _Merger(graph)
    return rewrite(graph, merger.take_columns, merger.read_in_place)
