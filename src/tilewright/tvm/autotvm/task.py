"""`tvm.autotvm.task`: a layer of a model or a user's template, around one of our tuner's tasks."""

from __future__ import annotations

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tilewright.compiler.autotvm import workload_key
from tilewright.compiler.options import Options
from tilewright.errors import Error, ScheduleError, did_you_mean
from tilewright.frontends.model import Model
from tilewright.frontends.relay.syntax import Op
from tilewright.locks import cached_property
from tilewright.records.autotvm import Record, knobs_of
from tilewright.records.entries import Config
from tilewright.runtime.filling import stand_in_weights
from tilewright.tuner import seeds, tasks
from tilewright.tuner.network import Network
from tilewright.tuner.space import Space
from tilewright.tvm.absences import Partial
from tilewright.tvm.autotvm import space
from tilewright.tvm.autotvm.record import NamedTask
from tilewright.tvm.autotvm.space import ConfigEntity
from tilewright.tvm.autotvm.templates import TEMPLATES, Adapter, instantiate, serialised
from tilewright.tvm.models import with_params
from tilewright.tvm.target import Target, resolved
from tilewright.tvm.transform import PassContext, options_for, options_for_schedules

__all__ = ["Task", "create", "extract_from_program", "space"]

_MOST_DEFAULTS_TRIED = 100


class ConfigSpace(Partial):
    def __init__(
        self, length: int, get: Callable[[int], ConfigEntity], knobs: Mapping[str, str]
    ) -> None:
        self.length, self._get, self._knobs = length, get, knobs

    def __len__(self) -> int:
        return self.length

    def get(self, index: int) -> ConfigEntity:
        if not 0 <= index < self.length:
            raise Error(f"The space has {self.length} configs, and so no config {index}.")
        return self._get(index)

    def __repr__(self) -> str:
        lines = (f"  {n:2d} {name}: {text}\n" for n, (name, text) in enumerate(self._knobs.items()))
        return f"ConfigSpace (len={self.length}, space_map=\n{''.join(lines)})"


class Task(NamedTask, ABC):
    config_space: ConfigSpace

    def __init__(
        self, workload: tuple[Any, ...], target: Target, options: Options, own: tasks.Task
    ) -> None:
        super().__init__(workload)
        self.target, self.target_host, self.options, self.own = target, target.host, options, own
        self.flop = float(own.operations)

    @cached_property
    def searched(self) -> Space:
        return self.own.space(self.options)

    @abstractmethod
    def entity(self, config: Config) -> ConfigEntity: ...

    @abstractmethod
    def config(self, entity: ConfigEntity) -> Config: ...

    @abstractmethod
    def seeds(self, records: Sequence[Record]) -> list[int]: ...


class LayerTask(Task):
    """Its configs are those of our own templates, of which the first is the default."""

    def __init__(self, own: tasks.KernelTask, target: Target, options: Options) -> None:
        super().__init__(own.tvm_workload(options) or (), target, options, own)
        configs, values = self.searched.configs, dict[str, dict[Any, None]]()
        for name, _, value in (knob for config in configs for knob in knobs_of(config)):
            values.setdefault(name, {})[value] = None
        titles = {
            name: f"OtherOption({list(seen)}) len={len(seen)}" for name, seen in values.items()
        }
        self.config_space = ConfigSpace(len(configs), lambda n: self.entity(configs[n]), titles)

    def entity(self, config: Config) -> ConfigEntity:
        return ConfigEntity(self.searched.numbers[config], knobs_of(config))

    def config(self, entity: ConfigEntity) -> Config:
        return self.searched.configs[entity.index]

    def seeds(self, records: Sequence[Record]) -> list[int]:
        return seeds.seeds_from_log(records, self.workload, self.searched)


