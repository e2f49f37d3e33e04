"""Time to the first result, and peak memory: `python -m benchmarks.startup [MODEL]`.

Each figure comes from a new process, and times include the engine's imports.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks import engines, zoo

ROUNDS = 5


class Start(NamedTuple):
    ready_seconds: float
    result_seconds: float
    peak_bytes: int


def start(engine, path, name, threads):
    feed = zoo.sample_inputs(name)
    with tempfile.TemporaryDirectory() as os.environ["TILEWRIGHT_CACHE"]:
        beginning = time.perf_counter()
        run = engine(path, threads, {key: array.shape for key, array in feed.items()})
        ready = time.perf_counter()
        run(feed)
        result = time.perf_counter()
        for _ in range(10):
            run(feed)
    return Start(ready - beginning, result - beginning, peak_bytes())


def peak_bytes():
    """Of this process. getrusage would count the parent's peak too."""
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(status["VmHWM"].split()[0])


def save(path, name, saved):
    import tilewright as tw

    shapes = {key: array.shape for key, array in zoo.sample_inputs(name).items()}
    tw.compile(path, shapes=shapes).save(saved)


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="resnet50")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    name, path = arguments.model, zoo.model_path(arguments.model)
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "model.tw")
        in_new_process(save, path, name, saved)
        cases = {
            "Tilewright, compiling with an empty cache": (engines.tilewright, path),
            "Tilewright, loading the saved model": (engines.tilewright, saved),
            "ONNX Runtime": (engines.onnxruntime, path),
            "OpenVINO": (engines.openvino, path),
        }
        rounds = [
            [in_new_process(start, *case, name, arguments.threads) for case in cases.values()]
            for _ in range(ROUNDS)
        ]
    medians = [
        Start(*map(statistics.median, zip(*starts, strict=True)))
        for starts in zip(*rounds, strict=True)
    ]
    print(f"| {name} | Ready, s | First result, s | Peak memory, MB |\n|---|--:|--:|--:|")
    for title, (ready, result, peak) in zip(cases, medians, strict=True):
        print(f"| {title} | {ready:.2f} | {result:.2f} | {peak / 1e6:.0f} |")
    compiling, loading, onnxruntime, openvino = medians
    ratios = {
        "compiling, against OpenVINO's first result": compiling[1] / openvino.result_seconds,
        "compiling's memory, against the file's size": compiling[2] / path.stat().st_size,
        "loading, against an ONNX Runtime session": loading[0] / onnxruntime.ready_seconds,
        "running's memory, against ONNX Runtime": loading[2] / onnxruntime.peak_bytes,
    }
    print("", *(f"{ratio:.2f}x {title}" for title, ratio in ratios.items()), sep="\n")


if __name__ == "__main__":
    main()
