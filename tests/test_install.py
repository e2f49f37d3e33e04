"""An installed copy needs nothing from the checkout, and nothing from PATH."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


@pytest.mark.full
@pytest.mark.skipif(os.name != "posix", reason="the stand-in compilers are shell scripts")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_demo_needs_no_toolchain(source, tmp_path):
    if source == "git" and not shutil.which("git") and not os.environ.get("CI"):
        pytest.skip("needs git")
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        pip("wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    pip("--python", tmp_path / "venv/bin/python", "install", requirement)
    broken = tmp_path / "broken"
    broken.mkdir()
    for name in ("gcc", "cc", "clang", "ld", "llvm-config"):
        (broken / name).write_text(f"#!/bin/sh\n: > '{tmp_path}/was-called'\nexit 1\n")
        (broken / name).chmod(0o755)
    for number, path in enumerate(["", f"{broken}{os.pathsep}{os.environ['PATH']}"]):
        environment = {"PATH": path, "TILEWRIGHT_CACHE": str(tmp_path / f"cache{number}")}
        command = [tmp_path / "venv/bin/tilewright", "demo"]
        demo = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        assert demo.returncode == 0, demo.stderr
        assert "Execution time summary" in demo.stdout
    assert not (tmp_path / "was-called").exists()

    def check_of_opencl():
        command = [tmp_path / "venv/bin/tilewright", "doctor", "--json"]
        report = json.loads(subprocess.run(command, env=environment, capture_output=True).stdout)
        return next(check for check in report["checks"] if check["name"] == "opencl")

    python, *words = shlex.split(check_of_opencl()["cure"])
    assert Path(python).parent == tmp_path / "venv/bin" and words[:2] == ["-m", "pip"]
    pip("--python", python, *words[2:])
    assert check_of_opencl()["ok"] is not None
