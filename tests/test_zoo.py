"""Whole networks against ONNX Runtime."""

import numpy as np
import pytest
from models import reference, runnable_targets

import tilewright as tw
from benchmarks import zoo
from tilewright.cli.resnet import IMAGE_SHAPE, seeded_resnet18


def assert_matches(module, model, feed):
    expected = reference(model, feed)
    for name, actual in module.run(feed).items():
        assert np.linalg.norm(actual - expected[name]) <= 1e-4 * np.linalg.norm(expected[name])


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
