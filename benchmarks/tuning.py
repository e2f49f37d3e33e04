"""What tuning gains, and how fast it works: `python -m benchmarks.tuning [MODEL or GROUP ...]`.

Each model is tuned from nothing, with an empty kernel cache. Then its tuned and its default build
race in processes of their own. With --poor, tuning starts from bad defaults, and the result races
against the real ones.
"""

import argparse
import os
import statistics
import tempfile
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import tilewright as tw
from benchmarks import engines, speed, turns, zoo
from tilewright.compiler import cpu
from tilewright.kernels.selection import default_template


def poor_template(workload, *, allow_winograd):
    """No Winograd, and register tiles of two vectors, which leave the arithmetic units idle."""
    template, lanes = default_template(workload, allow_winograd=False), workload.lanes
    heights = dict.fromkeys(("tile_rows", "tile_ow", "tile_keys", "tile_queries"), 2)
    widths = dict.fromkeys(("tile_columns", "tile_oc", "tile_features", "block_queries"), lanes)
    knobs = heights | widths | {"vectors": 1}
    return replace(template, **{name: knobs[name] for name in knobs.keys() & vars(template).keys()})


def defaults(are_poor):
    return mock.patch.object(cpu, "default_template", poor_template) if are_poor else nullcontext()


def job(path, threads, feed, records=None, is_poor=False):
    with defaults(is_poor):
        return speed.job(partial(engines.tilewright, records=records), path, threads, feed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["cnns", "transformers"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--budget", type=float, default=300)
    parser.add_argument("--poor", action="store_true")
    arguments = parser.parse_args()
    print("| Model | Seconds | Trials | A second | Before, ms | After, ms | Against the defaults |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in (name for word in arguments.models for name in zoo.GROUPS.get(word, [word])):
        path, feed = zoo.model_path(name), zoo.sample_inputs(name)
        shapes = {key: array.shape for key, array in feed.items()}
        with tempfile.TemporaryDirectory() as folder:
            os.environ["TILEWRIGHT_CACHE"], records = folder, Path(folder, "records.jsonl")
            if arguments.poor:  # the cache cannot tell that the defaults are patched
                os.environ["TILEWRIGHT_CACHE_GB"] = "0"
            options = {"shapes": shapes, "inputs": feed, "threads": arguments.threads}
            start = time.monotonic()
            with defaults(arguments.poor):
                tuning = tw.tune(path, records=records, budget=arguments.budget, **options)
            seconds = time.monotonic() - start
            build = partial(job, path, arguments.threads, feed)
            jobs = [partial(build, records, arguments.poor), build]
            results, times = turns.race(jobs + [partial(build, None, True)] * arguments.poor)
        turns.checked_error(results[0], results[1])
        before, after = (statistics.median(times[n]) * 1000 for n in (-1, 0))
        print(
            f"| {name} | {seconds:.0f} | {tuning.trials} | {tuning.trials / seconds:.1f} | "
            f"{before:.2f} | {after:.2f} | {turns.speedup(times[0], times[1]):.2f}x |",
            flush=True,
        )


if __name__ == "__main__":
    main()
