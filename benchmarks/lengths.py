"""What it costs to leave sizes open: `python -m benchmarks.lengths`."""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import tilewright as tw
from benchmarks import engines, turns, zoo

STREAM_LENGTHS = np.random.default_rng(0).integers(8, 257, size=16).tolist()


def job(engine, path, threads, feeds, is_pinned=False):
    shapes = {name: array.shape for name, array in feeds[0].items()} if is_pinned else None
    run = engine(path, threads, shapes)
    return lambda: [output for feed in feeds for output in run(feed)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=turns.TURNS)
    arguments = parser.parse_args()
    stream = [zoo.sample_inputs("minilm", length=length) for length in STREAM_LENGTHS]
    pinned = "the pinned build", partial(job, engines.tilewright, is_pinned=True)
    peer = "ONNX Runtime", partial(job, engines.onnxruntime)
    cases = [
        ("minilm", "length 128", [zoo.sample_inputs("minilm")], pinned),
        ("minilm", f"{len(stream)} lengths from 8 to 256", stream, peer),
        ("resnet18", "batch 1", [zoo.sample_inputs("resnet18")], pinned),
        ("resnet18", "batch 8", [zoo.sample_inputs("resnet18", 8)], pinned),
    ]
    print(f"Open sizes, saved and loaded. {arguments.threads} threads, float32, milliseconds.\n")
    print("| Model | Inputs | Open | Against | Its time | Open, as a multiple | Error |")
    print("|---|---|--:|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for name, title, feeds, (rival, rival_job) in cases:
            path, saved = zoo.model_path(name, "open"), Path(folder, f"{name}.tw")
            if not saved.exists():
                tw.compile(path).save(saved)
            jobs = [
                partial(job, engines.tilewright, saved, arguments.threads, feeds),
                partial(rival_job, path, arguments.threads, feeds),
            ]
            results, times = turns.race(jobs, arguments.turns)
            error, multiple = turns.checked_error(*results), 1 / turns.speedup(*times)
            ours, theirs = (f"{statistics.median(t) * 1000:.2f}" for t in times)
            cells = name, title, ours, rival, theirs, f"{multiple:.2f}x", f"{error:.0e}"
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
