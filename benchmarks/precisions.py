"""int8 and bf16 against the peers at the same precision: `python -m benchmarks.precisions`.

Errors are relative L2 errors against ONNX Runtime's result for the float32 model.
"""

import argparse
import statistics
from functools import partial

from benchmarks import engines, turns, zoo
from benchmarks.speed import job
from tilewright.target import Machine

# More than this many times the peer's error is a wrong answer, and ends the benchmark.
MOST_ERROR_RATIO = 3


def checked_errors(results, original, feed):
    """Of our result and of a peer's."""
    exact = engines.onnxruntime(original, 1, None)(feed)
    ours, theirs = (turns.error(result, exact) for result in results)
    if not ours <= MOST_ERROR_RATIO * theirs:
        raise SystemExit(f"The result is off by {ours:.1e}, and the peer's by {theirs:.1e}.")
    return ours, theirs


def race(name, contenders, arguments):
    """Ours comes first, and the peer that sets the standard of accuracy second. The results are the
    times of each, with ours in float32 last, and the errors of the first two."""
    original, feed = zoo.model_path(zoo.QUANTISED.get(name, name)), zoo.sample_inputs(name)
    plain = partial(engines.tilewright, target=arguments.target)
    pairs = [*((engine, zoo.model_path(name)) for engine in contenders), (plain, original)]
    jobs = [partial(job, engine, path, arguments.threads, feed) for engine, path in pairs]
    results, times = turns.race(jobs, arguments.turns)
    return times, checked_errors(results[:2], original, feed)


def table(precision, names, contenders, titles, arguments):
    print(f"Batch 1, {arguments.threads} threads, {precision}, milliseconds.\n")
    print(f"| Model | Tilewright | {' | '.join(titles)} | Against the faster ", end="")
    print(f"| Against our float32 | Error | {titles[0]}'s error |")
    print("|---|" + "--:|" * (len(titles) + 5))
    ratios = []
    for name in names:
        (ours, *peers, plain), errors = race(name, contenders, arguments)
        ratios.append(min(turns.speedup(ours, peer) for peer in peers))
        cells = [
            *map(turns.milliseconds, (ours, *peers)),
            *(f"{ratio:.2f}x" for ratio in (ratios[-1], turns.speedup(ours, plain))),
            *(f"{error:.1e}" for error in errors),
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}x\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="Quantised ones run in int8, others in bf16.")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--turns", type=int, default=turns.TURNS)
    arguments = parser.parse_args()
    names = arguments.models or [*zoo.INT8, *zoo.CNNS, *zoo.TRANSFORMERS]
    ours, machine = partial(engines.tilewright, target=arguments.target), Machine(arguments.target)
    if quantised := [name for name in names if name in zoo.QUANTISED]:
        if not machine.extensions - {"avx512bf16", "bf16"}:
            print("Not measured: int8 with VNNI or Arm's dot product, which this CPU lacks.\n")
        table("int8", quantised, [ours, *engines.PEERS], ["ONNX Runtime", "OpenVINO"], arguments)
    if floats := [name for name in names if name not in zoo.QUANTISED]:
        if not machine.has_bfloat16:
            print("Not measured: bf16, whose instructions this CPU lacks.\n")
            return
        contenders = [partial(engine, precision="bf16") for engine in (ours, engines.openvino)]
        table("bf16", floats, contenders, ["OpenVINO"], arguments)


if __name__ == "__main__":
    main()
