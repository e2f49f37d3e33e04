"""Compiling and running through the public names."""

import numpy as np
import onnx
import pytest
from models import Net, assert_close, assert_same, reference

import tilewright as tw


@pytest.fixture(scope="module")
def dense():
    net = Net()
    product = net.MatMul(net.input(net.normal(7, 7), name="x"), net.normal(7, 7))
    model = net.model(net.Relu(product))
    return model, tw.compile(model), net.feed["x"], reference(model, net.feed)["Relu1_0"]


def open_sum():
    net = Net()
    x, y = net.input(net.normal(3, 5), ["n", 5]), net.input(net.normal(3, 5), ["n", 5])
    return net, net.model(net.Add(x, y))


@pytest.mark.parametrize("kind", [str, lambda path: path])
def test_compiles_a_path_with_any_characters(dense, tmp_path, kind):
    model, _, x, expected = dense
    path = tmp_path / "模型 é.onnx"
    path.write_bytes(model.SerializeToString())
    tw.compile(kind(path)).save(kind(tmp_path / "模型 é.tw"))
    assert_close(tw.load(kind(tmp_path / "模型 é.tw")).run({"x": x})["Relu1_0"], expected)


def test_compiling_leaves_the_proto_alone(dense):
    before = dense[0].SerializeToString()
    tw.compile(dense[0], params={"x": dense[2]})
    assert dense[0].SerializeToString() == before


def test_describes_inputs_and_outputs():
    module = tw.compile(open_sum()[1])
    assert [(i.name, i.shape, i.dtype) for i in module.inputs + module.outputs] == [
        (name, ("n", 5), "float32") for name in ("x0", "x1", "Add0_0")
    ]
    assert "x0: float32[n, 5]" in repr(module)


@pytest.mark.parametrize(("size", "expected"), [(3, 3), (np.int64(3), 3), (-1, "n")])
def test_shapes_pin_a_size_in_every_input(size, expected):
    net, _ = open_sum()
    module = net.check("Add0_0", shapes={"x0": (size, 5)})
    assert {info.shape for info in module.inputs + module.outputs} == {(expected, 5)}


def test_params_are_copied_constants():
    net, model = open_sum()
    bound = net.feed["x1"].copy()
    module = tw.compile(model, params={"x1": bound})
    bound[...] = 0
    assert [(info.name, info.shape) for info in module.inputs] == [("x0", (3, 5))]
    assert_same(module.run({"x0": net.feed["x0"]}), reference(model, net.feed))


def test_params_replace_an_initialiser(dense):
    model, _, x, _ = dense
    module = tw.compile(model, params={"c0": np.eye(7, dtype=np.float32)})
    assert_close(module.run({"x": x})["Relu1_0"], np.maximum(x, 0))


def test_an_input_with_no_shape_takes_one_from_shapes():
    net = Net()
    model = net.model(net.Relu(net.input(net.normal(2, 3))))
    model.graph.input[0].type.tensor_type.ClearField("shape")
    with pytest.raises(tw.Error, match=r"no shape for \['x0'\]"):
        tw.compile(model)
    module = tw.compile(model, shapes={"x0": (-1, 3)})
    assert_same(module.run(net.feed), reference(model, net.feed))


def unaligned(x):
    result = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    result[...] = x
    return result


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


LAYOUTS = {
    "plain": np.copy,
    "fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "unaligned": unaligned,
}


@pytest.mark.parametrize("layout", [*LAYOUTS.values(), read_only, np.ndarray.tolist])
def test_any_layout_of_input_works(dense, layout):
    _, module, x, expected = dense
    assert_close(module.run({"x": layout(x)})["Relu1_0"], expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_destination_works(dense, layout):
    _, module, x, expected = dense
    out = LAYOUTS[layout](np.zeros_like(expected))
    assert module.run({"x": x}, out={"Relu1_0": out})["Relu1_0"] is out
    assert_close(out.astype(np.float32), expected)


def test_the_destination_may_be_the_input(dense):
    _, module, x, expected = dense
    both = x.copy()
    module.run({"x": both}, out={"Relu1_0": both})
    assert_close(both, expected)


def test_the_destination_may_be_an_input_that_was_copied():
    net = Net()
    model = net.model(net.Transpose(net.input(net.normal(9, 9))))
    both = net.feed["x0"].copy()
    tw.compile(model).run({"x0": both.T}, out={"Transpose0_0": both})
    assert_close(both, net.feed["x0"])


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ({"y": np.zeros((7, 7), "f")}, "no output named 'y'"),
        ({"Relu1_0": np.zeros((7, 6), "f")}, r"float32\[7, 6\]"),
        ({"Relu1_0": np.zeros((7, 7))}, "float64"),
        ({"Relu1_0": read_only(np.zeros((7, 7), "f"))}, "writable"),
        ({"Relu1_0": [0]}, "NumPy array"),
        (np.zeros((7, 7), "f"), "must be a dict"),
    ],
)
def test_bad_destinations(dense, out, message):
    with pytest.raises(tw.Error, match=message):
        dense[1].run({"x": dense[2]}, out=out)


def test_destinations_may_be_partial_but_may_not_overlap():
    net = Net()
    x = net.input(net.normal(5))
    module = net.check(net.Neg(x), net.Abs(x))
    room = np.zeros(10, np.float32)
    results = module.run(net.feed, out={"Abs1_0": room[:5]})
    assert_same(results, {"Neg0_0": -net.feed[x], "Abs1_0": abs(net.feed[x])})
    with pytest.raises(tw.Error, match="overlap"):
        module.run(net.feed, out={"Neg0_0": room[:5], "Abs1_0": room[4:9]})


