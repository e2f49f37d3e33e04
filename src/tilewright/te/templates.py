"""A user's template: a function that asks for its knobs, and gives a schedule and its arguments."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tilewright import console
from tilewright.errors import Error
from tilewright.files import PathLike
from tilewright.records.entries import Config, Hardware, digest, frozen
from tilewright.records.file import read_records
from tilewright.runtime.pool import thread_count
from tilewright.schedule.schedule import Schedule
from tilewright.target import Machine, Target
from tilewright.tensors.tensor import Tensor, format_tensors

Knob = Callable[[str, Iterable[Any]], Any]
Template = Callable[[Knob], tuple[Schedule, list[Tensor]]]


def tuned(
    template: Template,
    records: PathLike | None = None,
    *,
    target: str | Target | None = None,
    threads: int | None = None,
    device: int | str | None = None,
) -> tuple[Schedule, list[Tensor]]:
    """The template's schedule and arguments: as tuning chose for this hardware, or the default."""
    instance = instantiate(template, {})
    if records is not None:
        found = read_records(records)
        hardware = Hardware.of(Machine(target or "llvm", device), thread_count(threads))
        choices, key = found.choices(hardware), digest(instance.description)
        if config := choices.get(key):
            instance = instantiate(template, dict(config.knobs))
        outcome = f"chose {config or 'the default'}" if key in choices else "did not match"
        console.note(*found.remarks(hardware, f"{outcome} for the template {instance.name}"))
    return instance.schedule, instance.arguments


@dataclass(frozen=True, eq=False)
class Instance:
    name: str
    schedule: Schedule
    arguments: list[Tensor]
    knobs: dict[str, tuple[Any, ...]]  # each with its values, of which the first is the default

    @property
    def default(self) -> Config:
        return Config.of(self.name, {name: values[0] for name, values in self.knobs.items()})

    @property
    def description(self) -> dict[str, Any]:
        """What keys its records. More values may be offered later without losing them."""
        formulas = format_tensors(self.schedule.outputs).splitlines()
        return {"template": self.name, "formulas": formulas, "default": dict(self.default.knobs)}


class Knobs:
    """The function `knob`. One that `settings` lacks takes its first value."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        self.offered: dict[str, tuple[Any, ...]] = {}

    def __call__(self, name: str, values: Iterable[Any]) -> Any:
        offered = self.offered[name] = _checked_values(name, values)
        if (value := self._settings.get(name, offered[0])) not in offered:
            raise Error(f"The knob {name!r} no longer offers {value!r}. Add it, or tune again.")
        return value


def instantiate(template: Template, settings: Mapping[str, Any]) -> Instance:
    knob = Knobs(settings)
    if not callable(template):
        raise Error(f"A template is a function, not {type(template).__name__}.")
    match template(knob):
        case Schedule() as schedule, [*arguments] if all(isinstance(a, Tensor) for a in arguments):
            return Instance(_name_of(template), schedule, arguments, knob.offered)
    raise Error("A template must return its schedule and a list of tensors, as in `s, [A, B]`.")


def _checked_values(name: str, values: Iterable[Any]) -> tuple[Any, ...]:
    try:
        plain = (value.tolist() if isinstance(value, np.generic) else value for value in values)
        if (distinct := tuple(dict.fromkeys(map(frozen, plain)))) and isinstance(name, str):
            return distinct
    except TypeError:
        pass
    raise Error(
        f"The knob {name!r} needs a name and a list of numbers, strings or tuples of those, as in "
        "knob('tile', [8, 4, 16])."
    )


def _name_of(template: Any) -> str:
    while isinstance(template, partial):
        template = template.func
    return str(getattr(template, "__name__", type(template).__name__))
