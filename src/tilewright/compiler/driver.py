"""Compiles a user's model: once for all sizes if it can, and otherwise once for each."""

import threading
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.compiler import autotvm
from tilewright.compiler.build import build_program
from tilewright.compiler.choices import Choices
from tilewright.compiler.options import Options
from tilewright.compiler.weights import WeightPool
from tilewright.errors import Error
from tilewright.files import PathLike
from tilewright.frontends.builder import NeedsSpecialising
from tilewright.frontends.model import Model, import_graph
from tilewright.frontends.reading import Params, bound_model
from tilewright.frontends.signature import bind_inputs
from tilewright.records.autotvm import Record, is_autotvm_log, read_log
from tilewright.records.entries import Hardware
from tilewright.records.file import read_records
from tilewright.runtime import host
from tilewright.runtime.arguments import Argument, bind_sizes
from tilewright.runtime.devices.dlpack import GpuArray
from tilewright.runtime.executable import Executable, UnmetRequirement
from tilewright.runtime.memory import Array
from tilewright.runtime.module import CompiledModel
from tilewright.runtime.program import Program
from tilewright.target import Machine, portable_machines

# Each shape's program holds code and working memory, so only the latest are kept.
_MOST_SHAPES = 64


def compile_model(
    source: Any,
    options: Options,
    *,
    example_inputs: Any = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    params: Params | None = None,
    records: PathLike | None = None,
    is_portable: bool = False,
) -> CompiledModel:
    options.progress("Reading the model", 0, None)
    model = bound_model(source, example_inputs, shapes, params)
    return (_compile_portable if is_portable else compile_read)(model, options, records)


def _compile_portable(model: Model, options: Options, records: PathLike | None) -> CompiledModel:
    """The result runs the code that suits this CPU, and carries the rest along."""
    variants = compile_variants(model, options, portable_machines(options.machine), records)
    fitting = (pair for pair in variants if host.features() >= set(pair[1].platform.features))
    own, program = next(fitting, variants[-1])
    replace(options, machine=own.machine).warn_of_missing_precision()
    siblings = tuple(other for _, other in variants if other is not program)
    return _runnable(model, own, replace(program, siblings=siblings))


def compile_variants(
    model: Model,
    options: Options,
    machines: Sequence[Machine],
    records: PathLike | None,
    prefix: str = "",
) -> list[tuple[Options, Program]]:
    """Best first. Where code uses an extension that may be missing, code without it follows.

    With a `prefix`, the symbols of each differ from all others'.
    """
    variants: list[tuple[Options, Program]] = []
    pending = list(machines)
    while pending:
        machine = pending.pop(0)
        is_fallback = options.precision == "bf16" and bool(variants) and not machine.has_bfloat16
        own = replace(
            options,
            machine=machine,
            precision=None if is_fallback else options.precision,
            symbol_prefix=prefix and f"{prefix}{len(variants)}_",
        )
        program = compile_read(model, own, records).program
        variants.append((own, program))
        # Every CPU with the extension for bfloat16, whose name comes first, has the other too.
        used = sorted(machine.extensions.intersection(program.platform.features))
        if used and machine.is_portable:
            pending.insert(0, machine.with_extensions(frozenset(used[1:])))
    return variants


def compile_read(model: Model, options: Options, records: PathLike | None = None) -> CompiledModel:
    options.warn_of_missing_precision()
    if records is None:
        return _compiled(model, options)
    if is_autotvm_log(records):
        return compile_logged(model, options, read_log(records))
    found, hardware = read_records(records), Hardware.of(options.machine, options.threads)
    choices = Choices(found.choices(hardware))
    compiled = _compiled(model, replace(options, choices=choices))
    is_put_off = isinstance(compiled, _Specialising) and not choices.kernels
    found.announce(hardware, "will apply to each new shape" if is_put_off else choices.summary())
    return compiled


def compile_logged(model: Model, options: Options, log: Sequence[Record]) -> CompiledModel:
    choices = autotvm.logged_choices(log, options)
    compiled = _compiled(model, replace(options, choices=choices))
    autotvm.announce(log, choices, options)
    return compiled


