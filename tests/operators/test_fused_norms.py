"""The norms, look-ups and activations that ONNX Runtime's optimiser writes."""

import ml_dtypes
import numpy as np
import pytest
from contributed import MICROSOFT, check_saved, packed, weight_bytes
from models import Net, assert_close, reference

import tilewright as tw


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 2e-3)])
def test_skip_norms_with_every_input_and_output(tmp_path, dtype, tolerance):
    net = Net(17)

    def real(*shape):
        return net.normal(*shape).astype(dtype)

    x = net.input(real(2, 3, 19), ("batch", "length", 19))
    skip = net.input(real(3, 19), ("length", 19))
    gamma, beta, bias = real(3, 19)
    outputs = [
        *net.SkipLayerNormalization(x, skip, gamma, beta, bias, outputs=4, **MICROSOFT),
        *net.SkipSimplifiedLayerNormalization(x, x, gamma, bias, outputs=4, **MICROSOFT),
        net.SkipLayerNormalization(x, x, gamma, epsilon=0.5, **MICROSOFT),
        net.SkipSimplifiedLayerNormalization(x, skip, gamma, epsilon=0.5, **MICROSOFT),
    ]
    other = {x: real(1, 7, 19), skip: real(7, 19)}
    check_saved(net, outputs, tmp_path, other, tolerance=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 2e-3)])
def test_norms_that_the_standard_domain_lacks(tmp_path, dtype, tolerance):
    net = Net(12)
    x = net.input(net.normal(2, 3, 5).astype(dtype), ("batch", 3, 5))
    scale, bias = net.normal(2, 3, 5).astype(dtype)
    outputs = [
        *net.LayerNormalization(x, scale, bias, axis=1, outputs=3),
        *net.SimplifiedLayerNormalization(x, scale[0], epsilon=0.1, outputs=2),
    ]
    check_saved(net, outputs, tmp_path, tolerance=tolerance)


def test_activations():
    net = Net()
    x, bias = net.input(net.normal(2, 3, 19, scale=3)), net.normal(19)
    net.check(
        net.Gelu(x, **MICROSOFT),
        net.BiasGelu(x, bias, **MICROSOFT),
        net.FastGelu(x, **MICROSOFT),
        net.FastGelu(x, bias, **MICROSOFT),
        net.QuickGelu(x, **MICROSOFT),
        net.QuickGelu(x, alpha=1.0, **MICROSOFT),
    )


def test_quick_gelu_keeps_its_relative_accuracy_in_the_negative_tail():
    net, x = Net(), np.linspace(-40, 40, 801, dtype="float32")
    y = net.QuickGelu(net.input(x), alpha=2.0, **MICROSOFT)
    expected = x / (1 + np.exp(-2 * x.astype("float64")))
    np.testing.assert_allclose(tw.compile(net.model(y)).run(net.feed)[y], expected, rtol=1e-6)


@pytest.mark.parametrize("channels_last", [0, 1])
def test_operators_of_diffusion_models_match_their_definitions(channels_last):
    """ONNX Runtime has these only for GPUs, so it runs what they stand for."""
    net = Net(21)
    x, skip = net.input(net.normal(2, 6, 3, 4)), net.input(net.normal(2, 6))
    gamma, beta, bias = net.normal(3, 6)
    row = net.normal(4)
    total = net.Add(net.Add(x, bias[:, None, None]), net.Unsqueeze(skip, [2, 3]))
    normal = net.GroupNormalization(total, gamma, beta, num_groups=2)
    values, gates = net.Split(net.Add(x, row), axis=-1, num_outputs=2, outputs=2)
    plain = [
        net.GroupNormalization(x, gamma, beta, num_groups=3),
        net.Mul(normal, net.Sigmoid(normal)),
        total,
        net.Mul(values, net.Gelu(gates)),
        net.Add(net.Add(x, row), x),
    ]
    expected = reference(net.model(*plain), net.feed)
    there, back = ([0, 2, 3, 1], [0, 3, 1, 2]) if channels_last else ([0, 1, 2, 3],) * 2
    image, options = net.Transpose(x, perm=there), {"channels_last": channels_last} | MICROSOFT
    images = [
        net.GroupNorm(image, gamma, beta, groups=3, activation=0, **options),
        *net.SkipGroupNorm(
            image, gamma, beta, skip, bias, groups=2, activation=1, outputs=2, **options
        ),
    ]
    fused = [net.Transpose(y, perm=back) for y in images]
    fused += net.BiasSplitGelu(x, row, **MICROSOFT), net.BiasAdd(x, row, x, **MICROSOFT)
    actual = tw.compile(net.model(*fused)).run(net.feed)
    for ours, theirs in zip(fused, plain, strict=True):
        assert_close(actual[ours], expected[theirs])


