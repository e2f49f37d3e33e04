"""Times a model as a whole, and kernel by kernel."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright import console
from tilewright.cli.peak import peak_operations_per_second
from tilewright.runtime.arguments import Value
from tilewright.runtime.compiled import CompiledModel, prepared
from tilewright.runtime.executable import Executable, StepTime
from tilewright.runtime.module import Module
from tilewright.runtime.program import Step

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
            tables.append(profile_table(compiled.for_arrays(arrays), arrays))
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


def profile_table(executable: Executable, arrays: Sequence[Value]) -> str:
    first = median_profile(executable, arrays)
    seconds = [time.seconds for time in first]
    peak, total = peak_operations_per_second(executable), sum(seconds)
    place = device.name if (device := executable.device) else f"{executable.threads} threads"

    def figures(time: float, operations: int) -> list[str]:
        rate, share = (operations / time, time / total) if time else (0, 0)
        return [f"{time * 1000:.3f}", f"{share:.1%}", f"{rate / 1e9:.1f}", f"{rate / peak:.0%}"]

    rows = [
        [*figures(time, measured.operations), *step_cells(step)]
        for time, measured, step in zip(seconds, first, executable.program.steps, strict=True)
    ]
    rows.append([*figures(total, sum(step.operations for step in first)), "", "total", "", "", ""])
    header = ["ms", "share", "GFLOP/s", "of peak", *STEP_HEADER]
    return (
        f"{console.tabulated(header, rows, numeric=range(4))}\n"
        f"Times are medians. The measured float32 peak is {peak / 1e9:.0f} GFLOP/s on "
        f"{place}.\nOperations are counted as the direct method does them, "
        "so Winograd can pass 100%, as can int8 and bf16."
    )


STEP_HEADER = ("on", "template", "result", "operators", "node")


def step_cells(step: Step) -> list[str]:
    shape = "x".join(map(str, step.shape))
    return [
        step.place,
        step.template.partition("(")[0],
        shape,
        "+".join(step.operators),
        step.nodes[-1],
    ]


def _runs_for(seconds: float) -> int:
    return max(_LEAST_RUNS, int(_SECONDS / max(seconds, _SECONDS / _MOST_RUNS)))
