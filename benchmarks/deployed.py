"""Files that people deploy, as their own tools write them, and inputs of several sizes for each.

Each is made on first use, and kept with the zoo. `python -m benchmarks.deployed` makes them all.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import onnxruntime

from benchmarks import zoo

# Each language model here gives these tokens to whole words.
_WORDS = 1000, 5000
# "The quick brown fox jumps.", in each voice's own numbers for phonemes.
_PIPER_PHONEMES = [41, 59, 3, 23, 35, 120, 74, 23, 3, 15, 88, 120, 14, 100, 26, 3]
_PIPER_PHONEMES += [19, 120, 51, 122, 23, 31, 3, 17, 108, 120, 102, 25, 28, 31, 10]
_KOKORO_PHONEMES = [81, 83, 16, 53, 65, 156, 102, 53, 16, 44, 123, 156, 43, 135, 56, 4]
PIPER_SCALES = np.float32([0.667, 1, 0.333])  # of the noise, the length and the length's noise


def _session(name):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model_path(name), options, ["CPUExecutionProvider"])


def _tokens(batch, length):
    return np.random.default_rng([batch, length]).integers(*_WORDS, size=(batch, length))


def _padded_text(batch, length):
    """Each row keeps fewer of its tokens than the one before."""
    kept = np.linspace(length, 1, batch)[:, None]
    mask = (np.arange(length) < kept).astype(np.int64)
    return {"input_ids": _tokens(batch, length) * mask, "attention_mask": mask}


def _empty_cache(session, batch, heads):
    names = (each.name for each in session.get_inputs() if each.name.startswith("past"))
    return dict.fromkeys(names, np.zeros((batch, heads, 0, 64), np.float32))


def _cache_after(session, feed):
    """A merged decoder's later steps give the encoder's cache as empty, and the caller keeps it."""
    names = [each.name for each in session.get_outputs() if each.name.startswith("present")]
    pairs = zip(names, session.run(names, feed), strict=True)
    return {name.replace("present", "past_key_values"): kept for name, kept in pairs if kept.size}


def _encoder_feeds():
    for sizes in [(1, 1), (1, 40), (3, 17)]:
        yield _padded_text(*sizes)


def _minilm_feeds():
    for feed in _encoder_feeds():
        yield feed | {"token_type_ids": np.zeros_like(feed["input_ids"])}


def _decoder_feeds(name):
    """Conversations that begin with an empty cache, and go on with the one that the model gives."""
    session = _session(name)
    has_positions = any(each.name == "position_ids" for each in session.get_inputs())
    for batch, lengths in [(1, [19, 1, 3]), (2, [5, 1]), (1, [1])]:
        cache, total = _empty_cache(session, batch, heads=3), 0
        for length in lengths:
            total += length
            mask = np.ones((batch, total), np.int64)
            feed = {"input_ids": _tokens(batch, length), "attention_mask": mask, **cache}
            if has_positions:
                feed["position_ids"] = mask.cumsum(axis=1)[:, -length:] - 1
            yield feed
            cache = _cache_after(session, feed)


def _translation_steps():
    """The first three calls that optimum makes to T5's merged decoder, for each text."""
    encoder, decoder = _session("t5-encoder"), _session("t5-decoder-merged")
    for text in _encoder_feeds():
        batch = len(text["input_ids"])
        feed = {
            "encoder_hidden_states": encoder.run(None, text)[0],
            "encoder_attention_mask": text["attention_mask"],
            **_empty_cache(decoder, batch, heads=8),
        }
        for step, tokens in enumerate(_tokens(batch, 3).T):
            feed = feed | {"input_ids": tokens[:, None], "use_cache_branch": np.array([step > 0])}
            yield feed
            feed = feed | _cache_after(decoder, feed)


def _translation_feeds_without_cache():
    first_steps = (feed for feed in _translation_steps() if not feed["use_cache_branch"])
    for feed, length in zip(first_steps, [1, 9, 4], strict=True):
        encoded = {name: array for name, array in feed.items() if name.startswith("encoder")}
        yield encoded | {"input_ids": _tokens(len(feed["input_ids"]), length)}


