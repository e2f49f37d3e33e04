"""The graph IR: an immutable network of typed nodes, each of which is one tensor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np

from tilewright import dtypes
from tilewright.locks import cached_property
from tilewright.loops import index
from tilewright.loops.expr import Expr, Shape, Size, Var
from tilewright.loops.notation import format_expression
from tilewright.operators.operator import Attributes, Kind, Operator
from tilewright.runtime.program import TensorInfo
from tilewright.runtime.state import State
from tilewright.tensors.evaluate import Array
from tilewright.tensors.tensor import Tensor, placeholder


def no_formula() -> NoReturn:
    raise AssertionError("This operator has no formula.")


INPUT = Operator("input", Kind.SOURCE, no_formula)
CONSTANT = Operator("constant", Kind.SOURCE, no_formula)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    operator: Operator
    shape: Shape
    dtype: str
    name: str  # of what it came from in the user's model, for messages only
    inputs: tuple[Node, ...] = ()
    attributes: Attributes = field(default_factory=dict)
    data: Array | None = None
    serial: int = field(default_factory=itertools.count().__next__)  # later nodes have greater ones

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return index.product(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.data is not None

    @property
    def scalar(self) -> Any:
        """The value of a constant with one element, or None."""
        return self.data.item() if self.data is not None and self.data.size == 1 else None

    def __reduce__(self) -> tuple[Any, ...]:
        """A model may hold constants, but no other nodes."""
        assert self.is_constant
        return constant, (self.data, self.name)

    def __repr__(self) -> str:
        return f"{self.operator} {self.name!r}: {self.dtype}{list(self.shape)}"


def constant(data: Any, name: str = "") -> Node:
    array = np.asarray(data)
    return Node(CONSTANT, array.shape, dtypes.canonical(array.dtype), name, data=array)


def apply(operator: Operator, /, *inputs: Node, name: str = "", **attributes: Any) -> Node:
    """A new node, typed by its operator's formula."""
    result, _ = instantiate(operator, inputs, attributes)
    name = name or next((node.name for node in inputs if not node.is_constant), "")
    return Node(operator, result.shape, result.dtype, name, inputs, attributes)


def instantiate(
    operator: Operator, inputs: Iterable[Node], attributes: Attributes
) -> tuple[Tensor, list[Tensor]]:
    """The operator's formula, and the placeholders that stand for its inputs there."""
    types = tuple((node.shape, node.dtype) for node in inputs)
    return _instantiate(operator, types, tuple(attributes.items()), repr(attributes))


@lru_cache(maxsize=4096)
def _instantiate(
    operator: Operator,
    types: tuple[tuple[Shape, str], ...],
    attributes: tuple[tuple[str, Any], ...],
    _spelling: str,  # tells -0.0 from 0.0
) -> tuple[Tensor, list[Tensor]]:
    placeholders = [placeholder(shape, dtype) for shape, dtype in types]
    return operator.formula(*placeholders, **dict(attributes)), placeholders


def labelled(size: Size, labels: Mapping[Any, str]) -> int | str:
    """A size in the model's own words."""
    size = index.plain(size)
    return (
        size if isinstance(size, int) else format_expression(size, lambda v: labels.get(v, v.name))
    )


@dataclass(frozen=True, eq=False)
class Requirement:
    """A condition on run-time sizes that the graph relies on."""

    condition: Expr
    message: str


# What is read from data is clamped to this magnitude, which no real size reaches.
SIZE_LIMIT = 2**50


@dataclass(frozen=True, eq=False)
class Definition:
    """A size that comes from data: an element of an int64 tensor, or a formula of other sizes."""

    size: Var
    value: Size  # with a `source`, the element's position in that
    source: Node | None = None


@dataclass(frozen=True, eq=False)
class Streaming:
    """What a graph with state asks of its stream."""

    plan: State
    buffers: tuple[Node, ...]  # the graph's last inputs
    rows: Size  # that the growing caches must have room for
    journal_length: Size


