"""Each converter against ONNX Runtime, both folded as a constant and compiled as a kernel."""

import numpy as np
import onnx
import pytest
from models import Net
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from tilewright.frontends.onnx.registry import CONVERTERS

RANDOM = np.random.default_rng(0)


def real(*shape):
    return np.asarray(RANDOM.standard_normal(shape), np.float32)


def case(operator, *operands, opset=20, **attributes):
    """Arrays are data. Lists and Python numbers are always constants."""
    return pytest.param(operator, operands, opset, attributes, id=f"{operator}-{opset}")


X, ROW, CUBE, IMAGE = real(3, 19), real(19), real(2, 3, 5), real(2, 4, 5, 7)
WHOLE, DIVISORS = np.int32([[-7], [0], [8]]), np.int32([-3, 2, 7])
TRUTHS, HALVES = X > 0, np.float32([-2.5, -1.5, -0.25, 0, 0.5, 1.5, 7])
REDUCERS = ("L1", "L2", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")

CASES = [
    *(case(name, X) for name in ("Cos", "Sin", "Erf", "Exp", "Tanh", "Sigmoid", "Gelu")),
    *(case(name, X) for name in ("Abs", "Neg", "Relu", "HardSwish", "Reciprocal", "Identity")),
    *(case(name, abs(X)) for name in ("Log", "Sqrt")),
    *(case(name, HALVES) for name in ("Ceil", "Floor", "Round", "Sign")),
    *(case(name, X, ROW) for name in ("Add", "Sub", "Mul", "Div", "PRelu")),
    *(case(name, WHOLE, DIVISORS) for name in ("Div", "Mod", "Max")),
    *(case(name, X, ROW, real(3, 1)) for name in ("Max", "Min", "Sum", "Mean")),
    *(case(name, HALVES, np.float32([[0.5], [np.nan]])) for name in COMPARISONS),
    *(case(name, TRUTHS, ROW > 0) for name in ("And", "Or", "Xor")),
    case("Not", TRUTHS),
    case("IsNaN", np.float32([1, np.nan, np.inf])),
    case("Where", TRUTHS, ROW, real()),
    case("Mod", HALVES, np.float32([[2], [-0.75]]), fmod=1),
    case("Pow", abs(X), ROW),
    case("Pow", X, 3.0),
    case("Pow", WHOLE, 2),
    case("Gelu", X, approximate="tanh"),
    case("LeakyRelu", X, alpha=0.3),
    case("HardSigmoid", X, alpha=0.7, beta=0.1),
    case("Clip", X, None, real()),
    case("Clip", X, 0.5, -0.5),
    case("Clip", X, opset=10, min=-0.5),
    case("Dropout", X),
    case("Dropout", X, opset=10),
    *(case("Cast", HALVES, to=to) for to in (3, 7, 9, 11)),
    case("CastLike", WHOLE, ROW),
    *(case(f"Reduce{name}", CUBE, [0, -1], keepdims=0) for name in REDUCERS),
    case("ReduceMean", CUBE, opset=12, axes=[1]),
    case("ReduceMean", WHOLE),
    case("ReduceSum", CUBE, noop_with_empty_axes=1),
    case("ReduceSum", real(3, 0), [1]),
    case("GlobalAveragePool", IMAGE),
    case("GlobalMaxPool", IMAGE),
    *(case(n, CUBE, opset=o, axis=1) for n in ("Softmax", "LogSoftmax") for o in (11, 20)),
    case("LayerNormalization", CUBE, real(3, 5), real(3, 5), axis=1, epsilon=0.1),
    case("RMSNormalization", CUBE, real(5), opset=23),
    case("InstanceNormalization", IMAGE, real(4), real(4)),
    case("BatchNormalization", IMAGE, real(4), real(4), real(4), abs(real(4))),
    case("MatMul", real(2, 1, 3, 5), real(3, 5, 7)),
    case("MatMul", ROW, ROW),
    case("MatMul", real(3), CUBE),
    case("MatMul", WHOLE, DIVISORS[None]),
    case("Gemm", X, real(5, 3), real(5), transA=1, transB=1, alpha=0.5, beta=2.0),
    case("Conv", IMAGE, real(6, 2, 2, 3), real(6), group=2, strides=[2, 1], pads=[0, 1, 2, 0]),
    case("Conv", CUBE, real(2, 3, 2), auto_pad="SAME_LOWER"),
    case("MaxPool", IMAGE, kernel_shape=[2, 2], strides=[2, 3], ceil_mode=1),
    case("AveragePool", IMAGE, kernel_shape=[3, 2], pads=[1, 0, 2, 1]),
    case("AveragePool", CUBE, kernel_shape=[3], pads=[1, 1], count_include_pad=1),
    case("Constant", value_ints=[1, 2]),
    case("Constant", value=onnx.numpy_helper.from_array(X)),
    case("ConstantOfShape", [2, 3], value=onnx.numpy_helper.from_array(np.int32([7]))),
    case("Range", 9, -2, -3),
    case("Range", 0.5, 2.0, 0.25),
    case("Shape", CUBE, start=-2),
    case("Size", CUBE),
    case("Reshape", CUBE, [0, -1]),
    case("Flatten", CUBE, axis=-1),
    case("Squeeze", real(1, 3, 1)),
    case("Squeeze", real(1, 3, 1), opset=11, axes=[-1]),
    case("Unsqueeze", X, [-1, 0]),
    case("Transpose", CUBE, perm=[2, 0, 1]),
    case("Expand", real(3, 1), [2, 1, 5]),
    case("Tile", CUBE, [2, 1, 3]),
    case("Slice", X, [-2, 1], [-99, 2**63 - 1], [1, 0], [-3, 1]),
    case("Slice", X, [2], [1]),
    case("Slice", X, opset=9, starts=[1], ends=[-1], axes=[1]),
    case("Split", X, axis=1, num_outputs=3, outputs=3),
    case("Split", X, opset=11, split=[1, 2], outputs=2),
    case("Concat", X, real(3, 0), real(3, 2), axis=-1),
    case("Gather", CUBE, np.int32([[0, -1], [2, 1]]), axis=1),
    case("Gather", CUBE, np.array(-2), axis=2),
    case("GatherElements", X, np.int64([[0, -1], [5, 18]]), axis=1),
    case("GatherND", CUBE, np.int64([[[2, -1]], [[0, 3]]]), batch_dims=1),
    *(case("Pad", X, [1, 2, 0, 3], mode=mode) for mode in ("edge", "reflect", "wrap")),
    case("Pad", X, [2, -1], real(), [-1]),
    case("Pad", X, opset=10, pads=[1, 0, 0, 2], value=1.5),
    case("Trilu", CUBE, np.array(1), upper=0),
]


@pytest.mark.parametrize("is_constant", [True, False], ids=["constant", "input"])
@pytest.mark.parametrize(("operator", "operands", "opset", "attributes"), CASES)
def test_converter(operator, operands, opset, attributes, is_constant):
    net = Net(opset)
    if not is_constant:
        operands = [net.input(x) if isinstance(x, np.ndarray) else x for x in operands]
    results = getattr(net, operator)(*operands, **attributes)
    net.check(*([results] if isinstance(results, str) else results))


def test_no_converter_is_misnamed_or_hidden_by_another():
    contributed = {f"{s.domain}.{s.name}".lstrip(".") for s in get_all_operator_schema()}
    for operator, converters in CONVERTERS.items():
        assert onnx.defs.has(operator) or operator in contributed, operator
        assert len({converter.since for converter in converters}) == len(converters), operator


def test_nodes_may_come_in_any_order():
    net = Net()
    result = net.Exp(net.Neg(net.input(X)))
    net.nodes.reverse()
    net.check(result)


def test_a_shape_may_come_from_a_large_constant():
    net = Net()
    largest = net.ReduceMax(net.Neg(-np.arange(2000) % 4 - 3))
    net.check(net.Expand(net.input(real(1)), largest), opt_level=0)
