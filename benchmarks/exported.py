"""An export's C function against the Python call: `python -m benchmarks.exported`.

A process of its own calls the library through ctypes, with arguments that are made beforehand.
"""

import argparse
import ctypes
import statistics
import tempfile
from ctypes import POINTER, byref, c_int64, c_size_t, c_void_p
from functools import partial
from pathlib import Path

import numpy as np

import tilewright as tw
from benchmarks import engines, speed, turns, zoo

CASES = {"resnet18": [None], "minilm": [16, 128, 256]}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("bytes", c_size_t),
        ("rank", c_size_t),
        ("shape", POINTER(c_int64)),
    )


def from_c(folder, threads, feed):
    (path,) = (path for path in folder.iterdir() if path.suffix in (".so", ".dll", ".dylib"))
    library, model, count = ctypes.CDLL(path), c_void_p(), c_size_t()
    if library.tw_net_create(bytes(folder / "net.weights"), threads, byref(model), None):
        raise SystemExit("The export does not load.")
    library.tw_net_outputs(byref(count))
    tensors = [Tensor(a.ctypes.data, a.nbytes, a.ndim, a.ctypes.shape) for a in feed.values()]
    inputs, outputs = (Tensor * len(feed))(*tensors), (Tensor * count.value)()
    run = partial(library.tw_net_run, model, inputs, c_size_t(len(feed)), outputs, count, None)
    if run():
        raise SystemExit("The export does not run.")
    results = [
        np.frombuffer(ctypes.string_at(t.data, t.bytes), np.float32).reshape(t.shape[: t.rank])
        for t in outputs
    ]
    return lambda: (run(), feed, results)[-1]  # naming the feed keeps its memory alive


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    threads = parser.parse_args().threads
    print("| Model | Length | From C, ms | From Python, ms | Speed from C | Error |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, lengths in CASES.items():
        path = zoo.model_path(name)
        with tempfile.TemporaryDirectory() as folder:
            tw.export(path, folder, name="net")
            for length in lengths:
                feed = zoo.sample_inputs(name, length=length)
                jobs = [
                    partial(from_c, Path(folder), threads, feed),
                    partial(speed.job, engines.tilewright, path, threads, feed, is_pinned=False),
                ]
                results, times = turns.race(jobs)
                expected = engines.onnxruntime(path, 1, None)(feed)
                error = turns.checked_error(results[0], expected)
                cells = " | ".join(f"{statistics.median(t) * 1000:.2f}" for t in times)
                ratio = turns.speedup(*times)
                print(f"| {name} | {length or ''} | {cells} | {ratio:.2f}x | {error:.0e} |")


if __name__ == "__main__":
    main()
