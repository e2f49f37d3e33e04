"""Decoders as their own tools write them, as streams."""

import numpy as np
import pytest
from models import assert_outputs_match, reference, reference_for

import tilewright as tw
from benchmarks import deployed

pytestmark = pytest.mark.full


def streamed(name):
    module = tw.compile(deployed.model_path(name), state="auto")
    assert [info.name for info in module.outputs] == ["logits"]
    assert not module._compiled.state.swapped
    return module


def test_the_merged_decoder_of_t5():
    module, run = (
        streamed("t5-decoder-merged"),
        reference_for(deployed.model_path("t5-decoder-merged")),
    )
    stream = module.stream()
    for feed in deployed.sample_feeds("t5-decoder-merged"):
        if not feed["use_cache_branch"]:
            stream.reset()
        actual = stream.run({info.name: feed[info.name] for info in module.inputs})
        assert_outputs_match(actual, {"logits": run(feed)["logits"]})


@pytest.mark.parametrize("name", ["smollm", "genai"])
def test_a_stream_scores_as_one_pass_over_the_text_does(name):
    module, tokens = streamed(name), np.random.default_rng(0).integers(100, 5000, (1, 70))
    stream = module.stream()
    parts = np.split(tokens, [9, 10, 11, 66, 67, 68, 69], axis=1)
    actual = np.concatenate([stream.run({"input_ids": part})["logits"] for part in parts], axis=1)
    whole = {
        "input_ids": tokens,
        "attention_mask": np.ones_like(tokens),
        "position_ids": np.arange(70)[None],
    }
    feed = {info.name: whole[info.name] for info in module.inputs}
    for cache in module._compiled.state.caches:
        feed[cache.input] = np.zeros((1, 3, 0, 64), np.float32)
    expected = reference(deployed.model_path(name), feed)["logits"]
    assert_outputs_match({"logits": actual}, {"logits": expected})
