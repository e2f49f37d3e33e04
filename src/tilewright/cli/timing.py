"""Times a model as a whole, and kernel by kernel."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright import console
from tilewright.cli.peak import multiply_add_meter
from tilewright.cli.steps import Profile
from tilewright.runtime.arguments import Value
from tilewright.runtime.compiled import CompiledModel, prepared
from tilewright.runtime.executable import Executable, StepTime
from tilewright.runtime.module import Module

# Unless told how often, measure for about this long.
_SECONDS = 1.0
_LEAST_RUNS, _MOST_RUNS = 3, 1000


@dataclass(frozen=True)
class Errand:
    """What `tilewright run` measures."""

    is_timed: bool
    repeat: int | None
    number: int
    is_profiled: bool
    lists_steps: bool
    width: int  # of the user's terminal, which a worker cannot see

    def run(
        self, model: CompiledModel, feed: Mapping[str, Any]
    ) -> tuple[dict[str, Any], list[str]]:
        """The outputs, and the tables to print."""
        module, tables = Module(model), []
        results = module.run(feed)
        if self.is_timed:
            tables.append(time_summary(lambda: module.run(feed), self.repeat, self.number))
        if self.is_profiled:
            compiled, arrays = prepared(model, feed)
            profile = measured_profile(compiled.for_arrays(arrays), arrays)
            tables.append(profile.summary(self.width))
            if self.lists_steps:
                tables.append(profile.every_step())
        return results, tables


def time_summary(run: Callable[[], object], repeat: int | None = None, number: int = 1) -> str:
    def milliseconds() -> float:
        start = time.perf_counter()
        for _ in range(number):
            run()
        return (time.perf_counter() - start) * 1000 / number

    warm_up = milliseconds()
    times = [milliseconds() for _ in range(repeat or _runs_for(number * warm_up / 1000))]
    summaries = (statistics.fmean, statistics.median, max, min, statistics.pstdev)
    return f"Execution time summary, of {len(times) * number} runs:\n" + console.tabulated(
        [f"{name} (ms)" for name in ("mean", "median", "max", "min", "std")],
        [[f"{summary(times):.4f}" for summary in summaries]],
        numeric=range(5),
    )


def median_profile(executable: Executable, arrays: Sequence[Value]) -> list[StepTime]:
    first = executable.profile(arrays)
    runs = [executable.profile(arrays) for _ in range(_runs_for(sum(s.seconds for s in first)))]
    return [
        StepTime(statistics.median(time.seconds for time in times), times[0].operations)
        for times in zip(*runs, strict=True)
    ]


def measured_profile(executable: Executable, arrays: Sequence[Value]) -> Profile:
    steps = list(zip(executable.program.steps, median_profile(executable, arrays), strict=True))
    place = device.name if (device := executable.device) else f"{executable.threads} threads"
    return Profile(steps, max(multiply_add_meter(executable)()), place)


def _runs_for(seconds: float) -> int:
    return max(_LEAST_RUNS, int(_SECONDS / max(seconds, _SECONDS / _MOST_RUNS)))