def _translation_feeds_with_cache():
    for feed in _translation_steps():
        if feed["use_cache_branch"]:
            unused = "use_cache_branch", "encoder_hidden_states"
            yield {name: array for name, array in feed.items() if name not in unused}


def _recording_feeds():
    """The shortest recording gives one frame."""
    for shape in [(1, 400), (1, 16000), (2, 5003)]:
        yield {"input_values": np.random.default_rng(0).standard_normal(shape, np.float32)}


def _piper_feeds():
    """A text lies between the symbols 1 and 2, with a 0 after each symbol but the last."""
    for counts in [[len(_PIPER_PHONEMES)], [2], [8, 15]]:
        texts = np.zeros((len(counts), 2 * max(counts) + 3), np.int64)
        for text, count in zip(texts, counts, strict=True):
            text[: 2 * count + 3 : 2] = 1, *_PIPER_PHONEMES[:count], 2
        yield {"input": texts, "input_lengths": 2 * np.array(counts) + 3, "scales": PIPER_SCALES}


def _kokoro_feeds():
    """A seeded style stands in for a voice's file. Most other seeds are far louder than speech."""
    style = 0.1 * np.random.default_rng(25).standard_normal((1, 256), np.float32)
    for count, speed in [(len(_KOKORO_PHONEMES), 1), (2, 1.3)]:
        tokens = np.array([[0, *_KOKORO_PHONEMES[:count], 0]])
        yield {"input_ids": tokens, "style": style, "speed": np.float32([speed])}


def _image_feeds():
    for batch, height, width in [(1, 320, 320), (2, 96, 160), (1, 32, 32)]:
        yield {"images": np.random.default_rng(0).random((batch, 3, height, width), np.float32)}


class File(NamedTuple):
    # A folder that benchmarks.tools makes, and a file in it. None is for a model of the zoo.
    path: str | None
    feeds: Callable
    # The file in float32, if this one is quantised.
    original: str | None = None


FILES = {
    "genai": File("genai-fp32/model.onnx", partial(_decoder_feeds, "genai")),
    "genai-int4": File("genai-int4/model.onnx", partial(_decoder_feeds, "genai"), "genai"),
    "smollm": File("smollm/model.onnx", partial(_decoder_feeds, "smollm")),
    "t5-encoder": File("t5/encoder_model.onnx", _encoder_feeds),
    "t5-decoder": File("t5/decoder_model.onnx", _translation_feeds_without_cache),
    "t5-decoder-with-past": File("t5/decoder_with_past_model.onnx", _translation_feeds_with_cache),
    "t5-decoder-merged": File("t5/decoder_model_merged.onnx", _translation_steps),
    "wav2vec2": File("wav2vec2/model.onnx", _recording_feeds),
    "minilm-optimised": File(None, _minilm_feeds),
    "minilm-optimised-int8": File(None, _minilm_feeds, "minilm-optimised"),
    "piper": File("piper/model.onnx", _piper_feeds),
    "kokoro": File("kokoro/model.onnx", _kokoro_feeds),
    "kokoro-int8": File("kokoro/model_quantized.onnx", _kokoro_feeds, "kokoro"),
    "yolo11n": File("yolo/yolo11n.onnx", _image_feeds),
}


def model_path(name):
    if FILES[name].path is None:
        return zoo.model_path(name)
    folder, file = FILES[name].path.split("/")
    return zoo.tool_folder(folder) / file


def sample_feeds(name):
    return list(FILES[name].feeds())


def band_levels(sound):
    """In decibels, for each of six octaves."""
    power = np.abs(np.fft.rfft(sound)) ** 2 / len(sound) ** 2
    octaves = np.split(power, len(power) >> np.arange(6, 0, -1))[1:]
    return 10 * np.log10([octave.sum() for octave in octaves])


if __name__ == "__main__":
    for name in FILES:
        print(model_path(name))
