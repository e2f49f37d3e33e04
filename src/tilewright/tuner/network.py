"""A model under tuning: its tasks, its sample inputs and its builds."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.compiler.build import build_program
from tilewright.compiler.choices import Choices, Naming
from tilewright.compiler.options import Options
from tilewright.errors import Error
from tilewright.frontends.ledger import NeedsSpecialising
from tilewright.frontends.model import Model, first_graph, import_graph
from tilewright.frontends.signature import bind_inputs, with_defaults_open
from tilewright.graph.ir import Graph
from tilewright.loops import index
from tilewright.loops.expr import Const, Var
from tilewright.loops.rewrite import substitute
from tilewright.records.entries import Config, TaskEntry
from tilewright.runtime.arguments import Value, bind_sizes, check_names, check_shape, host_value
from tilewright.runtime.filling import FillMode, sample_shapes, with_missing_filled
from tilewright.runtime.program import Program, UnequalSizes, input_parts, shown
from tilewright.runtime.state import CAPACITY, STREAM_SIZES
from tilewright.runtime.store import Store, with_room
from tilewright.runtime.structures import taken_apart
from tilewright.tuner.tasks import KernelTask, Task


class Network:
    def __init__(
        self,
        model: Model,
        options: Options,
        inputs: Mapping[str, Any],
        naming: Naming | None = None,
    ) -> None:
        self._options, self._naming = options, naming
        described = shown(model.graph.inputs, model.state) + model.graph.overridable
        check_names(inputs, [info.name for info in described], "input", "inputs")
        model = with_defaults_open(model, inputs)
        self.arrays = _sample_inputs(model, inputs)
        self._graph = _serving_graph(model, self.arrays)
        start, choices = time.monotonic(), Choices({}, naming)
        self.default = build_program(self._graph, replace(options, choices=choices))
        self.build_seconds = time.monotonic() - start

        known = _input_sizes(self._graph, self.arrays)
        weight_bytes = sum(map(len, self.default.weights))
        place = options.machine.gpu.kind if options.machine.gpu else "cpu"
        tasks: dict[str, Task] = {}
        self.steps: dict[Task, list[int]] = defaultdict(list)  # the calls of each task's kernel
        for number, step in enumerate(self.default.steps):
            kernel = choices.kernels.get(step.symbol)
            # A kernel whose sizes come from the data cannot be timed alone.
            if kernel and step.place == place and known.keys() >= set(kernel.sizes):
                if kernel.key not in tasks:
                    sizes = tuple(known[size] for size in kernel.sizes)
                    entry = TaskEntry(kernel.key, kernel.description, sizes)
                    tasks[kernel.key] = KernelTask.of(entry, options, weight_bytes)
                self.steps[tasks[kernel.key]].append(number)

    def build(self, configs: Mapping[Task, Config]) -> Program:
        choices = Choices(
            {task.entry.task: config for task, config in configs.items()}, self._naming
        )
        return build_program(self._graph, replace(self._options, choices=choices))


def _sample_inputs(model: Model, given: Mapping[str, Any]) -> list[Value]:
    """Any state is as it starts."""
    expected = shown(model.graph.inputs, model.state)
    values = {i.name: host_value(given[i.name], i) for i in expected if i.name in given}
    sizes: dict[str, int] = {}
    for info in reversed(expected):  # so that the first size of a name counts
        if isinstance(array := values.get(info.name), np.ndarray):
            check_shape(array, info)
            sizes |= {
                s: n for s, n in zip(info.shape, array.shape, strict=True) if isinstance(s, str)
            }
    shapes = sample_shapes([info for info in expected if info.name not in values], sizes)
    filled = with_missing_filled(values, expected, shapes, FillMode.RANDOM)
    if model.state:
        filled |= Store(model.state, filled).swapped
    return [filled.get(info.name) for info in model.graph.inputs]


def _serving_graph(model: Model, arrays: Sequence[Value]) -> Graph:
    """That of the program which a run with these inputs would use."""
    try:
        graph = first_graph(model)
        if graph.has_guesses and not _fits(graph, arrays):
            return import_graph(model, may_guess=False)
        return graph
    except NeedsSpecialising as obstacle:
        if obstacle.inputs:
            raise Error(f"{obstacle} Bind {sorted(obstacle.inputs)} with params=.") from None
        pairs = zip(model.graph.inputs, arrays, strict=True)
        shapes = {info.name: x.shape for info, x in pairs if isinstance(x, np.ndarray)}
        return import_graph(bind_inputs(model, shapes, None))


def _fits(graph: Graph, arrays: Sequence[Value]) -> bool:
    """As far as the inputs' shapes tell."""
    try:
        sizes = _input_sizes(graph, arrays)
    except UnequalSizes:
        return False
    conditions = (substitute(requirement.condition, sizes) for requirement in graph.requirements)
    return all(not isinstance(condition, Const) or condition.value for condition in conditions)


def _input_sizes(graph: Graph, arrays: Sequence[Value]) -> dict[Var, int]:
    """And those that are derived from them."""
    inputs = graph.interface.inputs
    named = bind_sizes(taken_apart(arrays, inputs), input_parts(inputs, graph.interface.unshared))
    named |= dict.fromkeys(STREAM_SIZES, 0)
    sizes = {size: named[label] for size, label in graph.sizes.items()}
    for size, formula in graph.derived.items():
        sizes[size] = int(substitute(index.of(formula), sizes).low)
    if state := graph.interface.state:
        (capacity,) = (size for size, label in graph.sizes.items() if label == CAPACITY)
        sizes[capacity] = with_room(int(substitute(index.of(state.rows), sizes).low))
    return sizes
