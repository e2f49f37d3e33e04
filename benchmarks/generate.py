"""Greedy generation with a key/value cache, in tokens a second: `python -m benchmarks.generate`."""

import argparse
import statistics
from functools import partial

import numpy as np

from benchmarks import engines, turns, zoo

PROMPT_LENGTH = 16
INT4 = f"{zoo.DECODER}-int4"
# Each row's model, and the one on which ONNX Runtime writes the right tokens.
# With accuracy_level=4 it rounds its inputs, and writes others.
MODELS = {
    "float32": (zoo.DECODER, zoo.DECODER),
    "4 bits": (INT4, INT4),
    "4 bits, accuracy_level=4": (f"{INT4}-level4", INT4),
}


def generate(run, prompt, count):
    tokens, fresh, cache = [], prompt, zoo.decoder_cache(0)
    for step in range(count):
        mask = np.ones((1, prompt.size + step), np.int64)
        logits, *present = run({"input_ids": fresh, "attention_mask": mask, **cache})
        cache = dict(zip(cache, present, strict=True))
        fresh = logits[:, -1:].argmax(axis=-1)
        tokens.append(fresh.item())
    return tokens


def job(engine, path, threads, count):
    prompt = zoo.sample_inputs("distilgpt2", length=PROMPT_LENGTH)["input_ids"]
    return partial(generate, engine(path, threads, None), prompt, count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--turns", type=int, default=10)
    arguments = parser.parse_args()
    print(
        f"{arguments.tokens} tokens after a prompt of {PROMPT_LENGTH}, "
        f"{arguments.threads} threads, tokens a second.\n"
    )
    print("| Weights | Tilewright | ONNX Runtime | Ratio |\n|---|--:|--:|--:|")
    peer_tokens = {}
    for title, (name, reference) in MODELS.items():
        settings = zoo.model_path(name), arguments.threads, arguments.tokens
        jobs = [partial(job, e, *settings) for e in (engines.tilewright, engines.onnxruntime)]
        (actual, peer_tokens[name]), times = turns.race(jobs, arguments.turns)
        expected = peer_tokens[reference]
        if actual != expected:
            raise SystemExit(f"The tokens differ:\n{actual}\n{expected}")
        rates = " | ".join(f"{arguments.tokens / statistics.median(t):.1f}" for t in times)
        print(f"| {title} | {rates} | {turns.speedup(*times):.2f}x |", flush=True)


if __name__ == "__main__":
    main()
