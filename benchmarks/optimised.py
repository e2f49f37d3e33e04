"""Files from ONNX Runtime's optimiser, against plain exports: `python -m benchmarks.optimised`."""

import argparse
from functools import partial

from benchmarks import engines, precisions, turns, zoo
from benchmarks.speed import job


def row(name, arguments):
    path, plain_path = zoo.model_path(name), zoo.model_path(zoo.OPTIMISED[name])
    feed = zoo.sample_inputs(name, arguments.batch, arguments.length)
    pairs = [(engine, path) for engine in (engines.tilewright, *engines.PEERS)]
    pairs.append((engines.tilewright, plain_path))
    jobs = [partial(job, engine, file, arguments.threads, feed) for engine, file in pairs]
    results, (ours, *peers, plain) = turns.race(jobs, arguments.turns)
    if name in zoo.QUANTISED:
        precisions.checked_errors(results[:2], zoo.model_path(zoo.QUANTISED[name]), feed)
    else:
        turns.checked_error(*results[:2])
    ratios = turns.speedup(ours, plain), min(turns.speedup(ours, peer) for peer in peers)
    times = map(turns.milliseconds, (ours, plain, *peers))
    return name, *times, *(f"{ratio:.2f}x" for ratio in ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--turns", type=int, default=turns.TURNS)
    arguments = parser.parse_args()
    sizes = f"Batch {arguments.batch}, length {arguments.length}"
    print(f"{sizes}, {arguments.threads} threads, milliseconds.\n")
    print("| File | Tilewright | Tilewright, on the plain file | ONNX Runtime | OpenVINO ", end="")
    print("| Optimised against plain | Against the faster peer on that file |")
    print("|---|" + "--:|" * 6)
    for name in zoo.OPTIMISED:
        print(f"| {' | '.join(row(name, arguments))} |", flush=True)


if __name__ == "__main__":
    main()
