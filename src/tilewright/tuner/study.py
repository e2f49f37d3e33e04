"""What is known of one task so far."""

import math
import statistics
from collections.abc import Callable

from tilewright.locks import cached_property
from tilewright.records.entries import Config, Failure, Fault, Trial
from tilewright.tuner.space import Space
from tilewright.tuner.tasks import Task

_RECENT_TRIALS = 24


class Study:
    def __init__(self, task: Task, make_space: Callable[[], Space]) -> None:
        self.task, self._make_space = task, make_space
        self.trials: list[Trial] = []
        # Each config's latest time as a multiple of the default's, which is infinite if it failed.
        self.ratios: dict[Config, float] = {task.default: 1.0}
        self.bests = [1.0]  # the least of them after each trial
        self.seeds: list[int] = []  # the numbers of configs to try first
        self._default_times: list[float] = []

    @cached_property
    def space(self) -> Space:
        return self._make_space()

    def add(self, trial: Trial) -> None:
        outcome = trial.outcome
        if not isinstance(outcome, Failure):
            self._default_times.append(outcome.default_seconds)
        if trial.config != self.task.default:
            self.trials.append(trial)
            if not isinstance(outcome, Failure):
                self.ratios[trial.config] = outcome.ratio
            elif outcome.kind is not Fault.DEVICE_LOST:  # which may not be the config's fault
                self.ratios[trial.config] = math.inf
            self.bests.append(min(self.bests[-1], self.ratios.get(trial.config, math.inf)))

    @property
    def measured(self) -> dict[int, float]:
        """The ratios, by the configs' numbers in the space."""
        numbers = self.space.numbers
        return {
            numbers[config]: ratio for config, ratio in self.ratios.items() if config in numbers
        }

    def leaders(self, count: int) -> list[Config]:
        """The fastest of those that beat the default."""
        faster = [number for number, ratio in self.measured.items() if ratio < 1]
        configs = (self.space.configs[number] for number in faster)
        return sorted(configs, key=self.ratios.__getitem__)[:count]

    @property
    def recent_gain(self) -> float:
        return 1 - self.bests[-1] / self.bests[-_RECENT_TRIALS:][0]

    @property
    def trials_since_gain(self) -> int:
        return self.bests.count(self.bests[-1]) - 1

    @property
    def default_seconds(self) -> float:
        """At the machine's usual speed."""
        return statistics.median(self._default_times[-64:] or [math.inf])

    def rate(self, ratio: float) -> float:
        """In GFLOP/s."""
        return self.task.operations / (self.default_seconds * ratio) / 1e9
