"""Whole networks against ONNX Runtime."""

import numpy as np
import pytest
from emulation import emulate
from models import assert_matches, reference, runnable_targets

import tilewright as tw
from benchmarks import families, turns, zoo
from tilewright.cli.resnet import IMAGE_SHAPE, seeded_resnet18


def test_seeded_resnet18():
    model = seeded_resnet18()
    feed = {"image": np.random.default_rng(0).standard_normal(IMAGE_SHAPE, np.float32)}
    assert_matches(tw.compile(model), model, feed)


@pytest.mark.full
@pytest.mark.parametrize("opt_level", range(4))
@pytest.mark.parametrize("target", runnable_targets()[:2])
@pytest.mark.parametrize("name", zoo.CNNS)
def test_every_opt_level(name, target, opt_level):
    path = zoo.model_path(name)
    module = tw.compile(path, target=target, opt_level=opt_level)
    assert_matches(module, path, zoo.sample_inputs(name))


def padded(feed):
    """Each row keeps fewer of its tokens than the one before."""
    batch, length = feed["attention_mask"].shape
    kept = np.linspace(0.8 * length, 1, batch)[:, None]
    return {**feed, "attention_mask": (np.arange(length) < kept).astype(np.int64)}


def saved_and_loaded(path, folder):
    tw.compile(path).save(folder / "model.tw")
    return tw.load(folder / "model.tw")


@pytest.mark.full
@pytest.mark.parametrize("name", zoo.TRANSFORMERS)
def test_transformers(name):
    path, feed = zoo.model_path(name), zoo.sample_inputs(name)
    module = tw.compile(path, shapes={key: array.shape for key, array in feed.items()})
    assert_matches(module, path, feed)
    if "attention_mask" in feed:
        assert_matches(module, path, padded(feed))


@pytest.mark.full
def test_one_saved_minilm_serves_every_batch_and_length(tmp_path):
    path = zoo.model_path("minilm")
    module = saved_and_loaded(path, tmp_path)
    for batch, length in [(1, 1), (32, 1), (1, 512), (2, 511), (3, 17), (7, 64), (32, 33), (5, 2)]:
        assert_matches(module, path, padded(zoo.sample_inputs("minilm", batch, length)))
    assert module.run(zoo.sample_inputs("minilm", 0, 9))["last_hidden_state"].shape == (0, 9, 384)
    feed = zoo.sample_inputs("minilm", 2, 9)
    feed["input_ids"][1, 4] = 30522
    with pytest.raises(tw.Error, match=r"word_embeddings/Gather.*out of range"):
        module.run(feed)
    with pytest.raises(tw.Error, match=r"embeddings.*513"):
        module.run(zoo.sample_inputs("minilm", 1, 513))


@pytest.mark.full
def test_one_saved_resnet_serves_every_batch(tmp_path):
    path = zoo.model_path("resnet18", "open")
    module = saved_and_loaded(path, tmp_path)
    for batch in (1, 2, 5, 32):
        assert_matches(module, path, zoo.sample_inputs("resnet18", batch))


@pytest.mark.full
@pytest.mark.parametrize("name", zoo.CLASSICS + zoo.OTHERS + families.NAMES)
def test_other_networks(name):
    path = zoo.model_path(name)
    assert_matches(tw.compile(path), path, zoo.sample_inputs(name))


def error(module, name, feed):
    """Against the float32 model. `module` may also be ONNX Runtime's results."""
    results = module if isinstance(module, dict) else module.run(feed)
    return turns.error(results.values(), reference(zoo.model_path(name), feed).values())


@pytest.mark.full
@pytest.mark.parametrize("cpu", ["haswell", "cascadelake"])
@pytest.mark.parametrize("name", zoo.INT8)
def test_int8_is_as_close_to_float32_as_in_onnx_runtime(monkeypatch, name, cpu):
    path, original = zoo.model_path(name), zoo.INT8[name]
    module, feed = tw.compile(path, target=emulate(cpu, monkeypatch)), zoo.sample_inputs(original)
    assert error(module, original, feed) <= 1.1 * error(reference(path, feed), original, feed)


@pytest.mark.full
@pytest.mark.parametrize("name", zoo.CNNS + zoo.TRANSFORMERS)
def test_bfloat16(monkeypatch, name):
    target, feed = emulate("znver4", monkeypatch), zoo.sample_inputs(name)
    module = tw.compile(zoo.model_path(name), target=target, precision="bf16")
    assert 1e-4 < error(module, name, feed) < 5e-2
