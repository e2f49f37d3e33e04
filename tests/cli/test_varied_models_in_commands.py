"""Defaults, sequences, optionals, unequal sizes and random operators on the command line."""

import re

import numpy as np
import onnx
import pytest
from models import assert_same, floats, parsed, reference
from varied_models import drawing, flexible, structured

from tilewright.cli import timing


@pytest.fixture(autouse=True)
def brief_profiles(monkeypatch):
    monkeypatch.setattr(timing, "_SECONDS", 1e-9)
    monkeypatch.setattr(timing, "multiply_add_meter", lambda _: lambda: [1e9])


def files(tilewright, model):
    onnx.save(model, "m.onnx")
    tilewright("compile", "m.onnx", "-o", "m.tw")
    return "m.onnx", "m.tw"


def test_defaults_and_unequal_sizes(tilewright):
    model, feeds = flexible()
    for file in files(tilewright, model):
        for feed in (feeds[1], feeds[2] | {"w": floats(2, 2)}):
            np.savez("in.npz", **feed)
            output = tilewright("run", file, "-i", "in.npz", "-o", "out.npz", "--profile")
            assert_same(dict(np.load("out.npz")), reference(model, feed))
            assert "Filling" not in output.err and not re.search(r"size_\d", output.out)
        unequal = tilewright("run", file, "--input-shapes", "x:[1,2] y:[6,2]")
        assert "product: float32[6, 2]" in unequal.out
        shown = tilewright("inspect", file).out
        assert "may override\n  w: float32[2, 2]\n" in shown and not re.search(r"size_\d", shown)
        assert "for open sizes that differ" in shown and "for overridden defaults" in shown
    assert tilewright("verify", "m.onnx", "-i", "in.npz").out.count("ok ") == 2


def test_sequences_and_optionals(tilewright):
    model, (feed, _) = structured()
    (a, b), o, x = feed.values()
    for file in files(tilewright, model):
        np.savez("in.npz", **{"s[0]": a, "s[1]": b, "o": o, "x": x})
        words = "run", file, "-i", "in.npz", "-o", "out.npz", "--print-top", "1", "--profile"
        assert "longer[2]: float32[4]" in tilewright(*words).out
        items = {"longer[0]": a, "longer[1]": b, "longer[2]": x}
        assert_same(dict(np.load("out.npz")), items | {"joined": np.r_[a, b, x], "maybe": o})
        np.savez("in.npz", s=[], x=x)
        assert "maybe" not in tilewright(*words).out.partition("ms")[0]
        assert_same(dict(np.load("out.npz")), {"longer[0]": x, "joined": x})
        tilewright("run", file, "--fill-mode", "ones", "-o", "out.npz")
        np.testing.assert_array_equal(np.load("out.npz")["joined"], [1, 1])
    np.savez("in.npz", **{"s[1]": a})
    assert "from 0 on" in tilewright("run", "m.tw", "-i", "in.npz", code=1).err


@pytest.mark.parametrize("against", ["onnxruntime", "unoptimised"])
def test_verifying_sequences(tilewright, against):
    onnx.save(structured()[0], "m.onnx")
    out = tilewright("verify", "m.onnx", "--against", against, "--original", "m.onnx").out
    assert "longer: a sequence of 2" in out and "maybe: an empty optional" in out
    assert out.count("ok ") == 3


def test_verifying_leaves_random_values_aside(tilewright):
    onnx.save(drawing()[0], "m.onnx")
    out = tilewright("verify", "m.onnx").out
    assert re.findall(r"(\w+) +(\w+):", out) == [
        ("ok", "sum"), ("random", "noise"), ("random", "fresh"),
    ]  # fmt: skip
    assert "as far as it can be compared" in out
    text = "g (float[400] x) => (y) { p = Sigmoid(x)  b = Bernoulli(p)  y = NonZero(b) }"
    onnx.save(parsed(text), "m.onnx")
    assert "nor can its shape" in tilewright("verify", "m.onnx").out
