"""A graph of ATen operators as a function on torch's tensors, compiled by its first call."""

import time
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch

from tilewright import api
from tilewright.errors import Error
from tilewright.frontends.onnx.model import OnnxModel
from tilewright.locks import cached_property
from tilewright.runtime.memory import Array
from tilewright.runtime.module import Module
from tilewright.runtime.program import TensorInfo
from tilewright.torch_backend.openmp import clear_cores
from tilewright.torch_backend.rewrites import rewrite
from tilewright.torch_backend.settings import Settings
from tilewright.torch_backend.snapshots import Weights
from tilewright.torch_backend.tensors import dtype_name, to_array, to_tensor
from tilewright.torch_backend.translation import WAY_OUT, promote_types, translate
from tilewright.torch_backend.versions import Versions


class Program:
    def __init__(
        self, graph: torch.fx.GraphModule, are_weights: Sequence[bool], settings: Settings
    ) -> None:
        """It tells which inputs may be taken for constants, for as long as they stay the same."""
        rewrite(graph)
        promote_types(graph)
        self._graph, self._settings = graph, settings
        self._inputs = [node.name for node in graph.graph.find_nodes(op="placeholder")]
        self._weights = list(compress(self._inputs, are_weights))
        self._results = [node.meta["val"] for node in graph.graph.output_node().args[0]]
        self._threads = torch.get_num_threads()  # Dynamo captures anew if that changes
        self._last_seconds = 0.0
        self._versions = Versions(self._compile_with)

    def run(self, *arguments: Any) -> list[Any]:
        given = dict(zip(self._inputs, arguments, strict=True))
        module = self._versions.module_for({name: given[name] for name in self._weights})
        inputs = {info.name: _array(given[info.name]) for info in module.inputs}
        clear_cores(self._threads, self._last_seconds)
        start = time.perf_counter()
        results = module.run(inputs)
        self._last_seconds = time.perf_counter() - start
        return list(map(_result, results.values(), self._results))

    @cached_property
    def _model(self) -> OnnxModel:
        """Put off until Dynamo's lock is free, since an export may hold ours and wait for that."""
        return translate(self._graph)

    def _compile_with(self, constants: Weights) -> Module:
        module = api.compile(
            self._model,
            params={name: to_array(tensor) for name, tensor in constants.items()},
            opt_level=self._settings.opt_level,
            precision=self._settings.precision,
            threads=self._threads,
        )
        for info, example in zip(module.outputs, self._results, strict=True):
            _check_result(info, example)
        return module


def _check_result(info: TensorInfo, example: Any) -> None:
    """Torch has worked out the types and shapes too, which shows up a faulty translation."""
    if isinstance(example, torch.Tensor) and not example.is_complex():
        pairs = zip(info.shape, example.shape, strict=False)
        is_off = any(type(ours) is type(theirs) is int and ours != theirs for ours, theirs in pairs)
        if is_off or len(info.shape) != example.ndim or info.dtype != dtype_name(example.dtype):
            raise Error(
                f"torch's translation to ONNX gives {info}, where torch itself has "
                f"{dtype_name(example.dtype)}{list(example.shape)}. {WAY_OUT}"
            )


def _array(value: Any) -> Any:
    return to_array(value) if isinstance(value, torch.Tensor) else value


def _result(array: Array, example: Any) -> Any:
    if not isinstance(example, torch.Tensor):
        return array.item()
    return to_tensor(array, example.dtype)
