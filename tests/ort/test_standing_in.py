"""`install` and `tilewright ort`, each in a process of its own."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import onnx
import pytest
from models import parsed

from tilewright import ort

NOTE = "in place of ONNX Runtime"
APPLICATION = """
import importlib.metadata, importlib.util, multiprocessing, sys
assert importlib.util.find_spec("onnxruntime") and importlib.metadata.version("onnxruntime")
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile
from onnxruntime.transformers.io_binding_helper import TypeHelper

def engine():
    return onnxruntime.InferenceSession.__module__, onnxruntime.__version__

if __name__ == "__main__":
    session = onnxruntime.InferenceSession("model.onnx")
    print(session.run(None, {"x": [1, 2]})[0], sys.argv[1:])
    print(TypeHelper.ort_type_to_numpy_type(session.get_inputs()[0].type).__name__)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(*pool.apply(engine))
    sys.exit(3)
"""
# Runs the command where every package but ONNX Runtime is installed.
WITHOUT = """
import sys
sys.path[sys.path.index(sys.argv.pop(1))] = sys.argv.pop(1)
from tilewright.cli.main import main
main()
"""
LATE = """
import onnxruntime as early
from onnxruntime import InferenceSession as Session, datasets
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
before = Session("model.onnx")
from tilewright import ort
ort.install()
ort.install()
import onnxruntime.datasets, onnxruntime.transformers.fusion_options
assert Session is early.InferenceSession is onnxruntime.InferenceSession is ort.InferenceSession
assert Fail is ort.capi.onnxruntime_pybind11_state.Fail
assert onnxruntime.datasets is datasets
assert before.run(None, {"x": [1, 2]})[0].tolist() == [-1, -2]
assert not hasattr(onnxruntime, "ModelCompiler")
onnxruntime.ModelCompiler
"""


@pytest.fixture(autouse=True)
def folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parsed("g (float[2] x) => (float[2] y) { y = Neg(x) }"), "model.onnx")


def python(*arguments, code):
    ended = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert ended.returncode == code, ended.stderr
    return ended


def test_an_application_and_its_children_without_onnx_runtime(tmp_path):
    packages = Path(find_spec("onnxruntime").origin).parents[1]
    (others := tmp_path / "packages").mkdir()
    for entry in packages.iterdir():
        if not entry.name.startswith("onnxruntime"):
            (others / entry.name).symlink_to(entry, entry.is_dir())
    Path("application.py").write_text(APPLICATION)
    ended = python("-c", WITHOUT, others, packages, "ort", "application.py", "-m", "--help", code=3)
    assert ended.stdout.splitlines() == [
        "[-1. -2.] ['-m', '--help']",
        "float32",
        "tilewright.ort.session 1.32.0",
    ]
    assert ended.stderr.count(NOTE) == 1


def test_installing_after_the_import():
    said = python("-c", LATE, code=1).stderr
    assert said.count(NOTE) == 1 and "imported already" in said
    assert "has no onnxruntime.ModelCompiler" in said.splitlines()[-1]


def test_a_module_starts_again_without_loading_onnx():
    ort.InferenceSession("model.onnx")
    Path("light.py").write_text(
        "import sys, onnxruntime\n"
        "onnxruntime.InferenceSession('model.onnx').run(None, {'x': [1, 2]})\n"
        "assert __name__ == '__main__' and 'onnx' not in sys.modules\n"
        "onnxruntime.InferenceSession(sys.argv[1])\n"
    )
    said = python("-m", "tilewright", "ort", "-m", "light", "absent.onnx", code=1).stderr
    assert "light.py, line 4" in said and "NO_SUCHFILE : Cannot read absent.onnx" in said
