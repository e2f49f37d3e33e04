"""Helpers for tests of the operators that ONNX Runtime adds to ONNX's."""

import numpy as np
from models import assert_same, reference, steps

import tilewright as tw

MICROSOFT = {"domain": "com.microsoft"}


def packed(values, bits):
    """Along the last axis, from the lowest bits of each byte on."""
    count = 8 // bits
    whole = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % count)])
    parts = whole.reshape(*values.shape[:-1], -1, count)
    return (parts << bits * np.arange(count)).sum(axis=-1).astype("uint8")


def check_saved(net, outputs, folder, *feeds, tolerance=1e-5):
    """Compare a saved and loaded module with ONNX Runtime, on the net's feed and on `feeds`."""
    model = net.model(*outputs)
    module = tw.compile(model)
    module.save(folder / "model.tw")
    loaded = tw.load(folder / "model.tw")
    for changes in ({}, *feeds):
        feed = net.feed | changes
        assert_same(loaded.run(feed), reference(model, feed), tolerance)
    return module


def templates(module):
    return [step.template.split("(")[0] for step in steps(module)]


def weight_bytes(module):
    return sum(map(len, module._compiled.program.weights))
