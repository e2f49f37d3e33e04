"""Generation in 4 bits, against ONNX Runtime GenAI and llama.cpp: `python -m benchmarks.generate`.

The first run builds llama.cpp, which needs CMake and a C++ compiler.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import engines, startup, turns, writers, zoo
from benchmarks.writers import Task, Work

TURNS = 12
WRITTEN = 32
# Each row's title, the length of its prompt, and the tokens that it writes.
ROWS = {
    "prompt of 512": (512, 0),
    "writing after 32": (32, WRITTEN),
    "writing after 2,000": (2000, WRITTEN),
}
# Engines that round their inputs to 8 bits break near ties differently. A wrong token is far worse.
MOST_SHORTFALL = 1.0
STREAMED_BYTES = 1 << 30  # far more than any cache holds
SPARE_BYTES = 300e6
_HALF_BYTES = 2


class Files:
    """One model in each engine's format. Whatever is missing is made."""

    def __init__(self, model):
        self.folder = zoo.tool_folder("genai-int4", model)
        self.llama_bench = zoo.tool_folder("llama.cpp") / "build/bin/llama-bench"
        self.gguf = zoo.tool_folder("gguf-q4_0", model) / "model.gguf"

    def text(self, length):
        """The tokens of some English prose."""
        from tokenizers import Tokenizer

        prose = " ".join((Path(__file__).parent.parent / "LICENSE").read_text().split())
        tokens = Tokenizer.from_file(str(self.folder / "tokenizer.json")).encode(prose).ids
        return np.resize(tokens, length).tolist()

    def cache_bytes(self, length):
        """In 16 bits."""
        decoder = json.loads((self.folder / "genai_config.json").read_text())["model"]["decoder"]
        row = decoder["num_hidden_layers"] * decoder["num_key_value_heads"] * decoder["head_size"]
        return 2 * length * row * _HALF_BYTES

    def multiplied_bytes(self):
        """The least that a step reads of the weights: the codes, and 16 bits for each scale."""
        import onnx

        nodes = onnx.load(self.folder / "model.onnx", load_external_data=False).graph.node
        layers = [{a.name: a.i for a in n.attribute} for n in nodes if n.op_type == "MatMulNBits"]
        return sum(
            a["K"] * a["N"] * (a["bits"] / 8 + _HALF_BYTES / a["block_size"]) for a in layers
        )


def streaming_read():
    """BLAS reads several rows at once, which NumPy's own reductions do not, and is faster."""
    vector = np.ones(4096, np.float32)
    matrix = np.ones((STREAMED_BYTES // vector.nbytes, len(vector)), np.float32)

    def run():
        start = time.perf_counter()
        np.matmul(matrix, vector)
        return Work(time.perf_counter() - start)

    return run


def own_seconds(run):
    return run().seconds


def race(files, threads, task, count):
    """Our tokens, and the times by turn of the three engines and of the streaming read."""
    llama_cpp = partial(writers.llama_cpp, files.llama_bench, files.gguf, threads, task)
    jobs = [
        partial(writers.tilewright, files.folder, threads, task),
        partial(writers.genai, files.folder, threads, task),
        *(partial(llama_cpp, flash_attention=on, calls=count + 1) for on in (False, True)),
        streaming_read,
    ]
    (work, *_), (ours, genai, *settings, read) = turns.race(jobs, count, own_seconds)
    return work.tokens, ours, genai, min(settings, key=statistics.median), read


def shortfall(folder, threads, prompt, tokens):
    """The most by which GenAI scores one of our tokens below its own choice, given our text."""
    generator = writers.genai_generator(folder, threads, len(prompt) + len(tokens) + 1)
    gaps, fresh = [], prompt
    for token in tokens:
        generator.append_tokens(fresh)
        scores, fresh = generator.get_logits().ravel(), [token]
        gaps.append(scores.max() - scores[token])
    return np.max(gaps)


def print_row(title, files, threads, task, count):
    tokens, ours, *peers, read = race(files, threads, task, count)
    gap = startup.in_new_process(shortfall, files.folder, threads, task.prompt, tokens)
    if not gap <= MOST_SHORTFALL:
        raise SystemExit(f"GenAI scores one of our tokens {gap:.2f} below its best:\n{tokens}")
    timed = task.count or len(task.prompt)
    rates = " | ".join(f"{timed / statistics.median(times):.0f}" for times in (ours, *peers))
    ratio = min(turns.speedup(ours, peer) for peer in peers)
    share = ""
    if task.count:
        step = files.multiplied_bytes() + files.cache_bytes(len(task.prompt) + task.count / 2)
        fraction = turns.speedup(ours / (task.count * step), read / STREAMED_BYTES)
        share = f"{fraction:.0%} of {STREAMED_BYTES / statistics.median(read) / 1e9:.1f} GB/s"
    print(f"| {title} | {rates} | {ratio:.2f}x | {share} | {gap:.2f} |", flush=True)


def second_start_seconds(folder, threads, prompt):
    """To the first token, in a process that has imported nothing yet."""
    script = (
        "import time, tilewright as tw;"
        f"model = tw.LanguageModel({str(folder)!r}, None, {threads});"
        f"next(model.tokens({list(prompt)}, stop=[])); print(time.time())"
    )
    beginning = time.time()
    return float(subprocess.check_output([sys.executable, "-c", script])) - beginning


def peak_bytes(folder, threads, task):
    writers.tilewright(folder, threads, task)()
    return engines.peak_bytes()


def print_start_and_memory(files, threads):
    """Each in a new process, once the races have left the compiled model in the cache."""
    length, count = max(ROWS.values())
    seconds = second_start_seconds(files.folder, threads, files.text(8))
    peak = startup.in_new_process(
        peak_bytes, files.folder, threads, Task(files.text(length), count)
    )
    weights = sum(path.stat().st_size for path in files.folder.glob("model.onnx*"))
    cache = files.cache_bytes(length + count)
    print(f"\nA second start takes {seconds:.2f} s to its first token.")
    print(
        f"Writing after {length:,} tokens peaks at {peak / 1e6:.0f} MB. The weights, the cache and "
        f"{SPARE_BYTES / 1e6:.0f} MB are {(weights + cache + SPARE_BYTES) / 1e6:.0f} MB."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=zoo.SMOLLM, help="a decoder's name on the hub")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=TURNS)
    arguments = parser.parse_args()
    files, threads = Files(arguments.model), arguments.threads
    os.environ["OPENBLAS_NUM_THREADS"] = str(threads)  # for the process of the streaming read
    name = arguments.model.rpartition("/")[2].removesuffix("-Instruct")
    print(f"Batch 1, {threads} threads, 4 bits, tokens a second.\n")
    print(
        "| Task | Tilewright | ONNX Runtime GenAI | llama.cpp | Against the faster "
        "| Our share of the bandwidth | Shortfall |\n|---|--:|--:|--:|--:|--:|--:|"
    )
    for title, (length, count) in ROWS.items():
        task = Task(files.text(length), count)
        print_row(f"{name}, {title}", files, threads, task, arguments.turns)
    print_start_and_memory(files, threads)


if __name__ == "__main__":
    main()
