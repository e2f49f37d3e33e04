"""The types of 8 bits or fewer, which are only stored, moved and converted."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from models import Net, reference
from onnx import helper
from onnx.reference import ReferenceEvaluator
from tiny_types import (
    EIGHT_BITS,
    FLOATS,
    INTEGERS,
    POWERS,
    TYPES,
    assert_identical,
    awkward_values,
    cast_rules,
    element,
    every_cast,
    every_code,
    limits,
    nearest_float,
)

import tilewright as tw
from tilewright.compiler.driver import compile_model
from tilewright.compiler.options import Options
from tilewright.target import Machine

FLOAT = onnx.TensorProto.FLOAT


def by_onnx(model, feed):
    names = [output.name for output in model.graph.output]
    return dict(zip(names, ReferenceEvaluator(model).run(None, feed), strict=True))


def some_codes(net, dtype, *shape):
    codes = every_code(dtype)
    return net.random.choice(codes[np.isfinite(codes.astype(np.float32))], shape)


def reloaded(model, tmp_path):
    tw.compile(model).save(tmp_path / "model.tw")
    return tw.load(tmp_path / "model.tw")


@pytest.mark.parametrize("as_constants", [False, True])
@pytest.mark.parametrize("dtype", TYPES)
def test_every_code_and_every_tie(dtype, as_constants):
    model, feed, expected = every_cast(dtype, ["float16", "float32", "float64"], as_constants)
    assert_identical(tw.compile(model).run(feed), expected)


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_upper_half_of_a_float32_rounds_as_in_ml_dtypes(dtype):
    x = (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | np.uint32([0, 1])).view(np.float32)
    x, net = x[~np.isnan(x)], Net(28)
    y = net.Cast(net.input(x), to=element(dtype), saturate=0)
    assert_identical(tw.compile(net.model(y)).run(net.feed), {y: x.astype(dtype)})


def without_onnx_runtimes_slips(x):
    """Unless it saturates, it gives 448 for 480 in e4m3fn, and NaN for e5m2's first infinities."""
    size = np.abs(x)
    return x[~((size >= 480) & (size < 496) | (size >= 61440) & (size < 65536))]


@pytest.mark.parametrize("dtype", [*INTEGERS, *EIGHT_BITS, POWERS])
def test_casts_are_those_of_onnx_runtime(dtype):
    net, x = Net(25), awkward_values(dtype, "float32")
    if dtype in INTEGERS:  # ONNX leaves the others undefined
        x = x[(x > limits(dtype).min - 0.5) & (x < limits(dtype).max + 0.5)]
    name = net.input(without_onnx_runtimes_slips(x))
    casts = [net.Cast(name, to=element(dtype), **attributes) for attributes in cast_rules(dtype)]
    model = net.model(*(net.Cast(y, to=FLOAT) for y in casts))
    assert_identical(tw.compile(model).run(net.feed), reference(model, net.feed))


def test_casts_from_and_to_integers_bools_and_each_other():
    net, expected = Net(28), {}
    whole = np.arange(-40, 41)
    x, flags = net.input(whole), net.input(whole > 0)
    for dtype in INTEGERS:
        codes, least = every_code(dtype), limits(dtype).min
        wrapped = (whole - least) % len(codes) + least
        expected[net.Cast(x, to=element(dtype))] = wrapped.astype(dtype)
        expected[net.Cast(flags, to=element(dtype))] = np.int8(whole > 0).astype(dtype)
        for target in ("int64", "uint16", "bool", "bfloat16", "float8_e4m3fn"):
            y = net.CastLike(net.input(codes), np.ones(1, target))
            expected[y] = codes.astype(np.int8).astype(target)
    codes = every_code("float8_e5m2")
    real, y = codes.astype(np.float32), net.input(codes)
    expected[net.Cast(y, to=element("float8_e4m3fn"))] = nearest_float(real, "float8_e4m3fn", True)
    expected[net.Cast(y, to=element("bool"))] = real != 0
    expected[net.Cast(x, to=element("float4_e2m1fn"))] = whole.astype("f4").astype("float4_e2m1fn")
    beyond_float32 = net.input(np.int32([2**30, 2**30 + 1]))
    expected[net.Cast(beyond_float32, to=element(POWERS))] = np.exp2([30, 31]).astype(POWERS)
    assert_identical(tw.compile(net.model(*expected)).run(net.feed), expected)


def test_the_unused_bits_of_a_byte_are_ignored():
    net, signed = Net(25), np.arange(-8, 8, dtype=np.int8)
    y = net.Cast(net.input(signed.view(ml_dtypes.int4)), to=element("int8"))
    assert_identical(tw.compile(net.model(y)).run(net.feed), {y: signed})


