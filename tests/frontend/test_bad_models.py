"""A model that cannot be compiled gives a short error that names the cause."""

import numpy as np
import onnx
import pytest
from models import Net, assert_same, reference

import tilewright as tw


@pytest.fixture
def net():
    return Net()


def refused(model, message):
    with pytest.raises(tw.Error, match=message) as caught:
        tw.compile(model)
    assert len(str(caught.value)) < 500


def dense(net):
    return net.model(net.Softmax(net.MatMul(net.input(net.normal(2, 3)), net.normal(3, 5)), axis=1))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html></html>", "web page"),
        (b"PK\x03\x04" + bytes(30), "ZIP archive"),
        (b"some notes", "not an ONNX model"),
        (b"\x08\x07", "not an ONNX model"),
    ],
)
def test_other_files(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    refused(tmp_path / "model.onnx", f"model.onnx .*{message}")


def test_what_is_not_a_file(tmp_path):
    refused(tmp_path / "absent.onnx", "Cannot read .*absent.onnx")
    refused(tmp_path, "Cannot read")
    refused(onnx.GraphProto(), "not GraphProto")


def test_every_truncation(net, tmp_path):
    content = dense(net).SerializeToString()
    for length in range(1, len(content)):
        (tmp_path / "model.onnx").write_bytes(content[:length])
        refused(tmp_path / "model.onnx", "cut off")


@pytest.mark.parametrize("name", [b"x0", b"Softmax", b"MatMul0", b"axis", b"rows"])
def test_a_name_that_is_not_text(net, tmp_path, name):
    model = dense(net)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    content = model.SerializeToString().replace(name, b"\xff" + name[1:])
    (tmp_path / "model.onnx").write_bytes(content)
    refused(tmp_path / "model.onnx", "damaged|not an ONNX model")


def test_all_unsupported_operators_are_listed_at_once(net):
    x = net.input(net.normal(3, 3))
    for _ in range(5):
        x = net.Imaginary(x)
    model = net.model(net.Relu(x))
    model.graph.node[-1].domain = "com.example"
    listed = "'Imaginary0', 'Imaginary1', 'Imaginary2' and 2 more"
    refused(model, f"Imaginary, in {listed}\n  com.example.Relu, in 'Relu5'")


@pytest.mark.parametrize("domain", ["", "ai.onnx"])
@pytest.mark.parametrize("size", [3, "n"])
@pytest.mark.parametrize("value", [1, onnx.numpy_helper.from_array(np.float32(1))])
@pytest.mark.parametrize("attribute", ["novel", "axis"])
def test_an_unknown_or_mistyped_attribute(net, attribute, value, size, domain):
    value = "text" if (attribute, value) == ("axis", 1) else value
    model = net.model(net.Softmax(net.input(net.normal(3), [size]), **{attribute: value}))
    model.graph.node[0].domain = domain
    refused(model, f"'Softmax0'.*{attribute}")


@pytest.mark.parametrize("size", [2, "n"])
@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda net, x: net.Add(x, np.int64(1)), "one type"),
        (lambda net, x: net.Add(x, "ghost"), "nothing gives the tensor 'ghost'"),
        (lambda net, x: net.Add(x), "not valid ONNX"),
        (lambda net, x: net.Sum(x, None), "left out"),
        (lambda net, x: net.Concat(None, x, axis=0), "left out"),
        (lambda net, x: net.Softmax(x, axis=2), "axis 2 is out of range"),
        (lambda net, x: net.Cast(x, to=onnx.TensorProto.STRING), "string is not supported"),
        (
            lambda net, x: net.Unsqueeze(x, net.input(np.int64([[0]] * 2000))),
            "from the model's data",
        ),
        (lambda net, x: net.Gelu(x, approximate="fast"), "'fast' is unknown"),
        (lambda net, x: net.MatMul(x, net.normal(4, 2)), "3 and 4"),
        (lambda net, x: net.Add(x, net.normal(4)), "do not broadcast"),
        (lambda net, x: net.Transpose(x, perm=[0, 0]), "not an order"),
        (lambda net, x: net.Gather(x, 3, axis=1), "index 3"),
    ],
)
def test_a_bad_node_is_named_when_compiling(net, formula, message, size):
    result = formula(net, net.input(net.normal(2, 3), [size, 3]))
    refused(net.model(result), f"'{net.nodes[-1].name}'.*{message}")


def test_a_malformed_graph(net):
    x = net.input(net.normal(3))
    refused(net.model("ghost"), "nothing gives the tensor 'ghost'")
    refused(net.model(net.Add(x, "Add0_0")), "'Add0' depends on its own result")
    net.nodes[0].output[0] = x
    refused(net.model(x), "'Add0' writes 'x0'")


def test_an_input_that_is_declared_twice(net):
    net.input(net.normal(3), name="x")
    refused(net.model(net.Neg(net.input(net.normal(4), name="x"))), "'x' twice")


def test_an_unsupported_input_type(net):
    refused(net.model(net.Identity(net.input(np.complex64([1])))), "'x0' is of type complex64")


def test_a_tensor_with_too_few_bytes(net):
    model = dense(net)
    model.graph.initializer[0].raw_data = bytes(8)
    refused(model, "'c0' is damaged")


@pytest.mark.parametrize("size", [2**22, 2**40])
def test_a_tensor_too_large_for_memory(net, size):
    refused(net.model(net.Expand(net.input(net.normal(1)), [size, size])), "'Expand0'.*memory")


def test_external_data(net, tmp_path):
    model, path = dense(net), tmp_path / "model.onnx"
    expected = reference(model, net.feed)
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    assert_same(tw.compile(path).run(net.feed), expected)
    refused(model, "'weights', which was not loaded")
    (tmp_path / "weights").unlink()
    refused(path, "'weights'.*Put it beside the model")
    (tmp_path / "weights").write_bytes(bytes(8))
    refused(path, "'weights', which is cut off")
    model.graph.initializer[0].external_data[0].value = "../weights"
    path.write_bytes(model.SerializeToString())
    refused(path, "outside the model's folder")


@pytest.mark.parametrize("opt_level", [0, 3])
@pytest.mark.parametrize("culprit", [1, 2])
def test_an_index_out_of_range_names_its_node(net, culprit, opt_level):
    table = net.Softmax(net.input(net.normal(5, 3)))
    rows = [net.Gather(table, net.input(np.int64([4, -5]))) for _ in range(2)]
    module = net.check(net.Add(*rows), opt_level=opt_level)
    for position in (5, -6, 2**62, -(2**63)):
        with pytest.raises(tw.Error, match=f"'Gather{culprit}'.*out of range"):
            module.run({**net.feed, f"x{culprit}": [0, position]})
    assert_same(module.run(net.feed), reference(net.model("Add3_0"), net.feed))


def test_a_constant_index_out_of_range_names_its_node(net):
    refused(net.model(net.Gather(net.normal(3), [1, 3])), "'Gather0'.*range")
