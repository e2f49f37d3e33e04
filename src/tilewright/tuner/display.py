"""What a run shows as it goes: a live table on a terminal, and a line now and then in a log."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from textwrap import indent

from rich.console import Console
from rich.live import Live
from rich.text import Text

from tilewright import console
from tilewright.records.entries import Failure, Fault, Trial
from tilewright.tuner.study import Study

_REDRAW_SECONDS, _LOG_SECONDS = 0.5, 5.0
_MOST_ROWS = 20
# Further failures of a kind are only counted. The records have them all.
_MOST_SHOWN_FAILURES = 3


class Display:
    def __init__(self, live: Live | None, seconds_left: Callable[[], float]) -> None:
        self._live, self._seconds_left = live, seconds_left
        self._activity, self._shown_at = "", -math.inf
        self._failures: Counter[Fault] = Counter()

    def begin(self, activity: str) -> None:
        self._activity = activity
        if self._live:
            self._live.update(Text(self._status()), refresh=True)
        else:
            console.note(f"{activity}...")

    def progress(self, studies: Sequence[Study], latest: Study) -> None:
        now = time.monotonic()
        if now - self._shown_at < (_REDRAW_SECONDS if self._live else _LOG_SECONDS):
            return
        self._shown_at = now
        if not self._live:
            title, trials, current, best, _ = _cells(latest)
            console.note(
                f"[{studies.index(latest) + 1}/{len(studies)}] {title}: {trials} trials, current/"
                f"best {current}/{best} GFLOP/s{self._time_left(', ')}"
            )
            return
        busiest = set(sorted(studies, key=lambda study: -len(study.trials))[:_MOST_ROWS])
        rows = [_cells(study) for study in studies if study in busiest and study.trials]
        header = ("task", "trials", "current GFLOP/s", "best", "gain")
        table = console.tabulated(header, rows, numeric=range(1, 5))
        self._live.update(Text(f"{table}\n{self._status()}", no_wrap=True), refresh=True)

    def failed(self, study: Study, trial: Trial, replay: str) -> None:
        assert isinstance(trial.outcome, Failure)
        self._failures[trial.outcome.kind] += 1
        if self._failures[trial.outcome.kind] <= _MOST_SHOWN_FAILURES:
            details = indent(f"{trial.outcome}\nTo repeat it: {replay}", "  ")
            console.note(f"A trial of {study.task.title} failed, with {trial.config}.\n{details}")

    def _status(self) -> str:
        return self._activity + self._time_left(": ")

    def _time_left(self, separator: str) -> str:
        seconds = self._seconds_left()
        return f"{separator}{seconds:.0f} s left" if seconds < math.inf else ""


@contextmanager
def displaying(seconds_left: Callable[[], float]) -> Iterator[Display]:
    terminal = Console(stderr=True)
    if not terminal.is_interactive or terminal.is_jupyter:
        yield Display(None, seconds_left)
        return
    # It is redrawn only between measurements, and never by a thread of its own.
    with Live(console=terminal, auto_refresh=False, transient=True) as live:
        yield Display(live, seconds_left)


def _cells(study: Study) -> tuple[str, str, str, str, str]:
    last = study.trials[-1].config if study.trials else study.task.default
    current, best = study.ratios.get(last, math.inf), min(study.ratios.values())
    rate = f"{study.rate(current):.1f}" if current < math.inf else "failed"
    return (
        study.task.title,
        str(len(study.trials)),
        rate,
        f"{study.rate(best):.1f}",
        f"{1 / best:.2f}x",
    )