class TemplateTask(Task):
    """A config's index has a digit for each knob, and the first knob varies fastest."""

    def __init__(self, name: str, args: tuple[Any, ...], target: Target) -> None:
        self.func = TEMPLATES[name]
        _, first = instantiate(self.func, args, target, None)
        self._definitions = first.definitions
        titles = {n: f"{d.title} len={len(d.values)}" for n, d in self._definitions.items()}
        length = math.prod(len(definition.values) for definition in self._definitions.values())
        self.config_space = ConfigSpace(length, self._entity_at, titles)
        default = self._valid_config(args, target)
        adapter = Adapter(name, self.func, args, str(target), self._definitions, default)
        options = options_for_schedules(target)
        super().__init__((name, *args), target, options, tasks.TemplateTask.of(adapter, {}))
        self.flop = first.flop or self.flop

    def _valid_config(self, args: tuple[Any, ...], target: Target) -> ConfigEntity:
        """The one that all others are checked against."""
        draw, length = random.Random(0).randrange, self.config_space.length
        firsts = range(min(length, _MOST_DEFAULTS_TRIED))
        for index in (*firsts, *(draw(length) for _ in firsts)):
            try:
                if instantiate(self.func, args, target, self._entity_at(index))[1].valid():
                    return self._entity_at(index)
            except ScheduleError:
                continue
        return self._entity_at(0)  # tuning will say what is wrong with it

    def _entity_at(self, index: int) -> ConfigEntity:
        knobs, rest = [], index
        for name, definition in self._definitions.items():
            rest, position = divmod(rest, len(definition.values))
            knobs.append((name, definition.kind, definition.values[position]))
        return ConfigEntity(index, knobs)

    def entity(self, config: Config) -> ConfigEntity:
        index, values = 0, dict(config.knobs)
        for name, definition in reversed(self._definitions.items()):
            index = index * len(definition.values) + definition.values.index(values[name])
        return self._entity_at(index)

    def config(self, entity: ConfigEntity) -> Config:
        return Config.of(self.name, {name: value for name, _, value in entity.knobs})

    def seeds(self, records: Sequence[Record]) -> list[int]:
        fitting = (r for r in records if r.workload == self.workload and not r.error_no)
        configs = (
            # Older records give the outermost extent of a split.
            Config.of(self.name, {n: (-1, *v[1:]) if k == "sp" else v for n, k, v in record.knobs})
            for record in sorted(fitting, key=lambda record: record.rank)
        )
        return seeds.numbered(configs, self.searched)

    def instantiate(self, config: ConfigEntity) -> Any:
        return instantiate(self.func, self.args, self.target, config)[0]


def create(task_name: Any, args: Sequence[Any], target: Any, target_host: Any = None) -> Task:
    """`task_name` may also be the template itself."""
    wrapped = getattr(task_name, "__wrapped__", None)
    name = next((name for name, function in TEMPLATES.items() if function is wrapped), task_name)
    if not isinstance(name, str) or name not in TEMPLATES:
        advice = (
            did_you_mean(str(name), TEMPLATES) or " extract_from_program gives those of layers."
        )
        raise Error(f"No template of yours is called {name!r}.{advice}")
    return TemplateTask(name, serialised(args), resolved(target, target_host))


def layers_of(model: Model, options: Options) -> Network:
    """With one task for each of AutoTVM's workloads, whatever is fused into its kernels."""
    inputs = stand_in_weights(info for info in model.graph.inputs if info.is_known)
    return Network(model, options, inputs, workload_key)


def is_among(task: Task, ops: Iterable[Op | str] | None) -> bool:
    """A transposed convolution runs as a plain one, and is tuned as that."""
    names = (op.name if isinstance(op, Op) else str(op) for op in ops or ())
    words = (name.removeprefix("nn.").removesuffix("_transpose") for name in names)
    return ops is None or any(word in task.name for word in words)


def extract_from_program(
    mod: Any,
    params: Mapping[str, Any] | None,
    target: Any,
    target_host: Any = None,
    ops: Any = None,
) -> list[Task]:
    """The tasks of a build at opt_level 3, in the order of the model's layers."""
    target = resolved(target, target_host)
    options = options_for(target, PassContext(opt_level=3))
    owns = layers_of(with_params(mod, params), options).steps
    found = (LayerTask(own, target, options) for own in owns if isinstance(own, tasks.KernelTask))
    return [task for task in found if is_among(task, ops)]
