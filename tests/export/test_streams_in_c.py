"""Streams of an exported library give what ONNX Runtime gives when it is fed by hand."""

import io
from pathlib import Path

import numpy as np
import pytest
import stateful_models as models
from c_programs import NATIVE, UNDER_VALGRIND, linux_only, packed, unpacked, windows, x86_only
from models import assert_same, parsed
from stateful_models import COUNTS, WIDTH, ByHand

import tilewright as tw

pytestmark = linux_only
SOURCE = Path(__file__).with_name("streams.c")
WRONG_SIZE, BAD_INDEX = 2, 6


def exchanges(case):
    """Each run's inputs, with its outputs or the status of its failure."""
    by_hand, has_tokens = ByHand(case, 2), "logits" in case.model.graph.output[0].name

    def failing(batch, past):
        feed = case.feed(by_hand.random, batch, past, 1)
        feed["input_ids"][-1] = WIDTH
        return feed, BAD_INDEX

    if has_tokens:
        yield failing(3, 0)
    for count in COUNTS:
        yield by_hand.step(count)
        if has_tokens and by_hand.length == 5:
            yield failing(2, 2)
            yield case.feed(by_hand.random, 3, 5, 1), WRONG_SIZE


def check(system, make, folder):
    case = make()
    tw.export(case.model, folder, name="net", state="auto", target=system.target or "llvm")
    hidden = {*case.pairs, "use_cache_branch"}
    names = [info.name for info in case.model.graph.input if info.name not in hidden]
    runs, left_out = list(exchanges(case)), np.int64(-1).tobytes()
    requests = (packed(feed[n]) if n in feed else left_out for feed, _ in runs for n in names)
    (folder / "requests").write_bytes(b"".join(requests))
    system.build(folder, SOURCE, ["libnet.so"])
    result = system.run(folder, "requests", "first", "second")
    assert result.returncode == 0, result.stderr
    replies = io.BytesIO((folder / "first").read_bytes() + (folder / "second").read_bytes())
    for _, expected in runs * 3:
        (status,) = np.frombuffer(replies.read(8), np.int64)
        assert status == (expected if isinstance(expected, int) else 0)
        if not status:
            actual = {name: unpacked(replies, x.dtype) for name, x in expected.items()}
            assert_same(actual, expected, case.tolerance)


@pytest.mark.parametrize(
    "make", [models.recurrent, models.quantised, models.merged, models.circular, models.filtering]
)
def test_streams(make, tmp_path):
    check(NATIVE, make, tmp_path)
    NATIVE.build(tmp_path, "example.c", ["libnet.so"])
    assert make is models.circular or NATIVE.run(tmp_path).returncode == 0


@x86_only
@pytest.mark.full
@pytest.mark.parametrize("make", [models.recurrent, models.grouped, models.scattering])
def test_streams_keep_to_their_memory(make, tmp_path):
    check(UNDER_VALGRIND, make, tmp_path)


def test_a_plain_run_starts_anew(tmp_path):
    case = models.recurrent()
    feed, expected = ByHand(case, 2).step(3)
    NATIVE.check(tmp_path, case.model, [feed] * 2, results=expected, state="auto", target="llvm")


def test_a_library_needs_an_output(tmp_path):
    model = parsed("sum (float[2] x, float[2] a) => (float[2] b) { b = Add(a, x) }")
    with pytest.raises(tw.Error, match="outputs are state"):
        tw.export(model, tmp_path, state={"a": "b"}, target="llvm")


@x86_only
@pytest.mark.full
def test_state_on_windows(tmp_path, monkeypatch, request):
    case = models.quantised()
    feed, expected = ByHand(case, 2).step(3)
    feed |= models.MASK_AND_POSITIONS[1](2, 0, 3)
    options = {"results": expected, "tolerance": case.tolerance, "state": "auto"}
    windows(monkeypatch, request).check(tmp_path, case.model, [feed] * 2, **options)
