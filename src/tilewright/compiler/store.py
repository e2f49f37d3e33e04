"""Keeps compiled models in the cache, so that a second compile is a load.

A model is known by its content, and never by a path or a date. An ONNX file is looked up before it
is parsed, which spares importing `onnx` and the compiler. Any other model is read first.
"""

from __future__ import annotations

import json
import operator
import os
import pickle
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilewright import console
from tilewright.cache import Entry, Kind, digest, is_on
from tilewright.compiler.crew import Crew
from tilewright.compiler.kept import Kept
from tilewright.compiler.options import Options
from tilewright.errors import Error
from tilewright.files import PathLike, Sources, check_outputs, titled
from tilewright.frontends.files import Bytes, OnnxFile, is_relay_file
from tilewright.locks import no_fork
from tilewright.plugins import BUILT_IN, CUSTOM_OPERATORS
from tilewright.records.entries import Hardware
from tilewright.records.reading import AnyRecords, read_any_records
from tilewright.runtime.archive import read_noted_program, write_program
from tilewright.runtime.compiled import CompiledModel
from tilewright.runtime.program import Program, TensorInfo
from tilewright.runtime.versions import runnable

if TYPE_CHECKING:
    from tilewright.frontends.model import Model

# A model of this size has kernels enough to repay starting other processes ahead of need.
_LEAST_SHARED_BYTES = 1 << 20


@dataclass(frozen=True)
class Wanted:
    """A model, as `tw.compile` takes it."""

    source: Any
    example_inputs: Any = None
    shapes: Mapping[str, Sequence[int]] | None = None
    params: Mapping[str, Any] | PathLike | None = None
    state: Mapping[str, str] | str | None = None

    def read(self) -> Model:
        with no_fork:
            from tilewright.frontends.reading import bound_model

        return bound_model(self.source, self.example_inputs, self.shapes, self.params, self.state)


def load_or_compile(
    wanted: Wanted,
    options: Options,
    records: PathLike | None = None,
    *,
    is_portable: bool = False,
    outputs: Sequence[PathLike | None] = (),
) -> tuple[CompiledModel, Sources]:
    """Also gives the files that it was made from, which none of the `outputs` may replace."""
    options.progress("Reading the model", 0, None)
    # Loading would give neither the code for other CPUs nor the dumps.
    is_kept = is_on() and not (is_portable or options.dumps) and options.machine.kind in BUILT_IN
    known = _known_file(wanted) if is_kept else None
    if known and _may_need_users_code(known.file.content):
        is_kept, known = False, None
    shelf = _Shelf(options, read_any_records(records))
    if known:
        # Copies, since it may be read long after the caller has changed them.
        wanted = Wanted(known.file, shapes=deepcopy(wanted.shapes), state=deepcopy(wanted.state))
        if compiled := shelf.load(known.identity(), wanted.read):
            check_outputs(outputs, known.file.sources)
            return compiled, {**known.file.sources, **titled("records", records)}
    with Crew(options.threads) as crew:
        _start_if_large(crew, known)
        model = wanted.read()
        _start_if_large(crew, known)  # only now is any external data known
        check_outputs(outputs, model.sources)
        identity = known.identity_once_read() if known else _pickled(model) if is_kept else None
        compiled = shelf.load(identity, lambda: model)
        compiled = compiled or shelf.compile(identity, model, crew, is_portable)
    return compiled, {**model.sources, **titled("records", records)}


def _may_need_users_code(content: Any) -> bool:
    """Whether the bytes mention a custom operator. No key could say what its function does."""
    types = (name.rpartition(".")[2] for name in CUSTOM_OPERATORS)
    return any(re.search(re.escape(name.encode()), content) for name in types)


def _start_if_large(crew: Crew, known: _KnownFile | None) -> None:
    if known and known.byte_count >= _LEAST_SHARED_BYTES:
        crew.start()


class _KnownFile:
    """Only parsing tells which files hold a model's external data, so the cache keeps that list."""

    def __init__(self, file: OnnxFile, settings: str) -> None:
        self.file, self._settings, own = file, settings, digest(file.content)
        self._listing, self._digests = Entry.of(Kind.MODEL, f"data of {own}"), {Path(): own}

    @property
    def byte_count(self) -> int:
        return len(self.file.content) + sum(map(len, self.file.data.contents.values()))

    def identity(self) -> str | None:
        """None if the file is new, or lacks some of its data."""
        if (listed := self._listing.read()) is None:
            return None
        if (locations := json.loads(listed)) and self.file.data.folder is None:
            return None
        try:
            return self._identity(list(map(Path, locations)))
        except OSError:
            return None

    def identity_once_read(self) -> str:
        locations = list(self.file.data.contents)
        self._listing.write(json.dumps([path.as_posix() for path in locations]).encode())
        return self._identity(locations)

    def _identity(self, locations: Sequence[Path]) -> str:
        for location in locations:
            if location not in self._digests:
                self._digests[location] = digest(self.file.data.content(location).data)
        return " ".join([*self._digests.values(), self._settings])


