"""No reader runs a pickle, whichever file it is given in place of its own."""

import ast
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright.tvm import autotvm, runtime


class Telltale:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.fixture(params=["plain.pkl", "objects.npy", "objects.npz", "checkpoint.zip"])
def pickled(request, tilewright):
    objects = np.array([Telltale()])
    Path("plain.pkl").write_bytes(pickle.dumps(Telltale()))
    np.save("objects.npy", objects)
    np.savez("objects.npz", **{"image:0": objects})
    with zipfile.ZipFile("checkpoint.zip", "w") as archive:
        archive.write("plain.pkl", "image:0")
    yield request.param
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run modèle.onnx -i {}", "not a whole .npz file of numeric arrays"),
        ("verify modèle.onnx -i {}", "not a whole .npz file of numeric arrays"),
        ("tune modèle.onnx -o records -i {}", "not a whole .npz file of numeric arrays"),
        ("run modèle.onnx --params {}", "not a .params file"),
        ("run modèle.onnx --tuning-records {}", "not a tuning record"),
        ("run {}", "not a saved Tilewright model|not an ONNX model"),
    ],
)
def test_commands(tilewright, pickled, command, message):
    printed = tilewright(*command.format(pickled).split(), code=1).err
    assert any(option in printed for option in message.split("|"))


@pytest.mark.parametrize(
    "read",
    [
        tw.load,
        runtime.load_module,
        runtime.load_param_dict_from_file,
        autotvm.record.load_from_file,
    ],
)
def test_functions(pickled, read):
    with pytest.raises(tw.Error, match=pickled):
        read(pickled)


def test_credentials(pickled):
    pytest.importorskip("distributed")
    from tilewright.tuner.fleet import _security

    with pytest.raises(tw.Error, match="does not hold a fleet's credentials"):
        _security(pickled)


@pytest.mark.parametrize("pickled", ["plain.pkl"], indirect=True)
def test_the_cache(pickled, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", os.path.abspath("cache"))
    script = "import tilewright; tilewright.compile('modèle.onnx')"
    subprocess.run([sys.executable, "-c", script], check=True)
    entries = list(Path("cache").iterdir())
    for entry in entries:
        entry.write_bytes(Path(pickled).read_bytes())
    subprocess.run([sys.executable, "-c", script], check=True)
    assert entries


def test_only_messages_between_processes_are_pickled():
    root, users = Path(tw.__file__).parent, set()
    picklers = {"pickle", "cloudpickle", "dill", "joblib", "marshal", "shelve"}
    for path in root.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            match node:
                case ast.alias(name=name) | ast.ImportFrom(module=name) if name in picklers:
                    users.add(path.relative_to(root).as_posix())
                case ast.keyword(arg="allow_pickle", value=value):
                    assert ast.literal_eval(value) is False, path
                case ast.Attribute(value=ast.Name(id="torch"), attr="load"):
                    pytest.fail(f"{path} calls torch.load")
    users.remove("compiler/store.py")  # which only takes a digest of one
    assert users == {"tuner/fleet.py", "tuner/tasks.py", "worker.py"}
