"""Whole models on a GPU: saving, open sizes, work that stays on the CPU, and the commands."""

import threading

import numpy as np
import pytest
from models import Net, assert_same, reference, steps

import tilewright as tw


def small_network(net):
    x = net.input(net.normal(3, 4, 9, 7), ("batch", 4, "height", 7))
    y = net.Relu(net.Conv(x, net.normal(6, 4, 3, 3), pads=[1] * 4))
    return net.model(net.Softmax(net.Flatten(net.GlobalAveragePool(y))))


def test_one_saved_model_serves_every_size(gpu, tmp_path):
    net = Net()
    model = small_network(net)
    tw.compile(model, **gpu).save(tmp_path / "model.tw")
    module = tw.load(tmp_path / "model.tw", device=gpu.get("device"))
    for batch, height in [(3, 9), (1, 1), (5, 12), (3, 9)]:
        feed = {"x0": net.normal(batch, 4, height, 7)}
        assert_same(module.run(feed), reference(model, feed))
    (empty,) = module.run({"x0": net.normal(0, 4, 2, 7)}).values()
    assert empty.shape == (0, 6)


def test_threads_share_a_module(gpu):
    net = Net()
    model = small_network(net)
    module = tw.compile(model, **gpu)
    feeds, results = [{"x0": net.normal(2, 4, 5, 7)} for _ in range(3)], {}

    def work(number):
        results[number] = [module.run(feeds[number]) for _ in range(3)][-1]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
    for method in (threading.Thread.start, threading.Thread.join):
        list(map(method, threads))
    for number, feed in enumerate(feeds):
        assert_same(results[number], reference(model, feed))


def test_serial_work_runs_on_the_cpu_and_sizes_come_from_data(gpu):
    net = Net()
    x = net.input(net.normal(5, 7))
    places = net.NonZero(net.Greater(x, 0.0))
    module = net.check(net.Exp(net.GatherND(x, net.Transpose(places))), **gpu)
    assert {step.place for step in steps(module)} == {"cpu", gpu["target"].split()[0]}
    feed = {"x0": np.abs(net.normal(5, 7))}
    assert_same(module.run(feed), reference(net.model(*(o.name for o in module.outputs)), feed))


def test_an_index_out_of_range_names_its_node(gpu):
    net = Net()
    result = net.Relu(net.Gather(net.normal(5, 3), net.input(np.array([4, -5]))))
    module = net.check(result, **gpu)
    with pytest.raises(tw.Error, match=r"Gather0.*out of range"):
        module.run({"x0": np.array([1, 5])})
    assert_same(module.run(net.feed), reference(net.model(result), net.feed))


def test_the_commands(gpu, tilewright):
    device = ["--device", gpu["device"]] if "device" in gpu else []
    kind = gpu["target"].split()[0]
    level = "cu" if kind == "cuda" else "cl"
    compiling = ["modèle.onnx", "--target", gpu["target"], *device]
    tilewright("compile", *compiling, "-o", "m.tw", "--dump-code", level)
    with open(f"m.tw.{level}", encoding="utf-8") as dump:
        assert ("__global__" if kind == "cuda" else "__kernel") in dump.read()
    assert "on the CPU: 0" in tilewright("inspect", "m.tw").out
    tilewright("run", "m.tw", *device, "-i", "in.npz", "-o", "out.npz")
    assert_same(dict(np.load("out.npz")), reference("modèle.onnx", np.load("in.npz")))
    assert "Every output agrees" in tilewright("verify", *compiling).out


def test_a_profile_on_the_device(pocl, tilewright):
    flags = ["--target", "opencl", "--device", pocl["device"], "--profile"]
    out = " ".join(tilewright("run", "modèle.onnx", *flags).out.split())
    assert "opencl" in out and "GFLOP/s on" in out and pocl["device"] in out
