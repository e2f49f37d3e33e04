"""Compiles a user's model: once for all sizes if it can, and otherwise once for each."""

import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.compiler.build import build_program
from tilewright.compiler.options import Options
from tilewright.compiler.weights import WeightPool
from tilewright.errors import Error
from tilewright.frontends.onnx.builder import NeedsFixedSizes
from tilewright.frontends.onnx.importer import import_graph
from tilewright.frontends.onnx.model import Model, read_model
from tilewright.frontends.onnx.signature import bind_inputs
from tilewright.frontends.torch import is_torch_module, read_module
from tilewright.runtime.arguments import bind_sizes
from tilewright.runtime.executable import Executable, UnmetRequirement
from tilewright.runtime.memory import Array
from tilewright.runtime.module import CompiledModel
from tilewright.runtime.program import Program

# Each shape's program holds code and working memory, so only the latest are kept.
_MOST_SHAPES = 64


def compile_model(
    source: Any,
    options: Options,
    *,
    example_inputs: Any = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    params: Mapping[str, Any] | None = None,
) -> CompiledModel:
    options.progress("Reading the model", 0, None)
    model = bind_inputs(_read(source, example_inputs, shapes), shapes, params)
    try:
        graph = import_graph(model)
    except NeedsFixedSizes as obstacle:
        return _PerShape(model, options, general=str(obstacle))
    executable = Executable(build_program(graph, options), options.threads)
    return _PerShape(model, options, executable) if graph.requirements else executable


def _read(source: Any, example_inputs: Any, shapes: Mapping[str, Sequence[int]] | None) -> Model:
    if is_torch_module(source):
        return read_module(source, example_inputs, shapes)
    if example_inputs is not None:
        raise Error(
            f"example_inputs= is only for a torch.nn.Module, not a {type(source).__name__}. "
            "Pin an ONNX model's sizes with shapes=."
        )
    return read_model(source)


class _PerShape:
    """Compiles the model anew for the shapes that its general program, if any, cannot serve."""

    def __init__(self, model: Model, options: Options, general: Executable | str) -> None:
        """`general` is the executable for open sizes, or the reason why there is none."""
        self._model, self._general = model, general
        self._options = Options(options.machine, options.opt_level, options.threads)
        described = model.graph if isinstance(general, str) else general
        self.inputs, self.outputs = described.inputs, described.outputs
        self._executables: dict[tuple[tuple[int, ...], ...], Executable] = {}
        self._pool: WeightPool | None = None
        self._compiling = threading.Lock()

    @property
    def program(self) -> Program:
        if isinstance(self._general, str):
            raise Error(
                f"This model is compiled anew for each input shape. {self._general} "
                "Pin its sizes with shapes=, or --input-shapes, to get one program."
            )
        return self._general.program

    def for_arrays(self, arrays: Sequence[Array]) -> Executable:
        shapes = tuple(array.shape for array in arrays)
        if executable := self._executables.get(shapes):
            return executable
        with self._compiling:
            executable = self._executables.get(shapes) or self._choose(arrays)
            self._executables[shapes] = executable
            if len(self._executables) > _MOST_SHAPES:
                del self._executables[next(iter(self._executables))]
            return executable

    def _choose(self, arrays: Sequence[Array]) -> Executable:
        if isinstance(self._general, str):
            bind_sizes(arrays, self.inputs)
            return self._specialise(arrays, self._general, ())
        try:
            self._general.demands(arrays)
        except UnmetRequirement as obstacle:
            return self._specialise(arrays, str(obstacle), self._general.program.weights)
        return self._general

    def _specialise(
        self, arrays: Sequence[Array], reason: str, known: tuple[Array, ...]
    ) -> Executable:
        shapes = {info.name: array.shape for info, array in zip(self.inputs, arrays, strict=True)}
        program = build_program(import_graph(bind_inputs(self._model, shapes, None)), self._options)
        if self._pool is None:
            self._pool = WeightPool(known)
            warnings.warn(f"Compiling the model for each new input shape. {reason}", stacklevel=5)
        weights = tuple(map(self._pool.shared, program.weights))
        return Executable(replace(program, weights=weights), self._options.threads)
