"""Products with weights of 4 or 8 bits, and inputs in floats."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from contributed import n_bits, packed, templates, weight_bytes
from emulation import emulate
from models import Net, assert_close, runnable_targets

import tilewright as tw


@pytest.mark.parametrize("target", runnable_targets())
@pytest.mark.parametrize(
    ("bits", "block", "zeros"), [(4, 32, "none"), (4, 16, "packed"), (8, 64, "float")]
)
def test_matmul_n_bits_at_any_length(target, bits, block, zeros):
    net = Net()
    x = net.input(net.normal(1, 1, 75), (1, "length", 75))
    y, expected = n_bits(net, x, 75, 83, bits, block, zeros)
    module = tw.compile(net.model(y), target=target)
    for length in (1, 5, 12, 13, 203):
        rows = net.normal(1, length, 75)
        assert_close(module.run({x: rows})[y], expected(rows))


def rounded(rows, run):
    """Each run of a row to 8 bits."""
    runs = np.pad(rows, [(0, 0), (0, 0), (0, -rows.shape[2] % run)])
    runs = runs.reshape(*rows.shape[:2], -1, run)
    step = np.abs(runs).max(axis=3, keepdims=True) * np.float32(1 / 127)
    whole = np.round(np.divide(runs, step, out=np.zeros_like(runs), where=step > 0))
    return (whole * step).reshape(*rows.shape[:2], -1)[..., : rows.shape[2]]


@pytest.mark.parametrize("target", runnable_targets())
@pytest.mark.parametrize(
    ("bits", "block", "zeros"),
    [(4, 32, "none"), (4, 16, "packed"), (8, 64, "float"), (8, 32, "none"), (2, 128, "packed")],
)
def test_accuracy_level_4_rounds_the_inputs(target, bits, block, zeros):
    net = Net()
    x = net.input(net.normal(1, 1, 139), (1, "length", 139))
    y, expected = n_bits(net, x, 139, 83, bits, block, zeros, accuracy_level=4)
    module = tw.compile(net.model(y), target=target)
    assert templates(module) == ["RoundedMatmul"]
    for length in (1, 2, 7, 131):
        rows = net.normal(1, length, 139)
        rows[:, 0, 32:64] = 0
        assert_close(module.run({x: rows})[y], expected(rounded(rows, min(block, 32))))


@pytest.mark.parametrize("cpu", ["alderlake", "cascadelake"])
@pytest.mark.parametrize("bits", [4, 8])
def test_rounded_inputs_with_vnni(monkeypatch, cpu, bits):
    net = Net()
    x = net.input(net.normal(1, 11, 96))
    y, expected = n_bits(net, x, 96, 50, bits, 32, "packed", accuracy_level=4)
    module = tw.compile(net.model(y), target=emulate(cpu, monkeypatch))
    assert_close(module.run(net.feed)[y], expected(rounded(net.feed[x], 32)))


def test_rounded_inputs_agree_with_onnx_runtime():
    net = Net()
    y, _ = n_bits(net, net.input(net.normal(3, 96)), 96, 40, 4, 32, "packed", accuracy_level=4)
    net.check(y)


def test_opt_level_2_does_not_round():
    net, rows = Net(), np.random.default_rng(0).normal(size=(3, 96)).astype(np.float32)
    y, expected = n_bits(net, net.input(rows), 96, 40, 4, 32, "none", accuracy_level=4)
    assert_close(tw.compile(net.model(y), opt_level=2).run(net.feed)[y], expected(rows))


def uniform_product(net, x, code, scale):
    codes, scales = packed(np.full((64, 8, 32), code), 4), np.full((64, 8), scale, np.float32)
    attributes = {"K": 256, "N": 64, "block_size": 32, "accuracy_level": 4}
    return net.MatMulNBits(x, codes, scales, domain="com.microsoft", **attributes)


@pytest.mark.parametrize("target", runnable_targets())
def test_the_greatest_sums_do_not_overflow_and_nan_spreads(target):
    net, rows = Net(), np.repeat(np.float32([[1], [-1], [1], [1]]), 256, axis=1)
    rows[2:, 77] = np.nan, np.inf
    y = uniform_product(net, net.input(rows), 15, 1)
    actual = tw.compile(net.model(y), target=target).run(net.feed)[y]
    assert_close(actual[:2], np.repeat(np.float32([[7 * 256], [-7 * 256]]), 64, axis=1))
    assert np.isnan(actual[2:]).all()


@pytest.mark.parametrize(("scale", "scale_bytes"), [(1025 / 1024, 2), (2.0**-40, 2), (0.1, 4)])
def test_scales_take_16_bits_only_if_that_is_exact(scale, scale_bytes):
    net = Net()
    y = uniform_product(net, net.input(np.ones((1, 256), np.float32)), 9, scale)
    module = tw.compile(net.model(y))
    assert_close(module.run(net.feed)[y], np.full((1, 64), 256 * scale, np.float32))
    assert weight_bytes(module) == 64 * 8 * (16 + scale_bytes)


@pytest.mark.parametrize("opt_level", [0, 3])
@pytest.mark.parametrize(("bits", "zeros"), [(2, "none"), (4, "packed"), (8, "packed")])
def test_matmul_n_bits_agrees_with_onnx_runtime(opt_level, bits, zeros):
    net = Net()
    y, _ = n_bits(net, net.input(net.normal(3, 96)), 96, 40, bits, 32, zeros)
    net.check(y, opt_level=opt_level)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("dtype", "block", "bytes_per_weight"),
    [(ml_dtypes.int4, 64, 0.7), (ml_dtypes.uint4, 100, 0.7), (np.int8, 0, 1.15)],
)
def test_dequantised_weights_stay_packed(tmp_path, is_transposed, dtype, block, bytes_per_weight):
    net, limits, (depth, columns) = Net(21), ml_dtypes.iinfo(dtype), (500, 256)
    table = (-(-depth // block), columns) if block else (columns,)
    codes, zeros = (
        net.random.integers(limits.min, limits.max + 1, shape)
        for shape in ((depth, columns), table)
    )
    scales, rows = net.normal(*table), net.normal(7, depth)
    parts = codes.astype(dtype), scales, zeros.astype(dtype)
    weights = net.DequantizeLinear(
        *(part.T.copy() if is_transposed else part for part in parts),
        axis=int(is_transposed == bool(block)),
        block_size=block,
    )
    y = net.Gemm(net.input(rows), weights, transB=int(is_transposed))
    onnx.save(net.model(y), tmp_path / "m.onnx", save_as_external_data=True, location="data")
    module = tw.compile(tmp_path / "m.onnx")
    zeros, scales = (np.repeat(x, block, 0)[:depth] if block else x for x in (zeros, scales))
    assert_close(module.run(net.feed)[y], np.float32(rows @ ((codes - zeros) * scales)))
    assert templates(module) == ["CodedMatmul"]
    assert weight_bytes(module) < bytes_per_weight * codes.size


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"N": 41}, "cannot reshape"),
        ({"N": 40.0}, "must be of type int"),
        ({"K": 90}, "96 and 90"),
        ({"weight_prepacked": 1}, "prepacked"),
    ],
)
def test_attributes_that_do_not_fit_are_refused(attributes, cause):
    net = Net()
    y, _ = n_bits(net, net.input(net.normal(3, 96)), 96, 40, 4, 32, "none", **attributes)
    with pytest.raises(tw.Error, match=cause):
        tw.compile(net.model(y))


def test_weights_that_are_left_out_are_refused():
    net = Net()
    y, _ = n_bits(net, net.input(net.normal(3, 96)), 96, 40, 4, 32, "none")
    net.nodes[-1].input[1] = ""
    with pytest.raises(tw.Error, match="may not be left out"):
        tw.compile(net.model(y))


@pytest.mark.parametrize(("depth", "is_regular"), [(96, True), (75, True), (96, False)])
def test_rows_may_be_in_any_group(depth, is_regular):
    """ONNX Runtime ignores packed zero points beside a g_idx, so these are floats."""
    net = Net()
    groups = np.arange(depth) // 32 if is_regular else net.random.integers(3, size=depth)
    y, _ = n_bits(net, net.input(net.normal(3, depth)), depth, 40, 4, 32, "float")
    net.nodes[-1].input[4] = net.constant(np.int32(net.random.permutation(groups)))
    assert ("CodedMatmul" in templates(net.check(y))) == is_regular