@pytest.mark.parametrize("dtype", EIGHT_BITS)
def test_tests_of_values_and_bit_casts(dtype):
    net, codes = Net(26), every_code(dtype)
    x, real, bits = net.input(codes), codes.astype(np.float32), codes.view(np.uint8)
    expected = {
        net.IsNaN(x): np.isnan(real),
        net.IsInf(x, detect_positive=0): real == -np.inf,
        net.BitCast(x, to=element("uint8")): bits,
        net.BitCast(net.input(bits), to=element(dtype)): codes,
    }
    assert_identical(tw.compile(net.model(*expected)).run(net.feed), expected)


@pytest.mark.parametrize("dtype", ["int4", "uint2", "float8_e5m2", "float6_e3m2fn", POWERS])
def test_movement_from_a_saved_file(dtype, tmp_path):
    net = Net(28)
    table, fill = some_codes(net, dtype, 5, 19), every_code(dtype)[3:4]
    x = net.input(some_codes(net, dtype, 3, 19), ("rows", 19))
    moved = net.Transpose(net.Concat(x, table, axis=0))
    filled = net.ConstantOfShape(net.Shape(x), value=onnx.numpy_helper.from_array(fill))
    outputs = [
        net.Identity(x),
        net.Reshape(moved, [-1]),
        net.Gather(table, net.input(np.int64([4, 0, -1]))),
        net.Slice(net.Unsqueeze(x, [0]), [17], [2], [2], [-3]),
        net.Pad(x, [1, 2, 0, 3], fill.reshape(())),
        net.Pad(x, [0, 2, 0, 3], net.input(fill.reshape(()))),
        net.Pad(x, [0, 2, 0, 3], mode="reflect"),
        net.Where(np.arange(19) % 3 == 0, x, filled),
        net.Constant(value=onnx.numpy_helper.from_array(table)),
    ]
    model = net.model(*outputs)
    module = reloaded(model, tmp_path)
    for rows in (1, 34):
        feed = net.feed | {x: some_codes(net, dtype, rows, 19)}
        assert_identical(module.run(feed), by_onnx(model, feed))


@pytest.mark.parametrize("dtype", ["int4", "float8_e4m3fnuz"])
def test_branches_and_loops_carry_them(dtype, tmp_path):
    def graph(nodes, inputs, outputs):
        inputs = [helper.make_tensor_value_info(*entry) for entry in inputs]
        outputs = list(map(helper.make_empty_tensor_value_info, outputs))
        return helper.make_graph(nodes, "inner", inputs, outputs)

    net = Net(25)
    codes = some_codes(net, dtype, 3, 3)
    x, flag = net.input(codes), net.input(np.array(True))
    kept = graph([helper.make_node("Identity", [x], ["kept"])], [], ["kept"])
    flipped = graph([helper.make_node("Transpose", [x], ["flipped"])], [], ["flipped"])
    chosen = net.If(flag, then_branch=flipped, else_branch=kept)
    state = [("i", element("int64"), ()), ("go", element("bool"), ()), ("a", element(dtype), None)]
    nodes = [
        helper.make_node("Transpose", ["a"], ["b"]),
        helper.make_node("Identity", ["a"], ["c"]),
    ]
    body = graph(nodes, state, ["go", "b", "c"])
    last, history = net.Loop(net.input(np.int64(3)), None, chosen, body=body, outputs=2)
    module = reloaded(net.model(last, history), tmp_path)
    for is_flipped, first in ((True, codes.T), (False, codes)):
        expected = {last: first.T, history: np.stack([first, first.T, first])}
        assert_identical(module.run(net.feed | {flag: np.array(is_flipped)}), expected)


@pytest.mark.parametrize("storage", ["fields", "raw", "external"])
def test_constants_however_they_are_stored(storage, tmp_path):
    net = Net(28)
    tables = [some_codes(net, dtype, 3, 1367) for dtype in TYPES]
    expected = {net.Identity(table): table for table in tables}
    if storage == "fields":
        for tensor, table in zip(net.constants, tables, strict=True):
            tensor.CopyFrom(helper.make_tensor(tensor.name, tensor.data_type, table.shape, table))
    path = tmp_path / "model.onnx"
    onnx.save(net.model(*expected), path, save_as_external_data=storage == "external")
    assert_identical(reloaded(path, tmp_path).run({}), expected)


GRAINS = {
    "tensor": ((), {}),
    "axis": ((6,), {"axis": 0}),
    "block": ((6, 3), {"axis": 1, "block_size": 16}),
}


