"""The quantisation operators, which must be exact."""

import numpy as np
import pytest
from models import Net, assert_same, reference, runnable_targets
from onnx.reference import ReferenceEvaluator

import tilewright as tw
from tilewright.operators.gguf import BLOCK_FORMATS

both_sources = pytest.mark.parametrize("source", ["input", "constant"])


def codes(net, dtype, *shape):
    limits = np.iinfo(dtype)
    return np.asarray(net.random.integers(limits.min, limits.max, shape, dtype, endpoint=True))


def scales(net, *shape):
    return np.asarray(net.random.uniform(0.01, 0.03, shape), "float32")


def check_exactly(net, *outputs):
    model = net.model(*outputs)
    assert_same(tw.compile(model).run(net.feed), reference(model, net.feed), tolerance=0)


def by_definition(net, *outputs):
    """Our results, and those of ONNX's evaluator, for what ONNX Runtime lacks."""
    model = net.model(*outputs)
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(model).run(None, net.feed)
    return zip(tw.compile(model).run(net.feed).values(), expected, strict=True)


@both_sources
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
def test_a_quantise_pair_is_not_dropped_at_any_granularity(source, dtype):
    net = Net(21)
    x, outputs = getattr(net, source)(net.normal(3, 10, 19)), []
    for shape, options in [
        ((), {}),
        ((10,), {}),
        ((19,), {"axis": -1}),
        ((3, 3, 19), {"block_size": 4}),
        ((3, 10, 3), {"block_size": 8, "axis": -1}),
    ]:
        parameters = scales(net, *shape), codes(net, dtype, *shape)
        whole = net.QuantizeLinear(x, *parameters, **options)
        outputs.append(net.DequantizeLinear(whole, *parameters, **options))
    check_exactly(net, *outputs)


@both_sources
def test_ties_round_to_even_before_the_zero_point_and_overflow_saturates(source):
    net = Net(10)
    x = getattr(net, source)(np.float32([1, 3, 5, -1, -3, 1e30, np.inf, -np.inf]))
    module = tw.compile(net.model(net.QuantizeLinear(x, 2.0, np.int8(1))))
    (actual,) = module.run(net.feed).values()
    assert actual.tolist() == [1, 3, 3, 1, -1, 127, 127, -128]


@pytest.mark.parametrize("target", runnable_targets())
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_every_lane_gets_its_own_zero_point_and_saturates(target, dtype):
    net, expected, limits = Net(21), {}, np.iinfo(dtype)
    extremes = [np.nan, np.inf, 2.0**15, 2.0**16, 2.0**31, 2.0**32, 3e38, 255.5, 256, 0]
    for width in (1, 3, 16, 37, 64, 117, 200):
        x = np.float32(net.random.integers(-600, 600, (41, width)) / 2)
        x[:20] = np.concatenate([extremes, np.negative(extremes)])[:, None]
        x, zeros = net.random.permuted(x, axis=0), codes(net, dtype, width)
        y = net.QuantizeLinear(net.input(x), np.ones(width, "float32"), zeros)
        exact = np.nan_to_num(np.rint(np.float64(x)) + zeros, nan=limits.min)
        expected[y] = exact.clip(limits.min, limits.max).astype(dtype)
    assert_same(tw.compile(net.model(*expected), target=target).run(net.feed), expected)


@pytest.mark.parametrize("values", [[-1.5, 0.2, 7], [1, 2, 3], [-4, -1], [0, 0]])
def test_dynamic_quantisation(values):
    net = Net(11)
    x = net.input(np.float32(values), ["n"])
    check_exactly(net, *net.DynamicQuantizeLinear(x, outputs=3))


@both_sources
def test_matrix_products(source):
    net = Net(21)
    left = net.input(codes(net, "uint8", 2, 7, 45), ["batch", "rows", 45])
    right = getattr(net, source)(codes(net, "uint8", 45, 37))
    zero, zeros = codes(net, "uint8"), codes(net, "uint8", 37)
    check_exactly(
        net,
        net.MatMulInteger(left, right),
        net.MatMulInteger(left, right, zero, zeros),
        net.QLinearMatMul(left, 0.02, zero, right, scales(net, 37), zeros, 1.1, np.uint8(101)),
    )


def test_sums_beyond_float32_and_zero_points_for_rows():
    net = Net()
    left, right = codes(net, "uint8", 3, 4001) | 128, codes(net, "int8", 4001, 3) & 31 | 96
    zeros = np.uint8([0, 1, 2])
    module = tw.compile(net.model(net.MatMulInteger(net.input(left), right, zeros)))
    (actual,) = module.run(net.feed).values()
    np.testing.assert_array_equal(actual, (left.astype("int64") - zeros[:, None]) @ right)


@pytest.mark.parametrize(
    ("filters", "options"),
    [
        ((32, 32, 3, 3), {"pads": [1, 1, 1, 1]}),
        ((6, 16, 2, 3), {"group": 2, "strides": [2, 1], "pads": [0, 2, 1, 0]}),
        ((32, 1, 3, 3), {"group": 32, "auto_pad": "SAME_UPPER"}),
        ((5, 32, 1, 1), {}),
    ],
)
def test_convolutions_pad_with_the_zero_point(filters, options):
    net = Net()
    x = net.input(codes(net, "uint8", 1, 32, 16, 17))
    weight, zero, count = codes(net, "uint8", *filters), np.uint8(120), filters[0]
    bias = codes(net, "int16", count).astype("int32")
    operands = x, 0.02, zero, weight, scales(net, count), np.uint8(131), 0.7, np.uint8(99), bias
    check_exactly(
        net,
        net.ConvInteger(x, weight, zero, np.uint8(7), **options),
        net.QLinearConv(*operands, **options),
    )


@pytest.mark.parametrize("options", [{"bits": 3}, {"radix": 3, "group_size": 39}])
def test_packing_and_unpacking(options):
    net = Net(29)
    x = net.input(net.random.integers(0, 3, (41, 2), "uint8"))
    packed = net.Pack(x, axis=0, **options)
    unpacked = net.Unpack(packed, np.int64(41), axis=0, **options)
    for actual, expected in by_definition(net, packed, unpacked):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("source", [pytest.param("input", marks=pytest.mark.full), "constant"])
@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_block_formats(source, name):
    net, layout = Net(29), BLOCK_FORMATS[name]
    data = codes(net, "uint8", 256, layout.byte_count)
    data[:, 0] = np.arange(256)
    x = getattr(net, source)(data.ravel())
    output = net.DequantizePacked(x, format=name, shape=[128, 2 * layout.element_count])
    for actual, expected in by_definition(net, output):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"format": "gguf:iq2_xs", "shape": [256]}, "iq2_xs"),
        ({"format": "gguf:q4_0", "shape": [2, 16]}, "whole blocks"),
        ({"format": "gguf:q4_0", "shape": [64]}, "18 and 36"),
    ],
)
def test_packed_data_that_does_not_fit_is_refused(attributes, cause):
    net = Net(29)
    output = net.DequantizePacked(net.input(codes(net, "uint8", 18)), **attributes)
    with pytest.raises(tw.Error, match=cause):
        tw.compile(net.model(output))
