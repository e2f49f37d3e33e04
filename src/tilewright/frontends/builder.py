"""What converters build a graph with."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.graph.fold import fold_constant, fold_constants
from tilewright.graph.ir import (
    INPUT,
    SIZE_LIMIT,
    Definition,
    Graph,
    Node,
    Requirement,
    apply,
    constant,
    labelled,
)
from tilewright.graph.sizes import fold_sizes, size_values
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Expr, Shape, Size, Var
from tilewright.operators import elementwise, movement
from tilewright.operators.operator import Kind, Operator
from tilewright.tensors.evaluate import Array

# Results up to this size are folded at once, whatever the opt_level: shapes may depend on them.
_MOST_FOLDED = 1024
MOST_RANK = 32
_MOST_SIZES_READ = 4096
MOST_ELEMENTS = 2**48


class NeedsSpecialising(Error):
    """A node that cannot be converted until the sizes, and the values of `inputs`, are known."""

    def __init__(self, message: str, inputs: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.inputs = frozenset(inputs)


@dataclass
class Scope:
    """What the main graph, or one inside it, has gathered beside its nodes."""

    requirements: dict[Expr, Requirement] = field(default_factory=dict)
    definitions: list[Definition] = field(default_factory=list)
    sizes_read: dict[Node, Shape] = field(default_factory=dict)

    def graph(self, inputs: Iterable[Node], outputs: Mapping[str, Node]) -> Graph:
        requirements = tuple(self.requirements.values())
        return Graph(tuple(inputs), outputs, {}, requirements, tuple(self.definitions))


class Builder:
    def __init__(self, sizes: dict[Var, str], inputs: Iterable[Node], is_specialised: bool) -> None:
        """A program that `is_specialised` is compiled for each run's sizes anyway, so it takes the
        values of small inputs as constants wherever they decide a shape."""
        self.sizes, self._is_specialised = sizes, is_specialised
        self._small_inputs = {n for n in inputs if index.of(n.size).low <= _MOST_FOLDED}
        self.scopes = [Scope()]
        self._size_numbers = itertools.count()
        # These describe the node that is being converted.
        self.name = ""
        self.output_count = 1

    def __call__(self, operator: Operator, /, *inputs: Node | float, **attributes: Any) -> Node:
        """Apply an operator. A Python number takes the type of the last tensor among the inputs."""
        tensors = [source for source in inputs if isinstance(source, Node)]
        nodes = [n if isinstance(n, Node) else self.scalar(n, tensors[-1].dtype) for n in inputs]
        if operator.kind is Kind.ELEMENTWISE and len(nodes) > 1:
            nodes = self.broadcastable(nodes)
        node = apply(operator, *nodes, name=self.name, **attributes)
        if node.rank > MOST_RANK or index.of(node.size).low > MOST_ELEMENTS:
            raise Error(f"its result, {list(node.shape)}, is too large for any machine's memory")
        if all(node.size != source.size for source in nodes):
            self._rule_out_overflow(node.shape)
        is_small = index.of(node.size).high <= _MOST_FOLDED
        return (is_small and (fold_constant(node) or fold_sizes(node))) or node

    def _rule_out_overflow(self, shape: Shape) -> None:
        """A product of open sizes could wrap around, and so seem to need little memory."""
        open_sizes = [size for size in shape if not isinstance(size, int)]
        if len(open_sizes) > 1 or any(map(self.comes_from_data, open_sizes)):
            # An empty axis excuses nothing: strides and loops still span the others.
            spans = (arithmetic.cast(index.maximum(size, 1), "float64") for size in shape)
            count = reduce(arithmetic.multiply, spans)
            self.require(count <= MOST_ELEMENTS, "its result to fit in memory")

    def scalar(self, value: float, dtype: str) -> Node:
        return constant(
            np.array(arithmetic.constant(value, dtype).value, dtypes.to_numpy(dtype)), self.name
        )

    def reshape(self, x: Node, shape: Iterable[Size]) -> Node:
        sizes = tuple(map(index.plain, shape))
        return x if sizes == x.shape else self(movement.reshape, x, shape=sizes)

    def transpose(self, x: Node, order: Iterable[int]) -> Node:
        axes = tuple(order)
        return x if axes == tuple(range(x.rank)) else self(movement.transpose, x, order=axes)

    def move_axis(self, x: Node, source: int, destination: int) -> Node:
        order = list(range(x.rank))
        order.insert(destination % x.rank, order.pop(source))
        return self.transpose(x, order)

    @contextmanager
    def scope(self) -> Iterator[Scope]:
        self.scopes.append(Scope())
        try:
            yield self.scopes[-1]
        finally:
            self.scopes.pop()

    def folded(self, node: Node) -> Array | None:
        """The tensor's data, if it depends on nothing that a run is given."""
        if node.data is not None or next(_inputs_behind(node), None):
            return node.data
        return fold_constants(Graph((), {"": node})).outputs[""].data

    def known(self, node: Node, role: str) -> Array:
        """The data of a tensor that decides the graph's structure, such as a list of axes."""
        if (data := self.folded(node)) is None:
            raise self.obstacle(node, f"its {role} must be known when compiling")
        return data

    def obstacle(self, node: Node, message: str) -> Error:
        """The error for a tensor whose data is needed: one that specialising cures, if it does."""
        inputs = set(_inputs_behind(node))
        if inputs <= self._small_inputs and (inputs or self.sizes):
            return NeedsSpecialising(message, (source.name for source in inputs))
        return Error(f"{message}, but comes from the model's data")

    def values(self, node: Node, role: str) -> Shape:
        """The elements of an integer tensor that decides a shape.

        One that comes from data is a variable that may have any value: `size == -1` is then false
        even where a run makes it -1. Choose with `arithmetic.select`, and pass sizes to `natural`.
        """
        if not dtypes.is_integer(node.dtype):
            raise Error(f"its {role} must be integers, not {node.dtype}")
        if (values := size_values(node)) is not None:
            return values
        if (data := self.folded(node)) is not None:
            return tuple(data.ravel().tolist())
        obstacle = (
            self.obstacle(node, f"its {role} must be known") if self._is_specialised else None
        )
        if isinstance(obstacle, NeedsSpecialising):
            raise obstacle
        if self.fixed(node.size, f"number of {role}") > _MOST_SIZES_READ:
            raise Error(f"its {role} has more than {_MOST_SIZES_READ} elements")
        return self.read_sizes(node, least=-SIZE_LIMIT)

    def read_sizes(self, node: Node, least: int = 0) -> Shape:
        """A size for each element of an integer tensor. The caller vouches for their `least`."""
        for scope in self.scopes:
            if node in scope.sizes_read:
                return scope.sizes_read[node]
        wide = node if node.dtype == "int64" else self(elementwise.cast, node, dtype="int64")
        positions = range(self.fixed(node.size, "number of sizes"))
        sizes = self.scopes[-1].sizes_read[node] = tuple(
            self._define(n, wide, least) for n in positions
        )
        return sizes

    def _define(self, value: Size, source: Node | None, least: int) -> Var:
        size = Var(f"size_{next(self._size_numbers)}", start=least)
        self.scopes[-1].definitions.append(Definition(size, value, source))
        return size

    def comes_from_data(self, size: Size) -> bool:
        return not index.of(size).variables <= self.sizes.keys()

    def integers(self, node: Node, role: str) -> tuple[int, ...]:
        if not dtypes.is_integer(node.dtype):
            raise Error(f"its {role} must be integers, not {node.dtype}")
        return tuple(self.known(node, role).ravel().tolist())

    def number(self, node: Node, role: str) -> Any:
        if (data := self.known(node, role)).size != 1:
            raise Error(f"its {role} must be one number")
        return data.item()

    def fixed(self, size: Size, role: str) -> int:
        if isinstance(size, int):
            return size
        message = f"its {role}, {self.text(size)}, must be known when compiling"
        raise Error(message) if self._is_specialised else NeedsSpecialising(message)

    def text(self, size: Size) -> str:
        return str(labelled(size, self.sizes))

    def require(self, condition: Expr | bool, need: str) -> None:
        """Refuse now if the condition is false, or else have each run check it."""
        condition = arithmetic.expression(condition)
        if condition is arithmetic.FALSE:
            raise Error(f"it needs {need}")
        is_known = any(condition in scope.requirements for scope in self.scopes)
        if condition is not arithmetic.TRUE and not is_known:
            message = f"Node {self.name!r} needs {need}."
            self.scopes[-1].requirements[condition] = Requirement(condition, message)

    def require_equal(self, first: Size, second: Size, subject: str = "the sizes") -> None:
        if first != second:
            need = f"{subject} {self.text(first)} and {self.text(second)} to be equal"
            self.require(index.equal(first, second), need)

    def natural(self, size: Size, role: str) -> Size:
        """A size that must not be negative."""
        self.require(index.of(size) >= 0, f"its {role}, {self.text(size)}, to be at least 0")
        if index.of(size).low < 0 and self.comes_from_data(size):
            return self._define(size, None, least=0)  # tells the index algebra its sign
        return index.plain(size)

    def assume_shape(self, x: Node, shape: Sequence[Size]) -> Node:
        """`x`, whose sizes must equal those of `shape` when the model runs."""
        if len(shape) != x.rank:
            raise Error(f"an input of shape {list(x.shape)} must have {len(shape)} axes")
        for have, want in zip(x.shape, shape, strict=True):
            self.require_equal(have, want)
        return x if tuple(shape) == x.shape else self(movement.assume_shape, x, shape=tuple(shape))

    def broadcastable(self, nodes: Sequence[Node], skipped: int = 0) -> list[Node]:
        """Take open sizes that are broadcast together to be equal, apart from the last axes."""
        shapes = [list(node.shape) for node in nodes]
        # Where sizes differ, the fullest tensor's spelling is kept, and a constant above all.
        fullest_first = sorted(shapes, key=lambda shape: -len([s for s in shape if s != 1]))
        for axis in range(-skipped - 1, -max(map(len, shapes)) - 1, -1):
            having = [shape for shape in fullest_first if len(shape) >= -axis and shape[axis] != 1]
            constants = [shape[axis] for shape in having if isinstance(shape[axis], int)]
            for shape in having:
                if not isinstance(shape[axis], int):
                    shape[axis] = constants[0] if constants else having[0][axis]
        return [self.assume_shape(node, shape) for node, shape in zip(nodes, shapes, strict=True)]


def _inputs_behind(node: Node) -> Iterator[Node]:
    seen, pending = {node}, [node]
    while pending:
        if (node := pending.pop()).operator is INPUT:
            yield node
        pending += [source for source in node.inputs if source not in seen]
        seen.update(node.inputs)


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Error(f"axis {axis} is out of range for {rank} axes")
    return axis % rank


def normal_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    result = tuple(normal_axis(axis, rank) for axis in axes)
    if len(set(result)) < len(result):
        raise Error(f"the axes {list(result)} repeat")
    return result