@pytest.mark.parametrize("grain", GRAINS)
@pytest.mark.parametrize("dtype", [*INTEGERS, *FLOATS])
def test_quantising_and_back(dtype, grain):
    net, (shape, attributes) = Net(28), GRAINS[grain]
    x = np.round(net.normal(6, 37, scale=4 * min(float(limits(dtype).max), 500))) / 4
    scale = np.exp2(net.random.integers(-1, 2, shape)).astype(np.float32)
    zero = some_codes(net, dtype, *shape) if dtype in INTEGERS else np.zeros(shape, dtype)
    operands = scale, net.input(zero) if grain == "axis" else zero
    codes = net.QuantizeLinear(net.input(x, (6, 37)), *operands, **attributes)
    model = net.model(codes, net.DequantizeLinear(codes, *operands, **attributes))
    results = (tw.compile(model).run(net.feed), by_onnx(model, net.feed))
    for actual, expected in zip(*(r.values() for r in results), strict=True):
        assert actual.dtype == expected.dtype
        np.testing.assert_array_equal(actual.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("dtype", [*INTEGERS, *EIGHT_BITS])
def test_quantising_is_that_of_onnx_runtime(dtype, saturate):
    net, x = Net(25), awkward_values(dtype, "float32")
    x = net.input(x[np.abs(x) < 1e9] if dtype in INTEGERS else without_onnx_runtimes_slips(x))
    codes = net.QuantizeLinear(x, 1.0, np.zeros((), dtype), saturate=saturate)
    model = net.model(net.DequantizeLinear(codes, 0.5))
    assert_identical(tw.compile(model).run(net.feed), reference(model, net.feed))


def test_blocks_of_float4_with_powers_for_scales():
    net = Net(25)
    x, scale = net.normal(4, 64, scale=8), np.exp2(net.random.integers(-2, 3, (4, 2)))
    powers, dtype = net.input(scale.astype(POWERS)), "float4_e2m1fn"
    codes = net.QuantizeLinear(net.input(x), powers, block_size=32, output_dtype=element(dtype))
    y = net.DequantizeLinear(codes, powers, block_size=32, output_dtype=FLOAT)
    scale = np.repeat(scale, 32, axis=1).astype(np.float32)
    expected = (x / scale).astype(dtype).astype(np.float32) * scale
    assert_identical(tw.compile(net.model(y)).run(net.feed), {y: expected})


@pytest.mark.parametrize("opt_level", [0, 3])
@pytest.mark.parametrize("dtype", ["int4", "uint4", "float8_e4m3fn"])
def test_a_network_with_tiny_weights_and_activations(dtype, opt_level):
    def restored(x, scale):
        zero = np.array(3 if dtype == "uint4" else 0).astype(dtype)
        return net.DequantizeLinear(net.QuantizeLinear(x, scale, zero), scale, zero)

    def weight(*shape):
        codes = net.random.integers(-8, 8, shape).astype("int4" if dtype in INTEGERS else dtype)
        return net.DequantizeLinear(codes, 1 / 16)

    net = Net(21)
    x = restored(net.input(net.normal(2, 8, 6, 6), ("batch", 8, 6, 6)), 0.5)
    x = restored(net.Relu(net.Conv(x, weight(20, 8, 3, 3), pads=[1] * 4)), 1.0)
    x = restored(net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), 1.0)
    y = net.MatMul(net.Flatten(x), weight(180, 11))
    net.check(y, opt_level=opt_level)
    if opt_level and dtype in INTEGERS:
        options = Options(Machine("llvm"), dumps={"graph": []})
        compile_model(net.model(y), options)
        assert options.dumps["graph"][0].count("total='int32'") == 2


@pytest.mark.parametrize("dtype", ["int4", "float8_e5m2"])
@pytest.mark.parametrize("operator", ["Add", "Less", "Relu", "Neg", "MatMul", "ReduceMax", "Exp"])
def test_arithmetic_is_refused(operator, dtype):
    net = Net(25)
    operands = [net.input(np.ones((2, 2), dtype))] * (1 + (operator in ("Add", "Less", "MatMul")))
    with pytest.raises(tw.Error, match=f"{operator}.*{dtype} has no arithmetic. Cast it"):
        tw.compile(net.model(getattr(net, operator)(*operands)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda net, x: net.Cast(x, to=element(POWERS), round_mode="odd"), "round_mode='odd'"),
        (lambda net, x: net.BitCast(x, to=element("uint8")), "differ in width"),
        (lambda net, x: net.DequantizeLinear(x, np.ones((), POWERS)), "with output_dtype"),
        (lambda net, x: net.QuantizeLinear(1.0, 1.0, output_dtype=FLOAT), "quantise to float32"),
    ],
)
def test_mistakes_are_named(build, message):
    net = Net(28)
    with pytest.raises(tw.Error, match=message):
        tw.compile(net.model(build(net, net.input(every_code("int4")))))


def test_ml_dtypes_is_loaded_only_for_a_model_that_needs_it(tmp_path):
    net = Net(25)
    x = net.input(np.float32([1, 2]))
    tw.compile(net.model(net.Neg(x))).save(tmp_path / "plain.tw")
    tw.compile(net.model(net.Cast(x, to=element("int4")))).save(tmp_path / "tiny.tw")
    script = (
        "import sys, tilewright as tw\n"
        "for name in ('plain.tw', 'tiny.tw'):\n"
        "    (y,) = tw.load(name).run({'x0': [1, 2]}).values()\n"
        "    print(y.dtype, 'ml_dtypes' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.split() == ["float32", "False", "int4", "True"]
