"""What a Mac would meet, as far as any other system can tell."""

import json
import sys
import tomllib
from pathlib import Path

import pytest
from models import Net
from packaging.requirements import Requirement

import tilewright as tw
from tilewright.backends.c import nvrtc
from tilewright.cli import doctor
from tilewright.runtime import devices

PROJECT = Path(__file__).parent.parent / "pyproject.toml"
NVIDIA = {"cuda-bindings", "nvidia-cuda-nvrtc"}


def packages(extra, system):
    """The names that an extra asks for on a system, through the project's other extras too."""
    project, names = tomllib.loads(PROJECT.read_text(encoding="utf-8"))["project"], set()
    for need in map(Requirement, project["optional-dependencies"][extra]):
        if need.marker and not need.marker.evaluate({"sys_platform": system}):
            continue
        if need.name == project["name"]:
            names = names.union(*(packages(inner, system) for inner in need.extras))
        else:
            names.add(need.name)
    return names


@pytest.mark.parametrize("other", ["linux", "win32"])
def test_the_test_extra_lacks_only_what_has_no_wheels_for_macos(other):
    assert packages("test", other) - packages("test", "darwin") == {*NVIDIA, "xgboost-cpu"}


@pytest.fixture
def on_macos(monkeypatch):
    nvrtc.version.cache_clear()
    monkeypatch.delattr(devices, "cuda", raising=False)
    monkeypatch.delitem(sys.modules, "tilewright.runtime.devices.cuda", raising=False)
    monkeypatch.setattr("platform.system", lambda: "Darwin")


@pytest.mark.parametrize("target", ["cuda", "cuda -arch=sm_80"])
def test_cuda_is_refused_without_advice_to_install_it(on_macos, target):
    net = Net()
    with pytest.raises(tw.Error, match="NVIDIA has no CUDA for macOS") as refusal:
        tw.compile(net.model(net.Relu(net.input(net.normal(5)))), target=target)
    assert "pip" not in str(refusal.value)


def test_doctor_offers_no_cure_for_cuda(on_macos, tilewright, monkeypatch):
    monkeypatch.setattr(doctor, "PROBES", {"cuda": doctor.PROBES["cuda"]})
    cuda, _ = json.loads(tilewright("doctor", "--json").out)["checks"]
    assert (cuda["ok"], cuda["cure"]) == (None, None) and "macOS" in cuda["detail"]
