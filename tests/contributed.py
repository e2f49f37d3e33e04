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


def n_bits(net, x, depth, columns, bits, block, zeros, **more):
    blocks = -(-depth // block)
    codes = net.random.integers(2**bits, size=(columns, blocks, block))
    points = net.random.integers(2**bits, size=(columns, blocks))
    scales, bias = net.normal(columns, blocks), net.normal(columns)
    points = {"none": 0 * points + 2 ** (bits - 1), "packed": points, "float": points + 0.5}[zeros]
    stored = None if zeros == "none" else np.float32(points)
    stored = packed(points, bits) if zeros == "packed" else stored
    attributes = {"K": depth, "N": columns, "bits": bits, "block_size": block} | more
    operands = packed(codes, bits), scales, stored, None, bias
    y = net.MatMulNBits(x, *operands, domain="com.microsoft", **attributes)
    weights = ((codes - points[..., None]) * scales[..., None]).reshape(columns, -1)[:, :depth]
    return y, lambda rows: np.float32(rows @ weights.T + bias)
