"""A model under tuning: its tasks, its sample inputs and its builds."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.compiler.build import build_program
from tilewright.compiler.choices import Choices, Naming
from tilewright.compiler.options import Options
from tilewright.errors import Error
from tilewright.frontends.ledger import NeedsSpecialising
from tilewright.frontends.model import Model, import_graph
from tilewright.frontends.signature import bind_inputs
from tilewright.records.entries import Config, TaskEntry
from tilewright.runtime.arguments import bind_sizes, check_names, dense_array
from tilewright.runtime.filling import FillMode, sample_shapes, with_missing_filled
from tilewright.runtime.memory import Array
from tilewright.runtime.program import Program, TensorInfo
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
        self.arrays = _sample_inputs(model.graph.inputs, inputs)
        try:
            self._graph = import_graph(model)
        except NeedsSpecialising as obstacle:
            if obstacle.inputs:
                raise Error(f"{obstacle} Bind {sorted(obstacle.inputs)} with params=.") from None
            pairs = zip(model.graph.inputs, self.arrays, strict=True)
            shapes = {info.name: array.shape for info, array in pairs}
            self._graph = import_graph(bind_inputs(model, shapes, None))
        start, choices = time.monotonic(), Choices({}, naming)
        self.default = build_program(self._graph, replace(options, choices=choices))
        self.build_seconds = time.monotonic() - start

        named = bind_sizes(self.arrays, self.default.inputs)
        known = {size: named[label] for size, label in self._graph.sizes.items()}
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


def _sample_inputs(expected: Sequence[TensorInfo], given: Mapping[str, Any]) -> list[Array]:
    check_names(given, [info.name for info in expected], "input", "inputs")
    arrays = {i.name: dense_array(given[i.name], i) for i in expected if i.name in given}
    sizes = bind_sizes(list(arrays.values()), [info for info in expected if info.name in arrays])
    filled = with_missing_filled(arrays, expected, sample_shapes(expected, sizes), FillMode.RANDOM)
    return [filled[info.name] for info in expected]
