"""Keeps compiled decoders in the cache folder, as saved models.

A file's name stands for the source's path, the options and this compiler. Its notes hold a stamp
of each file that it was made from, so an edited source takes the place of its old entry.
"""

import hashlib
import math
import os
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import llvmlite

from tilewright.compiler.options import Progress
from tilewright.errors import Error
from tilewright.files import PathLike, cache_folder, trim_cache
from tilewright.language.hub import HubModel, is_hub_name
from tilewright.language.source import Source, read_source
from tilewright.locks import no_fork
from tilewright.runtime.archive import read_noted_program, read_program
from tilewright.runtime.program import Program
from tilewright.stamps import stamps
from tilewright.target import Machine

MOST_BYTES = 16 << 30
_FOLDER = "decoders"

Watcher = Callable[[], AbstractContextManager[Progress]]


@dataclass(frozen=True)
class Order:
    """All that decides what is compiled."""

    source: Source
    weights: str | None
    machine: Machine

    @property
    def path(self) -> Path:
        machine = self.machine
        hardware = (machine.target, machine, sorted(machine.extensions), machine.gpu)
        identity = ascii((self.source.files, self.weights, hardware, _compiler_digest()))
        return cache_folder() / _FOLDER / f"{hashlib.sha256(identity.encode()).hexdigest()}.tw"


def find(source: PathLike, weights: str | None, machine: Machine) -> tuple[Order, Program | None]:
    """With the program, if one is kept. Only a model that has none is looked up on the hub."""
    if is_hub_name(source):
        model = HubModel(str(source))
        if local := model.local_copy():
            if program := _kept_program(order := Order(local, weights, machine)):
                return order, program
        order = Order(model.downloaded(), weights, machine)
    else:
        order = Order(read_source(Path(source)), weights, machine)
    return order, _kept_program(order)


def _kept_program(order: Order) -> Program | None:
    """None if it is missing, damaged or stale."""
    try:
        program, notes = read_noted_program(order.path)
    except Error:
        return None
    if not notes or notes != stamps(notes):
        return None
    with suppress(OSError):
        os.utime(order.path)  # trimming goes by the last use
    return program


def new_program(order: Order, watcher: Watcher) -> Program:
    path = order.path
    with suppress(OSError):
        path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
    if not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)):
        with tempfile.TemporaryDirectory() as folder:
            return _built(order, Path(folder, path.name), watcher)
    program = _built(order, path, watcher)
    with suppress(OSError):
        trim_cache(f"{_FOLDER}/*", max(MOST_BYTES, path.stat().st_size))
    return program


def _built(order: Order, path: Path, watcher: Watcher) -> Program:
    """In another process, since torch and the float weights would stay in this one's memory."""
    with no_fork:
        from tilewright.tuner.worker import Failed, Worker

    with watcher() as progress, Worker(progress) as worker:
        try:
            worker.call(math.inf, _build, order, path)
        except Failed as failed:
            raise Error(
                f"Compiling {order.source.folder} failed. If it ran out of memory, use a smaller "
                f"model, or one that is quantised already. {failed.failure.message}"
            ) from None
    return read_program(path)


def _build(order: Order, path: Path) -> None:
    from tilewright.language.build import write_decoder  # only the worker loads the compiler
    from tilewright.tuner.worker import report

    write_decoder(order.source, order.weights, order.machine, path, report)


@cache
def _compiler_digest() -> str:
    """The version number would miss an edited or a newer clone."""
    root, digest = Path(__file__).parents[1], hashlib.sha256(llvmlite.__version__.encode())
    for path in sorted([*root.rglob("*.py"), *root.rglob("*.ll"), *root.rglob("prelude.*")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()
