"""Races whole applications on `tilewright ort` against themselves on ONNX Runtime.

`python -m benchmarks.applications [NAME...]`
"""

import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import turns
from benchmarks.applications.launching import NEEDS, command, difference, started
from tilewright import console

TURNS = 15


def row(name):
    with TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "ours.npz"), Path(folder, "theirs.npz")
        commands = command(name, ours, is_ours=True), command(name, theirs, is_ours=False)
        _, times = turns.race([partial(started, words) for words in commands], TURNS)
        error = difference(ours, theirs)
    return name, *map(turns.milliseconds, times), f"{turns.speedup(*times):.2f}x", f"{error:.0e}"


if __name__ == "__main__":
    header = "Application", "Tilewright (ms)", "ONNX Runtime (ms)", "Speed-up", "Difference"
    console.table(header, map(row, sys.argv[1:] or NEEDS), range(1, 5))
