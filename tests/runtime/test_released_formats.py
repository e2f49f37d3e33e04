"""What an earlier release saved still runs. Never write these files again."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright.runtime import host

pytestmark = pytest.mark.skipif(
    (host.system(host.triple()), host.architecture(host.triple())) != ("linux", "x86_64"),
    reason="the files hold code for Linux on x86-64",
)


def test_format_1():
    """It has weights, open sizes, a checked index, a loop, and an output whose size is data."""
    module = tw.load(Path(__file__).with_name("format_1.tw"), threads=2)
    x = np.random.default_rng(0).integers(-9, 9, (50, 8)).astype(np.float32)
    picks = np.arange(-50, 50).repeat(7)
    product = x[picks] @ (np.arange(64).reshape(8, 8) % 5 - 2)
    outputs = module.run({"x": x, "picks": picks})
    np.testing.assert_array_equal(outputs["positive"], np.nonzero(product > 0))
    np.testing.assert_array_equal(outputs["doubled_thrice"], 8 * product)
    with pytest.raises(tw.Error, match=r"Gather0.*out of range"):
        module.run({"x": x, "picks": np.array([50])})


@pytest.mark.parametrize("hidden", ["nothing", "avx512"])
def test_format_1_portable(hidden, monkeypatch):
    """Its faster program shares two of three weights with the plainest."""
    if "avx2" not in host.features():
        pytest.skip("the file needs AVX2")
    features = frozenset(name for name in host.features() if not name.startswith(hidden))
    monkeypatch.setattr(host, "features", lambda: features)
    module = tw.load(Path(__file__).with_name("format_1_portable.tw"))
    x = np.random.default_rng(0).integers(-9, 9, (13, 8)).astype(np.float32)
    outputs = module.run({"x": x, "picks": np.array([19, 3])})
    expected = x @ (np.arange(320).reshape(8, 40) % 7 - 3) + np.arange(40)
    np.testing.assert_array_equal(outputs["y"], expected)
    np.testing.assert_array_equal(outputs["squares"], [361, 9])


def test_format_2():
    """It has a fallback, a default, a rank that varies, a sequence and a seeded draw."""
    module = tw.load(Path(__file__).with_name("format_2.tw"))
    x, items, noise = np.float32([1, -4, 3]), [np.float32([7, 8])], []
    for y in (np.float32([0, 9, 0]), np.float32([-3])):
        for override in ({}, {"scale": np.float32([-1])}):
            outputs = module.run({"x": x, "y": y, "s": items} | override)
            total = x * override.get("scale", 2) + y
            np.testing.assert_array_equal(outputs["sum"], total)
            np.testing.assert_array_equal(outputs["kept"], np.squeeze(np.nonzero(total > 0)))
            assert outputs["kept"].ndim == ((total > 0).sum() != 1)
            assert list(map(list, outputs["longer"])) == [[7, 8], list(y)]
            noise.append(outputs["noise"][0])
    np.testing.assert_allclose(noise[:2], [0.05300826, 0.3782773], rtol=1e-6)


def test_format_2_with_code_for_vta():
    module = tw.load(Path(__file__).with_name("format_2_vta.tw"))
    x = np.random.default_rng(0).integers(0, 256, (35, 20))
    (y,) = module.run({"x0": x.astype(np.uint8)}).values()
    np.testing.assert_array_equal(y, (x - 3) @ (np.arange(60).reshape(20, 3) * 4 - 120))


def test_format_2_with_state():
    """It has a cache that grows, one that is overwritten, and a count that is swapped."""
    stream = tw.load(Path(__file__).with_name("format_2_state.tw")).stream()
    rows, ring = np.arange(100, dtype=np.float32).reshape(1, 50, 2), np.zeros((1, 3, 2))
    for step in range(50):
        outputs = stream.run({"x": rows[:, step : step + 1], "at": np.array([step % 3])})
        ring[:, step % 3] = rows[:, step]
        np.testing.assert_equal(outputs, {"y": -rows[:, : step + 1], "z": -ring, "c": [-1 - step]})


DAMAGE = {
    "no weights": lambda manifest: manifest["fallback"].pop("weights"),
    "a lost member": lambda manifest: manifest["overriding"]["fallback"].update(objects=99),
    "a number for a program": lambda manifest: manifest.update(fallback=1),
    "a list for the defaults": lambda manifest: manifest.update(defaults=[]),
    "a default's shape": lambda m: m["overriding"]["defaults"]["scale"].update(shape=[3]),
    "a default without its input": lambda manifest: manifest["overriding"]["inputs"].pop(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_format_2(damage, tmp_path):
    with (
        zipfile.ZipFile(Path(__file__).with_name("format_2.tw")) as sound,
        zipfile.ZipFile(tmp_path / "model.tw", "w") as damaged,
    ):
        DAMAGE[damage](manifest := json.loads(sound.read("manifest.json")))
        for name in sound.namelist():
            is_manifest = name == "manifest.json"
            damaged.writestr(name, json.dumps(manifest) if is_manifest else sound.read(name))
    with pytest.raises(tw.Error, match="cut off or damaged"):
        tw.load(tmp_path / "model.tw")
