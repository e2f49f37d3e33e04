"""On CUDA, a float16 model gets 16-bit weights and tensor cores without asking."""

import numpy as np
import onnx
import pytest
from models import Net, assert_close, steps

import tilewright as tw

FLOAT, HALF = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16


def weight_bytes(module):
    return sum(map(len, module._compiled.program.weights))


def templates(module):
    return {step.template.partition("(")[0] for step in steps(module)}


def layers(dtype, rows):
    """The same values in either type."""
    net = Net()

    def values(*shape):
        return net.normal(*shape, scale=0.1).astype(np.float16).astype(dtype)

    x = net.Gather(values(300, 128), net.input(np.arange(rows)))
    x = net.Relu(net.MatMul(x, values(128, 256)))
    return net, net.Gemm(x, values(128, 256), transB=1)


@pytest.mark.parametrize(("rows", "template"), [(33, "TensorCores"), (1, "Reduce")])
def test_cuda_keeps_16_bit_weights(rows, template, cuda):
    (net, result), (wide, _) = layers(np.float16, rows), layers(np.float32, rows)
    module, single = (tw.compile(n.model(result), target="cuda") for n in (net, wide))
    assert template in templates(module) and "TensorCores" not in templates(single)
    assert 2 * weight_bytes(module) == weight_bytes(single) == 4 * (300 * 128 + 2 * 128 * 256)
    expected = tw.compile(wide.model(result)).run(net.feed)[result]
    assert_close(module.run(net.feed)[result], expected.astype(np.float16), 2e-3)


def test_cuda_does_not_scale_weights_out_of_range(cuda):
    net = Net()
    x = net.input(net.normal(1, 8, 6, 5, scale=1e-3).astype(np.float16))
    y = net.Conv(x, net.normal(8, 8, 3, 3, scale=300).astype(np.float16))
    result = net.Mul(y, np.full((8, 1, 1), 500, np.float16))
    module = tw.compile(net.model(result), target="cuda")
    assert "TensorCores" in templates(module)
    expected = tw.compile(net.model(result)).run(net.feed)[result]
    assert np.isfinite(expected).all()
    assert_close(module.run(net.feed)[result], expected, 2e-3)


def test_cuda_leaves_the_float32_products_of_a_mixed_model(cuda):
    net = Net()
    halves = net.MatMul(net.input(net.normal(9, 8).astype(np.float16)), np.eye(8, dtype=np.float16))
    stored = net.Cast(net.normal(8, 8).astype(np.float16), to=FLOAT)
    singles = net.MatMul(net.input(net.normal(9, 8, scale=1e6)), stored)
    assert templates(net.check(halves, singles, target="cuda")) >= {"TensorCores", "Tiles"}


def test_cuda_takes_float16_relay(cuda_extra, tmp_path):
    text = """#[version = "0.0.5"]
    def @main(%x: Tensor[(9, 8), float16], %w: Tensor[(7, 8), float16]) { nn.dense(%x, %w) }"""
    (tmp_path / "model.relay").write_text(text)
    module = tw.compile(tmp_path / "model.relay", target="cuda -arch=sm_80")
    assert "TensorCores" in templates(module)


def test_verify_expects_the_rounding_of_cuda(cuda, tilewright):
    net = Net()
    x = net.Cast(net.input(net.normal(9, 40)), to=HALF)
    for _ in range(2):
        x = net.MatMul(x, net.normal(40, 40).astype(np.float16))
    onnx.save(net.model(net.Cast(x, to=FLOAT)), "half.onnx")
    assert "Every output agrees" in tilewright("verify", "half.onnx", "--target", "cuda").out


def test_a_cpu_has_one_kernel_for_both_types():
    """So the tuning records of a float16 model do not depend on what CUDA does with it."""
    symbols = []
    for dtype in (np.float16, np.float32):
        net, result = layers(dtype, 33)
        module = tw.compile(net.model(result))
        symbols.append([step.symbol for step in steps(module) if "relu" in step.operators])
    assert symbols[0] == symbols[1] != []
