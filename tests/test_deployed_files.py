"""Files as their own tools write them: compiled with no options, saved, loaded and run."""

import numpy as np
import onnx
import pytest
from deployed_checks import (
    assert_as_close,
    check_float,
    check_quantised,
    saved_and_loaded,
)
from models import assert_matches, assert_outputs_match, reference, reference_for, relative_error

import tilewright as tw
from benchmarks import deployed

pytestmark = pytest.mark.full

VOICES = ("piper", "kokoro")
FLOAT_FILES = [name for name, file in deployed.FILES.items() if not file.original]
# YOLO's 4 box coordinates are differences of distances that are counted in cells of 32 pixels.
# Its 80 scores take the absolute errors of their logits, through a Sigmoid's slope of up to 1/4.
SCALES = {"yolo11n": np.repeat([32, 1 / 4], [4, 80])[:, None]}


@pytest.mark.parametrize("name", [name for name in FLOAT_FILES if name not in VOICES])
def test_a_float_file_matches_onnx_runtime(name):
    check_float(deployed.model_path(name), deployed.sample_feeds(name), SCALES.get(name, 0))


def check_quantised_file(name):
    path, original = map(deployed.model_path, (name, deployed.FILES[name].original))
    return check_quantised(path, original, deployed.sample_feeds(name))


def test_the_optimised_encoder_in_int8():
    check_quantised_file("minilm-optimised-int8")


def test_the_genai_decoder_in_4_bits():
    check_quantised_file("genai-int4")
    # The file allows an engine to round the inputs of products. Without that, both must agree.
    model = onnx.load(deployed.model_path("genai-int4"))
    for attribute in (each for node in model.graph.node for each in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    module = tw.compile(deployed.model_path("genai-int4"), opt_level=2)
    for feed in deployed.sample_feeds("genai-int4"):
        assert_matches(module, model, feed)


@pytest.fixture(scope="module")
def piper():
    return saved_and_loaded(deployed.model_path("piper"))


def test_piper_without_noise_matches_onnx_runtime(piper):
    for feed, slowness in zip(deployed.sample_feeds("piper"), [1, 1.5, 0.8], strict=True):
        feed["scales"] = np.float32([0, slowness, 0])
        assert_matches(piper, deployed.model_path("piper"), feed)


def test_piper_speaks_with_its_noise_on(piper):
    path, feed = deployed.model_path("piper"), deployed.sample_feeds("piper")[0]
    ours, theirs = (
        [run(feed)["output"].ravel() for _ in range(24)] for run in (piper.run, reference_for(path))
    )
    assert len({sound.tobytes() for sound in ours}) == len(ours)
    margins = {len: {"rel": 0.1}, np.std: {"rel": 0.2}, deployed.band_levels: {"abs": 3}}
    for measure, margin in margins.items():
        actual, expected = (np.mean([*map(measure, each)], axis=0) for each in (ours, theirs))
        assert actual == pytest.approx(expected, **margin)


@pytest.mark.parametrize("name", ["kokoro", "kokoro-int8"])
def test_kokoro_speaks(name):
    """The phases of silent frequencies are rounding errors, and they colour the whole sound. Two of
    ONNX Runtime's own levels of optimisation differ by half of its amplitude."""
    path = deployed.model_path(name)
    module = saved_and_loaded(path)
    for feed in deployed.sample_feeds(name):
        actual, expected = module.run(feed)["waveform"], reference(path, feed)["waveform"]
        # Quantisation may round a phoneme's duration the other way.
        assert actual.size == pytest.approx(expected.size, rel=0 if name == "kokoro" else 0.1)
        assert 1 / 4 < actual.std() / expected.std() < 4


DURATIONS, ROUNDED_DURATIONS = "/encoder/Div_output_0", "/encoder/Round_output_0"
MAGNITUDES = "/decoder/decoder/generator/Sqrt_output_0"
MAGNITUDES_AND_PHASES = "/decoder/decoder/generator/Concat_3_output_0"


def kokoro_with(name, outputs, inputs):
    """With tensors from its inside as further outputs, or as inputs of the given ranks."""
    model = onnx.load(deployed.model_path(name))
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs))
    for tensor, rank in inputs.items():
        (node,) = (node for node in model.graph.node if tensor in node.output)
        model.graph.node.remove(node)
        shape = [1, *[None] * (rank - 1)]
        model.graph.input.append(
            onnx.helper.make_tensor_value_info(tensor, onnx.TensorProto.FLOAT, shape)
        )
    return model


@pytest.fixture(scope="module")
def kokoro_runs():
    """Feeds that also hold what is ill-conditioned, and the float file's results for each."""
    given = [ROUNDED_DURATIONS, MAGNITUDES_AND_PHASES]
    model, feeds = kokoro_with("kokoro", [DURATIONS, MAGNITUDES, *given], {}), []
    results = [reference(model, feed) for feed in deployed.sample_feeds("kokoro")]
    for feed, result in zip(deployed.sample_feeds("kokoro"), results, strict=True):
        feeds.append(feed | {name: result.pop(name) for name in given})
    return feeds, results


def test_kokoro_matches_onnx_runtime_before_and_after_its_phases(kokoro_runs):
    model = kokoro_with("kokoro", [DURATIONS, MAGNITUDES], {MAGNITUDES_AND_PHASES: 3})
    module = saved_and_loaded(model)
    for feed, result in zip(*kokoro_runs, strict=True):
        actual = module.run({name: feed[name] for name in feed.keys() - {ROUNDED_DURATIONS}})
        # These come from sines of thousands of radians, which magnify the pitch's error as much.
        assert relative_error(actual.pop(MAGNITUDES), result[MAGNITUDES]) < 2e-2
        assert_outputs_match(actual, {name: result[name] for name in ("waveform", DURATIONS)})


def test_quantised_kokoro_is_as_close_to_its_original_as_in_onnx_runtime(kokoro_runs):
    inputs = {ROUNDED_DURATIONS: 2, MAGNITUDES_AND_PHASES: 3}
    model, (feeds, results) = kokoro_with("kokoro-int8", [], inputs), kokoro_runs
    module = saved_and_loaded(model)
    theirs = [reference(model, feed) for feed in feeds]
    assert_as_close([module.run(feed) for feed in feeds], theirs, results)


def test_quantised_kokoro_s_durations_are_as_close_as_in_onnx_runtime():
    """A text has so few that either engine's error may be twice the other's, so many are joined."""
    model, original = (kokoro_with(name, [DURATIONS], {}) for name in ("kokoro-int8", "kokoro"))
    model, original = (
        onnx.utils.Extractor(each).extract_model(["input_ids", "style", "speed"], [DURATIONS])
        for each in (model, original)
    )
    first, random = deployed.sample_feeds("kokoro")[0], np.random.default_rng(0)
    texts = (random.choice(first["input_ids"][0, 1:-1], count) for count in range(3, 67))
    feeds = [first | {"input_ids": np.pad(text, 1)[None]} for text in texts]

    def joined(run):
        return [{DURATIONS: np.concatenate([run(feed)[DURATIONS].ravel() for feed in feeds])}]

    engines = saved_and_loaded(model).run, reference_for(model), reference_for(original)
    assert_as_close(*map(joined, engines))
