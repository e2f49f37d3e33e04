"""The advice for a missing extra needs neither the project's folder nor a tilewright on PyPI."""

import os
import shlex
import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from tilewright.cli import doctor
from tilewright.errors import missing_extra


def advice(extra):
    return str(missing_extra("This", extra, "a cause")).partition("Run: ")[2]


@pytest.mark.parametrize("system", ["linux", "darwin", "win32"])
@pytest.mark.parametrize("extra", metadata.metadata("tilewright").get_all("Provides-Extra"))
def test_it_names_the_packages_that_pip_would_choose(extra, system):
    def chosen(texts, extra):
        setting = {"sys_platform": system, "extra": extra}
        requirements = map(Requirement, texts)
        fitting = (r for r in requirements if not r.marker or r.marker.evaluate(setting))
        return {(r.name, r.specifier) for r in fitting}

    python, *words = shlex.split(advice(extra))
    assert os.path.samefile(python, sys.executable) and words[:3] == ["-m", "pip", "install"]
    listed = metadata.requires("tilewright")
    assert chosen(words[3:], "") == chosen(listed, extra) - chosen(listed, "")
    assert not any("tilewright" in word for word in words)


def test_the_shell_passes_it_on_whole(tmp_path, monkeypatch):
    listed = ['a<2,>=1; extra == "x"', "b; (os_name != 'c') and extra == 'x'", "d; extra == 'y'"]
    monkeypatch.setattr(metadata, "requires", lambda _: listed)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))  # so that the real pip never runs
    (tmp_path / "pip.py").write_text("import sys; print(*sys.argv[1:], sep='\\n')")
    run = subprocess.run(advice("x"), shell=True, capture_output=True, text=True)
    assert run.stdout.splitlines() == ["install", "a<2,>=1", "b; (os_name != 'c')"]


def test_a_path_with_spaces_does_not_start_with_a_quote(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/Program Files/python")
    assert advice("opencl").startswith("/")
    assert shlex.split(advice("opencl"))[0] == sys.executable


def test_the_doctor_gives_it(monkeypatch):
    monkeypatch.setattr(doctor, "_version", lambda _: "missing")
    assert doctor._examine("opencl").cure.endswith(" -m pip install pyopencl")
