"""Models as users run them, with sizes left open: `python -m benchmarks.everyday [MODEL ...]`.

Each races the peers, which also leave sizes open, and our own build for those very sizes.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tilewright as tw
from benchmarks import deployed, engines, precisions, speed, turns, zoo
from tilewright.cli.peak import multiply_add_meter
from tilewright.runtime.compiled import prepared

# Right engines differ by up to 3.5, and a sound that is half as loud or a frame late by 6.
MOST_DECIBELS = 5
_KOKORO_FRAME = 600  # samples, in which it counts durations


def _noise(name, *shape):
    return {name: np.random.default_rng(0).standard_normal(shape, np.float32)}


def _image():
    return {"images": np.random.default_rng(0).random((1, 3, 640, 640), np.float32)}


def _piper_text():
    """Without noise, so that every engine makes the same sound."""
    return deployed.sample_feeds("piper")[0] | {"scales": np.float32([0, 1, 0])}


def _kokoro_text():
    return deployed.sample_feeds("kokoro")[0]


def _sentences():
    return zoo.sample_inputs("minilm", batch=8)


def _whisper_encoder():
    return zoo.tool_folder("whisper") / "encoder_model.onnx"


def _same_values(ours, theirs):
    return f"{turns.checked_error(ours, theirs):.0e}"


def _spectrogram(sound):
    return np.array([deployed.band_levels(frame) for frame in sound.reshape(-1, _KOKORO_FRAME)])


def _same_spectrum(ours, theirs):
    """The phases of Kokoro's silent frequencies are rounding errors. They colour its waveform, and
    make a few frames far louder in one engine than in another, so the median frame counts."""
    (actual,), (expected,) = ours, theirs
    if actual.shape != expected.shape:
        raise SystemExit(f"The sound has {actual.size} samples, and should have {expected.size}.")
    gap = np.median(np.abs(_spectrogram(actual) - _spectrogram(expected)))
    if not gap <= MOST_DECIBELS:
        raise SystemExit(f"The sound is off by {gap:.1f} dB.")
    return f"{gap:.1f} dB"


def _as_close_to_float32(ours, theirs):
    errors = precisions.checked_errors([ours, theirs], zoo.model_path("minilm"), _sentences())
    return "{:.1e} (ONNX Runtime: {:.1e})".format(*errors)


class Case(NamedTuple):
    path: Callable[[], Path]
    inputs: Callable[[], dict]
    # Takes our outputs and ONNX Runtime's. Words the error, or ends the benchmark.
    check: Callable[[list, list], str] = _same_values


CASES = {
    "wav2vec2": Case(
        partial(deployed.model_path, "wav2vec2"), partial(_noise, "input_values", 1, 5 * 16_000)
    ),
    "whisper-encoder": Case(_whisper_encoder, partial(_noise, "input_features", 1, 80, 3000)),
    "piper": Case(partial(deployed.model_path, "piper"), _piper_text),
    "kokoro": Case(partial(deployed.model_path, "kokoro"), _kokoro_text, _same_spectrum),
    "yolo11n": Case(partial(deployed.model_path, "yolo11n"), _image),
    "minilm": Case(partial(zoo.model_path, "minilm"), _sentences),
    "minilm-int8": Case(partial(zoo.model_path, "minilm-int8"), _sentences, _as_close_to_float32),
    "minilm-int4": Case(partial(zoo.model_path, "minilm-int4"), _sentences),
}
NAMES = tuple(CASES)


def model_path(name):
    return CASES[name].path()


def sample_inputs(name):
    return CASES[name].inputs()


def race(name, threads, turn_count):
    """The speed against the faster peer, and a row of the table."""
    job = partial(speed.job, path=model_path(name), threads=threads, feed=sample_inputs(name))
    jobs = [
        partial(job, engine, is_pinned=False) for engine in (engines.tilewright, *engines.PEERS)
    ]
    results, (ours, *peers, pinned) = turns.race(
        [*jobs, partial(job, engines.tilewright)], turn_count
    )
    error, _ = (CASES[name].check(results[build], results[1]) for build in (0, -1))
    lead = min(turns.speedup(ours, peer) for peer in peers)
    times = map(turns.milliseconds, (ours, pinned, *peers))
    return lead, [name, *times, f"{lead:.2f}x", f"{turns.speedup(pinned, ours):.2f}x", error]


def attention_shares_of_peak(threads):
    """In Whisper's encoder, whose heads each attend to 1,500 tokens. It takes turns with a loop of
    bare multiply-adds, whose own mean falls short of its best where other jobs share the cores."""
    module = tw.compile(model_path("whisper-encoder"), threads=threads)
    compiled, arrays = prepared(module._compiled, sample_inputs("whisper-encoder"))
    executable = compiled.for_arrays(arrays)

    def rate():
        profile = zip(executable.program.steps, executable.profile(arrays), strict=True)
        times = [time for step, time in profile if step.template.startswith("Attention")]
        return sum(time.operations for time in times) / sum(time.seconds for time in times)

    rate()  # touches the memory
    bare_rates = multiply_add_meter(executable)
    rates = [(rate(), bare_rates()) for _ in range(turns.TURNS)]
    return (
        statistics.median(ours / statistics.harmonic_mean(bare) for ours, bare in rates),
        statistics.median(ours / max(bare) for ours, bare in rates),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=NAMES, help=", ".join(NAMES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=turns.TURNS)
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(NAMES):
        parser.error(f"There is no model {min(unknown)!r}. Choose from {', '.join(NAMES)}.")
    print(f"Open sizes, {arguments.threads} threads, milliseconds.\n")
    print("| Model | Tilewright | Tilewright, pinned | ONNX Runtime | OpenVINO ", end="")
    print("| Against the faster | Open, as a multiple of pinned | Error |")
    print("|---|" + "--:|" * 7)
    leads = []
    for name in arguments.models:
        lead, cells = race(name, arguments.threads, arguments.turns)
        leads.append(lead)
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\nGeometric mean: {statistics.geometric_mean(leads):.2f}x")
    if "whisper-encoder" in arguments.models:
        of_mean, of_best = attention_shares_of_peak(arguments.threads)
        print(f"\nAttention on 1,500 tokens reaches {of_mean:.1%} of the mean rate", end=" ")
        print(f"of bare multiply-adds, and {of_best:.1%} of their best.")


if __name__ == "__main__":
    main()
