"""Builds C programs against exports, and runs them: natively, under qemu, or under wine."""

import io
import os
import platform
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from devices import missing, require
from models import Net, assert_same, reference

import tilewright as tw

RUNNER = Path(__file__).with_name("runner.c")
ARM_LIBRARIES = Path("/usr/aarch64-linux-gnu")
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
x86_only = pytest.mark.skipif(not IS_X86, reason="needs an x86 CPU")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's tools")


@dataclass(frozen=True)
class System:
    target: str | None = None
    zig_target: str | None = None
    launcher: tuple[str, ...] = ()

    def build(self, folder, source, libraries):
        compiler = [sys.executable, "-m", "ziglang", "cc", "-target", self.zig_target, "-O2"]
        compiler = compiler if self.zig_target else [require("cc"), "-Wextra"]
        is_windows = "windows" in (self.zig_target or "")
        flags = [] if is_windows else ["-Wl,-rpath,$ORIGIN", "-lm", "-lpthread"]
        command = [*compiler, "-Wall", "-Werror", "-I.", source, *libraries, *flags]
        subprocess.run([*command, "-o", "program.exe"], cwd=folder, check=True)

    def run(self, folder, *words):
        launcher = [*map(require, self.launcher[:1]), *self.launcher[1:]]
        return subprocess.run(
            [*launcher, "./program.exe", *words],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=600,
        )

    def answer(self, folder, feeds, threads=3):
        """Run every feed in one process of the runner."""
        arrays = (np.asarray(array) for feed in feeds for array in feed.values())
        (folder / "requests").write_bytes(b"".join(map(packed, arrays)))
        return self.run(folder, "net.weights", str(threads), "requests", "replies")

    def outputs(self, folder, model, feeds, like, *, threads=3, **options):
        """Export and run. `like` gives the names and types of each run's outputs."""
        tw.export(model, folder, name="net", **{"target": self.target} | options)
        libraries = [path for path in folder.glob("*net.*") if path.suffix in (".so", ".o", ".lib")]
        self.build(folder, RUNNER, [path.name for path in libraries])
        result = self.answer(folder, feeds, threads)
        assert result.returncode == 0, result.stderr
        replies = io.BytesIO((folder / "replies").read_bytes())
        return [{name: unpacked(replies, x.dtype) for name, x in run.items()} for run in like]

    def check(self, folder, model, feeds, *, tolerance=1e-5, results=None, **options):
        """Compare with `results` or ONNX Runtime."""
        expected = [results or reference(model, feed) for feed in feeds]
        actual = self.outputs(folder, model, feeds, expected, **options)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, tolerance)


NATIVE = System()
UNDER_VALGRIND = System(
    "llvm -mcpu=haswell",
    launcher=(
        "valgrind",
        "--quiet",
        "--error-exitcode=99",
        "--leak-check=full",
        "--fair-sched=yes",
    ),
)


def arm():
    launcher = ()
    if IS_X86:
        launcher = ("qemu-aarch64", "-L", str(ARM_LIBRARIES))
        if not (ARM_LIBRARIES / "lib/libc.so.6").exists():
            missing("libc6-arm64-cross")
    return System("llvm -mtriple=aarch64-linux-gnu", "aarch64-linux-gnu.2.17", launcher)


def windows(monkeypatch, request):
    if not IS_X86:
        pytest.skip("wine needs an x86 CPU")
    process = os.environ.get("PYTEST_XDIST_WORKER", "")
    monkeypatch.setenv("WINEPREFIX", str(request.config.cache.mkdir(f"wine{process}")))
    monkeypatch.setenv("WINEDEBUG", "-all")
    monkeypatch.setenv("WINEDLLOVERRIDES", "winedbg.exe=d;mscoree,mshtml=")
    monkeypatch.setenv("LC_ALL", "C.UTF-8")
    return System("llvm -mtriple=x86_64-pc-windows-msvc", "x86_64-windows-gnu", ("wine",))


def broad_model():
    """Every template, the C library's functions, open sizes, a rank from data, and a draw."""
    net = Net()
    image = net.input(net.normal(1, 3, 20, 18), ("batch", 3, 20, 18), name="image")
    tokens = net.input(np.int64([[3, 1]]), (1, "length"), name="tokens")
    y = net.Relu(net.Conv(image, net.normal(48, 3, 3, 3, scale=0.2), pads=[1] * 4))
    y = net.Conv(y, net.normal(50, 48, 3, 3, scale=0.05), pads=[1] * 4)
    y = net.Conv(y, net.normal(50, 1, 3, 3, scale=0.3), group=50, strides=[2, 2])
    classes = net.Softmax(net.MatMul(net.Flatten(net.GlobalAveragePool(y)), net.normal(50, 7)))
    words = net.LayerNormalization(net.Gather(net.normal(11, 24), tokens), net.normal(24))
    scores = net.Softmax(net.Mul(net.MatMul(words, net.Transpose(words, perm=[0, 2, 1])), 0.1))
    mixed = net.Atan(net.Sin(net.MatMul(scores, words)))
    feeds = [
        {"image": net.normal(batch, 3, 20, 18), "tokens": net.random.integers(11, size=(1, length))}
        for batch, length in ((1, 5), (2, 70), (1, 1))
    ]
    drawn = net.Less(net.RandomUniformLike(classes), 1.0)
    return net.model(classes, mixed, net.Squeeze(net.NonZero(tokens)), drawn), feeds


def packed(array):
    return np.int64([array.ndim, *array.shape, array.nbytes]).tobytes() + array.tobytes()


def unpacked(file, dtype):
    (rank,) = np.frombuffer(file.read(8), np.int64)
    *shape, size = np.frombuffer(file.read(8 * (rank + 1)), np.int64)
    return np.frombuffer(file.read(size), dtype).reshape(shape)
