"""The commands on Windows, in a folder and a console that are not ASCII."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from devices import require_cuda_extra
from models import Net, assert_same, reference

from tilewright.cli.resnet import seeded_resnet18

pytestmark = pytest.mark.skipif(os.name != "nt", reason="needs Windows, or .ci/wine")
MODEL = "模型 é.onnx"


@pytest.fixture
def command(tmp_path, monkeypatch):
    folder = tmp_path / "我的 földer"
    folder.mkdir()
    monkeypatch.chdir(folder)
    settings = {"PYTHONIOENCODING": "cp936", "TILEWRIGHT_CACHE": str(folder), "TMP": str(folder)}

    def run(*words, codes=(0,)):
        result = subprocess.run(
            [sys.executable, "-m", "tilewright", *words],
            env=os.environ | settings,
            capture_output=True,
            encoding="cp936",
        )
        assert result.returncode in codes and "Traceback" not in result.stderr, result.stderr
        return result.stdout + result.stderr

    return run


@pytest.fixture
def small(command):
    net = Net()
    x = net.input(net.normal(1, 19, 13, 11), name="输入 ☃")
    model = net.model(net.Sin(net.Conv(x, net.normal(35, 19, 3, 3, scale=0.1))))
    onnx.save(model, MODEL)
    np.savez("in.npz", **net.feed)
    return reference(model, net.feed)


def test_the_demo(command):
    assert "likeliest classes" in command("demo", "--threads", "3")


def test_doctor(command):
    checks = json.loads(command("doctor", "--json", codes=(0, 1)))["checks"]
    assert {check["name"] for check in checks if check["ok"]} >= {"llvm", "onnx", "cache"}


@pytest.mark.parametrize("target", ["cuda -arch=sm_80", "opencl -device=intel_graphics"])
def test_resnet18_compiles_for_a_gpu(command, target):
    if "cuda" in target:
        require_cuda_extra()
    onnx.save(seeded_resnet18(), MODEL)
    command("compile", MODEL, "--target", target, "-o", "模型.tw")
    assert "on the CPU: 0" in command("inspect", "模型.tw")


def test_tuning_saving_and_loading(command, small):
    assert "trials" in command("tune", MODEL, "-o", "记录 1", "--budget", "15")
    command("compile", MODEL, "--tuning-records", "记录 1", "-o", "模型.tw")
    assert "输入 \\u2603" in command("inspect", "模型.tw")
    command("run", "模型.tw", "-i", "in.npz", "-o", "out.npz", "--threads", "3")
    assert_same(dict(np.load("out.npz")), small)


def test_exporting(command, small):
    command("export", MODEL, "-o", "库 1", "--name", "net")
    script = """
import ctypes as c, os, numpy
library, model = c.CDLL(os.path.abspath("库 1/net.dll")), c.c_void_p()
assert not library.tw_net_create("库 1/net.weights".encode(), 3, c.byref(model), None)
(x,) = numpy.load("in.npz").values()
shape, one = numpy.int64(x.shape), c.c_size_t(1)
given = (c.c_size_t * 4)(x.ctypes.data, x.nbytes, x.ndim, shape.ctypes.data)
result = (c.c_size_t * 4)()
assert not library.tw_net_run(model, given, one, result, one, None)
numpy.save("y", numpy.frombuffer(c.string_at(*result[:2]), "f"))
library.tw_net_destroy(model)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    ((name, expected),) = small.items()
    assert_same({name: np.load("y.npy").reshape(expected.shape)}, small)
