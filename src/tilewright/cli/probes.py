"""The checks behind `doctor`. `python -m tilewright.cli.probes NAME` runs one."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Probe:
    run: Callable[[], str]  # describes what works, or raises
    cure: str


def _cpu() -> str:
    from tilewright import te
    from tilewright.runtime.pool import thread_count
    from tilewright.target import Machine

    values = np.linspace(1, 2, 37 * 29, dtype=np.float32).reshape(37, 29)
    x = te.placeholder(values.shape)
    y = te.compute(x.shape, lambda i, j: te.log(x[i, j]) + i)
    schedule = te.create_schedule(y.op)
    schedule[y].parallel(y.op.axis[0])
    schedule[y].vectorize(y.op.axis[1])
    results = np.zeros_like(values)
    te.build(schedule, [x, y])(values, results)
    if not np.allclose(results, np.log(values) + np.arange(len(values))[:, None], atol=1e-5):
        raise RuntimeError("a compiled kernel gave a wrong answer")
    return f"{Machine('llvm')}, {thread_count(None)} threads"


def _onnx() -> str:
    from tilewright.frontends.onnx import importer  # noqa: F401 (fills the registry)
    from tilewright.frontends.onnx.registry import CONVERTERS, NEWEST_OPSET, OLDEST_OPSET

    return f"{len(CONVERTERS)} operators, opsets {OLDEST_OPSET} to {NEWEST_OPSET}"


def _reinstall(requirement: str) -> str:
    return (
        f'"{sys.executable}" -m pip install --force-reinstall --only-binary :all: "{requirement}"'
    )


PROBES = {
    "llvm": Probe(_cpu, _reinstall("llvmlite==0.50.*")),
    "onnx": Probe(_onnx, _reinstall("onnx>=1.24")),
}

if __name__ == "__main__":
    print(PROBES[sys.argv[1]].run())
