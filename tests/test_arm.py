"""Arm's Python compiles and runs models under qemu. ONNX Runtime cannot run there, so the models
and their references are made here. ARM_FOLDER names the folder that `.ci/arm` installs in."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from cached_attention import Layer, attended
from contributed import n_bits
from deployed_checks import assert_as_close
from devices import missing
from models import Net, assert_close, assert_outputs_match, assert_same, floats, reference
from narrow_cases import CONVOLUTIONS, integer_model
from quantised_models import float_network, quantised
from text_twins import plain_encoder

LAUNCHER = Path(__file__).parent.parent / ".ci/arm"
# Runs each model on the feeds beside it, and saves what it compiled.
SERVE = """
import pathlib, sys, warnings, numpy, tilewright
warnings.simplefilter("error")
for path in map(pathlib.Path, sys.argv[1:]):
    if path.suffix == ".onnx":
        module = tilewright.compile(path, threads=2)
        module.save(path.with_suffix(".tw"))
    else:
        module = tilewright.load(path, threads=2)
    for feed in path.parent.glob(f"{path.stem}.*.feed.npz"):
        numpy.savez(feed.with_suffix(f"{path.suffix}.npz"), **module.run(dict(numpy.load(feed))))
"""
DESCRIBE = """
from tilewright.target import Machine
machine = Machine("llvm")
print(machine, *(product.name for product in machine.dot_products), sep=", ")
"""


def arm(cpu, *arguments, code=0):
    folder = os.environ.get("ARM_FOLDER") or missing("ARM_FOLDER, for .ci/arm")
    environment = os.environ | {"QEMU_CPU": cpu}
    result = subprocess.run(
        [LAUNCHER, folder, *arguments], env=environment, capture_output=True, text=True
    )
    assert result.returncode == code, result.stdout + result.stderr
    return result.stderr if code else result.stdout


def served(cpu, folder, **cases):
    """For each model and its feeds, the outputs, which must be the same from a saved file."""
    for name, (model, feeds) in cases.items():
        onnx.save(model, folder / f"{name}.onnx")
        for number, feed in enumerate(feeds):
            np.savez(folder / f"{name}.{number}.feed.npz", **feed)
    runs = []
    for kind in ("onnx", "tw"):
        arm(cpu, "-c", SERVE, *(folder / f"{name}.{kind}" for name in cases))
        runs.append(
            [
                [dict(np.load(folder / f"{name}.{n}.feed.{kind}.npz")) for n in range(len(feeds))]
                for name, (_, feeds) in cases.items()
            ]
        )
    np.testing.assert_equal(*runs)
    return runs[0]


@pytest.mark.parametrize(
    ("cpu", "expected"),
    [
        ("cortex-a72", "cortex-a72 with NEON, aarch64-unknown-linux-gnu"),
        ("neoverse-n1", "neoverse-n1 with NEON, aarch64-unknown-linux-gnu, sdot"),
        ("max", "generic with NEON, aarch64-unknown-linux-gnu, sdot, bfdot"),
    ],
)
def test_the_cpu_is_detected(cpu, expected):
    """The stand-ins for /proc/cpuinfo list no features, so these come from the CPU itself."""
    assert arm(cpu, "-c", DESCRIBE).strip() == expected


@pytest.mark.full
def test_doctor():
    checks = json.loads(arm("neoverse-n1", "-m", "tilewright", "doctor", "--json"))["checks"]
    working = {check["name"]: check["detail"] for check in checks if check["ok"]}
    assert set(working) == {"llvm", "onnx", "cache"} and "neoverse-n1" in working["llvm"]


@pytest.mark.full
def test_a_cnn_and_a_transformer(tmp_path):
    path, feed = float_network(tmp_path)
    cases = {
        "cnn": (onnx.load(path), [feed, {"image": floats(5, 3, 18, 17)}]),
        "encoder": plain_encoder(),
    }
    for ours, (model, feeds) in zip(
        served("neoverse-n1", tmp_path, **cases), cases.values(), strict=True
    ):
        for outputs, inputs in zip(ours, feeds, strict=True):
            assert_outputs_match(outputs, reference(model, inputs))


def test_an_int8_model(tmp_path):
    path, feed = float_network(tmp_path)
    images = [feed, {"image": floats(5, 3, 18, 17)}]
    # With 7 bits, ONNX Runtime's sums cannot saturate, so it is as exact on every CPU.
    int8 = onnx.load(quantised(path, feed, "QDQ", reduce_range=True))
    (narrow,) = served("neoverse-n1", tmp_path, int8=(int8, images))
    assert_as_close(narrow, *([reference(model, x) for x in images] for model in (int8, path)))
    refusal = arm("cortex-a72", "-c", SERVE, tmp_path / "int8.tw", code=1)
    assert "needs dotprod, which this CPU lacks" in refusal


@pytest.mark.full
@pytest.mark.parametrize("cpu", ["neoverse-n1", "cortex-a72"])
def test_coded_weights_and_a_16_bit_cache(tmp_path, cpu):
    """Inputs of -1, 0 and 1 lose nothing to rounding, which needs the instruction."""
    net, layer = Net(), Layer(6, 2, 16, 20, np.float16)
    x = net.input(np.sign(net.normal(1, 5, 96)))
    products = [n_bits(net, x, 96, 21, bits, 32, "packed", accuracy_level=4) for bits in (4, 8)]
    caches = [layer.arrays(count, 150) for count in (1, 9)]
    feeds = [dict(zip(layer.names, arrays, strict=True)) for arrays in caches]
    coded = net.model(*(y for y, _ in products)), [net.feed]
    (sums,), means = served(cpu, tmp_path, coded=coded, attention=(layer.model, feeds))
    for y, expected in products:
        assert_close(sums[y], expected(net.feed[x]))
    for actual, arrays in zip(means, caches, strict=True):
        assert_close(actual[layer.result], attended(*arrays), scale=1)


@pytest.mark.full
def test_integer_products_are_exact_without_the_instruction(tmp_path):
    model, feed, expected = integer_model(convolutions=CONVOLUTIONS[:1])
    ((actual,),) = served("cortex-a72", tmp_path, products=(model, [feed]))
    assert_same(actual, expected)
