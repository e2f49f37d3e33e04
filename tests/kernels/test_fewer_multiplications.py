"""Paired products and Strassen's method, against products in float64."""

import random

import numpy as np
import pytest
from models import Net, compiled_and_loaded, steps

import tilewright as tw
from tilewright.compiler import cpu
from tilewright.kernels.fast_matmul import FastMatmul
from tilewright.runtime import host

# Any CPU with these instructions can run the paired steps, though only AMD's gain by them.
ZEN3 = "llvm -mcpu=znver3"
TARGETS = [ZEN3] + ["llvm -mcpu=znver4"] * ("avx512vl" in host.features())
pytestmark = pytest.mark.skipif("fma" not in host.features(), reason="It needs x86 with AVX2.")
SIZES = (1, 3, 17, 33, 64, 97, 130, 201)


def is_fast(module):
    return any(step.template.startswith("FastMatmul") for step in steps(module))


def product(left, right, rows=None):
    net = Net()
    y = net.MatMul(net.input(left, rows and (rows, left.shape[1]), name="x"), right)
    return net.model(y), y


def assert_each_is_right(actual, left, right):
    """To a few roundings of the usual term of its own row and column."""
    left, right = left.astype(float), right.astype(float)
    assert np.all(
        abs(actual - left @ right) <= 1e-6 * (abs(left) @ abs(right)).clip(min=1e-300) * 4
    )


@pytest.fixture
def force(monkeypatch):
    def use(*knobs):
        monkeypatch.setattr(cpu, "default_template", lambda *_, **__: FastMatmul(*knobs))

    return use


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.full) for n in range(8, 150))]
)
def test_knobs_never_change_the_result(seed, force, tmp_path):
    choose, net = random.Random(seed), Net(seed=seed)
    depth, columns = choose.choice((*SIZES[2:], 700)), choose.choice(SIZES)
    tile = choose.choice((1, 4, 5)), choose.choice((8, 16, 32))
    force(*tile, choose.choice((1, 3, 50)), seed % 4 < 3)
    counts = [0, 1, 95, 96, 203] if seed % 3 == 0 else [choose.choice(SIZES)]
    right = net.normal(depth, columns)
    model, y = product(net.normal(counts[-1], depth), right, "rows" if counts[1:] else None)
    target = TARGETS[seed % len(TARGETS)]
    for module in compiled_and_loaded(model, tmp_path, target=target, threads=1 + seed % 3):
        for rows in counts:
            left = net.normal(rows, depth)
            assert_each_is_right(module.run({"x": left})[y], left, right)


@pytest.mark.parametrize("target", TARGETS)
def test_rows_columns_and_features_keep_their_own_scales(target, force):
    force(4, 16, 8, True)
    net = Net()
    rows, features, columns = (10 ** net.random.uniform(-9, 9, n) for n in (100, 90, 70))
    left = np.float32(np.maximum(net.normal(100, 90), 0) * rows[:, None] * features)
    right = np.float32(net.normal(90, 70) / features[:, None] * columns)
    left[3], right[:, 5], right[7] = 0, 0, 0
    model, y = product(left, right)
    module = tw.compile(model, target=target)
    error = abs(module.run({"x": left})[y] - left.astype(float) @ right)
    assert np.all(error <= 1e-4 * rows[:, None] * columns)
    assert not error[3].any() and not error[:, 5].any()

    left[[0, 13, 99], [1, 7, 89]] = np.nan, np.inf, -np.inf
    is_nan = np.isnan(module.run({"x": left})[y])
    assert np.array_equal(is_nan.all(axis=1), is_nan.any(axis=1))
    assert np.flatnonzero(is_nan[:, 0]).tolist() == [0, 13, 99]


@pytest.mark.parametrize("opt_level", [2, 3])
def test_only_the_top_level_uses_them(opt_level):
    net = Net()
    left, right = net.normal(96, 512), net.normal(512, 384)
    model, y = product(left, right)
    module = tw.compile(model, target=ZEN3, opt_level=opt_level)
    assert is_fast(module) == (opt_level == 3)
    assert_each_is_right(module.run({"x": left})[y], left, right)


def test_a_portable_model_does_without_them():
    net = Net()
    model, _ = product(net.normal(96, 512), net.normal(512, 384))
    assert not is_fast(tw.compile(model, portable=True))


@pytest.mark.parametrize("threads", [1, 16])
def test_a_batch_of_matrices_with_an_epilogue(threads, force):
    force(4, 16, 8, True)
    net = Net()
    y = net.MatMul(net.input(net.normal(2, 1, 101, 37)), net.normal(3, 37, 45))
    net.check(net.Relu(net.Add(y, net.normal(45))), target=ZEN3, threads=threads)


def test_a_filter_bank_keeps_its_quiet_bands_beside_a_layer_of_its_shape():
    net = Net()
    spectrum = np.float32(net.normal(96, 512) ** 2 * np.logspace(6, -9, 512))
    distances = abs(np.arange(512)[:, None] - np.linspace(0, 511, 384))
    bank, layer = np.float32(np.maximum(4 - distances, 0)), net.normal(512, 384)
    x = net.input(spectrum)
    dense, bands = net.MatMul(x, layer), net.MatMul(x, bank)
    module = tw.compile(net.model(dense, bands), target=ZEN3)
    assert sorted(step.template.split("(")[0] for step in steps(module)) == ["FastMatmul", "Matmul"]
    np.testing.assert_allclose(module.run(net.feed)[bands], spectrum.astype(float) @ bank, 1e-6)


@pytest.mark.parametrize(
    "target",
    ["llvm -mcpu=znver5 -mtriple=x86_64-linux-gnu", "llvm -mcpu=znver3 -mtriple=x86_64-pc-windows"],
)
def test_code_for_other_amd_machines_is_generated(target):
    net = Net()
    assert is_fast(tw.compile(product(net.normal(99, 512), net.normal(512, 769))[0], target=target))
