"""Keeps compiled decoders in the cache.

Their sources run to gigabytes and are not needed again, so unlike other models they are known by
their paths. An entry's notes hold a stamp of each file that it was made from, and an edited source
takes the place of its old entry.
"""

import math
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from tilewright import cache
from tilewright.compiler.options import Progress
from tilewright.compiler.store import model_entry, read_kept
from tilewright.errors import Error
from tilewright.files import PathLike
from tilewright.language.hub import HubModel, is_hub_name
from tilewright.language.source import Source, read_source
from tilewright.runtime.archive import read_program, write_program
from tilewright.runtime.program import Program
from tilewright.stamps import stamps
from tilewright.target import Machine
from tilewright.worker import Failed, Worker, report

_BUILDER = "tilewright.language.build"

Watcher = Callable[[], AbstractContextManager[Progress]]


@dataclass(frozen=True)
class Order:
    """All that decides what is compiled."""

    source: Source
    weights: str | None
    machine: Machine

    @property
    def entry(self) -> cache.Entry:
        return model_entry(ascii((self.source.files, self.weights, self.machine.identity)))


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
    if not cache.is_on() or not (found := read_kept(order.entry)):
        return None
    program, notes = found
    return program if notes["stamps"] == stamps(notes["stamps"]) else None


def new_program(order: Order, watcher: Watcher) -> Program:
    entry = order.entry
    if not entry.has_room(0):
        with tempfile.TemporaryDirectory() as folder:
            return _built(order, Path(folder, entry.path.name), watcher)
    program = _built(order, entry.path, watcher)
    if program.byte_count > entry.kind.most_bytes:  # or it would push out all others first
        with suppress(OSError):
            entry.path.unlink()
    entry.mark_added(program.byte_count)
    return program


def _built(order: Order, path: Path, watcher: Watcher) -> Program:
    """In another process, since torch and the float weights would stay in this one's memory."""
    with watcher() as progress, Worker(_BUILDER, progress) as worker:
        try:
            worker.call(math.inf, _build, order, path)
        except Failed as failed:
            raise Error(
                f"Compiling {order.source.folder} failed. If it ran out of memory, use a smaller "
                f"model, or one that is quantised already. {failed.failure.message}"
            ) from None
    return read_program(path)


def _build(order: Order, path: Path) -> None:
    from tilewright.language.build import build_decoder  # only the worker loads the compiler

    program, made_from = build_decoder(order.source, order.weights, order.machine, report)
    write_program(program, path, {"key": order.entry.key, "stamps": made_from}, is_private=True)
