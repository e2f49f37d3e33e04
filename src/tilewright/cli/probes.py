"""The checks behind `doctor`. `python -m tilewright.cli.probes NAME` runs one."""

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilewright.errors import Error, pip_command

# The exit code of a probe whose message has its own cure.
REFUSED = 3


@dataclass(frozen=True)
class Probe:
    run: Callable[[], str]  # describes what works, or raises
    cure: str
    extra: str | None = None  # a package without which this back end is simply not installed


def _check_kernel(target: str) -> None:
    from tilewright import te

    values = np.linspace(1, 2, 37 * 29, dtype=np.float32).reshape(37, 29)
    x = te.placeholder(values.shape)
    y = te.compute(x.shape, lambda i, j: te.log(x[i, j]) + i)
    schedule = te.create_schedule(y.op)
    row, column = y.op.axis
    if target == "llvm":
        schedule[y].parallel(row)
        schedule[y].vectorize(column)
    else:
        schedule[y].bind(row, te.thread_axis("blockIdx.x"))
        schedule[y].bind(column, te.thread_axis("threadIdx.x"))
    results = np.zeros_like(values)
    te.build(schedule, [x, y], target)(values, results)
    if not np.allclose(results, np.log(values) + np.arange(len(values))[:, None], atol=1e-5):
        raise RuntimeError("a compiled kernel gave a wrong answer")


def _cpu() -> str:
    from tilewright.runtime.pool import thread_count
    from tilewright.target import Machine

    _check_kernel("llvm")
    return f"{Machine('llvm')}, {thread_count(None)} threads"


def _cuda() -> str:
    from tilewright.backends.c import nvrtc
    from tilewright.runtime.devices.opening import open_device

    version = nvrtc.version()
    _check_kernel("cuda")
    device = open_device("cuda", None)
    return f"{device.name}, sm_{device.gpu.architecture}, NVRTC {version}"


def _opencl() -> str:
    from tilewright.runtime.devices import opencl

    with warnings.catch_warnings(action="ignore"):
        _check_kernel("opencl")
        chosen = opencl.open_device(None, wants_subgroups=False)
    listed = "; ".join(
        f"{device.number}: {device.name}{', the default' * (device is chosen)}"
        for device in opencl.devices()
    )
    return f"{listed}.{advice}" if (advice := opencl.hidden_devices()) else listed


def _onnx() -> str:
    from tilewright.frontends.onnx import importer  # noqa: F401 (fills the registry)
    from tilewright.frontends.onnx.registry import CONVERTERS, NEWEST_OPSET, OLDEST_OPSET

    return f"{len(CONVERTERS)} operators, opsets {OLDEST_OPSET} to {NEWEST_OPSET}"


def _reinstall(requirement: str) -> str:
    return pip_command("--force-reinstall", "--only-binary=:all:", requirement)


PROBES = {
    "llvm": Probe(_cpu, _reinstall("llvmlite==0.50.*")),
    "onnx": Probe(_onnx, _reinstall("onnx>=1.24")),
    "cuda": Probe(_cuda, "Reinstall NVIDIA's driver.", extra="cuda-bindings"),
    "opencl": Probe(_opencl, "Reinstall the device's OpenCL driver.", extra="pyopencl"),
}

if __name__ == "__main__":
    try:
        print(PROBES[sys.argv[1]].run())
    except Error as error:
        print(error)
        sys.exit(REFUSED)
