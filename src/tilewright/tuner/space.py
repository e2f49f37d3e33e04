"""A task's configs, and the numbers by which searches compare them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.locks import cached_property
from tilewright.records.entries import Config
from tilewright.runtime.memory import Array


class Space:
    """A config is known by its number. The default's is 0."""

    def __init__(
        self, configs: Sequence[Config], traits: Callable[[Config], Mapping[str, float]]
    ) -> None:
        self.configs, self._traits = configs, traits
        self.numbers = {config: number for number, config in enumerate(configs)}

    def __len__(self) -> int:
        return len(self.configs)

    @cached_property
    def genes(self) -> Array:
        """A row for each config. Two entries of a column are equal where the knob is."""
        rows = [{"": config.template, **dict(config.knobs)} for config in self.configs]
        codes: dict[Any, int] = {}
        names = dict.fromkeys(name for row in rows for name in row)
        return np.array(
            [[codes.setdefault(row.get(name), len(codes)) for name in names] for row in rows]
        )

    @cached_property
    def features(self) -> dict[str, Array]:
        """Columns of logarithms, with NaN where a config's template has no such figure."""
        columns: dict[str, Array] = {}
        for number, config in enumerate(self.configs):
            figures = [(f"trait {name}", value) for name, value in self._traits(config).items()]
            for name, value in (*figures, *config.knobs, ("template", config.template)):
                for label, figure in _logarithms(name, value):
                    if label not in columns:
                        columns[label] = np.full(len(self), np.nan, np.float32)
                    columns[label][number] = figure
        # What is learnt about a step away from the default holds best for other tasks.
        return columns | {f"{name} change": column - column[0] for name, column in columns.items()}


def _logarithms(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, tuple):
        for position, part in enumerate(value):
            yield from _logarithms(f"{name} {position}", part)
    elif isinstance(value, int | float) and not isinstance(value, bool) and value > 0:
        yield name, math.log2(value)
    else:
        yield f"{name} is {value}", 1
