"""Every GPU template, with its default knobs and with each other tile that it may choose."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import template_cases
from devices import require
from models import Net, assert_close, assert_same, steps
from narrow_cases import CONVOLUTIONS, integer_model

import tilewright as tw
from tilewright.kernels.gpu.products import Subgroups, TensorCores, Tiles


@pytest.mark.parametrize("name", template_cases.CASES)
def test_defaults(name, gpu):
    template_cases.check(name, **gpu)


@pytest.mark.parametrize("name", ["ragged", "deep", "along", "softmax", "attention"])
@pytest.mark.parametrize("limit", ["-max_num_threads=24", "-max_shared_memory_per_block=0"])
def test_a_small_device(name, limit, pocl):
    net = Net()
    net.check(template_cases.CASES[name][0](net), **pocl | {"target": f"opencl {limit}"})


def forced(template, shape, splits, monkeypatch):
    chosen = replace(template(*shape), splits=splits)
    monkeypatch.setattr(template, "default", lambda _: chosen)


@pytest.mark.parametrize(("number", "shape"), list(enumerate(Tiles.SHAPES)))
def test_each_shape_of_tiles(number, shape, pocl, monkeypatch):
    forced(Tiles, shape, 1 + number % 3, monkeypatch)
    template_cases.check("grouped" if number % 2 else "ragged", **pocl)


@pytest.mark.parametrize(("number", "shape"), list(enumerate(Subgroups.SHAPES)))
def test_each_shape_of_subgroups(number, shape, intel, monkeypatch):
    forced(Subgroups, shape, 1 + number % 3, monkeypatch)
    module = template_cases.check("ragged", **intel)
    (source,) = (forms["cl"] for forms in module._compiled.program.device.modules)
    assert b"intel_sub_group_shuffle" in source and b"intel_sub_group_block_read" in source
    assert b"__local" not in source


@pytest.mark.parametrize(("number", "shape"), list(enumerate(TensorCores.SHAPES)))
def test_cuda_tensor_cores_round_the_factors_and_nothing_else(number, shape, cuda, monkeypatch):
    forced(TensorCores, shape, 1 + number % 2, monkeypatch)
    net = Net()
    left, right = net.normal(67, 75), net.normal(75, 70)
    result = net.MatMul(net.input(left), right if number % 3 else net.input(right))
    module = tw.compile(net.model(result), target="cuda", precision="fp16")
    assert b"mma.sync" in module._compiled.program.device.modules[0]["ptx"]
    left, right = (factor.astype(np.float16).astype(np.float32) for factor in (left, right))
    assert_close(module.run(net.feed)[result], left @ right)


@pytest.mark.parametrize("name", ["image", "deep", "grouped", "open_batch", "open"])
def test_cuda_convolutions_and_open_sizes_in_fp16(name, cuda):
    net = Net()
    result = template_cases.CASES[name][0](net)
    module = tw.compile(net.model(result), target="cuda", precision="fp16")
    assert any(step.template.startswith("TensorCores") for step in steps(module))
    expected = tw.compile(net.model(result)).run(net.feed)[result]
    assert_close(module.run(net.feed)[result], expected, 2e-3)


def test_oclgrind_finds_no_race_and_no_stray_access():
    command = [require("oclgrind"), "--data-races", sys.executable, template_cases.__file__]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent.parent)}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    # It exits with 0 whatever it finds, and reports on standard error.
    assert (run.stdout, run.stderr) == (f"{len(template_cases.CASES)} cases passed\n", "")


@pytest.mark.parametrize(
    "gpu", ["pocl", "intel", pytest.param("cuda", marks=pytest.mark.full)], indirect=True
)
def test_integer_products_are_exact(gpu):
    model, feed, expected = integer_model("uint8", "uint8", convolutions=CONVOLUTIONS[::2])
    module = tw.compile(model, **gpu)
    assert_same(module.run(feed), expected)
    if gpu["target"] == "cuda":
        assert any(b"dp4a" in forms["ptx"] for forms in module._compiled.program.device.modules)


def test_depthwise_bytes(gpu):
    model, feed, expected = integer_model(convolutions=CONVOLUTIONS[-1:])
    assert_same(tw.compile(model, **gpu).run(feed), expected)
