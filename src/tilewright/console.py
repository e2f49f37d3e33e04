"""What Tilewright prints. Results go to standard output, and everything else to standard error."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from tilewright.locks import no_fork

GAP = "  "  # between the columns of a table


def say(text: str = "") -> None:
    print(printable(text), flush=True)


def note(*lines: str) -> None:
    for line in lines:
        print(printable(line), file=sys.stderr)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], numeric: Iterable[int]) -> None:
    print(tabulated(header, rows, numeric))


def tabulated(
    header: Sequence[str], rows: Iterable[Sequence[object]], numeric: Iterable[int]
) -> str:
    """The columns whose numbers are in `numeric` are aligned to the right."""
    with no_fork:  # slow to load, and a program that only compiles never needs it
        from rich.cells import cell_len

    cells = [[printable(str(cell).replace("\n", " ")) for cell in row] for row in [header, *rows]]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    to_right, lines = set(numeric), []
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = (gaps[n] + cell if n in to_right else cell + gaps[n] for n, cell in enumerate(row))
        lines.append(GAP.join(padded).rstrip())
    return "\n".join(lines)


@contextmanager
def progress() -> Iterator[Callable[[str, int, int | None], None]]:
    """A bar on a terminal, and one line for each activity in a log."""
    with no_fork:
        from rich.console import Console
        from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
        from rich.progress import Progress as ProgressBar

    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn()
    console = Console(stderr=True)
    is_live = console.is_interactive
    with ProgressBar(
        *columns, TimeElapsedColumn(), console=console, transient=True, disable=not is_live
    ) as bar:
        task = bar.add_task("", total=None)

        def report(activity: str, done: int, total: int | None) -> None:
            if not is_live and activity != bar.tasks[0].description:
                note(f"{activity}...")
            bar.update(task, description=activity, completed=done, total=total)

        yield report


def printable(text: str) -> str:
    """Names come from the user's model, and must not send commands to the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