def token_inputs(net, batch, length):
    """Ids, segments, a mask and positions."""
    ids, segments, positions = (net.random.integers(n, size=(batch, length)) for n in (11, 2, 9))
    mask = np.arange(length) < net.random.integers(1, length + 1, (batch, 1))
    return [np.int32(values) for values in (ids, segments, mask, positions[:1])]


def test_embeddings(tmp_path):
    net = Net()
    shapes = [("batch", "length")] * 3 + [(1, "length")]
    names = ids, segment_ids, mask, position_ids = list(
        map(net.input, token_inputs(net, 2, 5), shapes)
    )
    tables = [net.normal(*shape) for shape in ((11, 19), (9, 19), (2, 19), (19,), (19,))]
    words, positions, _, gamma, beta = tables
    codes = [net.random.integers(256, size=table.shape, dtype="uint8") for table in tables]
    coding = *np.float32([0.1, 0.2, 0.3, 0.01, 0.02]), *np.uint8([128, 100, 3, 90, 200])
    outputs = [
        *net.EmbedLayerNormalization(
            ids, segment_ids, *tables, mask, position_ids, outputs=3, **MICROSOFT
        ),
        *net.EmbedLayerNormalization(
            ids, None, words, positions, None, gamma, beta, outputs=2, **MICROSOFT
        ),
        *net.QEmbedLayerNormalization(
            ids, segment_ids, *codes, mask, *coding, outputs=2, **MICROSOFT
        ),
    ]
    longest, too_long = (dict(zip(names, token_inputs(net, 3, n), strict=True)) for n in (9, 10))
    module = check_saved(net, outputs, tmp_path, longest)
    with pytest.raises(tw.Error, match="at most 9 tokens"):
        module.run(too_long)


@pytest.mark.parametrize(
    ("bits", "has_zeros", "dtype"),
    [(4, False, "float32"), (4, True, "float16"), (8, True, "float32"), (2, True, "float32")],
)
def test_a_table_of_bytes_stays_packed(tmp_path, bits, has_zeros, dtype):
    net = Net(21)
    codes, zeros = (net.random.integers(2**bits, size=(300, n)) for n in (96, 3))
    ids = net.input(np.int64([[0, 299, -1], [-300, 300, -301]]), ("batch", "length"))
    y = net.GatherBlockQuantized(
        packed(codes, bits),
        ids,
        net.normal(300, 3).astype(dtype),
        packed(zeros, bits) if has_zeros else None,
        bits=bits,
        block_size=32,
        **MICROSOFT,
    )
    module = check_saved(net, [y], tmp_path, {ids: np.int64([[7]])})
    assert weight_bytes(module) < codes.size * (bits + 2) / 8


@pytest.mark.parametrize(
    ("dtype", "gather_axis", "quantize_axis", "table"),
    [
        (ml_dtypes.int4, 0, 2, (20, 3, 3)),
        (ml_dtypes.uint4, 1, 0, (2, 3, 35)),
        (ml_dtypes.uint4, -1, -1, (20, 3, 3)),
        (ml_dtypes.float8_e4m3fn, 0, 2, (1, 3, 3)),
        (ml_dtypes.float4_e2m1fn, 0, 2, (20, 1, 3)),
    ],
)
def test_a_table_of_narrow_numbers_along_any_axes(
    tmp_path, dtype, gather_axis, quantize_axis, table
):
    net = Net(23)
    codes, zeros = (net.random.integers(-6, 7, size).astype(dtype) for size in ((20, 3, 35), table))
    ids = net.input(np.int32([[0, 2, -1], [17, 34, -3]]), ("batch", "length"))
    operands = codes, ids, net.normal(*table), zeros if "int" in zeros.dtype.name else None
    axes = {"gather_axis": gather_axis, "quantize_axis": quantize_axis}
    y = net.GatherBlockQuantized(*operands, block_size=16, **axes, **MICROSOFT)
    check_saved(net, [y], tmp_path)
