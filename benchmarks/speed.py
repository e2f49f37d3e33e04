"""Latency against the faster peer: `python -m benchmarks.speed [MODEL or GROUP ...]`."""

import argparse
import statistics
from functools import partial
from itertools import compress

from benchmarks import engines, turns, zoo


def job(engine, path, threads, feed, is_pinned=True):
    shapes = {name: array.shape for name, array in feed.items()} if is_pinned else None
    return partial(engine(path, threads, shapes), feed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["cnns", "transformers"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--turns", type=int, default=turns.TURNS)
    parser.add_argument("--against", choices=[peer.__name__ for peer in engines.PEERS])
    arguments = parser.parse_args()
    contenders = [partial(engines.tilewright, target=arguments.target), *engines.PEERS]
    rivals = [arguments.against in (None, peer.__name__) for peer in engines.PEERS]
    print(f"Batch {arguments.batch}, {arguments.threads} threads, float32, milliseconds.\n")
    rival = arguments.against or "the faster"
    print(f"| Model | Tilewright | ONNX Runtime | OpenVINO | Against {rival} | Error |")
    print("|---|--:|--:|--:|--:|--:|")
    ratios = []
    for name in (name for word in arguments.models for name in zoo.GROUPS.get(word, [word])):
        path, feed = zoo.model_path(name, arguments.batch), zoo.sample_inputs(name, arguments.batch)
        jobs = [partial(job, engine, path, arguments.threads, feed) for engine in contenders]
        results, (ours, *peers) = turns.race(jobs, arguments.turns)
        error = turns.checked_error(results[0], results[1])
        ratios.append(min(turns.speedup(ours, peer) for peer in compress(peers, rivals)))
        times = " | ".join(map(turns.milliseconds, (ours, *peers)))
        print(f"| {name} | {times} | {ratios[-1]:.2f}x | {error:.0e} |", flush=True)
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