@dataclass(frozen=True, eq=False)
class Interface:
    """A model's inputs and outputs as its user sees them. The graph's own are their parts."""

    inputs: tuple[TensorInfo, ...] = ()
    outputs: tuple[TensorInfo, ...] = ()
    # Of each output whose rank varies. It has leading axes of size 1 for the rest.
    ranks: Mapping[str, Size] = field(default_factory=dict)
    draws: bool = False  # whether the state of the random operators follows those inputs
    unshared: tuple[str, ...] = ()  # as in `Program`
    state: Streaming | None = None


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Node, ...]
    outputs: Mapping[str, Node]
    sizes: Mapping[Var, str] = field(default_factory=dict)  # with the model's name for each
    requirements: tuple[Requirement, ...] = ()
    # Oldest first. What a definition reads can mention only the sizes before it.
    definitions: tuple[Definition, ...] = ()
    effects: tuple[Node, ...] = ()  # writes into a stream's caches, even if nothing reads them
    # The rest is given for a model's main graph only.
    derived: Mapping[Var, Size] = field(default_factory=dict)  # names for formulas of the `sizes`
    labels: Mapping[Var, str] = field(default_factory=dict)  # of all sizes, in inner graphs too
    interface: Interface = Interface()
    has_guesses: bool = False  # whether it requires of its sizes more than the model does
    folding_room: float = math.inf  # the bytes by which passes may still enlarge its constants

    @property
    def roots(self) -> list[Node]:
        """What is read from outside the graph. In this order, each size is known before its use."""
        sources = [definition.source for definition in self.definitions if definition.source]
        return [*sources, *self.outputs.values(), *self.effects]

    def with_roots(self, new: Mapping[Node, Node]) -> Graph:
        outputs = {name: new[node] for name, node in self.outputs.items()}
        definitions = tuple(replace(d, source=d.source and new[d.source]) for d in self.definitions)
        effects = tuple(new[node] for node in self.effects)
        return replace(self, outputs=outputs, definitions=definitions, effects=effects)

    def labelled(self, shape: Shape) -> tuple[int | str, ...]:
        return tuple(labelled(size, self.labels) for size in shape)

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node that an output needs, each after its inputs."""
        ordered: dict[Node, None] = {}
        pending = [(node, False) for node in reversed(self.roots)]
        while pending:
            node, is_ready = pending.pop()
            if is_ready:
                ordered[node] = None
            elif node not in ordered:
                pending.append((node, True))
                pending.extend((source, False) for source in reversed(node.inputs))
        return list(ordered)

    @cached_property
    def users(self) -> dict[Node, list[Node | None]]:
        """The nodes that read each node. None stands for the caller, who reads the roots."""
        users: dict[Node, list[Node | None]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for source in dict.fromkeys(node.inputs):
                users[source].append(node)
        for node in self.roots:
            users[node].append(None)
        return users

    def _type(self, node: Node) -> str:
        return f"{node.dtype}[{', '.join(map(str, self.labelled(node.shape)))}]"

    def __str__(self) -> str:
        labels = {node: f"%{node.name!r}" for node in self.inputs}
        lines = [f"input {labels[node]}: {self._type(node)}" for node in self.inputs]
        for size, formula in self.derived.items():
            lines.append(f"size {self.labels[size]} = {labelled(formula, self.labels)}")
        lines += [f"require {labelled(r.condition, self.labels)}" for r in self.requirements]
        for node in self.nodes:
            if node.is_constant:
                is_scalar = node.scalar is not None
                labels[node] = str(node.scalar) if is_scalar else self._type(node)
            elif node.operator is not INPUT:
                labels[node] = f"%{len(lines)}"
                arguments = [labels[source] for source in node.inputs]
                arguments += [f"{key}={value!r}" for key, value in node.attributes.items()]
                call = f"{node.operator}({', '.join(arguments)})"
                lines.append(f"{labels[node]}: {self._type(node)} = {call}  # {node.name!r}")
        for size, value, source in (vars(d).values() for d in self.definitions):
            text = f"{labels[source]}[{value}]" if source else labelled(value, self.labels)
            lines.append(f"size {labelled(size, self.labels)} = {text}")
        lines += [f"output {name!r} = {labels[node]}" for name, node in self.outputs.items()]
        return "\n".join(lines)
