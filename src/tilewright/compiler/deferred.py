"""A model whose further programs are compiled when a run, or saving it, first needs them."""

import inspect
import itertools
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from tilewright.compiler.build import build_program
from tilewright.compiler.cures import cures
from tilewright.compiler.options import Options
from tilewright.compiler.weights import WeightPool
from tilewright.errors import Error
from tilewright.frontends.ledger import NeedsSpecialising
from tilewright.frontends.model import Model, first_graph, import_graph
from tilewright.frontends.signature import bind_inputs, with_defaults_open
from tilewright.graph.ir import Graph
from tilewright.locks import new_lock
from tilewright.runtime.arguments import Value, check_shape
from tilewright.runtime.compiled import CompiledModel
from tilewright.runtime.executable import Executable
from tilewright.runtime.memory import Array
from tilewright.runtime.program import Program, UnmetRequirement
from tilewright.runtime.store import Store
from tilewright.runtime.versions import first_fitting, tried

T = TypeVar("T")

FALLBACK_PREFIX = "fallback_"
# Each program holds code and working memory, so only the latest are kept.
_MOST_PROGRAMS = 64


def compile_first(model: Model, options: Options, pool: WeightPool | None = None) -> CompiledModel:
    """Compiles the program that serves the usual runs. `pool` has the weights of related ones."""
    try:
        graph = first_graph(model)
    except NeedsSpecialising as obstacle:
        return Deferred(model, options, obstacle, pool=pool)
    program = build_program(graph, options)
    program = pool.adopted(program) if pool else program
    if program.requirements or graph.has_guesses or model.graph.overridable:
        return Deferred(model, options, program, graph.has_guesses, pool)
    return Executable(program, options.threads, options.machine.device)


