import os
import re
import signal
import sys
import warnings
from functools import partial

import numpy as np
import onnx
import pytest
from devices import register_intel_runtime, require_cuda_extra
from hypothesis import HealthCheck, settings
from models import Net

import tilewright as tw
from tilewright.cli.main import main
from tilewright.plugins import CUSTOM_OPERATORS

_COMPILER = re.compile(r"tilewright\.(backends|compiler|graph|kernels|loops|schedule|tensors)\b")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's own cache."""
    os.environ["TILEWRIGHT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def monkeypatch(monkeypatch):
    """A patch to the compiler reaches neither the cache's keys nor other processes, so it turns
    both off."""
    patch = monkeypatch.setattr

    def patch_with_care(target, *arguments, **options):
        owner = target if isinstance(target, str) else getattr(target, "__module__", None)
        if _COMPILER.match(owner or getattr(target, "__name__", "")):
            monkeypatch.setenv("TILEWRIGHT_CACHE_GB", "0")
            patch("tilewright.compiler.crew.MOST_WORKERS", 0)
        patch(target, *arguments, **options)

    monkeypatch.setattr = patch_with_care
    return monkeypatch


@pytest.fixture(scope="session", autouse=True)
def opencl_drivers(tmp_path_factory):
    register_intel_runtime(tmp_path_factory.mktemp("drivers"))


@pytest.fixture(scope="session", autouse=True)
def working_ctrl_c():
    """A shell's background job ignores it, and so would every process that a test starts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def cuda_extra():
    require_cuda_extra()


@pytest.fixture
def custom_operator():
    """`tw.custom_operator` in the domain "test", for the length of one test."""
    yield partial(tw.custom_operator, "test")
    CUSTOM_OPERATORS.clear()


@pytest.fixture
def tilewright(tmp_path, monkeypatch, capfd):
    """Runs a command in a folder that holds modèle.onnx and in.npz."""
    monkeypatch.chdir(tmp_path)
    net = Net()
    x = net.input(net.normal(2, 3, 9, 9), ("batch", 3, 9, 9), name="image:0")
    features = net.Flatten(net.GlobalAveragePool(net.Relu(net.Conv(x, net.normal(5, 3, 3, 3)))))
    net.Softmax(features)
    net.nodes[-1].output[0] = "file"
    onnx.save(net.model("file"), "modèle.onnx")
    np.savez("in.npz", **net.feed)

    def run(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["tilewright", *arguments])
        with warnings.catch_warnings(), pytest.raises(SystemExit) as stop:
            main()
        output = capfd.readouterr()
        assert stop.value.code == code, output.err
        return output

    return run
