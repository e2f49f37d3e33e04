"""Python's numbers reach a model unchanged, but for the rounding of floats, or are refused."""

from math import inf, nan

import numpy as np
import onnx
import pytest
from models import Net

import tilewright as tw
from tilewright import dtypes, onnx_backend
from tilewright.tvm import nd, relay, runtime

HELD = [
    ("int64", [2**62 + 1, 1.0]),
    ("int64", [-(2**63), 2**63 - 1, 0.0]),
    ("int64", [np.uint64(2**62 + 1), np.int64(-1)]),
    ("uint64", [2**63 + 1, 1]),
    ("uint64", [[2**64 - 1], [0]]),
    ("int8", [-128, 127.0, True]),
    ("bool", [0, 1.0]),
    ("float32", [2**24, 2**100, 0.1, 1e20, 3.4028235e38, 1e-60, -inf, nan]),
    ("float64", [2**53, 2**70, 0.1]),
    ("bfloat16", [256, 0.1]),
]
NOT_HELD = [
    ("int64", [2**63, 0]),
    ("int64", [2.0**63]),
    ("int64", [10**400]),
    ("int64", [nan]),
    ("int64", [0.5]),
    ("uint64", [2**64, 0]),
    ("uint64", [-1, 2**63]),
    ("uint8", [256]),
    ("int4", [8]),
    ("bool", [2]),
    ("float32", [2**24 + 1]),
    ("float32", [0.5, 2**24 + 1]),
    ("float32", [1e39]),
    ("float32", [None]),
    ("float64", [2**53 + 1, 0.5]),
    ("float16", [70000.5]),
    ("float8_e4m3fn", [inf]),
    ("float4_e2m1fn", [100.0]),
    ("float4_e2m1fn", [nan]),
]


def ways(dtype, numbers):
    """Each gives the array that the numbers become."""
    net = Net(opset=25)
    shape = np.array(numbers, object).shape
    model = net.model(net.Identity(net.input(np.zeros(shape, dtypes.to_numpy(dtype)))))
    yield lambda: tw.compile(model).run({"x0": numbers})["Identity0_0"]
    yield lambda: tw.compile(model, params={"x0": numbers}).run({})["Identity0_0"]
    yield lambda: nd.empty(shape, dtype).copyfrom(numbers).numpy()

    def through_tvm():
        executor = relay.build(relay.frontend.from_onnx(model)[0], "llvm")["default"](nd.cpu())
        executor.set_input("x0", numbers)
        return executor.get_input("x0").numpy()

    yield through_tvm
    if dtypes.is_integer(dtype):
        yield lambda: relay.const(numbers, dtype).data


@pytest.mark.parametrize(("dtype", "numbers"), HELD)
def test_what_the_type_holds(dtype, numbers):
    expected = np.array(numbers, object).astype(dtypes.to_numpy(dtype))
    for way in ways(dtype, numbers):
        assert way().tobytes() == expected.tobytes()


@pytest.mark.parametrize(("dtype", "numbers"), NOT_HELD)
def test_what_it_does_not(dtype, numbers):
    for way in ways(dtype, numbers):
        with pytest.raises(tw.Error, match=f"{dtype}|too large"):
            way()


@pytest.mark.parametrize("numbers", [[2**63 + 1, 1], [2**62 + 1, 0.5], [2**64], [[1], []]])
def test_lists_that_have_no_type_to_take(numbers):
    node = onnx.helper.make_node("Identity", ["x"], ["y"])
    for way in (
        nd.array,
        relay.const,
        lambda x: runtime.save_param_dict({"x": x}),
        lambda x: onnx_backend.run_node(node, [x]),
    ):
        with pytest.raises(tw.Error, match=r"cannot hold|not an array"):
            way(numbers)


def test_a_refused_copy_changes_nothing():
    array = nd.array(np.int8([1, 2]))
    with pytest.raises(tw.Error, match="cannot hold"):
        array.copyfrom(np.int64([3, 300]))
    assert array.numpy().tolist() == [1, 2]


def test_the_command_prints_integers_whole(tilewright):
    net = Net()
    onnx.save(net.model(net.Identity(net.input(np.int64([2**62 + 1, 0])))), "m.onnx")
    np.savez("in.npz", **net.feed)
    assert str(2**62 + 1) in tilewright("run", "m.onnx", "-i", "in.npz", "--print-top", "1").out
