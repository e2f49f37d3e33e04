"""Elementwise operators at the edges of their types, in kernels and when folded."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from models import Net
from onnx.helper import np_dtype_to_tensor_dtype as element_type

import tilewright as tw

INTEGERS = ["int8", "uint8", "int32", "int64", "uint64"] + [
    pytest.param(dtype, marks=pytest.mark.full) for dtype in ("int16", "uint16", "uint32")
]
HALVES = [np.dtype("float16"), np.dtype(ml_dtypes.bfloat16)]
SIZES = [0, 1e-30, 1e-8, 1e-3, 0.3, 0.5, 1, 1.5, 2.5, 9, 21, 80, 100, 800, 1e30, np.inf]
REALS = np.array([*SIZES, *np.negative(SIZES), np.nan])


@pytest.fixture(params=["input", "constant"])
def run(request):
    """Gives the results of `define(net, *names)`, with the arrays as inputs or as constants."""

    def run(define, *arrays, opset=29):
        net = Net(opset)
        outputs = define(net, *map(getattr(net, request.param), arrays))
        return list(tw.compile(net.model(*outputs)).run(net.feed).values())

    with np.errstate(all="ignore"):
        yield run


def assert_identical(actual, expected):
    """Down to the sign of zero. One NaN is as good as another."""
    assert actual.dtype == expected.dtype
    if "float" in expected.dtype.name:
        actual, expected = actual.astype("float64"), expected.astype("float64")
        numbers = ~np.isnan(expected)
        np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))
    np.testing.assert_array_equal(actual, expected)


def edge_pairs(dtype):
    limits = np.iinfo(dtype)
    values = {0, 1, 2, 3, 7, limits.bits - 1, limits.bits, 2**53 + 1, limits.max - 1, limits.max}
    values |= {limits.min, *(-value for value in values)}
    fitting = sorted(value for value in values if limits.min <= value <= limits.max)
    return np.array(list(itertools.product(fitting, repeat=2)), dtype).T.copy()


def exactly(function, left, right):
    """With Python's integers, wrapped around to the type of `left`."""
    values = map(function, left.tolist(), right.tolist())
    return np.array([value % 2**64 for value in values], "uint64").astype(left.dtype)


def quotient(a, b):
    return b and abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def whole_power(a, b):
    return pow(a, b, 2**64) if b >= 0 else a ** (b % 2) * (abs(a) == 1)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic_is_exact_and_never_traps(run, dtype):
    bits = np.iinfo(dtype).bits
    cases = [
        ("Add", {}, int.__add__),
        ("Mul", {}, int.__mul__),
        ("Max", {}, max),
        ("Min", {}, min),
        ("Div", {}, quotient),
        ("Mod", {}, lambda a, b: b and a % b),
        ("Mod", {"fmod": 1}, lambda a, b: b and a - b * quotient(a, b)),
        ("BitwiseAnd", {}, int.__and__),
        ("BitwiseOr", {}, int.__or__),
        ("BitwiseXor", {}, int.__xor__),
        ("BitShift", {"direction": "LEFT"}, lambda a, b: a << b if 0 <= b < bits else 0),
        ("BitShift", {"direction": "RIGHT"}, lambda a, b: a >> (b if 0 <= b < bits else bits)),
    ]
    left, right = edge_pairs(dtype)

    def define(net, a, b):
        return [net.BitwiseNot(a), *(getattr(net, name)(a, b, **k) for name, k, _ in cases)]

    inverse, *results = run(define, left, right)
    assert_identical(inverse, ~left)
    for actual, (name, _, function) in zip(results, cases, strict=True):
        np.testing.assert_array_equal(actual, exactly(function, left, right), name)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integer_powers_are_exact(run, dtype):
    left, right = edge_pairs(dtype)
    (actual,) = run(lambda net, a, b: [net.Pow(a, b)], left, right)
    assert_identical(actual, exactly(whole_power, left, right))


