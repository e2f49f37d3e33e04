"""Small things to tune, and ways to look at what tuning left."""

import json
import time
from dataclasses import replace
from pathlib import Path

import psutil
from models import Net

from tilewright import te
from tilewright.kernels.selection import default_template


def small_network(batch=1):
    """A 3x3 convolution, a pool and a matmul, of awkward sizes."""
    net = Net()
    x = net.input(net.normal(1, 35, 13, 11), (batch, 35, 13, 11), name="x")
    y = net.Relu(net.Conv(x, net.normal(50, 35, 3, 3, scale=0.1), net.normal(50), pads=[1] * 4))
    y = net.Reshape(net.MaxPool(y, kernel_shape=[2, 2]), [0, 50, 120])
    return net, net.model(net.MatMul(y, net.normal(120, 70, scale=0.1)))


def poor_template(workload, **options):
    """Defaults that any candidate beats many times over, so that no test hangs on a close race."""
    template = default_template(workload, allow_winograd=False)
    knobs = {"tile_rows", "tile_columns", "tile_ow", "tile_oc"} & vars(template).keys()
    return replace(template, **dict.fromkeys(knobs, 1))


def scaled(size, factor=2):
    x = te.placeholder((size,), name="x")
    y = te.compute(x.shape, lambda i: x[i] * factor, name="y")
    return te.create_schedule(y.op), [x, y]


def lines(path, kind):
    text = Path(path).read_text(encoding="utf-8")
    whole = text[: text.rfind("\n") + 1].splitlines()
    return [entry for entry in map(json.loads, whole) if entry["kind"] == kind]


def wait_until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.05)


def has_trials(path, count):
    return lambda: Path(path).exists() and len(lines(path, "trial")) >= count


def have_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return lambda: all(map(has_ended, processes))
