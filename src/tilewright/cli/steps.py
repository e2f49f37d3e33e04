"""A program's steps as tables: what they are, and where a profile found the time to go."""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from rich.cells import cell_len, set_cell_size

from tilewright import console
from tilewright.runtime.executable import StepTime
from tilewright.runtime.program import Step

STEP_HEADER = ("on", "template", "result", "operators", "node")
_FIGURES = ("ms", "share", "GFLOP/s", "of peak")
_SLOWEST = 10
_CUT = "..."
_LEAST_CELLS = 10  # of a shortened text, since less would say nothing
_WIDE = 110  # from here on, two more columns leave the names enough room

Timed = tuple[Step, StepTime]


def step_cells(step: Step) -> list[str]:
    shape = "x".join(map(str, step.shape))
    return [step.place, _kind(step), shape, "+".join(step.operators), step.nodes[-1]]


class Profile:
    def __init__(self, steps: Sequence[Timed], peak: float, place: str) -> None:
        """The `peak`, in operations a second, was measured on `place`."""
        self._steps, self._peak, self._place = steps, peak, place
        self._total = _seconds(steps)

    def summary(self, width: int) -> str:
        """Totals by kind of kernel and the slowest kernels, in lines of at most `width` cells."""
        return "\n\n".join([self._by_kind(), self._slowest(width), self._legend(width)])

    def every_step(self) -> str:
        rows = [[*self._figures([timed]), *step_cells(timed[0])] for timed in self._steps]
        table = console.tabulated([*_FIGURES, *STEP_HEADER], rows, numeric=range(4))
        return f"\nEvery step:\n{table}"

    def _by_kind(self) -> str:
        rows = [
            [*self._figures(group), len(group), *step_cells(group[0][0])[:2]]
            for group in self._grouped(lambda step: (step.place, _kind(step)))
        ]
        rows.append([*self._figures(self._steps), len(self._steps), "", "total"])
        header = [*_FIGURES, "steps", *STEP_HEADER[:2]]
        return f"By kind of kernel:\n{console.tabulated(header, rows, numeric=range(5))}"

    def _slowest(self, width: int) -> str:
        groups = self._grouped(lambda step: (step.symbol, step.shape))[:_SLOWEST]
        header = [*_FIGURES, "steps", *STEP_HEADER[1:]]
        rows = [header]
        for group in groups:
            step, _ = group[0]
            # The names of open sizes can be whole formulas.
            shape = "x".join(str(size) if isinstance(size, int) else "?" for size in step.shape)
            about = _kind(step), shape, "+".join(step.operators), step.nodes[-1]
            rows.append([*self._figures(group), str(len(group)), *about])
        left_out = () if width >= _WIDE else ("of peak", "template")
        kept = [number for number, title in enumerate(header) if title not in left_out]
        header, *rows = _fitted([[row[number] for number in kept] for row in rows], width)
        table = console.tabulated(header, rows, numeric=range(header.index("steps") + 1))
        return f"The slowest kernels:\n{table}"

    def _legend(self, width: int) -> str:
        text = (
            f"Times are medians. The measured float32 peak is {self._peak / 1e9:.0f} GFLOP/s on "
            f"{self._place}. Operations are counted as the direct method does them, so Winograd "
            "can pass 100%, as can int8 and bf16."
        )
        if any(_is_uncounted(time) for _, time in self._steps):
            text += " A rate is blank where a size depends on data."
        return textwrap.fill(text, width)

    def _grouped(self, key: Callable[[Step], Hashable]) -> list[list[Timed]]:
        """The slowest group comes first."""
        groups = defaultdict(list)
        for step, time in self._steps:
            groups[key(step)].append((step, time))
        return sorted(groups.values(), key=_seconds, reverse=True)

    def _figures(self, group: Sequence[Timed]) -> list[str]:
        seconds, times = _seconds(group), [time for _, time in group]
        cells = [f"{seconds * 1000:.3f}", f"{seconds / self._total if seconds else 0:.1%}"]
        if not seconds or any(map(_is_uncounted, times)):
            return [*cells, "", ""]
        rate = sum(time.operations for time in times if time.seconds) / seconds
        return [*cells, f"{rate / 1e9:.1f}", f"{rate / self._peak:.0%}"]


def _kind(step: Step) -> str:
    return step.template.partition("(")[0]


def _seconds(group: Sequence[Timed]) -> float:
    return sum(time.seconds for _, time in group)


def _is_uncounted(time: StepTime) -> bool:
    """Operations are counted before the run, when sizes that come from data are not yet known."""
    return time.seconds > 0 and not time.operations


def _fitted(rows: Sequence[Sequence[str]], width: int) -> list[list[str]]:
    """Shortens the last three columns, the longest first. A node's name keeps its end."""
    rows = [[console.printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    room = width - sum(widths[:-3]) - len(console.GAP) * (len(widths) - 1)
    fitting = (n for n in range(_LEAST_CELLS, room) if sum(min(n, w) for w in widths[-3:]) <= room)
    most = max(fitting, default=_LEAST_CELLS)

    def start(text: str) -> str:
        return text if cell_len(text) <= most else set_cell_size(text, most - len(_CUT)) + _CUT

    return [
        [*figures, start(shape), start(operators), start(node[::-1])[::-1]]
        for *figures, shape, operators, node in rows
    ]
