"""The engines that generate text, as jobs for a race. Each times its own work on a `Task`.

Imports are local, so that a process loads only the engine that it measures.
"""

import itertools
import json
import subprocess
import time
from typing import NamedTuple


class Task(NamedTuple):
    prompt: list[int]
    # The tokens that are timed, after the first. With none, the prompt is timed instead.
    count: int


class Work(NamedTuple):
    seconds: float
    tokens: list[int] | None = None


def tilewright(folder, threads, task):
    import tilewright as tw

    model = tw.LanguageModel(folder, threads=threads)
    return _timed(task, lambda ids, count: model.tokens(ids, max_tokens=count, stop=[]))


def genai(folder, threads, task):
    generator = genai_generator(folder, threads, len(task.prompt) + task.count + 2)

    def write(prompt, count):
        is_cached = generator.get_sequence(0)[: len(prompt)].tolist() == prompt
        generator.rewind_to(kept := len(prompt) - 1 if is_cached else 0)
        generator.append_tokens(prompt[kept:])
        for _ in range(count):
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    return _timed(task, write)


def genai_generator(folder, threads, length):
    """It is greedy, and does not stop before that length."""
    import onnxruntime_genai

    config = onnxruntime_genai.Config(str(folder))
    session = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": session}}))
    model = onnxruntime_genai.Model(config)
    settings = onnxruntime_genai.GeneratorParams(model)
    settings.set_search_options(do_sample=False, min_length=length, max_length=length)
    return onnxruntime_genai.Generator(model, settings)


def _timed(task, write):
    """A prompt that is timed gets a new first token each time, so that no cache can serve it."""
    first, *rest = task.prompt
    firsts = itertools.repeat(first) if task.count else itertools.count(first)

    def run():
        tokens, moments = [], [time.perf_counter()]
        for token in write([next(firsts), *rest], task.count + 1):
            tokens.append(token)
            moments.append(time.perf_counter())
        return Work(moments[-1] - moments[1 if task.count else 0], tokens)

    return run


def llama_cpp(program, path, threads, task, *, flash_attention, calls):
    """One llama-bench does the test for every call, so it reads the model and the prompt once.

    Its clock runs on while it is suspended, which spoils the first of a test's two repetitions.
    """
    length = len(task.prompt)
    sizes = {"-p": 0, "-n": 0, "-d": length if task.count else 0}
    # One test more keeps it alive to the end.
    sizes["-n" if task.count else "-p"] = ",".join([str(task.count or length)] * (calls + 1))
    options = sizes | {"-m": path, "-t": threads, "-fa": int(flash_attention), "-r": 2}
    command = [program, *map(str, itertools.chain(*options.items())), "--no-warmup", "-o", "jsonl"]
    results = subprocess.Popen(command, stdout=subprocess.PIPE).stdout
    return lambda: Work(json.loads(results.readline())["samples_ns"][-1] / 1e9)
