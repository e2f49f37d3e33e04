"""The smaller operators that ONNX Runtime adds to ONNX's, each against its own."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from contributed import MICROSOFT, check_saved
from models import Net, assert_same, reference
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import tilewright as tw
from tilewright.frontends.onnx import converters  # noqa: F401 (fills the registry)
from tilewright.frontends.onnx.registry import CONVERTERS, UNOFFICIAL

RANDOM = np.random.default_rng(0)


def real(*shape):
    return np.asarray(RANDOM.standard_normal(shape), np.float32)


def codes(dtype, *shape):
    """Of bytes, only 7 bits are used, so that ONNX Runtime's products cannot saturate."""
    limits = ml_dtypes.iinfo(dtype)
    return RANDOM.integers(limits.min // 2, limits.max // 2 + 1, shape).astype(dtype)


def case(operator, *operands, **attributes):
    """The first operand is an input, and the others are constants."""
    return pytest.param(operator, operands, attributes, id=operator)


def own(operator, *operands, **attributes):
    return case(operator, *operands, **attributes, **MICROSOFT)


def convolution(activation, *parameters):
    attributes = {"activation_params": parameters} if parameters else {}
    operands = IMAGE, real(6, 2, 3, 3), real(6), real(2, 6, 5, 7)
    return own("FusedConv", *operands, activation=activation, group=2, pads=[1] * 4, **attributes)


def gemm(activation, **parameters):
    attributes = {f"activation_{name}": value for name, value in parameters.items()}
    operands = X, real(5, 19) / 3, real(5)
    return own("FusedGemm", *operands, activation=activation, transB=1, beta=0.5, **attributes)


X, IMAGE = real(3, 19), real(2, 4, 5, 7)
BOXES = np.float32([[0, 0, 1, 1], [0.9, 0.1, 0.2, 0.7], [-0.2, 0.3, 0.8, 1.4]])
CASES = [
    *map(convolution, ("Relu", "Tanh", "Sigmoid")),
    convolution("LeakyRelu", 0.3),
    convolution("Clip", -1.0, 2.0),
    convolution("HardSigmoid", 0.1, 0.4),
    own("FusedConv", IMAGE, real(3, 4, 2, 2), strides=[2, 1], auto_pad="SAME_LOWER"),
    *map(gemm, ("Relu", "Softplus", "Softsign")),
    *(gemm(name, alpha=0.3) for name in ("Elu", "LeakyRelu", "ThresholdedRelu")),
    *(gemm(name, alpha=0.3, beta=0.6) for name in ("ScaledTanh", "ParametricSoftplus")),
    gemm("Selu", alpha=0.3, gamma=2.0),
    own("FusedMatMul", IMAGE, real(4, 3, 5), transA=1, transB=1, alpha=0.3),
    own("FusedMatMul", IMAGE, real(7, 4, 5, 3), transBatchA=1, transBatchB=1),
    own("FusedMatMul", IMAGE, real(3, 4, 5, 2), transBatchA=1, transBatchB=1, transA=1, transB=1),
    own("FusedMatMul", real(19), X, transA=1, transB=1),
    own("TransposeMatMul", X, real(3, 5), transA=1),
    own("QuantizeLinear", X, 1e-4, np.uint16(30000)),
    own("QuantizeLinear", X, abs(real(3)) / 99, codes("int8", 3), axis=0),
    own("DequantizeLinear", codes("int16", 3, 19), real(19), codes("int16", 19)),
    own("DequantizeLinear", codes("int32", 19), 0.5),
    own("DynamicQuantizeMatMul", IMAGE, codes("int8", 7, 9), real(9), codes("int8", 9), real(9)),
    own("DynamicQuantizeMatMul", real(19), codes("uint8", 19, 9), real(1)),
    own(
        "MatMulIntegerToFloat",
        *(codes("uint8", 2, 3, 7), codes("int8", 2, 7, 9), real(1), real(2, 1, 9)),
        *(np.uint8(9), codes("int8", 2, 1, 9), real(9)),
    ),
    own("MatMulIntegerToFloat", codes("int8", 3, 7), codes("int8", 7, 9), real(3, 1), real(1)),
    own("MatMulInteger16", codes("int16", 3, 5), codes("int16", 5, 9)),
    *(
        own("MatMulBnb4", x, RANDOM.integers(256, size=67, dtype="uint8"), real(9), **options)
        for x, more in ((X, {"quant_type": 0}), (X, {"quant_type": 1}))
        for options in [{"K": 19, "N": 7, "block_size": 16} | more]
    ),
    own("NhwcMaxPool", codes("int8", 2, 5, 7, 3), kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1),
    own("ScaledSiLU", X, alpha=0.3),
    own("ScaledSiLU", X, 2.0),
    own("GatedAdd", X, real(3, 19), real(3, 1)),
    own("GatedRMSNorm", real(3, 20), real(5), real(3, 20)),
    own("GatedRMSNorm", X, real(19), real(3, 19), activation="sigmoid"),
    own("BranchwiseRMSNorm", IMAGE, real(35)),
    own("BranchwiseRMSNorm", real(3, 20), real(5), num_branches=4),
    own("LinearAttentionGate", real(2, 3, 5), real(5), real(5), real(2, 3, 5), outputs=2),
    own("ExpandDims", X, np.int32(-2)),
    own("Range", np.int32(2), np.int32(9)),
    own("Trilu", IMAGE, np.int64(1), upper=0),
    own("Pad", X, np.int64([[1, 0, 2, -3]]), real(1)),
    own("GatherND", IMAGE, np.int32([[1, 3], [0, -1]])),
    own("GridSample", IMAGE, real(2, 3, 3, 2), mode="bicubic", padding_mode="border"),
    own("Unique", np.float32([2, 1, 1, 3, 2]), outputs=3),
    own("ConvTransposeWithDynamicPads", IMAGE, real(4, 3, 3, 3), [1, 0, 2, 1], strides=[2, 2]),
    *(own("CDist", X, real(5, 19), metric=metric) for metric in ("euclidean", "sqeuclidean")),
    own("Inverse", real(2, 5, 5) + 4 * np.eye(5, dtype="float32")[::-1]),
    own("UnfoldTensor", IMAGE, dim=2, size=2, step=2),
    *(
        own("CropAndResize", IMAGE, BOXES, np.int32([1, 0, 1]), np.int32(sizes), **options)
        for sizes, mode in (([4, 3], "bilinear"), ([1, 6], "nearest"))
        for options in [{"mode": mode, "extrapolation_value": 9.0}]
    ),
    *(case(name, X, alpha=0.3, beta=2.0) for name in ("Affine", "ScaledTanh")),
    case("ParametricSoftplus", 30 * X, alpha=0.3, beta=2.0),
    case("ThresholdedRelu", X, alpha=0.3),
    case("Scale", X, scale=0.3),
    case("ImageScaler", IMAGE, scale=0.5, bias=[1.0, 2.0, 3.0, 4.0]),
    case("Crop", IMAGE, border=[2, 1, 0, 2]),
    case("Crop", IMAGE, border=[2, 1, 0, 0], scale=[2, 3]),
    case("DynamicSlice", IMAGE, [1, -3], [3, 99], [1, 3]),
    case("MeanVarianceNormalization", IMAGE),
    case("MeanVarianceNormalization", IMAGE, across_channels=1),
    case("MeanVarianceNormalization", IMAGE, normalize_variance=0),
]


@pytest.mark.parametrize(("operator", "operands", "attributes"), CASES)
def test_operator(operator, operands, attributes):
    net = Net(8)
    results = getattr(net, operator)(net.input(operands[0]), *operands[1:], **attributes)
    net.check(*([results] if isinstance(results, str) else results))


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_codes_of_four_bits(dtype):
    net, scales, zeros = Net(), abs(real(19)), codes(dtype, 19)
    steps = net.QuantizeLinear(net.input(3 * X), scales, zeros, **MICROSOFT)
    rows = net.DequantizeLinear(steps, scales, zeros, **MICROSOFT)
    weights = net.DequantizeLinear(codes(dtype, 19, 19), scales, zeros, **MICROSOFT)
    net.check(rows, net.MatMul(rows, weights))


def test_quantised_operators_with_channels_last():
    net, last = Net(), {"channels_last": 1} | MICROSOFT
    x = net.input(codes("uint8", 2, 5, 7, 4)), 0.1, np.uint8(60)
    weights = codes("int8", 6, 4, 3, 3), abs(real(6)) / 300, np.zeros(6, "int8")
    result = 0.07, np.uint8(100)
    outputs = [
        net.QLinearConv(*x, *weights, *result, np.int32(codes("int8", 6)), pads=[1] * 4, **last),
        net.QLinearAveragePool(*x, *result, kernel_shape=[2, 3], **last),
        net.QLinearGlobalAveragePool(*x, *result, **last),
        net.QLinearSigmoid(x[0], 0.02, None, 0.004, None, **MICROSOFT),
    ]
    expected = reference(net.model(*outputs), net.feed)
    # ONNX Runtime defines this one, but has no kernel for it.
    mean = net.QLinearReduceMean(*x, *result, axes=[1, 2], keepdims=1, **MICROSOFT)
    expected[mean] = expected[outputs[2]]
    for name, actual in tw.compile(net.model(*expected)).run(net.feed).items():
        assert (actual.shape, actual.dtype) == (expected[name].shape, expected[name].dtype)
        np.testing.assert_allclose(np.int32(actual), expected[name], rtol=0, atol=1)


@pytest.mark.parametrize(
    ("direction", "dtype", "columns"), [("forward", "uint8", ()), ("bidirectional", "int8", (28,))]
)
def test_dynamically_quantised_lstm(tmp_path, direction, dtype, columns):
    net, ways = Net(), 1 + (direction == "bidirectional")
    x = net.input(net.normal(4, 2, 9), ("length", "batch", 9))
    weights = codes(dtype, ways, 9, 28), codes(dtype, ways, 7, 28)
    zeros = np.full((ways, *columns), 64 * (dtype == "uint8"), dtype)
    coding = [table for _ in weights for table in (abs(real(ways, *columns)) / 99, zeros)]
    operands = x, *weights, real(ways, 56), None, None, None, real(ways, 21), *coding
    outputs = net.DynamicQuantizeLSTM(
        *operands, hidden_size=7, direction=direction, outputs=3, **MICROSOFT
    )
    check_saved(net, outputs, tmp_path, {x: net.normal(1, 3, 9)})


def test_routines_of_decoders(tmp_path):
    net = Net()
    costs = net.input(real(1, 5, 9), (1, "tokens", "frames"))
    ids = net.input(np.int64([[1, 2, 3, 1, 2, 4, 1, 2], [0, 0, 0, 5, 0, 6, 0, 0]]), (2, "length"))
    outputs = [
        net.DynamicTimeWarping(costs, **MICROSOFT),
        *(net.NGramRepeatBlock(ids, real(2, 7), ngram_size=n, **MICROSOFT) for n in (1, 3)),
    ]
    ties = {costs: real(1, 8, 6).round(), ids: np.int64([[1, 1], [2, 3]])}
    check_saved(net, outputs, tmp_path, ties, {costs: real(1, 1, 1)})


def test_the_domain_need_not_be_declared():
    net = Net()
    model = net.model(net.Gelu(net.input(X), **MICROSOFT))
    del model.opset_import[1:]
    assert_same(tw.compile(model).run(net.feed), reference(model, net.feed))


def test_converters_take_what_onnx_runtimes_schemas_have():
    checked = 0
    for schema in get_all_operator_schema():
        name = f"{schema.domain}.{schema.name}".lstrip(".")
        since = 1 if schema.domain else UNOFFICIAL
        converter = next((c for c in CONVERTERS.get(name, ()) if c.since == since), None)
        if converter is None or onnx.defs.has(name, schema.since_version):
            continue
        _, *parameters = converter.signature.parameters.values()
        inputs = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        attributes = {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}
        assert attributes.keys() >= schema.attributes.keys(), name
        for key, attribute in schema.attributes.items():
            default = onnx.AttributeProto.FromString(attribute._default_value)
            if default.type and attributes[key].default is not None:
                value = onnx.helper.get_attribute_value(default)
                value = (
                    value.decode() if isinstance(value, bytes) else pytest.approx(value, 1e-6, 0)
                )
                assert attributes[key].default == value, (name, key)
        if all(p.kind is not p.VAR_POSITIONAL for p in parameters):
            assert len(inputs) == len(schema.inputs), name
        for ours, theirs in zip(inputs, schema.inputs, strict=False):
            if theirs.option.name == "Optional":
                assert "None" in str(ours.annotation), (name, ours.name)
        checked += 1
    assert checked > 60
