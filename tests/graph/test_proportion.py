"""The work and memory of compiling grow no faster than the model. benchmarks/growth.py has times.

Where a test has no bound of its own, the fault that it guards against takes hours.
"""

import tracemalloc

import numpy as np
import pytest
from models import Net, assert_same, assert_serves, floats, reference, steps

import tilewright as tw
from tilewright.compiler.driver import compile_model
from tilewright.compiler.options import Options
from tilewright.frontends.onnx.model import read_model
from tilewright.graph import fold, fusion
from tilewright.target import Machine

MEGABYTE = 1 << 20


def compiled_with_peak(model, **options):
    """The module, and the most bytes that NumPy and Python held meanwhile."""
    tracemalloc.start()
    try:
        return tw.compile(model, **options), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def weight_bytes(module):
    return sum(map(len, module._compiled.program.weights))


def code_size(model):
    options = Options(Machine("llvm"), dumps={"ll": [], "loops": [], "te": []})
    compile_model(read_model(model), options)
    return max(len(text) for texts in options.dumps.values() for text in texts)


@pytest.mark.parametrize("shape", [[30, 77], ["n", 77]])
def test_a_chain_of_reshapes_and_transposes(shape, tmp_path):
    net = Net()
    x = net.input(floats(30, 77), shape)
    for number in range(40):
        x = net.Transpose(net.Reshape(x, [(35, 42, 33)[number % 3], -1]))
    assert_serves(net.model(x), [net.feed], tmp_path)


def test_a_value_that_is_read_in_ever_more_orders():
    net = Net()
    x = net.input(floats(*[2] * 8))
    for _ in range(24):
        x = net.Add(x, net.Transpose(x, perm=net.random.permutation(8).tolist()))
    net.check(x)
    assert code_size(net.model(x)) < MEGABYTE / 4


def test_the_text_of_a_formula_does_not_double_with_each_square():
    net = Net()
    x = net.input(floats(8))
    for _ in range(24):
        x = net.Mul(x, x)
    assert code_size(net.model(x)) < MEGABYTE / 4


@pytest.mark.parametrize(
    "layer",
    [
        lambda net, x: net.Slice(x, [1], [10**5], [2]),
        lambda net, x: net.MaxPool(x, kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1),
        lambda net, x: net.Resize(
            x, None, None, net.Div(net.Mul(net.Shape(x), [1, 1, 9]), [1, 1, 8])
        ),
    ],
)
def test_a_long_chain_of_sizes(layer, tmp_path):
    net = Net()
    x = first = net.input(floats(1, 2, 41), [1, 2, "n"])
    for _ in range(30):
        x = layer(net, x)
    model = net.model(net.Concat(net.Add(x, x), first, axis=2))
    assert_serves(model, [net.feed, {"x0": floats(1, 2, 100)}], tmp_path)


@pytest.mark.parametrize(("count", "is_open"), [(33, False), (5000, False), (9, True), (300, True)])
def test_a_concat_of_many_inputs(count, is_open):
    net = Net()
    lengths = net.random.integers(0, 4, count) if count < 1000 else [2] * count
    parts = [
        net.input(net.normal(3, n), [3, f"n{i}"] if is_open else None)
        for i, n in enumerate(lengths)
    ]
    y = net.Concat(*parts, axis=1)
    expected = {y: np.concatenate(list(net.feed.values()), axis=1)}
    assert_same(tw.compile(net.model(y)).run(net.feed), expected, tolerance=0)


def test_a_split_into_many_parts_of_given_lengths():
    net = Net()
    lengths = net.random.integers(0, 4, 150)
    x = net.input(floats(int(lengths.sum()), 3), ["n", 3])
    net.check(*net.Split(x, net.input(lengths), outputs=len(lengths)))


