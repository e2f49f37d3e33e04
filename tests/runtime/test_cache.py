"""The cache may save time, but may never change a result or stop a compilation."""

import copy
import os
import pickle
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import Net, assert_same, floats, parsed, reference, steps

import tilewright as tw
from tilewright import cache, target
from tilewright.compiler import codes, deferred

RECORDS = Path(__file__).parents[1] / "tuning/format_1.jsonl"
FEED = {"x0": floats(3, 16), "x1": floats(3, 16)}
RARE_FEED = FEED | {"x1": floats(1, 16)}  # which needs the fallback


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "caché"))
    return tmp_path / "caché"


def counted(owner, name):
    calls, function = [], getattr(owner, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, lambda *given: calls.append(given) or function(*given))
        yield calls


@pytest.fixture
def builds():
    yield from counted(deferred, "build_program")


@pytest.fixture
def kernels():
    yield from counted(codes, "object_code")


def dense(seed=0):
    net = Net(seed=seed)
    total = net.Add(net.input(FEED["x0"], ["n", 16]), net.input(FEED["x1"], ["m", 16]))
    return net.model(net.MatMul(total, net.normal(16, 24)))


def saved(path, model, is_external=False):
    """With the same size and date every time."""
    data = path.with_name("weights")
    path.parent.mkdir(exist_ok=True)
    data.unlink(missing_ok=True)
    onnx.save(copy.deepcopy(model), path, save_as_external_data=is_external, location=data.name)
    for file in (path, data)[: 1 + is_external]:
        os.utime(file, (1, 1))
    return path


def check(source, model, feed=FEED, **options):
    assert_same((module := tw.compile(source, **options)).run(feed), reference(model, feed))
    return module


def entries(folder, kind="model"):
    """Without the lists of external data."""
    files = sorted(folder.glob(f"*.{kind}"))
    return [path for path in files if path.stat().st_size > 200]


@pytest.mark.parametrize("form", ["file", "external", "bytes", "proto"])
def test_a_model_is_known_by_its_content(form, tmp_path, builds):
    def source(model, place):
        if form in ("file", "external"):
            return saved(tmp_path / place / "model.onnx", model, form == "external")
        return model.SerializeToString() if form == "bytes" else model

    for seed, place, count in [(0, "a", 1), (0, "b", 1), (1, "a", 2), (0, "a", 2), (1, "b", 2)]:
        check(source(dense(seed), place), dense(seed))
        assert len(builds) == count


def test_another_process_loads_no_compiler(tmp_path, folder):
    path = saved(tmp_path / "model.onnx", dense(), is_external=True)
    check(path, dense(), RARE_FEED)
    np.savez(tmp_path / "feed.npz", **RARE_FEED)
    moved = folder.rename(tmp_path / "moved")
    script = (
        "import sys, numpy, tilewright as tw; feed = dict(numpy.load('feed.npz'));"
        "numpy.savez('out.npz', **tw.compile('model.onnx').run(feed)); print(*sys.modules)"
    )
    environment = os.environ | {"TILEWRIGHT_CACHE": str(moved)}
    command = [sys.executable, "-c", script]
    loaded = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()
    assert not {"onnx", "tilewright.graph", "rich"}.intersection(loaded)
    with np.load(tmp_path / "out.npz") as outputs:
        assert_same(dict(outputs), reference(dense(), RARE_FEED))


def test_each_option_has_its_own_entry(builds):
    content = dense().SerializeToString()
    choices = [
        {},
        {"opt_level": 0},
        {"shapes": {"x0": (3, 16)}},
        {"shapes": {"x0": (np.int64(4), 16)}},
        {"params": {"x1": floats(3, 16)}},
        {"params": {"x1": -floats(3, 16)}},
        {"target": "llvm -mtriple=aarch64-linux-gnu"},
        {"target": "llvm -mtriple=aarch64-linux-gnu -mattr=+bf16", "precision": "bf16"},
        {"target": "llvm -mtriple=aarch64-linux-gnu -mattr=+bf16"},
    ]
    for options in choices * 2:
        tw.compile(content, **options)
    assert len(builds) == len(choices)


def test_another_cpu_or_compiler_has_its_own_entry(monkeypatch, builds, kernels):
    class Topology:
        def with_caches(self, processor):
            return target.replace(processor, level2_bytes=123 << 10)

    check(dense(), dense())
    each = len(kernels)
    monkeypatch.setattr(target, "topology", Topology)
    check(dense(), dense())
    monkeypatch.setattr(cache, "_compiler_digest", lambda: "newer")
    check(dense(), dense())
    assert (len(builds), len(kernels)) == (3, 3 * each)


def test_records_count_by_their_content(tmp_path, builds, capfd):
    net = Net()
    x = net.input(net.normal(1, 35, 13, 11), name="x")
    y = net.Relu(net.Conv(x, net.normal(50, 35, 3, 3, scale=0.1), net.normal(50), pads=[1] * 4))
    options = {"target": "llvm -mcpu=x86-64 -mtriple=x86_64-linux-gnu", "threads": 1}
    lines, results = RECORDS.read_bytes().splitlines(keepends=True), []
    for kept in (lines, lines, lines[:-1]):
        (tmp_path / "records").write_bytes(b"".join(kept))
        module = tw.compile(net.model(y), records=tmp_path / "records", **options)
        results.append(([step.template for step in steps(module)], capfd.readouterr().err))
    assert len(builds) == 2
    assert results[0] == results[1] and "matched 1 of 1" in results[1][1]
    assert results[2][0] != results[0][0]


