"""What converters build a graph with."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.graph.fold import fold_constant, fold_constants
from tilewright.graph.ir import INPUT, Graph, Node, Requirement, apply, constant, labelled
from tilewright.graph.sizes import fold_sizes, size_values
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Expr, Shape, Size, Var
from tilewright.operators import movement
from tilewright.operators.operator import Kind, Operator
from tilewright.tensors.evaluate import Array

# Results up to this size are folded at once, whatever the opt_level: shapes may depend on them.
_MOST_FOLDED = 1024
MOST_RANK = 32
MOST_ELEMENTS = 2**48


class NeedsFixedSizes(Error):
    """A node that cannot be converted while the model's sizes are open."""


class Builder:
    def __init__(self, sizes: dict[Var, str]) -> None:
        self.sizes = sizes
        self.requirements: dict[Expr, Requirement] = {}
        # These describe the ONNX node that is being converted.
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
        if sum(not isinstance(size, int) for size in shape) > 1:
            count = reduce(arithmetic.multiply, (arithmetic.cast(s, "float64") for s in shape))
            self.require(count <= MOST_ELEMENTS, "its result to fit in memory")

    def scalar(self, value: float, dtype: str) -> Node:
        return constant(np.array(arithmetic.constant(value, dtype).value, dtype), self.name)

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

    def known(self, node: Node, role: str) -> Array:
        """The data of a tensor that must not depend on anything that a run is given."""
        graph = Graph((), {role: node})
        if any(source.operator is INPUT for source in graph.nodes):
            raise Error(f"its {role} must be known when compiling. Bind that input with params=")
        if (data := fold_constants(graph).outputs[role].data) is None:
            obstacle = NeedsFixedSizes if self.sizes else Error
            raise obstacle(f"its {role} must be known when compiling")
        return data

    def values(self, node: Node, role: str) -> Shape:
        """The elements of an integer tensor that decides a shape."""
        if "int" not in node.dtype:
            raise Error(f"its {role} must be integers, not {node.dtype}")
        return size_values(node) or tuple(self.known(node, role).ravel().tolist())

    def integers(self, node: Node, role: str) -> tuple[int, ...]:
        return tuple(self.fixed(value, role) for value in self.values(node, role))

    def number(self, node: Node, role: str) -> Any:
        if (data := self.known(node, role)).size != 1:
            raise Error(f"its {role} must be one number")
        return data.item()

    def fixed(self, size: Size, role: str) -> int:
        if not isinstance(size, int):
            raise NeedsFixedSizes(f"its {role}, {self.text(size)}, must be known when compiling")
        return size

    def text(self, size: Size) -> str:
        return str(labelled(size, self.sizes))

    def require(self, condition: Expr | bool, need: str) -> None:
        """Refuse now if the condition is false, or else have each run check it."""
        condition = arithmetic.expression(condition)
        if condition is arithmetic.FALSE:
            raise Error(f"it needs {need}")
        if condition is not arithmetic.TRUE and condition not in self.requirements:
            self.requirements[condition] = Requirement(
                condition, f"Node {self.name!r} needs {need}."
            )

    def require_equal(self, first: Size, second: Size, subject: str = "the sizes") -> None:
        if first != second:
            need = f"{subject} {self.text(first)} and {self.text(second)} to be equal"
            self.require(index.equal(first, second), need)

    def natural(self, size: Size, role: str) -> Size:
        """A size that must not be negative."""
        self.require(index.of(size) >= 0, f"its {role}, {self.text(size)}, to be at least 0")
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


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Error(f"axis {axis} is out of range for {rank} axes")
    return axis % rank


def normal_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    result = tuple(normal_axis(axis, rank) for axis in axes)
    if len(set(result)) < len(result):
        raise Error(f"the axes {list(result)} repeat")
    return result