class Deferred:
    """A run tries the first program, then one that makes no guesses about sizes, and last one for
    its very shapes, and for the values of the inputs that decide the model's structure."""

    def __init__(
        self,
        model: Model,
        options: Options,
        first: Program | NeedsSpecialising,
        has_guesses: bool = False,
        pool: WeightPool | None = None,
    ) -> None:
        """`first` may be the reason why no program serves more than one shape."""
        self._model, self._first, self._has_guesses = model, first, has_guesses
        self._options = options.unobserved()
        described = first if isinstance(first, Program) else model.graph
        self.inputs, self.outputs = described.inputs, described.outputs
        self.overridable, self.state = model.graph.overridable, model.state
        self._pool = pool or WeightPool(first.weights if isinstance(first, Program) else ())
        versions = (first, first.fallback) if isinstance(first, Program) else ()
        self._general = [self._executable(program) for program in versions if program]
        self.has_fallback = has_guesses or len(self._general) > 1
        self._no_fallback: Error | None = None  # why there is none
        self._specialised: dict[Hashable, Executable] = {}
        self._overriding: dict[Hashable, CompiledModel] = {}
        self._deciding: frozenset[str] = frozenset()
        self._has_warned = False
        self._compiling = new_lock()
        # Is given the first program again once that has its fallback.
        self.on_fallback: Callable[[Program], None] = lambda _: None

    def __reduce__(self) -> tuple[Any, ...]:
        """The copy has the first program and any fallback, and compiles the others anew."""
        if not isinstance(self._first, Program):
            return compile_first, (self._model, self._options)
        _, *others = (executable.program for executable in self._general)
        first = replace(self._first, fallback=others[0] if others else None)
        return _restored, (self._model, self._options, first, self.has_fallback and not others)

    @property
    def program(self) -> Program:
        if isinstance(self._first, Program):
            return self._first
        heading = "This model is compiled anew for each input shape. To get one program:"
        raise Error("\n  ".join([heading, *cures(self._model, self._first)]))

    @property
    def first_executable(self) -> Executable | None:
        return next(iter(self._general), None)

    def whole_program(self) -> Program:
        first = self.program
        _, *others = (executable.program for executable in self._general_executables())
        if isinstance(reason := self._no_fallback, Error):
            advice = cures(self._model, reason) if isinstance(reason, NeedsSpecialising) else []
            heading = "The result serves only runs whose open sizes are equal where they broadcast"
            _warn("\n  ".join([f"{heading} or share a name.", *(advice or [str(reason)])]))
        overriding = first.overriding or self._with_all_defaults_open()
        return replace(first, fallback=others[0] if others else None, overriding=overriding)

    def overriding(self, names: Set[str]) -> tuple[CompiledModel, Mapping[str, Any]]:
        def compiled() -> CompiledModel:
            return compile_first(with_defaults_open(self._model, names), self._options, self._pool)

        if known := self._overriding.get(frozenset(names)):
            return known, {}
        with self._compiling:
            return _remembered(self._overriding, frozenset(names), compiled), {}

    def run(
        self,
        arrays: Sequence[Value],
        out: Mapping[str, Any] | None = None,
        turn: int | None = None,
        store: Store | None = None,
    ) -> dict[str, Any]:
        return self._served(arrays, lambda executable: executable.run(arrays, out, turn, store))

    def for_arrays(self, arrays: Sequence[Value]) -> Executable:
        return self._served(arrays, lambda executable: tried(executable, arrays))

    def _served(self, arrays: Sequence[Value], attempt: Callable[[Executable], T]) -> T:
        if isinstance(self._first, NeedsSpecialising):
            executable, reason = self._for_shapes(arrays), str(self._first)
        else:
            try:
                return first_fitting(self._general_executables(), attempt)
            except UnmetRequirement as unmet:
                try:
                    executable, reason = self._for_shapes(arrays), str(unmet)
                except Error:
                    raise unmet from None
        result = attempt(executable)
        if not self._has_warned:  # only now, since inputs that are invalid need no warning
            self._has_warned = True
            values = f" and each value of {sorted(self._deciding)}" if self._deciding else ""
            _warn(f"Compiling the model for each new input shape{values}. {reason}")
        return result

    def _general_executables(self) -> Iterator[Executable]:
        yield self._general[0]
        if self._has_guesses:
            with self._compiling:
                self._compile_fallback()
        yield from self._general[1:]

    def _compile_fallback(self) -> None:
        try:
            if self._has_guesses:
                graph = import_graph(self._model, may_guess=False)
                self._general[1:] = [fallback := self._built(graph, prefix=FALLBACK_PREFIX)]
                self.on_fallback(replace(self.program, fallback=fallback.program))
        except Error as error:
            self._no_fallback = error
        self._has_guesses = False

    def _with_all_defaults_open(self) -> Program | None:
        """But for those that decide the model's structure."""
        names, program = {info.name for info in self.overridable}, None
        while names and program is None:
            try:
                import_graph(with_defaults_open(self._model, names))
                program = self.overriding(names)[0].whole_program()
            except Error as error:
                causes = error.inputs if isinstance(error, NeedsSpecialising) else frozenset()
                closed = names.intersection(causes) or set(names)
                _warn(f"The defaults of {sorted(closed)} cannot be overridden once saved. {error}")
                names -= closed
        constants = self._model.graph.constants
        return program and replace(
            program, defaults={name: constants[name] for name in sorted(names)}
        )

    def _for_shapes(self, arrays: Sequence[Value]) -> Executable:
        given: dict[str, Any] = {}
        for info, array in zip(self.inputs, arrays, strict=True):
            if info.is_plain:
                check_shape(array, info)
                given[info.name] = array

        def key() -> Hashable:
            return tuple(
                (a.shape, name in self._deciding and _on_host(name, a).tobytes())
                for name, a in given.items()
            )

        if executable := self._specialised.get(key()):  # without waiting for another's compile
            return executable
        with self._compiling:
            if executable := self._specialised.get(key()):
                return executable
            graph = self._specialised_graph(given)  # which may add deciding inputs to the key
            return _remembered(self._specialised, key(), lambda: self._built(graph))

    def _specialised_graph(self, given: Mapping[str, Any]) -> Graph:
        model = bind_inputs(self._model, {name: array.shape for name, array in given.items()}, None)
        while True:
            try:
                values = {name: _on_host(name, given[name]).copy() for name in self._deciding}
                return import_graph(model, values, may_guess=False)
            except NeedsSpecialising as obstacle:
                if obstacle.inputs <= self._deciding or not obstacle.inputs <= given.keys():
                    raise Error(str(obstacle)) from None
                self._deciding |= obstacle.inputs

    def _built(self, graph: Graph, prefix: str = "") -> Executable:
        """An export links the first program and its fallback together, under two prefixes."""
        own = self._options.symbol_prefix
        options = replace(self._options, symbol_prefix=own and own + prefix)
        return self._executable(self._pool.adopted(build_program(graph, options)))

    def _executable(self, program: Program) -> Executable:
        return Executable(program, self._options.threads, self._options.machine.device)


def _restored(model: Model, options: Options, first: Program, has_guesses: bool) -> Deferred:
    return Deferred(model, options, first.resident(), has_guesses)


def _remembered(memory: dict[Hashable, T], key: Hashable, make: Callable[[], T]) -> T:
    if key not in memory:
        memory[key] = make()
        if len(memory) > _MOST_PROGRAMS:
            del memory[next(iter(memory))]
    return memory[key]


def _on_host(name: str, array: Value) -> Array:
    if not isinstance(array, np.ndarray):
        raise Error(f"The value of {name!r} decides the model's structure. Pass it on the CPU.")
    return array


def _warn(message: str) -> None:
    """At the first line outside this package."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    modules = (frame.f_globals.get("__name__", "") for frame in frames)  # generated code has none
    own = itertools.takewhile(lambda module: module.startswith("tilewright."), modules)
    warnings.warn(message, stacklevel=1 + len(list(own)))
