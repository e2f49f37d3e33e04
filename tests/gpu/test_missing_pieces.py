"""Each thing that a GPU target may lack gets one short error, with the cure."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from devices import has_real_cuda, require_cuda_extra, require_stand_in
from models import Net

import tilewright as tw
from tilewright.compiler.gpu import Cuda, OpenCl


def failure(target, *, hidden=(), **environment):
    """What the command prints in a process of its own, which cannot import `hidden`."""
    script = f"import sys; sys.modules.update(dict.fromkeys({hidden}))\n"
    script += "from tilewright.cli.main import main; main()"
    command = [sys.executable, "-c", script, "run", "modèle.onnx", "--target", target]
    run = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert run.returncode == 1 and "Traceback" not in run.stderr
    return run.stderr.splitlines()[-1]


@pytest.mark.usefixtures("tilewright")
@pytest.mark.parametrize("target", ["cuda", "cuda -arch=sm_80", "opencl"])
def test_a_missing_extra(target):
    cure = '-m pip install "cuda-bindings' if "cuda" in target else "-m pip install pyopencl"
    assert cure in failure(target, hidden=("cuda", "pyopencl"))


@pytest.mark.usefixtures("tilewright", "cuda_extra")
@pytest.mark.skipif(has_real_cuda(), reason="there is a driver")
@pytest.mark.parametrize("target", ["cuda", "cuda -arch=sm_80"])
def test_a_missing_driver(target):
    assert "Install NVIDIA's driver" in failure(target)


@pytest.mark.usefixtures("tilewright")
@pytest.mark.skipif(sys.platform != "linux", reason="drivers are listed elsewhere")
@pytest.mark.parametrize("target", ["opencl", "opencl -device=intel_graphics"])
def test_a_missing_platform(target, tmp_path):
    message = failure(target, OCL_ICD_VENDORS=str(tmp_path))
    assert "No OpenCL platform" in message and "RUSTICL_ENABLE" in message


@pytest.mark.parametrize("has_a_cpu", [False, True])
def test_the_doctor_knows_that_mesa_hides_its_devices(has_a_cpu, pocl):
    script = f"""if True:
        import runpy, types, pyopencl
        mesa = types.SimpleNamespace(name="rusticl", get_devices=list)
        platforms = [mesa, *pyopencl.get_platforms() * {has_a_cpu}]
        pyopencl.get_platforms = lambda: platforms
        runpy.run_module("tilewright.cli.probes", run_name="__main__")
    """
    probe = subprocess.run([sys.executable, "-c", script, "opencl"], capture_output=True, text=True)
    assert (probe.returncode == 0) == has_a_cpu
    assert "RUSTICL_ENABLE" in probe.stdout, probe.stderr


def doubling():
    net = Net()
    return net.model(net.Mul(net.input(net.normal(5)), 2.0)), net.feed


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target": "cuda -arch=sm_70"}, "sm_75, sm_80"),
        ({"target": "opencl", "device": "absent"}, "Choose by number or name from 0: "),
        ({"target": "opencl", "device": 1.5}, "a number or a part of its name"),
        ({"device": 0}, "the model is for a CPU"),
        ({"precision": "fp16"}, "needs tensor cores"),
    ],
)
def test_unsuitable_options(options, cause, pocl):
    with pytest.raises(tw.Error, match=cause):
        tw.compile(doubling()[0], **options)


def test_a_tensor_beyond_the_device(pocl):
    net = Net()
    x = net.input(net.normal(1), ("n",))
    table = net.Mul(net.Unsqueeze(x, [1]), x)
    module = tw.compile(net.model(net.ReduceSum(net.Softmax(table))), **pocl)
    with pytest.raises(tw.Error, match="Use smaller sizes"):
        module.run({"x0": net.normal(400_000)})


def test_a_device_without_subgroups_refuses_their_code(intel, pocl, tmp_path):
    net = Net()
    model = net.model(net.MatMul(net.input(net.normal(9, 9)), net.normal(9, 9)))
    tw.compile(model, **intel).save(tmp_path / "model.tw")
    with pytest.raises(tw.Error, match="needs Intel's subgroups"):
        tw.load(tmp_path / "model.tw", device=pocl["device"])


@pytest.mark.parametrize("kind", ["cuda", "opencl"])
def test_a_kernel_that_fails_to_compile(kind, pocl, monkeypatch):
    if kind == "cuda":
        require_cuda_extra()
    backend = Cuda if kind == "cuda" else OpenCl
    monkeypatch.setattr(backend, "dialect", replace(backend.dialect, thread_index="nonsense"))
    model, feed = doubling()
    with pytest.raises(tw.Error) as raised:
        tw.compile(model, **pocl if kind == "opencl" else {"target": "cuda -arch=sm_80"}).run(feed)
    first, *diagnostics, last = str(raised.value).splitlines()
    assert re.fullmatch(r"The kernel \w+ failed to compile:", first)
    assert 1 <= len(diagnostics) <= 3 and any("nonsense" in line for line in diagnostics)
    path = Path(last.partition(" are in ")[2])
    source, _, log = path.read_text(encoding="utf-8").rpartition("}")
    path.unlink()
    assert "= nonsense;" in source and "nonsense" in log


@pytest.mark.parametrize(
    ("system", "requirement", "outcome"),
    [
        ("darwin", require_cuda_extra, pytest.skip),
        ("linux", require_cuda_extra, pytest.fail),
        ("darwin", require_stand_in, pytest.skip),
        ("win32", require_stand_in, pytest.skip),
        ("linux", require_stand_in, pytest.fail),
    ],
)
def test_ci_skips_only_what_its_system_cannot_have(system, requirement, outcome, monkeypatch):
    outcomes = pytest.skip.Exception, pytest.fail.Exception
    with pytest.raises(outcomes) as raised, monkeypatch.context() as patch:
        patch.setenv("CI", "1")
        patch.setattr(shutil, "which", lambda program: system != "linux")
        patch.setattr(sys, "path", [])
        patch.setattr(sys, "platform", system)
        requirement()
    assert raised.type is outcome.Exception