@pytest.mark.parametrize(
    ("base", "exponent", "expected"),
    [
        (np.int64([3, 2**53 + 1, 16, 2]), np.float32([39, 1, 0.5, -1]), [3**39, 2**53 + 1, 4, 0]),
        (np.int32([-1, 2, 3]), np.uint64([2**64 - 1, 2**32, 4]), [-1, 0, 81]),
        (
            np.float32([-1, -1, -2, 0]),
            np.int64([2**60 + 1, 2**60, -3, -1]),
            [-1, 1, -1 / 8, np.inf],
        ),
        (np.float32([2, -1]), np.float64([0.5, 2**30 + 1]), [2**0.5, -1]),
    ],
)
def test_powers_of_mixed_types(run, base, exponent, expected):
    (actual,) = run(lambda net, a, b: [net.Pow(a, b)], base, exponent)
    assert_identical(actual, np.array(expected, base.dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_special_values_in_binary_operators(run, dtype):
    values = [0.0, -0.0, 1.5, -1.5, 4, -4, 1e30, np.inf, -np.inf, np.nan]
    left, right = np.array(list(itertools.product(values, repeat=2)), dtype).T.copy()

    def define(net, a, b):
        return net.Mod(a, b), net.Mod(a, b, fmod=1), net.Div(a, b), net.Max(a, b), net.Min(a, b)

    *signed, greatest, least = run(define, left, right)
    for actual, function in zip(signed, (np.mod, np.fmod, np.divide), strict=True):
        assert_identical(actual, function(left, right))
    np.testing.assert_array_equal(greatest, np.maximum(left, right))
    np.testing.assert_array_equal(least, np.minimum(left, right))


UNARY = [
    *((name, {}, getattr(np, name.lower())) for name in ("Log1p", "Expm1", "Sinh", "Cosh", "Tan")),
    *((name, {}, getattr(np, name.lower())) for name in ("Asin", "Acos", "Atan", "Sign")),
    *((name, {}, getattr(np, name.lower())) for name in ("Asinh", "Acosh", "Atanh", "Tanh")),
    *((name, {}, getattr(np, name.lower())) for name in ("Exp", "Log", "Sqrt", "Sin", "Cos")),
    ("Reciprocal", {}, np.reciprocal),
    ("Round", {}, np.rint),
    ("LeakyRelu", {"alpha": 0.25}, lambda x: np.where(x < 0, x / 4, x)),
    ("Relu", {}, lambda x: np.maximum(x, 0)),
    ("Sigmoid", {}, lambda x: 1 / (1 + np.exp(-x))),
    ("Softplus", {}, lambda x: np.logaddexp(0, x)),
    ("Softsign", {}, lambda x: x / (1 + abs(x))),
    ("Mish", {}, lambda x: x * np.tanh(np.logaddexp(0, x))),
    ("Swish", {"alpha": 0.5}, lambda x: x / (1 + np.exp(-x / 2))),
    ("Elu", {"alpha": 2.0}, lambda x: np.where(x < 0, 2 * np.expm1(x), x)),
    ("Selu", {"alpha": 2.0, "gamma": 3.0}, lambda x: 3 * np.where(x < 0, 2 * np.expm1(x), x)),
    ("Celu", {"alpha": 2.0}, lambda x: np.where(x < 0, 2 * np.expm1(x / 2), x)),
    ("Celu", {"alpha": -2.0}, lambda x: np.where(x < 0, -2 * np.expm1(x / -2), x)),
    ("HardSigmoid", {"alpha": 0.25}, lambda x: np.clip(x / 4 + 0.5, 0, 1)),
    ("ThresholdedRelu", {}, lambda x: np.where(x > 1, x, 0)),
    ("IsInf", {}, np.isinf),
    ("IsInf", {"detect_negative": 0}, np.isposinf),
    ("IsInf", {"detect_positive": 0}, np.isneginf),
    ("IsInf", {"detect_positive": 0, "detect_negative": 0}, np.zeros_like),
]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_keep_their_relative_accuracy_everywhere(run, dtype):
    x = np.concatenate([REALS, np.linspace(-20, 20, 401)]).astype(dtype)
    results = run(lambda net, x: [getattr(net, name)(x, **k) for name, k, _ in UNARY], x)
    limits = np.finfo(dtype)
    for actual, (name, _, function) in zip(results, UNARY, strict=True):
        expected = function(x.astype("float64")).astype(actual.dtype)
        np.testing.assert_allclose(actual, expected, 8 * limits.eps, limits.tiny, err_msg=name)


@pytest.mark.parametrize("opset", [7, 10, 13])
def test_activations_in_old_opsets(opset):
    net = Net(opset)
    x = net.input(net.normal(3, 37), ["rows", "columns"])
    names = ["Softplus", "Softsign", "Elu", "Selu", "Clip"]
    names += ["Shrink", "ThresholdedRelu"] if opset >= 10 else []
    net.check(*(getattr(net, name)(x) for name in names))


def test_a_long_chain_of_activations_on_gathered_data_compiles():
    net = Net()
    x = net.Gather(net.input(net.normal(9)), net.input(np.int64([8, -1, 2])))
    for _ in range(11):
        x = net.Elu(net.Softplus(x))
    net.check(x)


@pytest.mark.parametrize(("opset", "dtype"), [(7, "float32"), (10, "bool"), (13, "bool")])
def test_dropout_keeps_everything(run, opset, dtype):
    x = np.float32([[1, -2, 3]])
    kept, mask = run(lambda net, x: net.Dropout(x, outputs=2), x, opset=opset)
    assert_identical(kept, x)
    assert_identical(mask, np.ones(x.shape, dtype))


def test_clip_keeps_nan_and_large_integers_and_prefers_its_maximum(run):
    def define(net, reals, whole):
        return net.Clip(reals, 2.0, 1.0), net.Clip(whole, None, np.int64(2**60 + 1))

    reals, whole = run(define, np.float32([0, np.nan, np.inf]), np.int64([2**60 - 1, 2**62]))
    assert_identical(reals, np.float32([1, np.nan, 1]))
    assert whole.tolist() == [2**60 - 1, 2**60 + 1]


def cast(net, x, *dtypes):
    for dtype in dtypes:
        x = net.Cast(x, to=element_type(np.dtype(dtype)))
    return x


@pytest.mark.parametrize("dtype", INTEGERS)
def test_floats_saturate_when_cast_to_integers(run, dtype):
    x, limits = np.float32([*REALS, 2**31, 2**63, 2**64]), np.iinfo(dtype)
    (actual,) = run(lambda net, x: [cast(net, x, dtype)], x)
    expected = [0 if v != v else int(min(max(v, limits.min), limits.max)) for v in x.tolist()]
    assert actual.tolist() == expected


@pytest.mark.parametrize(
    ("x", "middle"),
    [
        (np.float32([1.7, -2.5, 70000.1, 1e-9]), ["int32", "bool", *HALVES]),
        (np.int64([2**53 + 1, -1, 300, 2**40]), ["float64", "float32", "int32", "uint8", "bool"]),
        (np.float64([0.1, 1e300, -1e-300]), ["float32", "bool"]),
    ],
)
def test_a_cast_there_and_back_is_not_dropped(run, x, middle):
    results = run(lambda net, name: [cast(net, name, dtype, x.dtype) for dtype in middle], x)
    for actual, dtype in zip(results, middle, strict=True):
        assert_identical(actual, x.astype(dtype).astype(x.dtype))


@pytest.mark.parametrize("half", HALVES, ids=str)
def test_every_half_float_and_every_tie_between_two(run, half):
    bits = np.arange(2**16, dtype="uint16")
    exact = bits.view(half).astype("float32")
    ties = np.float32((exact[:-1].astype("float64") + exact[1:]) / 2)
    overflowing = np.float32([65520, -65520, 2.0**128 - 2.0**119, 1e38, 1e-45])
    ties = np.concatenate([ties, overflowing])
    reals = np.concatenate([exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])

    def define(net, bits, reals):
        return cast(net, net.BitCast(bits, to=element_type(half)), "float32"), cast(
            net, reals, half
        )

    widened, narrowed = run(define, bits, reals)
    assert_identical(widened, exact)
    assert_identical(narrowed, reals.astype(half))


def test_float64_is_rounded_to_float16_only_once(run):
    lower = np.arange(0x7C00, dtype="uint16").view("float16").astype("float64")
    ties = np.append((lower[:-1] + lower[1:]) / 2, 65520)
    x = np.concatenate([ties, ties * (1 + 2**-40), ties * (2**-40 - 1), REALS, [1e300, -1e-300]])
    (actual,) = run(lambda net, x: [cast(net, x, "float16")], x)
    assert_identical(actual, x.astype("float16"))


@pytest.mark.parametrize(
    ("operator", "attributes", "cause"),
    [
        ("BitCast", {"to": element_type(np.dtype("int64"))}, "differ in width"),
        ("BitwiseNot", {}, "needs integers"),
        ("Celu", {"alpha": 0.0}, "alpha"),
    ],
)
def test_refusals_name_their_cause(run, operator, attributes, cause):
    with pytest.raises(tw.Error, match=cause):
        run(lambda net, x: [getattr(net, operator)(x, **attributes)], np.float32([1]))