def test_a_loaded_model_still_compiles_what_a_run_needs(tmp_path, builds):
    path, shapes = saved(tmp_path / "model.onnx", dense(), is_external=True), {"x0": [-1, 16]}
    tw.compile(path, shapes=shapes)
    first, second, third = (tw.compile(path, shapes=shapes) for _ in range(3))
    with pytest.raises(tw.Error, match="would destroy the model's external data"):
        first.save(tmp_path / "weights")
    saved(path, dense(1), is_external=True)
    shapes["x0"][0] = 7
    assert len(builds) == 1
    second.save(tmp_path / "model.tw")
    for module in (first, tw.load(tmp_path / "model.tw"), pickle.loads(pickle.dumps(third))):
        assert_same(module.run(RARE_FEED), reference(dense(), RARE_FEED))
    with pytest.raises(tw.Error, match="broadcast"):
        first.run(FEED | {"x1": floats(2, 16)})


def test_a_loaded_model_has_its_defaults(builds):
    model = parsed("g (float[n] x, float[1] w) => (y) <float[1] w = {2}> { y = Mul(x, w) }")
    for feed in ({"x": floats(3)}, {"x": floats(3), "w": floats(1)}):
        check(model.SerializeToString(), model, feed)
    assert len(builds) == 2


def test_missing_data_is_still_an_error(tmp_path):
    path = saved(tmp_path / "model.onnx", dense(), is_external=True)
    tw.compile(path)
    with pytest.raises(tw.Error, match="Pass the model's path"):
        tw.compile(path.read_bytes())
    (tmp_path / "weights").unlink()
    with pytest.raises(tw.Error, match="Put it beside the model"):
        tw.compile(path)


def test_models_share_their_kernels(kernels):
    check(dense(0), dense(0))
    kernels.clear()
    check(dense(1), dense(1))
    assert not kernels


@pytest.mark.parametrize("damage", [lambda c: b"", lambda c: c[:-99], lambda c: c[:99] + c[98:]])
def test_damaged_entries_are_replaced(folder, damage, builds):
    check(content := dense().SerializeToString(), dense())
    for path in folder.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    for _ in range(2):
        check(content, dense())
    assert len(builds) == 2


def test_an_entry_under_the_wrong_name_is_not_used(folder):
    nets = {"Neg": Net(), "Abs": Net()}
    outputs = {name: getattr(net, name)(net.input(floats(5))) for name, net in nets.items()}
    for _ in range(2):
        for name, net in nets.items():
            net.check(outputs[name])
        for kind in ("model", "kernel"):
            first, second = entries(folder, kind)
            contents = first.read_bytes(), second.read_bytes()
            second.write_bytes(contents[0])
            first.write_bytes(contents[1])


def test_several_may_fill_and_empty_it_at_once():
    def work(number):
        check(dense(number % 2).SerializeToString(), dense(number % 2))
        cache.trim(cache.Kind.MODEL, number % 3 * 10_000)

    with warnings.catch_warnings(action="error"), ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(12)))


def test_a_read_only_cache_is_no_obstacle(folder):
    check(dense(0), dense(0))
    folder.chmod(0o500)
    try:
        check(dense(0), dense(0))
        check(dense(1), dense(1))
    finally:
        folder.chmod(0o700)


def test_a_file_in_place_of_the_folder_is_left_alone(folder):
    folder.write_text("mine")
    check(dense(), dense())
    assert folder.read_text() == "mine"


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
def test_only_the_owner_can_read_the_weights(folder):
    folder.mkdir(0o755)
    tw.compile(dense())
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}


def test_the_models_used_longest_ago_go_first(folder, monkeypatch, builds):
    tw.compile(dense(0))
    (size,) = (path.stat().st_size for path in entries(folder))
    monkeypatch.setenv("TILEWRIGHT_CACHE_GB", str(2.5 * size / 1e9))
    for seed in (1, 0, 2, 0):
        for path in entries(folder):  # since some file systems count in whole seconds
            os.utime(path, (0, path.stat().st_mtime - 10))
        tw.compile(dense(seed))
    assert (len(builds), len(entries(folder))) == (3, 2)


def test_it_can_be_turned_off(folder, monkeypatch, builds):
    tw.compile(dense(0))
    before = sorted(folder.iterdir())
    monkeypatch.setenv("TILEWRIGHT_CACHE_GB", " 0 ")
    for seed in (0, 1):
        check(dense(seed), dense(seed))
    assert len(builds) == 3 and sorted(folder.iterdir()) == before


@pytest.mark.parametrize("size", ["-1", "lots", "nan", "inf", "1,5"])
def test_a_bad_limit(size, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_GB", size)
    with pytest.raises(tw.Error, match="TILEWRIGHT_CACHE_GB must be a number"):
        tw.compile(dense())


def test_the_commands_use_it_and_empty_it(tilewright, folder, builds):
    for _ in range(2):
        tilewright("run", "modèle.onnx", "-i", "in.npz")
    assert len(builds) == 1
    assert "would destroy" in tilewright("compile", "modèle.onnx", "-o", "modèle.onnx", code=1).err
    (folder / "mine.model").write_text("mine")
    assert "KiB" in tilewright("cache").out
    assert tilewright("cache", "--clear").out.count("0 bytes") == 2
    assert [path.name for path in folder.iterdir()] == ["mine.model"]
