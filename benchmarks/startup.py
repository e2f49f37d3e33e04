"""From a new process to a compiled model, and peak memory: `python -m benchmarks.startup [MODEL]`.

Sizes are left open. The engines take turns, and a ratio is the median of the rounds' ratios.
"""

import argparse
import compileall
import json
import math
import multiprocessing
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import tilewright
from benchmarks import deployed, store, zoo

ROUNDS = 5
MODELS = ("resnet50", "bert", "minilm", "yolo11n", "smollm-int4")
# It imports nothing before the engine, so that each pays for all that it needs.
_SCRIPT = """
import pathlib, sys, time
from benchmarks import engines
engine, path, threads = sys.argv[1:]
try:
    run = getattr(engines, engine)(pathlib.Path(path), int(threads), None)
except engines.Unsupported:
    sys.exit(print("null"))
ready = time.time()
import pickle
run(pickle.load(sys.stdin.buffer))
print([ready, time.time(), engines.peak_bytes()])
"""


class Start(NamedTuple):
    ready_seconds: float
    result_seconds: float
    peak_bytes: float


def start(engine, path, feed, threads, cache):
    command = [sys.executable, "-c", _SCRIPT, engine, path, str(threads)]
    settings = {"cwd": store.FOLDER.parent.parent, "env": os.environ | {"TILEWRIGHT_CACHE": cache}}
    given, beginning = pickle.dumps(feed), time.time()
    output = subprocess.run(command, input=given, stdout=subprocess.PIPE, check=True, **settings)
    ready, result, peak = json.loads(output.stdout) or [math.nan] * 3
    return Start(ready - beginning, result - beginning, peak)


def one_round(path, feed, threads):
    """With an empty cache, with a full one, and then the peers."""
    with tempfile.TemporaryDirectory() as cache:
        engines = ("tilewright", "tilewright", "onnxruntime", "openvino")
        return [start(engine, path, feed, threads, cache) for engine in engines]


def file_and_feed(name):
    if name in deployed.FILES:
        return deployed.model_path(name), deployed.sample_feeds(name)[0]
    is_decoder = name == "smollm-int4"
    feed = deployed.sample_feeds("smollm")[0] if is_decoder else zoo.sample_inputs(name)
    return zoo.model_path(name, "open"), feed


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def medians(rounds, field):
    return [statistics.median(getattr(s, field) for s in own) for own in zip(*rounds, strict=True)]


def print_row(name, *cells):
    print(f"| {' | '.join([name, *cells])} |".replace("nan", "-"), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    arguments = parser.parse_args()
    # As pip does, but not for an editable install.
    compileall.compile_dir(Path(tilewright.__file__).parent, quiet=1)
    titles = "Empty cache", "Full cache", "ONNX Runtime", "OpenVINO"
    print_row("Ready, s", *titles, "Empty, against OpenVINO", "Full, against ONNX Runtime")
    print("|---" + "|--:" * 6 + "|")
    measured, ratios = {}, []
    for name in arguments.models:
        path, feed = file_and_feed(name)
        rounds = measured[name] = [
            one_round(path, feed, arguments.threads) for _ in range(arguments.rounds)
        ]
        ratios.append(
            [
                statistics.median(r[ours].ready_seconds / r[peer].ready_seconds for r in rounds)
                for ours, peer in ((0, 3), (1, 2))
            ]
        )
        seconds = (f"{value:.2f}" for value in medians(rounds, "ready_seconds"))
        print_row(name, *seconds, *(f"{ratio:.2f}x" for ratio in ratios[-1]))
    means = (f"{statistics.geometric_mean(column):.2f}x" for column in zip(*ratios, strict=True))
    print_row("Geometric mean", *[""] * len(titles), *means)
    print()
    print_row("First result, s / peak, MB", *titles)
    print("|---" + "|--:" * len(titles) + "|")
    for name, rounds in measured.items():
        pairs = zip(medians(rounds, "result_seconds"), medians(rounds, "peak_bytes"), strict=True)
        print_row(name, *(f"{seconds:.2f} / {peak / 1e6:,.0f}" for seconds, peak in pairs))


if __name__ == "__main__":
    main()
