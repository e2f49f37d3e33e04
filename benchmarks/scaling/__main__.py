"""Predicts a model's efficiency on many cores: `python -m benchmarks.scaling [MODEL ...]`.

One thread times each task of each parallel loop, and the serial code between loops. A simulation of
the thread pool then deals those tasks out, with the cost of a loop as measured on two threads.
Efficiency is the time on one thread, divided by the threads and by their time.

The prediction sees too few tasks, uneven tasks, serial code and the pool's own cost. It leaves out
memory bandwidth, shared caches, data that moves between the cores' own caches, a clock that falls
with more busy cores, the longer paths of a larger chip, and the waking of workers that fell asleep.
"""

import argparse
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np

import tilewright as tw
from benchmarks import zoo
from benchmarks.scaling import clocks
from benchmarks.scaling.simulation import call_seconds
from tilewright.language import store
from tilewright.runtime.compiled import prepared
from tilewright.runtime.executable import Executable
from tilewright.runtime.pool import thread_count
from tilewright.target import Machine

DECODER = "decoder"
MODELS = ("resnet50", "mobilenetv2", "bert", DECODER)
THREADS = (2, 16, 64)
PROMPT_LENGTH = 512
_SHOWN_LOOPS = 4  # of one kernel


def compiled(name):
    """The program, and its arguments."""
    if name == DECODER:
        folder = zoo.tool_folder("genai-int4")
        tw.LanguageModel(folder)  # which leaves its program in the cache
        _, program = store.find(folder, None, Machine("llvm"))
        model, feed = Executable(program, 1), {"input_ids": np.arange(PROMPT_LENGTH)[None]}
    else:
        path, feed = _file_and_feed(name)
        model = tw.compile(path, shapes={key: x.shape for key, x in feed.items()})._compiled
    model, arrays = prepared(model, feed)
    return model.for_arrays(arrays).program, arrays


def _file_and_feed(name):
    if name.endswith(".onnx"):
        return name, dict(np.load(Path(name).with_suffix(".npz")))
    return zoo.model_path(name), zoo.sample_inputs(name)


def runner(program, arrays, threads):
    return partial(Executable(program, threads).run, arrays)


def measured_efficiency(program, arrays, threads, repeats):
    """The two take turns, so that both see the same machine."""
    runs = [runner(program, arrays, count) for count in (1, threads)]
    alone, together = np.min([list(map(_warm_seconds, runs)) for _ in range(repeats)], axis=0)
    return alone / threads / together


def _warm_seconds(run):
    run()
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def efficiency(alone, calls, threads, loop_cost):
    return alone / threads / sum(call_seconds(call, threads, loop_cost) for call in calls)


def losses(program, calls, threads, loop_cost, count):
    """A table of the kernels that take longest beyond their perfect share."""
    alike = defaultdict(list)
    for call in calls:
        step, tasks = program.steps[call.step], [str(loop.count) for loop in call.loops]
        shown = ", ".join(tasks[:_SHOWN_LOOPS]) + ", ..." * (len(tasks) > _SHOWN_LOOPS)
        shape, operators = "x".join(map(str, step.shape)), "+".join(step.operators)
        alike[f"{shown or 'serial'} | {shape} | {step.template} | {operators}"].append(call)
    rows = []
    for title, group in alike.items():
        alone = sum(call.seconds for call in group)
        together = sum(call_seconds(call, threads, loop_cost) for call in group)
        rows.append((together - alone / threads, together, alone / len(group), len(group), title))
    whole = sum(together for _, together, *_ in rows)
    lines = [
        "| Share of the run lost | Efficiency | Microseconds on one thread | Calls | Tasks | Shape "
        "| Template | Operators |\n|--:|--:|--:|--:|---|---|---|---|"
    ]
    for lost, together, alone, times, title in sorted(rows, reverse=True)[:count]:
        shares = f"{lost / whole:.1%} | {1 - lost / together:.0%}"
        lines.append(f"| {shares} | {alone * 1e6:.0f} | {times} | {title} |")
    return "\n".join(lines)


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("models", nargs="*", default=MODELS, help="names, or X.onnx with its inputs in X.npz")
    add("--kernels", type=int, default=0, metavar="N", help="list the N that lose most")
    add("--on", type=int, default=THREADS[-1], metavar="THREADS", help="for that list")
    add("--threads", type=int, default=thread_count(None), help="to measure on; 1 skips that")
    add("--repeats", type=int, default=5)
    add("--loop-cost", type=float, metavar="MICROSECONDS", help="in place of measuring it")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    cost = clocks.loop_seconds() if arguments.loop_cost is None else arguments.loop_cost / 1e6
    here = [arguments.threads] * (arguments.threads > 1)
    counts, lists = sorted({*THREADS, *here}), []
    titles = [*(f"Predicted on {n}" for n in counts), *(f"Measured on {n}" for n in here)]
    print(f"Efficiency by threads. A loop on two threads costs {cost * 1e6:.2f} microseconds.\n")
    print(f"| Model | One thread, ms | {' | '.join(titles)} |\n|---|--:|{'--:|' * len(titles)}")
    for name in arguments.models:
        program, arrays = compiled(name)
        run = runner(program, arrays, 1)
        calls = {
            n: clocks.time_calls(run, n, arguments.repeats) for n in {1, *counts, arguments.on}
        }
        alone = sum(call.seconds for call in calls[1])
        shares = [efficiency(alone, calls[threads], threads, cost) for threads in counts]
        shares += [measured_efficiency(program, arrays, n, arguments.repeats) for n in here]
        cells = (f"{share:.0%}" for share in shares)
        print(f"| {name} | {alone * 1e3:.1f} | {' | '.join(cells)} |", flush=True)
        if arguments.kernels:
            table = losses(program, calls[arguments.on], arguments.on, cost, arguments.kernels)
            lists.append(f"\n{name} on {arguments.on} threads:\n\n{table}\n")
    print(*lists, sep="", end="")


if __name__ == "__main__":
    main()
