"""Times a model as a whole, and kernel by kernel."""

import statistics
import time
from collections.abc import Callable, Sequence

from tilewright.cli import console
from tilewright.cli.peak import peak_operations_per_second
from tilewright.runtime.arguments import Argument
from tilewright.runtime.executable import Executable
from tilewright.runtime.program import Step

# Unless told how often, measure for about this long.
_SECONDS = 1.0
_LEAST_RUNS, _MOST_RUNS = 3, 1000


def print_time(run: Callable[[], object], repeat: int | None = None, number: int = 1) -> None:
    def milliseconds() -> float:
        start = time.perf_counter()
        for _ in range(number):
            run()
        return (time.perf_counter() - start) * 1000 / number

    warm_up = milliseconds()
    times = [milliseconds() for _ in range(repeat or _runs_for(number * warm_up / 1000))]
    summaries = (statistics.fmean, statistics.median, max, min, statistics.pstdev)
    console.say(f"Execution time summary, of {len(times) * number} runs:")
    console.table(
        [f"{name} (ms)" for name in ("mean", "median", "max", "min", "std")],
        [[f"{summary(times):.4f}" for summary in summaries]],
        numeric=range(5),
    )


def print_profile(executable: Executable, arrays: Sequence[Argument]) -> None:
    first = executable.profile(arrays)
    runs = [executable.profile(arrays) for _ in range(_runs_for(sum(s.seconds for s in first)))]
    seconds = [statistics.median(s.seconds for s in step) for step in zip(*runs, strict=True)]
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
    console.table(["ms", "share", "GFLOP/s", "of peak", *STEP_HEADER], rows, numeric=range(4))
    console.say(
        f"Medians of {len(runs)} runs. The measured float32 peak is {peak / 1e9:.0f} GFLOP/s on "
        f"{place}.\nOperations are counted as the direct method does them, "
        "so Winograd can pass 100%."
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
