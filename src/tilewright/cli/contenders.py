"""The jobs of `tilewright race`. Each gives its engine's public call, with NumPy arrays."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tilewright.cli import peer
from tilewright.runtime.module import Module
from tilewright.turns.race import Run

OURS, THEIRS = "Tilewright", "ONNX Runtime"


def tilewright(module: Module, feed: Mapping[str, Any]) -> Run:
    return partial(module.run, feed)


def onnxruntime(path: Path, threads: int, feed: Mapping[str, Any]) -> Run:
    library = peer.imported()
    settings = library.SessionOptions()
    settings.graph_optimization_level = library.GraphOptimizationLevel.ORT_ENABLE_ALL
    settings.intra_op_num_threads = threads
    with peer.refusals("To time Tilewright alone, use `tilewright run --print-time`."):
        session = peer.open_session(path, settings)
        peer.check_exchanged([*session.get_inputs(), *session.get_outputs()])
        run = partial(session.run, None, feed)
        run()  # it may refuse only these inputs, and the timed call must have no wrapper
    return run
