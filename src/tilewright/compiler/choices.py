"""Which template a kernel gets: the default rule's, or one that tuning has chosen."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tilewright.compiler.backend import backend_for
from tilewright.compiler.options import Options
from tilewright.graph.description import describe, described_group
from tilewright.graph.fusion import Group
from tilewright.graph.ir import Node
from tilewright.kernels.workload import Template, Workload
from tilewright.kernels.written import Custom
from tilewright.loops.expr import Var
from tilewright.operators.custom import CustomOperator
from tilewright.records.entries import Config, Hardware, TaskEntry, digest
from tilewright.records.file import Records

# Gives a kernel's task, or None if it has none. Otherwise each distinct kernel is a task.
Naming = Callable[[Workload], str | None]


def default_for(workload: Workload, options: Options) -> Template:
    if isinstance(workload.operator, CustomOperator):
        return Custom.default(workload)
    return backend_for(workload.machine)._default_template(workload, options)


def candidates_for(workload: Workload, options: Options) -> dict[Config, Template]:
    if isinstance(workload.operator, CustomOperator):
        return {config_of(each): each for each in Custom.candidates(workload)}
    candidates = backend_for(workload.machine)._candidate_templates
    return {
        config_of(each): each for view in workload.views() for each in candidates(view, options)
    }


def config_of(template: Template) -> Config:
    return Config.of(type(template).__name__, template.knobs)


@dataclass(frozen=True, eq=False)
class TunableKernel:
    key: str
    description: dict[str, Any]
    sizes: list[Var]
    is_matched: bool  # whether a verdict covers it
    is_changed: bool  # and chose other than the default


class Choices:
    """Hands out the templates of a verdict, and notes which kernels asked."""

    def __init__(
        self,
        configs: Mapping[str, Config | None],
        naming: Naming | None = None,
        layers: Mapping[str, str] | None = None,
    ) -> None:
        """`configs` is keyed by task, and None stands for the default. `layers` gives a layer's
        task, for kernels that fuse other operators with it than the tuned one did."""
        self._configs, self._naming, self._layers = configs, naming, layers or {}
        self.kernels: dict[str, TunableKernel] = {}  # by symbol

    def __reduce__(self) -> tuple[Any, ...]:
        return Choices, (self._configs, self._naming, self._layers)

    def template_for(
        self, symbol: str, group: Group, workload: Workload, options: Options
    ) -> Template | None:
        if not (candidates := candidates_for(workload, options)):
            return None
        description, sizes = describe(group)
        # These decide the default, against which a candidate was measured.
        description |= {"opt_level": options.opt_level, "precision": options.precision}
        if (key := self._naming(workload) if self._naming else digest(description)) is None:
            return None
        task = key
        if key not in self._configs and self._layers and group.anchor:
            task = self._layers.get(_layer_key(group.anchor, description), key)
        config = self._configs.get(task)
        template = candidates.get(config) if config else None
        is_matched = task in self._configs and (config is None or template is not None)
        self.kernels[symbol] = TunableKernel(key, description, sizes, is_matched, bool(template))
        return template

    def summary(self) -> str:
        kernels = {kernel.key: kernel for kernel in self.kernels.values()}.values()
        matched = sum(kernel.is_matched for kernel in kernels)
        changed = sum(kernel.is_changed for kernel in kernels)
        summary = f"matched {matched} of {len(kernels)} tunable kernels, and changed {changed}"
        advice = ". They hold only for the shapes, opt_level and precision that were tuned"
        is_short = matched < len(kernels) and not self._configs.keys() <= {k.key for k in kernels}
        return summary + advice * is_short


def recorded_choices(records: Records, hardware: Hardware) -> Choices:
    """Releases differ in what they fuse, so a verdict also serves other kernels of its layer."""
    configs, layers = records.choices(hardware), {}
    for entry in (entry for entry in records.entries if isinstance(entry, TaskEntry)):
        if entry.task in configs and entry.task == digest(entry.workload):
            # A user's template has no layer, and another release may have had other operators.
            with suppress(KeyError, TypeError):
                if anchor := described_group(entry.workload)[0].anchor:
                    layers[_layer_key(anchor, entry.workload)] = entry.task
    return Choices(configs, layers=layers)


def _layer_key(anchor: Node, description: dict[str, Any]) -> str:
    """The key that the described kernel would have, if nothing were fused with its anchor."""
    return digest(description | describe(Group([anchor], anchor))[0])
