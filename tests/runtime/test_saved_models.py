"""Saving and loading, and files that must be refused."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from models import Net, assert_same, reference

import tilewright as tw
from tilewright.hardware.processors import AVX2, AVX512, SSE4
from tilewright.runtime import archive, host


@pytest.fixture(scope="module")
def net():
    net = Net()
    net.Add(net.input(net.normal(3, 16)), net.normal(16))
    return net


@pytest.fixture
def saved(net, tmp_path):
    net.check("Add0_0").save(tmp_path / "model.tw")
    return tmp_path / "model.tw"


def edit_manifest(path, edit):
    with zipfile.ZipFile(path) as source:
        members = {name: source.read(name) for name in source.namelist()}
    manifest = json.loads(members["manifest.json"])
    edit(manifest)
    with zipfile.ZipFile(path, "w") as destination:
        for name, content in {**members, "manifest.json": json.dumps(manifest)}.items():
            destination.writestr(name, content)


@pytest.mark.parametrize("opt_level", range(4))
def test_a_loaded_model_gives_the_same_bits(opt_level, tmp_path):
    net = Net()
    features = net.Conv(net.input(net.normal(1, 3, 7, 5)), net.normal(5, 3, 3, 3), net.normal(5))
    scores = net.Gemm(net.Flatten(net.Relu(features)), net.normal(75, 3))
    module = net.check(scores, net.constant(net.normal(0)), opt_level=opt_level)
    module.save(tmp_path / "first")
    loaded = tw.load(tmp_path / "first", threads=2)
    loaded.save(tmp_path / "second")
    assert (loaded.inputs, loaded.outputs) == (module.inputs, module.outputs)
    assert_same(loaded.run(net.feed), module.run(net.feed), tolerance=0)
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


def test_a_loaded_model_no_longer_needs_its_file(net, saved):
    module = tw.load(saved)
    saved.write_bytes(b"")
    assert_same(module.run(net.feed), net.check("Add0_0").run(net.feed))


def test_loading_imports_neither_onnx_nor_the_compiler(saved):
    script = (
        "import sys, numpy, tilewright\n"
        "tilewright.load(sys.argv[1], threads=3).run({'x0': numpy.zeros((3, 16), 'f')})\n"
        "print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script, saved], text=True).split()
    parts = ("compiler", "frontends", "graph", "loops", "kernels", "backends")
    assert "tilewright.runtime.pool" in modules
    assert not {"onnx", *(f"tilewright.{part}" for part in parts)} & {*modules}


def test_every_truncation_is_refused(saved):
    content = saved.read_bytes()
    for length in [*range(0, len(content), 37), *range(len(content) - 30, len(content))]:
        saved.write_bytes(content[:length])
        with pytest.raises(tw.Error, match=r"cut off or damaged|not a saved"):
            tw.load(saved)


def test_a_flipped_bit_is_refused_or_changes_nothing(saved):
    def contents():
        program = archive.read_program(saved)
        return {**vars(program), "weights": [weight.tobytes() for weight in program.weights]}

    content, expected = saved.read_bytes(), contents()
    directory = content.index(b"PK\x01\x02")
    flips = [(at, at % 8) for at in range(0, directory, 7)]
    flips += [(at, bit) for at in range(directory, len(content)) for bit in range(8)]
    for at, bit in flips:
        saved.write_bytes(content[:at] + bytes([content[at] ^ 1 << bit]) + content[at + 1 :])
        try:
            assert contents() == expected, (at, bit)
        except tw.Error as error:
            assert str(saved) in str(error)


def test_a_newer_format_is_refused(saved):
    edit_manifest(saved, lambda manifest: manifest.update(version=archive.VERSION + 1))
    with pytest.raises(tw.Error, match="Upgrade Tilewright"):
        tw.load(saved)


def test_missing_instructions_are_named(saved):
    edit_manifest(saved, lambda manifest: manifest["platform"]["features"].append("avx4096"))
    with pytest.raises(tw.Error, match="needs avx4096, which this CPU lacks"):
        tw.load(saved)


def test_another_architecture_can_be_saved_but_not_run(net, tmp_path):
    other = "aarch64" if host.architecture(host.triple()) == "x86_64" else "x86_64"
    module = tw.compile(net.model("Add0_0"), target=f"llvm -mtriple={other}-linux-gnu")
    module.save(tmp_path / "other")
    for attempt in (lambda: module.run(net.feed), lambda: tw.load(tmp_path / "other")):
        with pytest.raises(tw.Error, match=f"compiled for linux on {other}"):
            attempt()


def test_other_files_are_refused(net, tmp_path):
    (tmp_path / "model.onnx").write_bytes(net.model("Add0_0").SerializeToString())
    with zipfile.ZipFile(tmp_path / "other.zip", "w") as other:
        other.writestr("data", "text")
    messages = {"model.onnx": "compile it first", "other.zip": "ZIP archive, but not"}
    for name, message in {**messages, "absent": "Cannot read", "": "Cannot read"}.items():
        with pytest.raises(tw.Error, match=message):
            tw.load(tmp_path / name)


@pytest.mark.parametrize("path", [None, 10_000, "a\0b"])
def test_what_is_not_a_path_is_refused(saved, path):
    for use in (tw.load, tw.compile, tw.load(saved).save):
        with pytest.raises(tw.Error, match="path"):
            use(path)


def test_bytes_are_a_model_and_never_a_path(net, saved):
    model = net.model("Add0_0")
    for kind in (bytes, bytearray, memoryview):
        module = tw.compile(kind(model.SerializeToString()))
        assert_same(module.run(net.feed), reference(model, net.feed))
    with pytest.raises(tw.Error, match="not an ONNX model"):
        tw.compile(b"model.onnx")
    for use in (tw.load, tw.load(saved).save):
        with pytest.raises(tw.Error, match="path"):
            use(b"model")


@pytest.mark.parametrize("name", ["absent/model.tw", "folder"])
def test_a_failed_save_leaves_nothing_behind(saved, name):
    (saved.parent / "folder").mkdir()
    with pytest.raises(tw.Error, match="Cannot write"):
        tw.load(saved).save(saved.parent / name)
    assert {path.name for path in saved.parent.rglob("*")} == {"folder", "model.tw"}


@pytest.mark.skipif(not AVX2.features <= host.features(), reason="needs AVX2")
def test_a_portable_model_chooses_its_code_at_load(tmp_path, monkeypatch):
    net, path = Net(), tmp_path / "model.tw"
    table = net.normal(3001, 37)
    rows = net.Gather(table, net.input(np.int64([5, 3000, 0]), ("length",)))
    module = net.check(net.MatMul(rows, net.normal(37, 70)), portable=True)
    module.save(path)
    assert path.stat().st_size < 1.5 * table.nbytes, "a weight that both use is stored once"
    assert_same(tw.load(path).run(net.feed), module.run(net.feed), tolerance=0)
    with pytest.raises(tw.Error, match="Copy its file"):
        tw.load(path).save(tmp_path / "part.tw")

    monkeypatch.setattr(host, "features", lambda: AVX512.features)
    assert set(archive.read_program(path).platform.features) == AVX512.features
    monkeypatch.setattr(host, "features", lambda: AVX2.features)
    assert_same(tw.load(path).run(net.feed), module.run(net.feed))
    monkeypatch.setattr(host, "features", lambda: SSE4.features)
    with pytest.raises(tw.Error, match="needs avx, avx2, bmi, bmi2, f16c, fma, which"):
        tw.load(path)


def test_a_portable_model_from_the_command_line(tilewright):
    words = ["compile", "modèle.onnx", "-o", "model.tw", "--portable", "--target"]
    tilewright(*words, "llvm -mtriple=x86_64-linux-gnu")
    shown = tilewright("inspect", "model.tw").out
    assert shown.count("avx2") == 2 and shown.count("avx512f") == 1
    assert "Drop -mcpu" in tilewright(*words, "llvm -mcpu=generic", code=1).err
