"""What the driver needs of a model, in whichever format it was written."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from tilewright.errors import Error, refusing_excess
from tilewright.files import Sources
from tilewright.frontends.boundary import Outputs, input_value
from tilewright.frontends.builder import Builder
from tilewright.frontends.ledger import NeedsSpecialising
from tilewright.frontends.values import Value
from tilewright.graph.ir import INPUT, Graph, Interface, Node, constant
from tilewright.loops.expr import Var
from tilewright.runtime.memory import Array
from tilewright.runtime.program import TensorInfo, input_parts
from tilewright.runtime.state import State


@dataclass(frozen=True, eq=False)
class Signature:
    inputs: tuple[TensorInfo, ...]  # without those that are bound to a constant
    outputs: tuple[TensorInfo, ...]  # as far as the model declares them
    constants: Mapping[str, Any]  # arrays; a bound input may also be a sequence, or None
    unranked: frozenset[str]  # the inputs for which the model gives no shape at all
    # The constants that are also inputs, so that a run may override them.
    overridable: tuple[TensorInfo, ...] = field(default=(), kw_only=True)


@dataclass(frozen=True, eq=False)
class Model(ABC):
    graph: Signature
    sources: Sources = field(default_factory=dict, kw_only=True)  # which no output may replace

    @property
    def conditional_inputs(self) -> tuple[str, ...]:
        """Those that only the sides of branches read. A run that takes another side may pass
        anything for them, so they do not share their sizes with other inputs."""
        return ()

    @property
    def state(self) -> State | None:
        return None

    @abstractmethod
    def convert(self, build: Builder, inputs: Sequence[Any]) -> Mapping[str, Value]:
        """The outputs by name, from a value for each input."""


@refusing_excess("The model")
def import_graph(
    model: Model, values: Mapping[str, Array] | None = None, may_guess: bool = True
) -> Graph:
    """`values`, even if empty, asks for a graph that is specialised: it has these for inputs.

    One that `may_guess` takes sizes with one name, and sizes that broadcast, to be equal.
    """
    infos = model.graph.inputs if may_guess else _with_distinct_sizes(model.graph.inputs)
    unshared = model.conditional_inputs if may_guess else ()
    build, inputs = start_graph(input_parts(infos, unshared), values is not None, may_guess)
    for node, part in zip(inputs, input_parts(infos, ()), strict=True):
        pairs = zip(node.shape, part.shape, strict=True)
        build.labels |= {size: str(label) for size, label in pairs if isinstance(size, Var)}
    given = (constant(values[n.name], n.name) if values and n.name in values else n for n in inputs)
    arguments = [input_value(build, i, given, i.name in model.graph.unranked) for i in infos]
    outputs = Outputs(build, model.convert(build, arguments), model.graph.outputs)
    draws, state = build.draw_count > 0, build.streaming
    inputs += [*[build.draws] * draws, *(state.buffers if state else ())]
    return replace(
        build.scopes[0].graph(inputs, outputs.nodes),
        sizes=build.sizes,
        derived=build.derived,
        labels=build.labels,
        interface=Interface(infos, outputs.infos, outputs.ranks, draws, unshared, state),
        has_guesses=build.has_guessed or infos != _with_distinct_sizes(infos),
    )


def first_graph(model: Model) -> Graph:
    try:
        return import_graph(model)
    except NeedsSpecialising:
        raise
    except Error:
        with suppress(Error):  # the sizes that share a name may never be equal
            return import_graph(model, may_guess=False)
        raise


def start_graph(
    described: Sequence[TensorInfo], is_specialised: bool = False, may_guess: bool = True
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
    return Builder(labels, inputs, is_specialised, may_guess), inputs


def _with_distinct_sizes(inputs: Sequence[TensorInfo]) -> tuple[TensorInfo, ...]:
    """Only the first axis that has a name keeps it."""
    seen: set[int | str] = set()

    def renamed(name: str, axis: int, size: int | str) -> int | str:
        while isinstance(size, str) and size in seen:
            size = own if size != (own := f"{name}[{axis}]") else f"{size}'"
        seen.add(size)
        return size

    return tuple(
        replace(i, shape=tuple(renamed(i.name, *entry) for entry in enumerate(i.shape)))
        if i.is_plain
        else i
        for i in inputs
    )


def _size_variables(inputs: Iterable[TensorInfo]) -> Mapping[str, Var]:
    """A variable for each open size. Its name is plain and unique, since code is keyed by it."""
    labels = dict.fromkeys(size for info in inputs for size in info.shape if isinstance(size, str))
    return {
        label: Var(f"{re.sub('[^A-Za-z]+', '_', label)[:24]}{number}")
        for number, label in enumerate(labels)
    }
