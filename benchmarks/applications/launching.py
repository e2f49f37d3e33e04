"""Starts an application on either engine, and compares what they give."""

import os
import subprocess
from pathlib import Path

import numpy as np

import tilewright
from benchmarks import tools, turns, zoo
from benchmarks.applications import scripts

# The environment of each, and the folder of its model.
NEEDS = {
    "fastembed-query": ("applications", "embedder"),
    "fastembed-passages": ("applications", "embedder"),
    "optimum-features": ("optimum", "embedder"),
    "optimum-generate": ("optimum", "t5"),
    "optimum-generate-bound": ("optimum", "t5"),
    "piper": ("applications", "piper"),
    "rapidocr": ("applications", None),
}


def command(name, results, is_ours):
    environment, model = NEEDS[name]
    launcher = ["-m", "tilewright", "ort"] if is_ours else []
    folder = zoo.tool_folder(model) if model else "."
    script = [scripts.__file__, name, folder, results]
    return [tools.python_with(environment), *launcher, *script]


def variables():
    """The applications' environments get Tilewright from this checkout."""
    return os.environ | {"PYTHONPATH": str(Path(tilewright.__file__).parents[1])}


def started(words):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen(words, env=variables(), bufsize=0, **pipes)

    def run():
        process.stdin.write(b"\n")
        if not process.stdout.readline():
            raise SystemExit("The application has failed.")

    return run


def difference(ours, theirs):
    """Between two files of results. Text and tokens must be equal."""
    with np.load(ours) as actual, np.load(theirs) as expected:
        pairs = list(zip(actual.values(), expected.values(), strict=True))
    for a, b in pairs:
        if a.shape != b.shape or (b.dtype.kind != "f" and not np.array_equal(a, b)):
            raise SystemExit(f"The result is {a}, and not {b}.")
    floats = [(a, b) for a, b in pairs if b.dtype.kind == "f"]
    return turns.checked_error(*zip(*floats, strict=True)) if floats else 0.0
