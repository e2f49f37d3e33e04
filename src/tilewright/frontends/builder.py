"""What converters build a graph with."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.frontends.ledger import Ledger, NeedsSpecialising
from tilewright.graph.fold import fold_constant, fold_constants, with_folding_room
from tilewright.graph.fusion import MOST_OPERANDS
from tilewright.graph.ir import INPUT, SIZE_LIMIT, Graph, Node, Streaming, apply, constant
from tilewright.graph.sizes import fold_sizes, size_tensor, size_values, tensor_of_sizes
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Expr, Shape, Size, Var
from tilewright.loops.rewrite import is_select
from tilewright.operators import elementwise, movement
from tilewright.operators.operator import Kind, Operator, replace_at
from tilewright.operators.reductions import matmul
from tilewright.operators.windows import convolution
from tilewright.runtime.program import DRAWS
from tilewright.tensors.evaluate import Array

# Results up to this size are folded at once, whatever the opt_level: shapes may depend on them.
_MOST_FOLDED = 1024
MOST_RANK = 32
_MOST_SIZES_READ = 4096
MOST_ELEMENTS = 2**48
# Of a concatenation. Each part's position is a sum of all the open lengths before it.
_MOST_OPEN_PARTS = 8


class Builder(Ledger):
    def __init__(
        self,
        sizes: Mapping[Var, str],
        inputs: Iterable[Node],
        is_specialised: bool,
        may_guess: bool,
    ) -> None:
        """A program that `is_specialised` is compiled for each run's sizes anyway, so it takes the
        values of small inputs as constants wherever they decide a shape."""
        super().__init__(sizes, may_guess)
        self._is_specialised = is_specialised
        self._small_inputs = {n for n in inputs if index.of(n.size).low <= _MOST_FOLDED}
        self.draws = Node(INPUT, (2,), DRAWS.dtype, DRAWS.name)  # an input, once it is read
        self.draw_count = 0
        self.streaming: Streaming | None = None  # a model with state sets it
        self.output_count = 1  # of the node that is being converted
        self.rounded_to = ""  # the attribute of that name, for the node's products

    def __call__(self, operator: Operator, /, *inputs: Node | float, **attributes: Any) -> Node:
        """Apply an operator. A Python number takes the type of the last tensor among the inputs."""
        tensors = [source for source in inputs if isinstance(source, Node)]
        nodes = [n if isinstance(n, Node) else self.scalar(n, tensors[-1].dtype) for n in inputs]
        if operator.kind is Kind.ELEMENTWISE and len(nodes) > 1:
            nodes = self.broadcastable(nodes)
        if self.rounded_to and operator in (matmul, convolution):
            attributes["rounded_to"] = self.rounded_to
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

    def concatenate(self, parts: Sequence[Node], axis: int) -> Node:
        """Many parts are joined a few at a time, since a kernel takes only so many."""
        lengths = {part.shape[axis] for part in parts if not isinstance(part.shape[axis], int)}
        most = MOST_OPERANDS if len(lengths) <= _MOST_OPEN_PARTS else _MOST_OPEN_PARTS
        if len(parts) <= most:
            return self(movement.concatenate, *parts, axis=axis)
        count = -(-len(parts) // most)
        ends = [len(parts) * number // count for number in range(count + 1)]
        runs = [self.concatenate(parts[start:stop], axis) for start, stop in pairwise(ends)]
        for number, run in enumerate(runs):
            if len(index.of(length := run.shape[axis]).variables) > 1:
                shape = replace_at(run.shape, axis, self.abbreviation(index.of(length)))
                runs[number] = self(movement.assume_shape, run, shape=shape)
        return self.concatenate(runs, axis)

    def with_short_sizes(self, x: Node) -> Node:
        """Importers apply this to each result."""
        if x.operator is movement.sizes and x.dtype != dtypes.BOOL:
            values = tuple(self.shortened(value, -SIZE_LIMIT) for value in x.attributes["values"])
            if values != x.attributes["values"]:
                return tensor_of_sizes(values, x.shape, x.dtype, x.name)
        shape = tuple(map(self.shortened, x.shape))
        return x if shape == x.shape else self(movement.assume_shape, x, shape=shape)

    def folded(self, node: Node) -> Array | None:
        """The tensor's data, if it depends on nothing that a run is given."""
        if node.data is not None or any(n.operator is INPUT for n in _nodes_behind([node])):
            return node.data
        return fold_constants(with_folding_room(Graph((), {"": node}))).outputs[""].data

    def known(self, node: Node, role: str) -> Array:
        """The data of a tensor that decides the graph's structure, such as a list of axes."""
        if (values := size_values(node)) and all(map(is_choice, values)):
            node = tensor_of_sizes(tuple(map(self.settled, values)), node.shape, node.dtype)
        if (data := self.folded(node)) is None:
            raise self.obstacle(node, f"its {role} must be known when compiling")
        return data

    def obstacle(self, node: Node, message: str) -> Error:
        """The error for a tensor whose data is needed: one that specialising cures, if it does."""
        inputs, sizes = self._run_time_causes(node)
        if inputs <= self._small_inputs and (inputs or sizes):
            return NeedsSpecialising(message, (source.name for source in inputs), sizes)
        return Error(f"{message}, but comes from the model's data")

    def _run_time_causes(self, node: Node) -> tuple[set[Node], set[str]]:
        """The inputs whose values a tensor depends on, and the names of the open sizes."""
        behind: set[Node] = set()
        variables: set[Var] = set()
        pending = [node]
        while found := set(_nodes_behind(pending)) - behind:
            behind |= found
            more, pending = self.origins(s for n in found for s in (*n.shape, *_mentioned(n)))
            variables |= more
        return {n for n in behind if n.operator is INPUT}, set(map(self.text, variables))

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
            self.define(n, wide, least) for n in positions
        )
        return sizes

    def truth(self, flag: Node) -> Expr:
        """A tensor of one bool, as a condition on sizes."""
        (value,) = map(arithmetic.expression, size_values(flag) or self.read_sizes(flag))
        if is_select(value) and set(value.operands[1:]) == {index.of(0), index.of(1)}:
            condition, when_true, _ = value.operands
            return condition if when_true is index.of(1) else arithmetic.logical_not(condition)
        return value if value.dtype == dtypes.BOOL else arithmetic.not_equal(value, 0)

    def integers(self, node: Node, role: str) -> tuple[int, ...]:
        if not dtypes.is_integer(node.dtype):
            raise Error(f"its {role} must be integers, not {node.dtype}")
        return tuple(self.known(node, role).ravel().tolist())

    def number(self, node: Node, role: str) -> Any:
        if (data := self.known(node, role)).size != 1:
            raise Error(f"its {role} must be one number")
        return data.item()

    def fixed(self, size: Size, role: str) -> int:
        size = self.settled(size) if is_choice(size) else size
        if isinstance(size, int):
            return size
        message = f"its {role}, {self.text(size)}, must be known when compiling"
        obstacle = self.obstacle(holder := size_tensor(size), message)
        # Pinning sizes may remove the branch or the loop that it comes from.
        sizes = self._run_time_causes(holder)[1]
        is_final = isinstance(obstacle, NeedsSpecialising) or not sizes
        raise obstacle if is_final else NeedsSpecialising(message, sizes=sizes)

    def assume_shape(self, x: Node, shape: Sequence[Size]) -> Node:
        """`x`, whose sizes must equal those of `shape` when the model runs."""
        if len(shape) != x.rank:
            raise Error(f"an input of shape {list(x.shape)} must have {len(shape)} axes")
        for have, want in zip(x.shape, shape, strict=True):
            self.require_equal(have, want)
        return x if tuple(shape) == x.shape else self(movement.assume_shape, x, shape=tuple(shape))

    def broadcastable(
        self, nodes: Sequence[Node], skipped: int = 0, is_guessable: bool = True
    ) -> list[Node]:
        """The nodes with one size, or a plain 1, on each axis but the last `skipped`."""
        shapes = [list(node.shape) for node in nodes]
        # Of equal sizes, the fullest tensor's spelling is kept.
        fullest_first = sorted(shapes, key=lambda shape: -len([s for s in shape if s != 1]))
        for axis in range(-skipped - 1, -max(map(len, shapes)) - 1, -1):
            having = [shape for shape in fullest_first if len(shape) >= -axis]
            if any(not isinstance(shape[axis], int) for shape in having):
                common = self.common_size([shape[axis] for shape in having], is_guessable)
                for shape in having:
                    shape[axis] = 1 if self.are_equal(shape[axis], 1) else common
        return list(map(self._stretched, nodes, map(tuple, shapes)))

    def _stretched(self, x: Node, shape: Shape) -> Node:
        if all(map(self.are_equal, x.shape, shape)):
            return self.assume_shape(x, shape)
        return self(movement.stretch, x, shape=shape)


def _nodes_behind(nodes: Iterable[Node]) -> Iterator[Node]:
    pending = list(seen := set(nodes))
    while pending:
        yield (node := pending.pop())
        pending += [source for source in node.inputs if source not in seen]
        seen.update(node.inputs)


def _mentioned(node: Node) -> list[Expr]:
    """The sizes among its attributes."""
    values = (value if isinstance(value, tuple) else (value,) for value in node.attributes.values())
    return [size for sizes in values for size in sizes if isinstance(size, Expr)]


def is_choice(size: Size) -> bool:
    """Whether it is a constant, once some conditions are decided."""
    value = arithmetic.expression(size)
    operands = value.operands[1:] if is_select(value) else value.operands
    is_number = value.dtype == dtypes.INDEX and not isinstance(value, Var)
    return is_number and all(map(is_choice, operands))


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Error(f"axis {axis} is out of range for {rank} axes")
    return axis % rank


def normal_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    result = tuple(normal_axis(axis, rank) for axis in axes)
    if len(set(result)) < len(result):
        raise Error(f"the axes {list(result)} repeat")
    return result
