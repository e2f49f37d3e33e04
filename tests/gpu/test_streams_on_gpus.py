"""On a GPU, a stream's state stays on the device."""

import pytest
import stateful_models as models
from models import steps
from stateful_models import COUNTS, WIDTH, ByHand

import tilewright as tw


@pytest.fixture(params=["pocl", pytest.param("cuda", marks=pytest.mark.full)])
def options(request):
    options = request.getfixturevalue(request.param)
    return {"target": "cuda"} if request.param == "cuda" else options


@pytest.mark.parametrize("make", [models.quantised, models.merged, models.circular])
def test_caches_are_written_on_the_device(options, make):
    case = make()
    module = tw.compile(case.model, state="auto", **options)
    assert "cpu" not in {step.place for step in steps(module)}
    stream, by_hand = module.stream(), ByHand(case, 2)
    by_hand.check(stream, *COUNTS[:-1])
    feed = case.feed(by_hand.random, 2, 2, 1)
    feed.pop("use_cache_branch", None)
    feed["input_ids"][-1] = WIDTH
    with pytest.raises(tw.Error, match="out of range"):
        stream.run(feed)
    by_hand.check(stream.copy(), 1, 1)


@pytest.mark.parametrize("make", [models.recurrent, models.filtering])
def test_other_state_is_swapped_there(options, make, tmp_path):
    case = make()
    tw.compile(case.model, state="auto", **options).save(tmp_path / "model.tw")
    stream = tw.load(tmp_path / "model.tw", device=options.get("device")).stream()
    by_hand = ByHand(case, 2)
    by_hand.check(stream, 3, 1, 1, 1, 1)
    by_hand.check(stream.copy(), 2, 1)


@pytest.mark.parametrize("make", [models.concatenating, models.sliding])
def test_only_inputs_and_outputs_cross_to_the_host(pocl, make, monkeypatch):
    from tilewright.runtime.devices.opencl import _Queue  # which needs the extra

    case, crossed = make(), []
    stream, by_hand = tw.compile(case.model, state="auto", **pocl).stream(), ByHand(case, 1)
    by_hand.check(stream, 1)
    upload, download = _Queue.upload, _Queue.download
    monkeypatch.setattr(_Queue, "upload", lambda *a: (crossed.append(a[2].dtype), upload(*a)))
    monkeypatch.setattr(_Queue, "download", lambda *a: (crossed.append(a[1].dtype), download(*a)))
    by_hand.check(stream, 1, 50, 1)
    assert [dtype for dtype in crossed if dtype.kind != "i"] == ["float32"] * 3  # the scores
