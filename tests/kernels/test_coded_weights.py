"""Products with weights of 4 or 8 bits, and inputs in floats."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from contributed import packed, templates, weight_bytes
from models import Net, assert_close, runnable_targets

import tilewright as tw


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


@pytest.mark.parametrize("target", runnable_targets())
@pytest.mark.parametrize(
    ("bits", "block", "zeros"), [(4, 32, "none"), (4, 16, "packed"), (8, 64, "float")]
)
def test_matmul_n_bits_at_any_length(target, bits, block, zeros):
    net = Net()
    x = net.input(net.normal(1, 1, 75), (1, "length", 75))
    y, expected = n_bits(net, x, 75, 83, bits, block, zeros)
    module = tw.compile(net.model(y), target=target)
    for length in (1, 5, 14):
        rows = net.normal(1, length, 75)
        assert_close(module.run({x: rows})[y], expected(rows))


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
