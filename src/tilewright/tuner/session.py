"""A run's trials: which task gets the next ones, and when failures end the run."""

import math
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from tilewright.errors import Error
from tilewright.records.entries import Failure, Fault, Timing, Trial
from tilewright.records.file import Log
from tilewright.tuner.bench import Effort
from tilewright.tuner.display import Display
from tilewright.tuner.lab import Lab, Measurement, Request
from tilewright.tuner.search import Search
from tilewright.tuner.study import Study
from tilewright.tuner.tasks import Task

# Trials are dealt to tasks this many at a time, and a round has at least this many deals.
DEAL, _LEAST_DEALS = 4, 4
_HOPELESS = 1.25  # times the best so far
# This many first trials that fail alike end a run. Invalid configs are common, and cost little.
_ALIKE, _ALIKE_IF_INVALID = 8, 32


class Clock:
    """The closing stages take shares of the `budget`, even where the search has no time limit."""

    def __init__(self, start: float, budget: float) -> None:
        self.budget, self.end = budget, start + budget

    @property
    def left(self) -> float:
        return max(self.end - time.monotonic(), 0)


@dataclass(frozen=True)
class Limits:
    """How tvmc's flags bound a search."""

    trials: int | None = None  # over all tasks
    patience: int | None = None  # trials without a gain, after which a task is left
    effort: Effort = field(default_factory=Effort)


class Session:
    def __init__(
        self,
        tasks: Sequence[Task],
        lab: Lab,
        log: Log,
        display: Display,
        replay: Callable[[Trial], str],
    ) -> None:
        """`replay` gives the command that repeats a trial."""
        self.lab, self._log, self._display, self._replay = lab, log, display, replay
        self.studies = {task: Study(task, partial(task.space, lab.options)) for task in tasks}
        self.trials: list[Trial] = []  # of this run, without the defaults
        self._has_default: set[Task] = set()
        by_key = {task.entry.task: study for task, study in self.studies.items()}
        for trial in log.earlier.trials(lab.hardware):
            if trial.task in by_key:
                by_key[trial.task].add(trial)
        earlier = (trial for study in self.studies.values() for trial in study.trials)
        self._has_earlier_success = any(isinstance(trial.outcome, Timing) for trial in earlier)

    def search(
        self, search: Search, stakes: Mapping[Task, float], deadline: float, limits: Limits
    ) -> None:
        """Each task gets a share of the trials in proportion to the seconds that it may win."""
        deals = max(_LEAST_DEALS, self.lab.builders.count, self.lab.devices.count)
        unfinished, most = [self.studies[task] for task in stakes], limits.trials or sys.maxsize
        while unfinished and len(self.trials) < most and time.monotonic() < deadline:
            counts: Counter[Study] = Counter()
            for _ in range(deals):
                neediest = max(unfinished, key=lambda s: _promise(s, stakes, counts[s]))
                counts[neediest] += min(DEAL, most - len(self.trials) - counts.total())
            search.learn(list(self.studies.values()))
            requests = []
            for study, count in counts.items():
                numbers, effort = search.propose(study, count), limits.effort
                if effort.least_turns < effort.most_turns:
                    effort = replace(effort, hopeless=_HOPELESS * study.bests[-1])
                requests += [Request(study.task, study.space.configs[n], effort) for n in numbers]
                if len(numbers) < count:
                    unfinished.remove(study)
            self.measure(requests, deadline)
            if limits.patience:
                unfinished = [s for s in unfinished if s.trials_since_gain < limits.patience]

    def measure(self, requests: Sequence[Request], deadline: float = math.inf) -> list[Measurement]:
        """Each trial is recorded and shown as it ends."""
        new = dict.fromkeys(r.task for r in requests if r.task not in self._has_default)
        self.check_defaults(list(new))
        measurements = []
        for measurement in self.lab.measure(requests, deadline):
            measurements.append(measurement)
            self.trials.append(measurement.trial)
            self._record(measurement)
            self._stop_if_all_fail_alike()
        return measurements

    def check_defaults(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            if task.entry not in self._log.earlier.entries:
                self._log.append(task.entry)
        for measurement in self.lab.measure([Request(t, t.default, Effort()) for t in tasks]):
            task, trial = measurement.request.task, measurement.trial
            self._record(measurement)
            if isinstance(trial.outcome, Failure):
                raise self._diagnosis(f"the default config of {task.title} fails too", trial)
            self._has_default.add(task)

    def _record(self, measurement: Measurement) -> None:
        study, trial = self.studies[measurement.request.task], measurement.trial
        self._log.append(trial)
        study.add(trial)
        if isinstance(trial.outcome, Failure) and trial.config != study.task.default:
            self._display.failed(study, trial, self._replay(trial))
        self._display.progress(list(self.studies.values()), study)

    def _stop_if_all_fail_alike(self) -> None:
        if self._has_earlier_success or not isinstance(first := self.trials[0].outcome, Failure):
            return
        if len(self.trials) == (
            _ALIKE_IF_INVALID if first.kind is Fault.INVALID_CONFIG else _ALIKE
        ):
            if all(_likeness(trial) == _likeness(self.trials[0]) for trial in self.trials):
                reason = f"its first {len(self.trials)} trials all failed alike"
                raise self._diagnosis(reason, self.trials[0])

    def _diagnosis(self, reason: str, trial: Trial) -> Error:
        assert isinstance(trial.outcome, Failure)
        return Error(
            f"Tuning stopped, because {reason}.\n{trial.config}: {trial.outcome}\n"
            f"{_ADVICE[trial.outcome.kind]} To repeat the trial: {self._replay(trial)}"
        )


_ADVICE = {
    Fault.INVALID_CONFIG: "Correct the template, or offer its knobs other values.",
    Fault.COMPILE_ERROR: "`tilewright doctor` checks the compilers.",
    Fault.CRASH: "`tilewright doctor` checks the installation.",
    Fault.TIMEOUT: "If the kernel is just slow, allow it longer with timeout= or --timeout.",
    Fault.WRONG_ANSWER: "Knobs must not change what is computed.",
    Fault.DEVICE_LOST: "`tilewright doctor` checks the device and its driver.",
}


def _promise(study: Study, stakes: Mapping[Task, float], dealt: int) -> float:
    """A task that has just gained is likely to gain again."""
    seconds = stakes[study.task] * study.bests[-1] * (1 + 20 * study.recent_gain)
    return seconds / (len(study.trials) + dealt + DEAL)


def _likeness(trial: Trial) -> tuple[Fault, str] | None:
    if not isinstance(trial.outcome, Failure):
        return None
    return trial.outcome.kind, re.sub(r"[-+.\d]+", "", trial.outcome.message.partition("\n")[0])