def _known_file(wanted: Wanted) -> _KnownFile | None:
    source = wanted.source
    is_onnx = isinstance(source, str | os.PathLike) and not is_relay_file(source)
    if is_onnx or isinstance(source, Bytes):
        if wanted.example_inputs is None and wanted.params is None:
            with suppress(TypeError, ValueError):  # reading will make sense of them, or refuse
                settings = json.dumps([wanted.shapes, wanted.state], default=operator.index)
                return _KnownFile(OnnxFile.read(source), settings)
    return None


def _pickled(model: Model) -> str | None:
    """The digest of a pickle, which spells out all that the model holds. It is never stored."""
    arrays: list[pickle.PickleBuffer] = []
    try:
        outline = pickle.dumps(replace(model, sources={}), 5, buffer_callback=arrays.append)
    except RecursionError:  # a deep Relay expression
        return None
    if _may_need_users_code(outline):
        return None
    return digest(memoryview(outline), *(array.raw() for array in arrays))


class _Shelf:
    """The cache's models for one choice of options and records."""

    def __init__(self, options: Options, records: AnyRecords | None) -> None:
        self._options, self._records = options, records

    def load(self, identity: str | None, read: Callable[[], Model]) -> CompiledModel | None:
        if identity is None or not (found := read_kept(entry := self._entry(identity))):
            return None
        (program, notes), options = found, self._options
        options.warn_of_missing_precision()
        console.note(*notes["remarks"])
        loaded = runnable(program, options.threads, options.machine.device)
        if not notes["is_deferred"]:
            return loaded
        has_guesses = notes["has_fallback"] and not program.fallback

        def revive() -> CompiledModel:
            with no_fork:
                from tilewright.compiler.deferred import Deferred
                from tilewright.compiler.driver import with_records

            revived = Deferred(read(), with_records(options, self._records), program, has_guesses)
            revived.on_fallback = partial(_keep, entry, notes)
            return revived

        overridable = (TensorInfo(**i | {"shape": tuple(i["shape"])}) for i in notes["overridable"])
        return Kept(loaded, tuple(overridable), has_guesses, revive)

    def compile(
        self, identity: str | None, model: Model, crew: Crew, is_portable: bool
    ) -> CompiledModel:
        with no_fork:
            from tilewright.compiler.deferred import Deferred
            from tilewright.compiler.driver import compile_portable, compile_remarking

        options = replace(self._options, crew=crew)
        if is_portable:
            return compile_portable(model, options, self._records)
        compiled, remarks = compile_remarking(model, options, self._records)
        crew.close()
        if identity is not None and compiled.first_executable:
            entry = self._entry(identity)
            notes = {
                "remarks": remarks,
                "is_deferred": isinstance(compiled, Deferred),
                "has_fallback": compiled.has_fallback,
                "overridable": list(map(asdict, compiled.overridable)),
            }
            _keep(entry, notes, compiled.program)
            if isinstance(compiled, Deferred):
                compiled.on_fallback = partial(_keep, entry, notes)
        return compiled

    def _entry(self, identity: str) -> Entry:
        options, records = self._options, self._records
        tuning = (
            None if records is None else (records, Hardware.of(options.machine, options.threads))
        )
        return model_entry(ascii((identity, options.identity, tuning)))


def model_entry(identity: str) -> Entry:
    return Entry.of(Kind.MODEL, f"{_onnx_version()} {identity}")


@cache
def _onnx_version() -> str:
    """Operators without a converter are expanded from that package's functions."""
    with no_fork:  # it imports a parser
        return metadata.version("onnx")


def read_kept(entry: Entry) -> tuple[Program, dict[str, Any]] | None:
    """The program and its notes, unless it is missing or damaged."""
    with suppress(Error):
        program, notes = read_noted_program(entry.path)
        if notes.get("key") == entry.key:
            entry.mark_used()
            return program, notes
    return None


def _keep(entry: Entry, notes: Mapping[str, Any], program: Program) -> None:
    if entry.has_room(size := program.byte_count):
        with suppress(Error):
            write_program(program, entry.path, {**notes, "key": entry.key}, is_private=True)
            entry.mark_added(size)
