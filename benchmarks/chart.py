"""Draws the ratios in the benchmarks' tables as bars."""

import re

import matplotlib
from matplotlib.figure import Figure

from tilewright.target import Machine

_COLOURS = {"float32": "#2f6fb0", "int8": "#d9822b", "bf16": "#3d9a6b", "4 bits": "#8a63b8"}


def ratios(report):
    """Each row's model, the precision that its table's title names, and its first ratio."""
    precision = None
    for line in report.splitlines():
        if row := re.match(r"\| (.+?) \|.*? ([\d.]+)x \|", line):
            yield row[1], precision, float(row[2])
        elif title := re.search(r"threads, ([\w ]+), (?:milliseconds|tokens a second)", line):
            precision = title[1]


def draw(report, path):
    rows, machine = list(ratios(report)), Machine("llvm")
    figure = Figure(figsize=(8, 1.3 + 0.27 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for precision, colour in _COLOURS.items():
        if own := [(number, row[2]) for number, row in enumerate(rows) if row[1] == precision]:
            bars = axes.barh(*zip(*own, strict=True), color=colour, label=precision)
            axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [name for name, *_ in rows])
    axes.invert_yaxis()
    axes.margins(x=0.12, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"Speed against the faster peer, on two threads of {machine.cpu}")
    figure.legend(loc="outside upper center", ncols=len(_COLOURS), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
