import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from devices import has_real_cuda, opencl_options
from models import Net, assert_same, reference

import tilewright as tw
from tilewright.cli.options import parse_shapes


def test_compile_then_run(tilewright):
    assert "Compiling kernels" in tilewright("compile", "modèle.onnx", "-o", "m.tw").err
    output = tilewright("run", "m.tw", "-i", "in.npz", "-o", "out.npz", "--print-top", "2")
    expected = reference("modèle.onnx", np.load("in.npz"))
    assert_same(dict(np.load("out.npz")), expected)
    assert output.out.splitlines()[1].startswith(f"{expected['file'][0].argmax()}: ")
    assert output.err == ""


def test_run_says_when_it_fills_an_input(tilewright):
    shapes = "image:0:[4,3,9,9]"
    output = tilewright(
        "run", "modèle.onnx", "--input-shapes", shapes, "--fill-mode", "Ones", "-o", "o"
    )
    assert "Filling the input image:0: float32[4, 3, 9, 9] with ones" in output.err
    ones = {"image:0": np.ones((4, 3, 9, 9), np.float32)}
    assert_same(dict(np.load("o")), reference("modèle.onnx", ones))


def test_time_and_profile(tilewright, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    out = tilewright("run", "modèle.onnx", "--print-time", "--repeat", "2", "--profile").out
    for expected in ("of 2 runs", "median (ms)", "GFLOP/s", "of peak", "convolution+relu"):
        assert expected in out


def test_dump_code_writes_every_level(tilewright):
    tilewright("compile", "modèle.onnx", "-o", "m.tw", "--dump-code", "graph, te,loops,LL,asm")
    signs = {
        "graph": "= convolution(",
        "te": "sum(",
        "loops": "vectorized(",
        "ll": "define",
        "asm": "ret",
    }
    for level, sign in signs.items():
        assert sign in Path(f"m.tw.{level}").read_text(encoding="utf-8")


def test_inspect_a_model_for_another_machine(tilewright):
    tilewright(
        "compile", "modèle.onnx", "-o", "m.tw", "--target", "llvm -mtriple=aarch64-apple-darwin"
    )
    out = tilewright("inspect", "m.tw").out
    for expected in ("image:0: float32[batch, 3, 9, 9]", "aarch64", "weights:", "softmax"):
        assert expected in out


def test_names_cannot_drive_the_terminal(tilewright):
    net = Net()
    onnx.save(net.model(net.Relu(net.input(net.normal(2), name="[bold]\x1b[2J"))), "odd.onnx")
    assert "[bold]\\x1b[2J" in tilewright("inspect", "odd.onnx").out


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("run absent.onnx", "No such file"),
        ("run modèle.onnx -i modèle.onnx", "not a whole .npz"),
        ("run modèle.onnx -i objects.npz", "not a whole .npz"),
        ("run modèle.onnx -i misnamed.npz", "Did you mean 'image:0'"),
        ("run modèle.onnx -o modèle.onnx", "would destroy"),
        ("run in.npz", "not a saved Tilewright model"),
        ("run modèle.onnx --threads 0", "threads must be"),
        ("compile modèle.onnx -o modèle.onnx", "would destroy"),
        ("compile modèle.onnx -o absent/m.tw", "Cannot write"),
        ("compile modèle.onnx -o m.tw -O 4", "opt_level must be"),
        ("compile modèle.onnx -o m.tw --target vulkan", "Unknown target"),
        ("compile modèle.onnx -o m.tw --dump-code sass", "has no 'sass'"),
        ("compile modèle.onnx -o m.tw --input-shapes image:0=1,3", "Cannot read"),
        ("compile modèle.onnx -o m.tw --input-shapes image:0:[1,4,9,9]", "does not fit"),
    ],
)
def test_bad_input_gets_a_message(tilewright, command, cause):
    np.savez("objects.npz", x=np.array([{}]))
    np.savez("misnamed.npz", image=np.zeros(1))
    assert cause in tilewright(*command.split(), code=1).err
    assert not Path("m.tw").exists()


@pytest.mark.parametrize(
    "text", ["a:[1,-1] b/c:0:[]", " a : [ 1, -1 ],b/c:0:[] ", "a:(1,-1,)\r\nb/c:0:()"]
)
def test_input_shapes_as_people_type_them(text):
    assert parse_shapes(text) == {"a": [1, -1], "b/c:0": []}


@pytest.mark.parametrize("text", ["a:[1] a:[2]", "a:[1.5]", "[1]", "a:[1] b"])
def test_unreadable_input_shapes(text):
    with pytest.raises(tw.Error, match="--input-shapes"):
        parse_shapes(text)


def test_doctor(tilewright, cuda_extra):
    opencl_options("Portable Computing Language")
    report = json.loads(tilewright("doctor", "--json", code=0 if has_real_cuda() else 1).out)
    checks = {check["name"]: check for check in report["checks"]}
    assert all(checks[name]["ok"] for name in ("llvm", "onnx", "opencl", "cache"))
    assert checks["cuda"]["ok"] or "Install NVIDIA's driver" in checks["cuda"]["cure"]


def test_doctor_gives_the_cure_for_a_broken_llvm(tmp_path):
    (tmp_path / "llvmlite").mkdir()
    (tmp_path / "llvmlite/__init__.py").write_text("__version__ = '0'")
    (tmp_path / "llvmlite/binding.py").write_text("raise OSError('no libllvmlite')")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-m", "tilewright", "doctor"]
    doctor = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert doctor.returncode == 1
    assert "no libllvmlite" in doctor.stdout
    assert "pip install --force-reinstall" in doctor.stdout


def test_demo(tilewright):
    assert "Execution time summary" in tilewright("demo").out
