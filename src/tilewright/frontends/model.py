"""What the driver needs of a model, in whichever format it was written."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.frontends.builder import Builder
from tilewright.graph.ir import INPUT, Graph, Node, constant
from tilewright.loops.expr import Var
from tilewright.runtime.memory import Array
from tilewright.runtime.program import TensorInfo


@dataclass(frozen=True, eq=False)
class Signature:
    inputs: tuple[TensorInfo, ...]  # without those that are bound to a constant
    outputs: tuple[TensorInfo, ...]  # as far as the model declares them
    constants: Mapping[str, Array]
    unranked: frozenset[str]  # the inputs for which the model gives no shape at all


@dataclass(frozen=True, eq=False)
class Model(ABC):
    graph: Signature

    @abstractmethod
    def convert(self, build: Builder, inputs: Sequence[Node]) -> dict[str, Node]:
        """The outputs by name."""


def import_graph(model: Model, values: Mapping[str, Array] | None = None) -> Graph:
    """`values`, even if empty, asks for a graph that is specialised: it has these for inputs."""
    build, inputs = start_graph(model.graph.inputs, is_specialised=values is not None)
    given = [constant(values[n.name], n.name) if values and n.name in values else n for n in inputs]
    outputs = model.convert(build, given)
    return replace(build.scopes[0].graph(inputs, outputs), sizes=build.sizes)


def start_graph(
    described: Sequence[TensorInfo], is_specialised: bool = False
) -> tuple[Builder, list[Node]]:
    variables = _size_variables(described)
    inputs = [
        Node(
            INPUT,
            tuple(variables[s] if isinstance(s, str) else s for s in info.shape),
            info.dtype,
            info.name,
        )
        for info in described
    ]
    labels = {variable: label for label, variable in variables.items()}
    return Builder(labels, inputs, is_specialised), inputs


def _size_variables(inputs: Iterable[TensorInfo]) -> Mapping[str, Var]:
    """A variable for each open size. Its name is plain and unique, since code is keyed by it."""
    labels = dict.fromkeys(size for info in inputs for size in info.shape if isinstance(size, str))
    return {
        label: Var(f"{re.sub('[^A-Za-z]+', '_', label)[:24]}{number}")
        for number, label in enumerate(labels)
    }
