"""Users' own kernels as operators of a model."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from models import Net, assert_close

import tilewright as tw
from tilewright import te, tir
from tilewright.te.hybrid import output_tensor, parallel


@te.hybrid.script
def looked_up(table, picks):
    y = output_tensor((picks.shape[0], table.shape[1]))
    for i in parallel(picks.shape[0]):
        for j in range(table.shape[1]):
            y[i, j] = table[picks[i], j]
    return y


def steps_of(module):
    return [step.operators for step in module._compiled.program.steps]


def test_an_elementwise_one_fuses_and_folds(custom_operator):
    @custom_operator("Gate")
    def gate(x, gain, *, floor=0.0):
        return (
            te.compute(x.shape, lambda n, c, *i: te.max(x[(n, c, *i)] * gain[c, 0, 0], floor)) - 1
        )

    custom_operator("Twice")(lambda x: x + x)
    net = Net()
    x = net.input(net.normal(2, 3, 9, 9), ("batch", 3, 9, 9))
    features, gains = net.Conv(x, net.normal(5, 3, 1, 1)), net.normal(5, 1, 1)
    (expected,) = net.check(features).run(net.feed).values()
    gated = net.Gate(features, net.Twice(gains, domain="test"), floor=-0.5, domain="test")
    module = tw.compile(net.model(y := net.GlobalAveragePool(gated)))
    assert [step.count("formula") for step in steps_of(module) if "convolution" in step] == [1]
    assert sum(step.count("formula") for step in steps_of(module)) == 1
    expected = (np.maximum(expected * 2 * gains, -0.5) - 1).mean((2, 3), keepdims=True)
    assert_close(module.run(net.feed)[y], expected)


def lookup_model(custom_operator):
    custom_operator("Lookup")(looked_up)
    net = Net()
    table, picks = net.input(net.normal(5, 4), (5, "width")), net.input([3, 0, 3], ("count",))
    y = net.Relu(net.Lookup(net.Transpose(table), picks, domain="test"))
    return net, y


def test_open_sizes_and_neighbours(custom_operator):
    net, y = lookup_model(custom_operator)
    module = tw.compile(net.model(y))
    assert len(steps_of(module)) == 1
    for width, picks in ((4, [3, 0, 3]), (1, []), (9, [8] * 70)):
        table, picks = net.normal(5, width), np.int64(picks)
        found = module.run({"x0": table, "x1": picks})[y]
        np.testing.assert_array_equal(found, np.maximum(table.T[picks], 0))
    with pytest.raises(tw.Error, match=r"Line \d+ of test_custom_operators.py.*out of range"):
        module.run({**net.feed, "x1": np.int64([4])})


def test_a_saved_model_needs_no_operator(custom_operator, tmp_path):
    net, y = lookup_model(custom_operator)
    tw.compile(net.model(y)).save(tmp_path / "model.tw")
    np.savez(tmp_path / "in.npz", **net.feed)
    command = "-m tilewright run model.tw --inputs in.npz --outputs out.npz"
    subprocess.run([sys.executable, *command.split()], cwd=tmp_path, check=True)
    expected = np.maximum(net.feed["x0"].T[[3, 0, 3]], 0)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")[y], expected)


def dense(x, weight, bias=None, *, knob):
    """Its first stage reads only weights."""
    width = knob("width", [4, 8])
    panels = te.compute(
        (weight.shape[1] // width, weight.shape[0], width), lambda p, k, j: weight[k, p * width + j]
    )
    k = te.reduce_axis((0, weight.shape[0]))
    y = te.compute(
        (x.shape[0], weight.shape[1]),
        lambda i, j: te.sum(x[i, k] * panels[j // width, k, j % width], k),
    )
    s = te.create_schedule(y if bias is None else y + bias)
    panel, lane = s[y].split(y.op.axis[1], width)
    s[y].reorder(panel, k, lane)
    s[y].vectorize(lane)
    return s


@pytest.mark.parametrize("bias", [None, np.float32([2])])
def test_a_schedule_with_packed_weights(custom_operator, bias):
    custom_operator("Dense")(dense)
    net = Net()
    x, weight = net.normal(3, 7), net.normal(7, 16)
    y = net.Dense(net.input(x, ("rows", 7)), weight, bias, domain="test")
    module = tw.compile(net.model(y))
    assert_close(module.run(net.feed)[y], x @ weight + (0 if bias is None else bias))
    panels = weight.reshape(7, 4, 4).transpose(1, 0, 2).tobytes()
    assert panels in [array.tobytes() for array in module._compiled.program.weights]


def test_it_is_tuned_as_a_template(custom_operator, tmp_path, capsys):
    def slow_by_default(x, *, knob):
        k, rounds = te.reduce_axis((0, 512)), knob("rounds", ["many", "one"])
        mean = te.compute(x.shape, lambda i: te.max(x[i] + (k - 511) * 1.0, k))
        return mean if rounds == "many" else te.compute(x.shape, lambda i: x[i] + 0.0)

    custom_operator("Slow")(slow_by_default)
    net = Net()
    model = net.model(y := net.Slow(net.input(net.normal(4096)), domain="test"))
    tw.tune(model, records=tmp_path / "r.jsonl", budget=20, tuner="gridsearch")
    module = tw.compile(model, records=tmp_path / "r.jsonl")
    assert "'one'" in module._compiled.program.steps[0].template
    np.testing.assert_array_equal(module.run(net.feed)[y], net.feed["x0"])


def test_several_results_are_computed_once(custom_operator):
    calls = []

    @te.register_func("test.summary")
    def summarise(x, order, flags, total):
        calls.append(x.shape)
        order[...], flags[...], total[...] = x.argsort(), x[:, 0] > 0, x.sum()

    @custom_operator("Summary")
    def summary(x):
        def code(ins, outs):
            return tir.call_packed("test.summary", *ins, *outs)

        return te.extern([x.shape, x.shape[:1], ()], [x], code, dtype=["int64", "bool", "float32"])

    net = Net()
    outputs = net.Summary(net.input(x := net.normal(3, 5), ("n", 5)), outputs=3, domain="test")
    found = tw.compile(net.model(*outputs)).run(net.feed)
    for pair in zip(found.values(), (x.argsort(), x[:, 0] > 0, np.array(x.sum())), strict=True):
        assert_close(*pair, tolerance=0)
    assert calls == [(3, 5)]


def test_a_python_callback_can_be_neither_saved_nor_exported(custom_operator, tmp_path):
    te.register_func("test.copy", lambda x, y: np.copyto(y, x))
    custom_operator("Copy")(
        lambda x: te.extern(x.shape, [x], lambda i, o: tir.call_packed("test.copy", *i, *o))
    )
    net = Net()
    model = net.model(net.Copy(net.input(net.normal(3)), domain="test"))
    with pytest.raises(tw.Error, match=r"Python function 'test\.copy', so it cannot be saved"):
        tw.compile(model).save(tmp_path / "model.tw")
    with pytest.raises(tw.Error, match="cannot be exported"):
        tw.export(model, tmp_path / "library")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("place", [lambda i: i, lambda i: 2 - i], ids=["fused", "alone"])
@pytest.mark.parametrize("is_file", [False, True])
def test_no_cache_outlives_a_definition(custom_operator, tmp_path, place, is_file):
    net = Net()
    model = net.model(y := net.Scale(net.input(np.ones(3, "f4")), domain="test"))
    if is_file:
        onnx.save(model, model := tmp_path / "model.onnx")
    with pytest.raises(tw.Error, match="custom_operator"):
        tw.compile(model)
    for factor in (2, 3):
        custom_operator("Scale")(lambda x, by=factor: te.compute((3,), lambda i: x[place(i)] * by))
        assert tw.compile(model).run(net.feed)[y].tolist() == [factor] * 3


def test_a_scan_in_halves_under_a_hostile_name(custom_operator):
    @custom_operator(name := 'Süm"\n@%{x}')
    def running_sum(x):
        state = te.placeholder(x.shape, x.dtype)
        update = te.compute(x.shape, lambda t, i: state[t - 1, i] + x[t, i])
        return te.scan(te.compute((1, x.shape[1]), lambda _, i: x[0, i]), update, state)

    net = Net()
    x = net.input(values := net.normal(6, 19).astype("f2"), ("steps", 19))
    module = tw.compile(net.model(y := getattr(net, name)(x, domain="test")))
    np.testing.assert_array_equal(module.run(net.feed)[y], values.cumsum(0))


def test_sizes_are_checked_in_each_run(custom_operator):
    custom_operator("Steps")(lambda x: te.compute((x.shape[0] - 2,), lambda i: x[i + 2] - x[1]))
    net = Net()
    module = tw.compile(net.model(y := net.Steps(net.input(net.normal(4), ("n",)), domain="test")))
    assert module.run({"x0": np.float32([0, 1, 5])})[y].tolist() == [4]
    with pytest.raises(tw.Error, match="Node 'Steps0' needs"):
        module.run({"x0": np.float32([0])})


@pytest.mark.parametrize(
    ("function", "attributes", "cause"),
    [
        (lambda x: x + 1, {"alpha": 1.0}, "unexpected keyword argument 'alpha'"),
        (lambda x, y: x + y, {}, "missing a required argument"),
        (lambda x: 3, {}, "must return tensors"),
        (lambda x: x + te.placeholder((3,)), {}, "none of its inputs"),
        (lambda x: te.compute((te.var(),), lambda i: 1.0), {}, "none of its inputs has"),
        (lambda x: te.compute((4,), lambda i: x[i]), {}, "outside"),
        (lambda x, t: x, {"t": onnx.numpy_helper.from_array(np.ones(2))}, "Make a tensor an input"),
    ],
)
def test_mistake(custom_operator, function, attributes, cause):
    custom_operator("Wrong")(function)
    net = Net()
    with pytest.raises(tw.Error, match=f"Node 'Wrong0'.*{cause}"):
        tw.compile(net.model(net.Wrong(net.input(net.normal(3)), domain="test", **attributes)))
