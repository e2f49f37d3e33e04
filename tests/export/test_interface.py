import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from c_programs import IS_X86, NATIVE, UNDER_VALGRIND, linux_only
from devices import require
from models import Net

import tilewright as tw

NAME, SIZE = 'a "b" */ /* c\\ ??/ é %s\n#error', "n*/\\"


@linux_only
@pytest.mark.parametrize("static", [False, True])
def test_misuse_is_refused_and_two_models_share_a_program(tmp_path, static):
    system, net = UNDER_VALGRIND if IS_X86 else NATIVE, Net()
    x = net.input(net.normal(3, 2), (SIZE, 2), name=NAME)
    rows = net.Gather(np.float32([[10], [20], [30]]), net.input(np.arange(3), (SIZE,)))
    y = net.Add(net.Slice(x, [-1], [-(2**63)], [0], [-1]), rows)
    tw.export(net.model(y), tmp_path, name="first", static=static, target=system.target)
    net = Net()
    y = net.Add(net.input(net.normal(3, 2), ("n", 2)), np.float32([100, 100]))
    tw.export(net.model(y), tmp_path, name="second", static=static, target=system.target)
    weights = (tmp_path / "first.weights").read_bytes()
    damaged = weights[:66] + bytes([weights[66] ^ 1]) + weights[67:]
    for name, content in {"cut": weights[:-1], "empty": b"", "damaged": damaged}.items():
        (tmp_path / name).write_bytes(content)

    libraries = [f"{name}.o" if static else f"lib{name}.so" for name in ("first", "second")]
    system.build(tmp_path, Path(__file__).with_name("misuse.c"), libraries)
    result = system.run(tmp_path)
    assert result.returncode == 0, result.stderr
    for message in [
        "Cannot read absent: No such file",
        "cut is cut off",
        "empty is cut off",
        "damaged is damaged",
        "second.weights belongs to another export",
        "first.h is not a file of Tilewright's weights",
        f"\n{NAME}\n{SIZE}\n",
        f"Axis 1 of input '{NAME}' must be 2, not 3.",
        "and x1[0] to broadcast",
        "index that is out of range",
    ]:
        assert message in result.stdout
    flags = ["-fsyntax-only", "-Wall", "-Wextra", "-pedantic", "-Werror", "-trigraphs"]
    subprocess.run([require("g++"), *flags, "-xc++", tmp_path / "first.h"], check=True)


@linux_only
@pytest.mark.parametrize("flags", [[], ["--static", "--name", "Net_2"]])
def test_the_example_runs_as_its_comment_says(tilewright, flags, monkeypatch):
    require("cc")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        assert "example.c" in tilewright("export", "modèle.onnx", "-o", "new/földer 1", *flags).out
    command = re.search("cc example.c.*", Path("new/földer 1/example.c").read_text())[0]
    printed = subprocess.check_output(command, shell=True, cwd="new/földer 1", text=True)
    assert printed == "input image:0: float32[1, 3, 9, 9]\noutput file: float32[1, 5]\n"


@linux_only
def test_a_model_without_inputs_or_weights(tmp_path):
    net = Net()
    tw.export(net.model(net.Neg(2.0)), tmp_path, target="llvm")
    NATIVE.build(tmp_path, "example.c", ["libmodel.so"])
    assert NATIVE.run(tmp_path).stdout == "output Neg0_0: float32[]\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--name", "a-b"], "ASCII letters, digits and underscores"),
        (["--name", "../é"], "ASCII letters, digits and underscores"),
        (["--target", "cuda -arch=sm_80"], "Only code for CPUs"),
        (["--target", "llvm -mtriple=aarch64-linux-android"], "glibc or musl"),
        (["--target", "llvm -mtriple=aarch64-windows"], "Windows on x86-64"),
        (["--tuning-records", "absent"], "Cannot read absent"),
    ],
)
def test_refusals(tilewright, arguments, message):
    assert message in tilewright("export", "modèle.onnx", "-o", "out", *arguments, code=1).err
    assert not Path("out").exists()


def test_a_file_in_the_folder_s_place(tilewright):
    assert (
        "Cannot make the folder" in tilewright("export", "modèle.onnx", "-o", "in.npz", code=1).err
    )


def test_the_missing_extra_is_named(tilewright, monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    assert '-m pip install "ziglang' in tilewright("export", "modèle.onnx", "-o", "out", code=1).err
