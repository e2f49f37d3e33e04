"""Decides what to keep. A candidate has to beat the default alone, in the model, and overall."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright import console
from tilewright.errors import Error
from tilewright.records.entries import Config
from tilewright.runtime.memory import Array
from tilewright.runtime.program import Program
from tilewright.tuner.bench import Effort
from tilewright.tuner.lab import Lab, Measurement, Request
from tilewright.tuner.network import Network
from tilewright.tuner.racing import LEAST_ROUNDS, Laps, race
from tilewright.tuner.session import Clock, Session
from tilewright.tuner.tasks import Task
from tilewright.worker import Failed

Plan = dict[Task, Config]  # a task that it lacks keeps its default

# Of the budget: for the finalists, and for each of the two races.
FINALISTS_SHARE, _RACE_SHARE = 0.04, 0.035
_FINALISTS = 4
# Two loads of the same code differ by about this, through where their memory happens to lie.
LEAST_KERNEL_GAIN, _LEAST_MODEL_GAIN = 0.015, 0.005
_LOADING_PATIENCE = 120


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    before: Mapping[Task, float]  # seconds, over all of a task's calls
    after: Mapping[Task, float]
    default_seconds: float  # of the whole
    tuned_seconds: float


def is_clear_gain(ratios: Sequence[float] | Array, least: float) -> bool:
    """Whether the median lies below 1 - `least`, with a confidence of about 95%."""
    wins = sum(ratio < 1 - least for ratio in ratios)  # a sign test
    return bool(wins >= (len(ratios) + 1 + 1.645 * math.sqrt(len(ratios))) / 2)


def finalists(session: Session, earlier: Plan, seconds: float) -> dict[Task, list[Measurement]]:
    """Times each task's leaders again, since the least of many noisy times is too low.

    Gives those that still win, fastest first.
    """
    entrants = [
        (task, config)
        for task, study in session.studies.items()
        for config in dict.fromkeys([earlier.get(task), *study.leaders(_FINALISTS)])
        if config is not None
    ]
    share = seconds * session.lab.devices.count / max(len(entrants), 1)
    effort = Effort(share, least_turns=10, most_turns=1000, hopeless=1.1)
    winners: dict[Task, list[Measurement]] = {}
    for result in session.measure([Request(*entrant, effort) for entrant in entrants]):
        if result.ratio < 1:
            winners.setdefault(result.request.task, []).append(result)
    return {task: sorted(found, key=lambda one: one.ratio) for task, found in winners.items()}


class Judge:
    """Compares builds of the whole model."""

    def __init__(self, network: Network, lab: Lab, clock: Clock) -> None:
        self._network, self._lab, self._clock = network, lab, clock
        start, seconds = time.monotonic(), min(1, clock.budget / 200)
        (self.profile,) = self._race([], seconds)
        self._loading = max(time.monotonic() - start - max(seconds, self.profile.totals.sum()), 0)
        self._variants = 2 if clock.budget > 25 * network.build_seconds else 1

    @property
    def needed_seconds(self) -> float:
        builds = self._variants + 1
        fixed = builds * self._network.build_seconds + (builds + 2) * self._loading
        least_race = LEAST_ROUNDS * builds * float(np.median(self.profile.totals))
        return fixed + 2 * max(_RACE_SHARE * self._clock.budget, least_race)

    def task_seconds(self, laps: Laps) -> dict[Task, float]:
        steps = self._network.steps
        return {task: float(np.median(laps.steps[:, steps[task]].sum(axis=1))) for task in steps}

    def decide(self, winners: Mapping[Task, Sequence[Config]], earlier: Plan) -> Outcome:
        """`earlier` is the last run's plan, which a new one has to beat too."""
        variants: list[Plan] = []
        for rank in range(self._variants):
            plan = {task: found[: rank + 1][-1] for task, found in winners.items()}
            variants += [plan] * (plan not in [{}, *variants])
        programs = list(map(self._network.build, variants))
        plans = [earlier] * bool(earlier)
        if variants:
            seconds = (self._clock.left - self._network.build_seconds * (1 + len(plans))) / 2
            baseline, *laps = self._race(programs, seconds - (len(programs) + 1) * self._loading)
            # Gains that are each too small to be clear may still be so together.
            plan = self._best_parts(baseline, list(zip(variants, laps, strict=True))) or variants[0]
            plans += [plan] * (plan not in [{}, *plans])
        programs = [
            programs[variants.index(plan)] if plan in variants else self._network.build(plan)
            for plan in plans
        ]
        baseline, *laps = [self.profile]
        if plans:
            seconds = self._clock.left - (len(programs) + 1) * self._loading
            baseline, *laps = self._race(programs, seconds)
        return self._fastest(baseline, list(zip(plans, laps, strict=True)))

    def _best_parts(self, baseline: Laps, variants: Sequence[tuple[Plan, Laps]]) -> Plan:
        """For each task, the config that gains most where it stands in the model.

        How a kernel divides its work decides in which core's cache the next one finds its input.
        So where that one is unchanged, its loss or gain counts too.
        """
        best: dict[Task, tuple[float, Config]] = {}
        for plan, laps in variants:
            changed = {step for task in plan for step in self._network.steps[task]}
            for task, config in {} if laps.complaint else plan.items():
                own = self._network.steps[task]
                following = {step + 1 for step in own} - changed - {laps.steps.shape[1]}
                affected = [*own, *following]
                saved = (baseline.steps - laps.steps)[:, affected].sum(axis=1)
                ratios = 1 - saved / baseline.steps[:, own].sum(axis=1)
                if is_clear_gain(ratios, LEAST_KERNEL_GAIN):
                    entry = (float(np.median(ratios)), config)
                    best[task] = min(best.get(task, entry), entry, key=lambda pair: pair[0])
        return {task: config for task, (_, config) in best.items()}

    def _fastest(self, baseline: Laps, entrants: Sequence[tuple[Plan, Laps]]) -> Outcome:
        before, seconds = self.task_seconds(baseline), float(np.median(baseline.totals))
        outcomes = [Outcome({}, before, before, seconds, seconds)]
        for plan, laps in entrants:
            ratios = laps.totals / baseline.totals
            if not laps.complaint and is_clear_gain(ratios, _LEAST_MODEL_GAIN):
                after = dict(before)
                for task, steps in ((task, self._network.steps[task]) for task in plan):
                    own, theirs = (side.steps[:, steps].sum(axis=1) for side in (laps, baseline))
                    after[task] *= float(np.median(own / theirs))
                tuned = seconds * float(np.median(ratios))
                outcomes.append(Outcome(plan, before, after, seconds, tuned))
        return min(outcomes, key=lambda outcome: outcome.tuned_seconds)

    def _race(self, programs: Sequence[Program], seconds: float) -> list[Laps]:
        """The default build's laps come first."""
        entrants, seconds = [self._network.default, *programs], max(seconds, 0)
        limit = seconds + (_LOADING_PATIENCE + 20 * self._lab.timeout) * len(entrants)
        arguments = (entrants, self._network.arrays, self._lab.options, seconds)
        try:
            laps = self._lab.devices.call(limit, race, *arguments)
        except Failed as failed:
            raise Error(
                f"Tuning stopped, because the {'tuned' if programs else 'untuned'} model fails as "
                f"a whole.\n{failed.failure}\n`tilewright doctor` checks the installation."
            ) from None
        for complaint in filter(None, (entrant.complaint for entrant in laps)):
            console.note(f"A tuned build gives other results, so it is dropped. {complaint}")
        return laps