def test_a_later_run_leaves_earlier_results_alone(dense):
    _, module, x, expected = dense
    first = module.run({"x": x})["Relu1_0"]
    module.run({"x": -x})
    assert_close(first, expected)


@pytest.mark.parametrize("opt_level", range(4))
def test_outputs_that_need_no_work_are_still_separate_arrays(opt_level):
    net = Net()
    x, unused = net.input(net.normal(2, 3)), net.input(net.normal(4))
    y, weight = net.Exp(x), net.constant(net.normal(3))
    views = net.Identity(y), net.Flatten(y, axis=0), net.Identity(x), net.Exp(x)
    outputs = x, weight, y, y, *views, net.Shape(unused)
    module = net.check(*outputs, opt_level=opt_level)
    results = list(module.run(net.feed).values())
    for number, result in enumerate(results):
        assert not any(np.shares_memory(result, a) for a in [*results[:number], net.feed[x]])
        result[...] = 0
    assert_same(module.run(net.feed), reference(net.model(*outputs), net.feed))


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({}, r"missing: x: float32\[7, 7\]"),
        ({"xx": 0}, "no input named 'xx'. Did you mean 'x'"),
        ({"x": np.zeros((7, 8), "f")}, r"\[7, 7\], not \[7, 8\]"),
        ({"x": np.zeros((7, 7, 1), "f")}, r"not \[7, 7, 1\]"),
        ({"x": np.zeros((7, 7))}, "must be float32, not float64"),
        ({"x": [[1], [2, 3]]}, "not an array"),
        ({"x": None}, "must be float32"),
        ([np.zeros((7, 7), "f")], "must be a dict"),
    ],
)
def test_bad_inputs(dense, feed, message):
    with pytest.raises(tw.Error, match=message):
        dense[1].run(feed)


def test_python_numbers_must_fit_an_integer_input():
    net = Net()
    module = net.check(net.Neg(net.input(np.int8([1, 2]))))
    assert module.run({"x0": [3, 4]})["Neg0_0"].tolist() == [-3, -4]
    for values in ([1, 300], [1, 2.5]):
        with pytest.raises(tw.Error, match="must be int8"):
            module.run({"x0": values})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opt_level": 4}, "opt_level"),
        ({"threads": 0}, "threads"),
        ({"threads": 1.5}, "threads"),
        ({"shapes": {"z": (1, 5)}}, "no input named 'z'"),
        ({"shapes": {"x0": (1, 6)}}, "does not fit"),
        ({"shapes": {"x0": (-2, 5)}}, "negative"),
        ({"shapes": {"x0": 3}}, "tuple of integers"),
        ({"shapes": {"x0": (2**70, 5)}}, "too large"),
        ({"shapes": [(1, 5)]}, "must be a dict"),
        ({"params": {"z": 0}}, "no input named 'z'"),
        ({"params": {"x0": np.zeros((1, 5))}}, "must be float32"),
        ({"params": {"x0": np.zeros(5, "f")}}, "does not fit"),
        ({"target": "metal"}, "Unknown target 'metal'"),
        ({"target": None}, "A target is a string"),
        ({"target": "llvm -mtriple=x86_64-linux-gnu -mcpu=haswel"}, "Did you mean 'haswell'"),
        ({"target": "llvm -mtriple=x86_64-linux-gnu -mcpu=apple-m1"}, "Add -mtriple=aarch64"),
        ({"target": "llvm -mtriple=riscv64-linux-gnu"}, "Unsupported -mtriple"),
        ({"target": "llvm -mattr=+warp"}, r"-mattr=\+warp"),
        ({"target": "llvm -mcpu"}, "needs a value"),
        ({"target": "llvm -mcpu=a -mcpu=b"}, "twice"),
        ({"target": "llvm -fast=1"}, "Unknown target option -fast"),
        ({"target": "llvm haswell"}, "Cannot read 'haswell'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(open_sum()[1], **options)


def test_targets_compare_by_their_options():
    target = tw.Target("llvm -mtriple=x86_64-linux-gnu --mcpu haswell")
    assert str(target) == "llvm -mcpu=haswell -mtriple=x86_64-linux-gnu"
    assert {target, tw.Target(str(target)), tw.Target(target)} == {target}
    assert target != tw.Target()


@pytest.mark.parametrize(
    ("options", "unit"),
    [
        ("", "SSE2"),
        ("-mcpu=znver4", "AVX-512"),
        ("-mattr=+avx2", "AVX2"),
        ("-mcpu=znver4 -mattr=-avx512f", "AVX2"),
    ],
)
def test_a_target_chooses_its_vector_unit(options, unit):
    assert tw.target.Machine(f"llvm -mtriple=x86_64-linux-gnu {options}").vector_unit.name == unit


@pytest.mark.parametrize(
    "name", ["a\"b'c", "line\nbreak\r", "*/ x /*", "; ret void", "%0 @f {} \\", "é\0名"]
)
def test_names_stay_text(name, tmp_path):
    net = Net()
    x = net.input(net.normal(3, 2), [name, 2], name=name)
    model = net.model(net.Gather(x, net.input(np.int64([1]))))
    model.graph.node[0].name = name
    model.graph.node[0].output[0] = model.graph.output[0].name = name * 2
    onnx.save(model, tmp_path / "model.onnx")
    tw.compile(tmp_path / "model.onnx").save(tmp_path / "saved")
    module = tw.load(tmp_path / "saved")
    assert module.inputs[0].shape == (name, 2)
    assert_same(module.run(net.feed), {name * 2: net.feed[x][[1]]})
    with pytest.raises(tw.Error) as caught:
        module.run({**net.feed, "x1": [3]})
    assert repr(name) in str(caught.value)