def test_no_kernel_has_too_many_operands(monkeypatch):
    net, groups, fuse = Net(), [], fusion.fuse
    x = net.input(floats(7))
    for _ in range(30):
        x = net.Where(net.input(net.normal(7) > 1), net.input(net.normal(7)), x)
    target = "tilewright.compiler.sequence.fuse"
    monkeypatch.setattr(target, lambda *arguments: groups.extend(fuse(*arguments)) or groups)
    net.check(x)
    assert max(len(group.inputs) for group in groups) in (31, fusion.MOST_OPERANDS)


@pytest.mark.parametrize("operator", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("axis", [0, 1])
def test_finding_an_extreme_stores_nothing_for_each_element(operator, axis):
    net = Net()
    x = net.input(net.random.integers(0, 255, (1000, 1001), np.uint8))
    module = net.check(getattr(net, operator)(x, axis=axis))
    assert module._compiled.program.arena_bytes < 10_000


def test_a_large_convolution_of_constants_is_left_to_a_kernel():
    net = Net()
    constant = net.Conv(floats(1, 1, 200, 200), floats(1, 1, 60, 60))
    model = net.model(net.Add(constant, net.input(floats(1))))
    module, peak = compiled_with_peak(model)
    assert peak < 50 * MEGABYTE
    assert "convolution" in steps(module)[0].operators
    np.testing.assert_allclose(
        *(r["Add1_0"] for r in (module.run(net.feed), reference(model, net.feed))), atol=2e-3
    )


def test_a_folded_convolution_is_computed_in_slabs():
    net = Net()
    constant = net.Conv(floats(1, 4, 500, 500), floats(2, 4, 5, 5))
    y = net.Add(constant, net.input(floats(1)))
    module, peak = compiled_with_peak(net.model(y))
    assert peak < 50 * MEGABYTE
    assert [step.operators for step in steps(module)] == [("add",)]
    net.check(y)


def test_a_chain_of_folds_holds_one_link():
    net = Net()
    constant = net.constant(floats(MEGABYTE // 4))
    for _ in range(200):
        constant = net.Neg(constant)
    module, peak = compiled_with_peak(net.model(net.Add(constant, net.input(floats(1)))))
    assert peak < 30 * MEGABYTE
    assert [step.operators for step in steps(module)] == [("add",)]


def many_tables(net, x):
    for number in range(60):
        x = net.Add(x, net.Sin(net.Expand(float(number), [512, 512])))
    return x


def doubling(net, x):
    constant = net.constant(floats(512, 512))
    for _ in range(6):
        constant = net.Concat(constant, net.Neg(constant), axis=0)
    return net.Add(x, constant)


def one_weight_under_many_scales(net, x):
    weight, x = net.constant(net.normal(512, 512, scale=0.04)), net.Expand(x, [1, 512])
    for _ in range(60):
        x = net.Tanh(net.Mul(net.MatMul(x, weight), net.normal(512)))
    return x


@pytest.mark.parametrize("family", [many_tables, doubling, one_weight_under_many_scales])
def test_all_folding_together_is_limited(family, monkeypatch):
    monkeypatch.setattr(fold, "_SPARE_BYTES", 4 * MEGABYTE, raising=False)
    net = Net()
    assert weight_bytes(net.check(family(net, net.input(floats(1))))) < 20 * MEGABYTE


def test_a_fold_that_lacks_memory_is_left_to_a_kernel(monkeypatch):
    def lacking(*_):
        raise MemoryError

    net = Net()
    y = net.Add(net.Exp(floats(2000)), net.input(floats(1)))
    monkeypatch.setattr(fold, "evaluate", lacking)
    assert "exp" in steps(net.check(y))[0].operators
    monkeypatch.setattr("tilewright.compiler.weights.evaluate_all", lacking)
    with pytest.raises(tw.Error, match="more memory than is available"):
        tw.compile(net.model(y))


def test_a_kernel_that_could_never_end_is_refused():
    net = Net()
    y = net.AveragePool(
        net.input(floats(1, 1, 4, 4)), kernel_shape=[2**40] * 2, auto_pad="SAME_UPPER"
    )
    with pytest.raises(tw.Error, match=r"AveragePool0' would take 2e\+25 operations"):
        tw.compile(net.model(y))
