"""What a run found: as a closing table, and as a page with plots."""

import io
import math
from collections import Counter
from collections.abc import Callable, Sequence
from html import escape
from typing import Any

from tilewright import console
from tilewright.errors import missing_extra
from tilewright.files import PathLike, replacing
from tilewright.records.entries import Failure, Hardware, Trial
from tilewright.tuner.study import Study
from tilewright.tuner.verdict import Outcome

_HEADER = ("task", "trials", "before (ms)", "after (ms)", "gain", "kept")
_MOST_PLOTS, _PLOTS_IN_A_ROW = 24, 3
_STYLE = (
    "body{font-family:sans-serif;margin:2em auto;max-width:75em}svg{max-width:100%;height:auto}"
    "td,th{padding:.2em .7em;text-align:right}td:first-child,td:last-child,th:first-child,"
    "th:last-child{text-align:left}pre{white-space:pre-wrap;background:#f4f4f4;padding:.7em}"
)


def closing_table(studies: Sequence[Study], outcome: Outcome, trials: Sequence[Trial]) -> str:
    """`trials` are those of this run."""
    kinds = Counter(t.outcome.kind for t in trials if isinstance(t.outcome, Failure))
    failures = ", ".join(f"{kind}: {count}" for kind, count in kinds.items())
    return (
        f"{console.tabulated(_HEADER, _rows(studies, outcome), numeric=range(1, 5))}\n"
        f"This run made {len(trials)} trials, of which {kinds.total() or 'none'} failed"
        f"{f' ({failures})' if failures else ''}."
    )


def _rows(studies: Sequence[Study], outcome: Outcome) -> list[tuple[str, ...]]:
    def row(title: str, trials: int, before: float, after: float, kept: object) -> tuple[str, ...]:
        times = (f"{seconds * 1000:.3f}" for seconds in (before, after))
        return (title, str(trials), *times, f"{before / after if after else 1:.2f}x", str(kept))

    rows = [
        row(task.title, len(study.trials), outcome.before[task], outcome.after[task], kept)
        for study in studies
        for task, kept in [(study.task, outcome.plan.get(study.task, "the default"))]
    ]
    count = sum(len(study.trials) for study in studies)
    kept = f"{len(outcome.plan)} of {len(studies)} changed"
    return [*rows, row("whole", count, outcome.default_seconds, outcome.tuned_seconds, kept)]


def check_can_plot() -> None:
    """Before the search, so that nobody waits for it in vain."""
    _figure_class()


def write_page(
    path: PathLike,
    studies: Sequence[Study],
    outcome: Outcome,
    hardware: Hardware,
    replay: Callable[[Trial], str],
) -> None:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells)

    failures = [
        f"<details><summary>{escape(f'{trial.outcome.kind}: {study.task.title}, {trial.config}')}"
        f"</summary><pre>{escape(trial.outcome.message)}</pre><pre>{escape(replay(trial))}</pre>"
        "</details>"
        for study in studies
        for trial in study.trials
        if isinstance(trial.outcome, Failure)
    ]
    largest = sorted(studies, key=lambda study: -outcome.before[study.task])[:_MOST_PLOTS]
    parts = [
        f'<!doctype html><meta charset="utf-8"><title>Tuning report</title><style>{_STYLE}</style>',
        f"<h1>Tuning on {escape(str(hardware))}</h1><table>{line('th', _HEADER)}",
        *(line("td", row) for row in _rows(studies, outcome)),
        f"</table><h2>Time by task</h2>{_svg(_bars(largest, outcome))}",
        "<h2>The search</h2><p>Each dot is a trial, timed alone. The line is the best so far.</p>",
        _svg(_curves(largest)),
        "<h2>Failed trials</h2>",
        *(failures or ["<p>None.</p>"]),
    ]
    with replacing(path) as file:
        file.write("\n".join(parts).encode(errors="backslashreplace"))


def _bars(studies: Sequence[Study], outcome: Outcome) -> Any:
    figure = _figure_class()(figsize=(12, 1 + 0.35 * len(studies)), layout="constrained")
    axes = figure.subplots()
    for offset, label, times in ((-0.2, "before", outcome.before), (0.2, "after", outcome.after)):
        positions = [number + offset for number in range(len(studies))]
        axes.barh(positions, [times[study.task] * 1000 for study in studies], 0.4, label=label)
    axes.set_yticks(range(len(studies)), [s.task.title for s in studies], parse_math=False)
    axes.invert_yaxis()
    axes.set_xlabel("milliseconds")
    axes.legend()
    return figure


def _curves(studies: Sequence[Study]) -> Any:
    rows = max(1, math.ceil(len(studies) / _PLOTS_IN_A_ROW))
    figure = _figure_class()(figsize=(12, 2.4 * rows))
    # Fixed margins, since working them out for many plots takes seconds.
    figure.subplots_adjust(0.06, 0.2 / rows, 0.99, 1 - 0.13 / rows, wspace=0.25, hspace=0.55)
    for number, study in enumerate(studies, start=1):
        axes = figure.add_subplot(rows, _PLOTS_IN_A_ROW, number)
        ratios = [
            math.inf if isinstance(t.outcome, Failure) else t.outcome.ratio for t in study.trials
        ]
        axes.plot(range(1, len(ratios) + 1), list(map(study.rate, ratios)), ".", markersize=3)
        axes.plot(list(map(study.rate, study.bests)), drawstyle="steps-post")
        axes.set_title(study.task.title, fontsize=9, parse_math=False)
        axes.set(xlabel="trial", ylabel="GFLOP/s")
        axes.locator_params(nbins=4)
    return figure


def _svg(figure: Any) -> str:
    text = io.StringIO()
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return text.getvalue()[text.getvalue().index("<svg") :]


def _figure_class() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise missing_extra("A report", "tune", str(error)) from None
    return Figure
