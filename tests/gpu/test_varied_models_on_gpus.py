"""Fallbacks, defaults, varying ranks, sequences and random operators, from saved files too."""

import pytest
from models import assert_same, floats, reference
from varied_models import assert_draws_like, drawing, flexible, structured

import tilewright as tw


@pytest.fixture(params=["pocl", pytest.param("cuda", marks=pytest.mark.full)])
def modules(request, tmp_path):
    options = request.getfixturevalue(request.param)
    options = {"target": "cuda"} if request.param == "cuda" else options

    def compiled_and_loaded(model):
        module = tw.compile(model, **options)
        module.save(tmp_path / "model.tw")
        return module, tw.load(tmp_path / "model.tw", device=options.get("device"))

    return compiled_and_loaded


@pytest.mark.parametrize("case", [flexible, structured])
def test_every_run_is_served(modules, case):
    model, feeds = case()
    feeds += [feeds[1] | {"w": floats(2, 2)}] * (case is flexible)
    for module in modules(model):
        for feed in feeds:
            assert_same(module.run(feed), reference(model, feed))


def test_a_replayed_run_draws_afresh(modules):
    model, feeds = drawing()
    expected = list(map(tw.compile(model).run, feeds))
    for module in modules(model):
        assert_draws_like(list(map(module.run, feeds)), expected)
