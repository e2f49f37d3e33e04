"""The kinds of record, and their JSON forms. docs/tuning-records.md describes the format."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from functools import cache
from typing import Any

from tilewright.hardware.amx import AMX_PRODUCTS
from tilewright.hardware.cores import usable_cores, usable_cpus
from tilewright.hardware.instructions import extensions_for
from tilewright.target import Machine

VERSION = 1


def digest(content: Any, length: int = 16) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:length]


@dataclass(frozen=True)
class Config:
    """One setting of a template's knobs."""

    template: str
    knobs: tuple[tuple[str, Any], ...]  # sorted by name

    @classmethod
    def of(cls, template: str, knobs: Mapping[str, Any]) -> Config:
        return cls(template, tuple((name, frozen(knobs[name])) for name in sorted(knobs)))

    def __str__(self) -> str:
        return f"{self.template}({', '.join(f'{name}={value!r}' for name, value in self.knobs)})"


def frozen(value: Any) -> Any:
    """A knob's value, with lists turned to tuples."""
    if isinstance(value, list | tuple):
        return tuple(map(frozen, value))
    if not isinstance(value, int | float | str | None):
        raise TypeError(f"a knob cannot have the value {value!r}")
    return value


@dataclass(frozen=True)
class Hardware:
    """What a measurement holds for."""

    processor: str  # empty for a GPU that is not at hand
    instructions: str
    threads: int  # 0 for a GPU

    @classmethod
    def of(cls, machine: Machine, threads: int) -> Hardware:
        if (gpu := machine.gpu) is None:
            # A verdict that was reached without AMX would take its kernels back to vectors.
            tiles = sorted(machine.extensions & extensions_for(machine.vector_unit, AMX_PRODUCTS))
            return cls(machine.cpu, " and ".join([machine.vector_unit.name, *tiles]), threads)
        opencl = "OpenCL with subgroups" if gpu.subgroup_size else "OpenCL"
        return cls(machine.gpu_name, f"sm_{gpu.architecture}" if gpu.architecture else opencl, 0)

    def serves(self, wanted: Hardware) -> bool:
        # The default was once a thread for each CPU, and is now one for each core.
        is_former_default = (self.threads, wanted.threads) == _cpus_and_cores()
        own = replace(self, threads=wanted.threads) if is_former_default else self
        return wanted in (own, replace(own, processor=""))

    def __str__(self) -> str:
        threads = f" on {self.threads} thread{'s' * (self.threads > 1)}" if self.threads else ""
        return f"{self.processor or 'a GPU'} ({self.instructions}){threads}"


@cache
def _cpus_and_cores() -> tuple[int, int]:
    return usable_cpus(), usable_cores()


class Fault(StrEnum):
    INVALID_CONFIG = "invalid config"
    COMPILE_ERROR = "compile error"
    CRASH = "crash"
    TIMEOUT = "timeout"
    WRONG_ANSWER = "wrong answer"
    DEVICE_LOST = "device lost"


@dataclass(frozen=True)
class Failure:
    kind: Fault
    message: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


@dataclass(frozen=True)
class Timing:
    """A candidate's time, and that of the default, which ran in turn with it."""

    seconds: float
    default_seconds: float

    @property
    def ratio(self) -> float:
        return self.seconds / self.default_seconds


@dataclass(frozen=True)
class TaskEntry:
    task: str
    workload: dict[str, Any]
    sizes: tuple[int, ...]  # at which the open ones were timed


@dataclass(frozen=True)
class Trial:
    task: str
    hardware: Hardware
    config: Config
    outcome: Timing | Failure

    @property
    def name(self) -> str:
        """By which the user asks for a replay."""
        return digest([self.task, asdict(self.hardware), asdict(self.config)], 10)


@dataclass(frozen=True)
class Verdict:
    """What a run chose for each of its tasks. None stands for the default."""

    hardware: Hardware
    choices: Mapping[str, Config | None]


Entry = TaskEntry | Trial | Verdict


def to_json(entry: Entry) -> dict[str, Any]:
    fields: dict[str, Any]
    match entry:
        case TaskEntry():
            fields = {"kind": "task", **asdict(entry)}
        case Trial(task, hardware, config, outcome):
            fields = {"kind": "trial", "name": entry.name, "task": task}
            fields |= {"hardware": asdict(hardware), "config": _config_json(config)}
            fields["failure" if isinstance(outcome, Failure) else "timing"] = asdict(outcome)
        case Verdict(hardware, choices):
            configs = {task: config and _config_json(config) for task, config in choices.items()}
            fields = {"kind": "verdict", "hardware": asdict(hardware), "choices": configs}
    return {"version": VERSION, **fields}


def from_json(content: Any) -> Entry:
    """Raises TypeError or ValueError for what is not a record."""
    match content:
        case {"kind": "task", "task": str(task), "workload": dict(workload), "sizes": list(sizes)}:
            return TaskEntry(task, workload, tuple(map(int, sizes)))
        case {"kind": "trial", "task": str(task), "hardware": hardware, "config": config}:
            return Trial(task, hardware_from(hardware), _config(config), _outcome(content))
        case {"kind": "verdict", "hardware": hardware, "choices": dict(choices)}:
            configs = {task: None if c is None else _config(c) for task, c in choices.items()}
            return Verdict(hardware_from(hardware), configs)
    raise ValueError("it is not a task, a trial or a verdict")


def _config_json(config: Config) -> dict[str, Any]:
    return {"template": config.template, "knobs": dict(config.knobs)}


def _config(content: Any) -> Config:
    match content:
        case {"template": str(template), "knobs": dict(knobs)}:
            return Config.of(template, knobs)
    raise ValueError("a config lacks its template or its knobs")


def hardware_from(content: Any) -> Hardware:
    match content:
        case {"processor": str(name), "instructions": str(instructions), "threads": int(threads)}:
            return Hardware(name, instructions, threads)
    raise ValueError("its hardware lacks a processor, instructions or threads")


def _outcome(content: Any) -> Timing | Failure:
    match content:
        case {"failure": {"kind": str(kind), "message": str(message)}}:
            return Failure(Fault(kind), message)
        case {
            "timing": {
                "seconds": float() | int() as own,
                "default_seconds": float() | int() as other,
            }
        }:
            if 0 < own < math.inf and 0 < other < math.inf:
                return Timing(own, other)
    raise ValueError("it has neither a failure nor two positive times")
