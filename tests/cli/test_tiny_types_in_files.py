"""The commands on types that NumPy's files have no name for."""

import numpy as np
import onnx
import pytest
from models import Net
from tiny_types import element, every_code


def save_transpose(codes):
    net = Net(25)
    onnx.save(net.model(net.Transpose(net.input(codes))), "tiny.onnx")


@pytest.mark.parametrize(
    ("dtype", "wide", "written"),
    [
        ("int4", "int8", "int4"),
        ("int4", "int8", "int8"),
        ("float8_e5m2", "float32", "float32"),
        ("float8_e4m3fn", "float32", "float8_e4m3fn"),
    ],
)
def test_run_takes_bytes_or_wider_values_and_writes_the_latter(tilewright, dtype, wide, written):
    codes = every_code(dtype).reshape(2, -1)
    save_transpose(codes)
    np.savez("in.npz", x0=codes.astype(written))
    assert dtype in tilewright("run", "tiny.onnx", "-i", "in.npz", "-o", "out.npz").out
    with np.load("out.npz") as results:
        np.testing.assert_array_equal(results["Transpose0_0"], codes.T.astype(wide), strict=True)


def test_the_largest_values_are_printed(tilewright):
    save_transpose(every_code("int4"))
    np.savez("in.npz", x0=every_code("int4"))
    assert "7: 7  6: 6" in tilewright("run", "tiny.onnx", "-i", "in.npz", "--print-top", "2").out


@pytest.mark.parametrize(
    ("given", "message"),
    [(np.float32([0.3]), "cannot hold"), (np.ones(1, "float8_e5m2"), "float8 array as float32")],
)
def test_inputs_that_cannot_be_read_exactly(tilewright, given, message):
    save_transpose(np.ones(1, "float8_e5m2"))
    np.savez("in.npz", x0=given)
    assert message in tilewright("run", "tiny.onnx", "-i", "in.npz", code=1).err


@pytest.mark.parametrize("dtype", ["int4", "float8_e4m3fn"])
def test_verify_says_why_onnx_runtime_is_no_reference(tilewright, dtype):
    save_transpose(every_code(dtype))
    output = tilewright("verify", "tiny.onnx")
    assert "no NumPy arrays for 'x0'" in output.err
    assert "agrees with the unoptimised build" in output.out


def test_verify_uses_onnx_runtime_where_they_stay_inside(tilewright):
    net = Net(21)
    codes = net.QuantizeLinear(net.input(net.normal(9)), 0.25, output_dtype=element("int4"))
    onnx.save(net.model(net.DequantizeLinear(codes, 0.25)), "tiny.onnx")
    assert "agrees with ONNX Runtime" in tilewright("verify", "tiny.onnx").out