def _compiled(model: Model, options: Options) -> CompiledModel:
    try:
        graph = import_graph(model)
    except NeedsSpecialising as obstacle:
        return _Specialising(model, options, general=obstacle)
    return _runnable(model, options, build_program(graph, options))


def _runnable(model: Model, options: Options, program: Program) -> CompiledModel:
    executable = Executable(program, options.threads, options.machine.device)
    return _Specialising(model, options, executable) if program.requirements else executable


def _on_host(name: str, array: Argument) -> Array:
    if isinstance(array, GpuArray):
        raise Error(f"The value of {name!r} decides the model's structure. Pass it on the CPU.")
    return array


class _Specialising:
    """Compiles the model anew for the inputs that its general program, if any, cannot serve: for
    their shapes, and for the values of those that decide a shape."""

    def __init__(
        self, model: Model, options: Options, general: Executable | NeedsSpecialising
    ) -> None:
        """`general` is the executable for any inputs, or the reason why there is none."""
        self._model, self._general = model, general
        self._options = options.unobserved()
        described = general if isinstance(general, Executable) else model.graph
        self.inputs, self.outputs = described.inputs, described.outputs
        self._executables: dict[Hashable, Executable] = {}
        self._deciding: frozenset[str] = frozenset()
        self._pool: WeightPool | None = None
        self._compiling = threading.Lock()

    @property
    def program(self) -> Program:
        if isinstance(self._general, Executable):
            return self._general.program
        advice = "Pin its sizes with shapes=, or --input-shapes"
        if self._general.inputs:
            advice = f"Bind {sorted(self._general.inputs)} with params="
        raise Error(
            f"This model is compiled anew for each input shape. {self._general} "
            f"{advice}, to get one program."
        )

    def run(
        self, arrays: Sequence[Argument], out: Mapping[str, Any] | None = None
    ) -> dict[str, Array]:
        obstacle = self._general
        if isinstance(obstacle, Executable):
            try:
                return obstacle.run(arrays, out)
            except UnmetRequirement as unmet:
                return self._specialised(arrays, unmet).run(arrays, out)
        return self._specialised(arrays, obstacle).run(arrays, out)

    def for_arrays(self, arrays: Sequence[Argument]) -> Executable:
        if not isinstance(self._general, Executable):
            return self._specialised(arrays, self._general)
        try:
            self._general.run(arrays)
        except UnmetRequirement as unmet:
            return self._specialised(arrays, unmet)
        return self._general

    def _specialised(self, arrays: Sequence[Argument], reason: Error) -> Executable:
        bind_sizes(arrays, self.inputs)
        given = {info.name: array for info, array in zip(self.inputs, arrays, strict=True)}

        def key() -> Hashable:
            return tuple(
                (a.shape, name in self._deciding and _on_host(name, a).tobytes())
                for name, a in given.items()
            )

        with self._compiling:
            if (executable := self._executables.get(key())) is None:
                executable = self._compile(given, reason)
                self._executables[key()] = executable
                if len(self._executables) > _MOST_SHAPES:
                    del self._executables[next(iter(self._executables))]
            return executable

    def _compile(self, given: Mapping[str, Any], reason: Error) -> Executable:
        model = bind_inputs(self._model, {name: array.shape for name, array in given.items()}, None)
        while True:
            try:
                values = {name: _on_host(name, given[name]).copy() for name in self._deciding}
                graph = import_graph(model, values)
                break
            except NeedsSpecialising as obstacle:
                self._deciding |= obstacle.inputs
        program = build_program(graph, self._options)
        if self._pool is None:
            general = self._general
            self._pool = WeightPool(
                general.program.weights if isinstance(general, Executable) else ()
            )
            others = f" and each value of {sorted(self._deciding)}" if self._deciding else ""
            warnings.warn(
                f"Compiling the model for each new input shape{others}. {reason}", stacklevel=5
            )
        weights = tuple(map(self._pool.shared, program.weights))
        options = self._options
        return Executable(
            replace(program, weights=weights), options.threads, options.machine.device
        )
