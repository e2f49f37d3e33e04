"""Einsum, Fourier transforms and mel filters, against NumPy and ONNX Runtime."""

import numpy as np
import pytest
from models import Net, assert_close, assert_same, reference, steps

import tilewright as tw

full = pytest.mark.full


def result(net, output):
    return tw.compile(net.model(output)).run(net.feed)[output]


EQUATIONS = {
    "bhqd,bhkd->bhqk": [(2, 3, 5, 7), (2, 3, 4, 7)],
    "ij,jk,kl,l": [(3, 4), (4, 5), (5, 2), (2,)],
    "iji->j": [(3, 2, 3)],
    "...ii,...i->...": [(2, 1, 3, 3), (4, 3)],
    "b...A, a": [(2, 3, 4), (5,)],
    "i,i,i->": [(5,), (5,), (5,)],
    ",ij->ji": [(), (2, 3)],
    "ik,kj->ij": [(3, 0), (0, 2)],
    "ik,kj->ji": [(3, 1), (4, 2)],
    "abc,cd,e->db": [(2, 3, 4), (4, 1), (3,)],
}


@pytest.mark.parametrize("equation", EQUATIONS)
@pytest.mark.parametrize("way", ["fed", "constant", pytest.param("open", marks=full)])
def test_einsum(equation, way):
    net = Net()
    arrays = [net.normal(*shape) for shape in EQUATIONS[equation]]
    declared = [[f"n{s}" if way == "open" and s != 1 else s for s in x.shape] for x in arrays]
    operands = arrays if way == "constant" else map(net.input, arrays, declared)
    actual = result(net, net.Einsum(*operands, equation=equation))
    assert_close(actual, np.asarray(np.einsum(equation, *arrays)))


def test_einsum_keeps_integers_exact():
    net, left, right = Net(), np.int64([[2**40 + 1, 3]]), np.int64([[2**20 + 1], [5]])
    actual = result(net, net.Einsum(net.input(left), net.input(right), equation="ij,jk"))
    assert_close(actual, left @ right)


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij", "is for 1 inputs"),
        ("i,jk", "does not fit"),
        ("i1,jk", "must be letters"),
        ("ij,jk->ii", "must be there once"),
        ("ij,jk->z", "must be there once"),
        ("ij,ik", "to be equal"),
    ],
)
def test_bad_equations(equation, message):
    net = Net()
    output = net.Einsum(net.input(net.normal(2, 3)), net.normal(3, 4), equation=equation)
    with pytest.raises(tw.Error, match=message):
        tw.compile(net.model(output))


def pairs(values, dtype):
    return np.stack([values.real, values.imag], axis=-1).astype(dtype)


@pytest.mark.parametrize(
    ("size", "length", "dtype"),
    [
        (7, 10, np.float32),
        (410, 400, np.float32),
        pytest.param(1, 1, np.float32, marks=full),
        pytest.param(257, 257, np.float32, marks=full),
        pytest.param(262, 262, np.float64, marks=full),
        pytest.param(65536, 65536, np.float32, marks=full),
    ],
)
@pytest.mark.parametrize("kind", ["fft", "ifft", "rfft", "irfft"])
def test_dft(kind, size, length, dtype):
    net, is_onesided = Net(), "r" in kind
    x = net.normal(size, 3, 1 if kind == "rfft" else 2).astype(dtype)
    signal = net.input(x, [size, "batch", x.shape[2]])
    output = net.DFT(signal, length, -3, inverse=int("i" in kind), onesided=int(is_onesided))
    wide = x.astype(np.float64)
    values = wide[..., 0] if kind == "rfft" else wide[..., 0] + 1j * wide[..., 1]
    expected = pairs(getattr(np.fft, kind)(values, length, axis=0), dtype)
    expected = expected[..., :1] if kind == "irfft" else expected
    assert_close(result(net, output), expected, 10 * np.finfo(dtype).eps)


def test_a_long_dft_needs_only_small_products():
    net = Net(17)
    module = tw.compile(net.model(net.DFT(net.input(net.normal(1, 4096, 1)))))
    assert sum("matmul" in step.operators for step in steps(module)) == 2


def test_stft_of_any_length_in_one_program():
    net = Net()
    signal = net.input(net.normal(2, 100, 1), ["batch", "samples", 1])
    output = net.STFT(signal, 5, net.normal(16))
    module = net.check(output)
    feed = {signal: net.normal(1, 16, 1)}
    assert_same(module.run(feed), reference(net.model(output), feed))
    with pytest.raises(tw.Error, match="beyond one frame"):
        module.run({signal: net.normal(1, 15, 1)})


@pytest.mark.parametrize("numbers", [(80, 400, 16000, 0.0, 8000.0), (5, 33, 8000, 125.0, 3800.0)])
def test_mel_weights(numbers):
    net = Net()
    net.check(net.MelWeightMatrix(*numbers))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda net, x: net.DFT(x, 0), "at least 1"),
        (lambda net, x: net.DFT(x, 2**50), "A transform of length"),
        (lambda net, x: net.DFT(x, None, -1), "cannot be transformed"),
        (lambda net, x: net.DFT(x, onesided=1), "from a real signal"),
        (lambda net, x: net.STFT(x, 0, None, 4), "frame step"),
        (lambda net, x: net.MelWeightMatrix(4, 16, 8000, 0.0, 9000.0), "half the sample rate"),
    ],
)
def test_bad_transforms(build, message):
    net = Net()
    with pytest.raises(tw.Error, match=message):
        tw.compile(net.model(build(net, net.input(net.normal(1, 8, 2)))))
