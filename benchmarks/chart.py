"""Draws the ratios in the benchmarks' tables as bars: `python -m benchmarks.chart REPORT CHART`.

A report is what `python -m benchmarks headline` prints, or parts of several.
"""

import re
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_COLOURS = {"float32": "#2f6fb0", "int8": "#d9822b", "bf16": "#3d9a6b", "4 bits": "#8a63b8"}


def ratios(report):
    """Each row's model, the precision and the CPU of its table, and its first ratio."""
    precision = cpu = None
    for line in report.splitlines():
        if row := re.match(r"\| (.+?) \|.*? ([\d.]+)x \|", line):
            yield row[1].replace("`", ""), (precision, cpu), float(row[2])
        elif title := re.search(r"threads, ([\w ]+), (?:milliseconds|tokens a second)", line):
            precision = title[1]
        elif machine := re.match(r"Measured on (.+)\.", line):
            cpu = machine[1]


def draw(report, path):
    rows = list(ratios(report))
    figure = Figure(figsize=(8, 1.3 + 0.27 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for series in dict.fromkeys(row[1] for row in rows):
        own = [(number, row[2]) for number, row in enumerate(rows) if row[1] == series]
        colour, label = _COLOURS[series[0]], ", ".join(series)
        bars = axes.barh(*zip(*own, strict=True), color=colour, label=label)
        axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [name for name, *_ in rows])
    axes.invert_yaxis()
    axes.margins(x=0.12, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Speed against the faster peer, on two threads")
    figure.legend(loc="outside upper center", ncols=len(_COLOURS), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(Path(sys.argv[1]).read_text(), sys.argv[2])
