"""Finds where a compiled model and a reference part."""

import math
import re
import warnings
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tilewright.compiler.driver import compile_model
from tilewright.compiler.options import Options
from tilewright.errors import Error, pip_command
from tilewright.frontends.onnx.importer import needed_nodes
from tilewright.frontends.onnx.model import OnnxModel, OnnxNode, read_model
from tilewright.frontends.signature import bind_inputs
from tilewright.runtime.arguments import Value
from tilewright.runtime.compiled import CompiledModel, prepared
from tilewright.runtime.filling import Shapes
from tilewright.runtime.memory import Array
from tilewright.runtime.program import TensorInfo

Arrays = Mapping[str, Any]  # or lists of them, or None

_TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
# The types, in ONNX's spelling, that ONNX Runtime does not exchange with NumPy.
_FOREIGN = re.compile(r"\((bfloat16|float[468]e\w+|u?int[24])\)")


@dataclass(frozen=True)
class Difference:
    is_small: bool
    text: str
    is_random: bool = False

    @property
    def verdict(self) -> str:
        return "random" if self.is_random else "ok" if self.is_small else "DIFFERS"


def difference(actual: Any, expected: Any, tolerance: float | None) -> Difference:
    if (outline := _outline(actual)) != _outline(expected):
        return Difference(False, f"{outline} against {_outline(expected)}")
    if not isinstance(actual, np.ndarray):
        for number, pair in enumerate(zip(actual or (), expected or (), strict=True)):
            if not (item := difference(pair[0], pair[1], tolerance)).is_small:
                return Difference(False, f"in item {number}, {item.text}")
        return Difference(True, outline)
    if actual.dtype.name not in _TOLERANCES:
        both_nan = (actual != actual) & (expected != expected)
        count = int(np.count_nonzero((actual != expected) & ~both_nan))
        return Difference(count == 0, f"{count} of {actual.size} elements differ")
    limit = _TOLERANCES[actual.dtype.name] if tolerance is None else tolerance
    if (error := relative_error(actual, expected)) == math.inf:
        return Difference(False, "NaN or infinity in other places")
    return Difference(error <= limit, f"relative error {error:.1e}")


def _outline(value: Any) -> str:
    if isinstance(value, list):
        return f"a sequence of {len(value)}"
    return "an empty optional" if value is None else f"{value.dtype}{list(value.shape)}"


def relative_error(actual: Array, expected: Array) -> float:
    """In the L2 norm. It is infinite unless both have NaN and infinity in the same places."""
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(actual) & np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    # Dividing first keeps the squares of large values finite.
    scale = np.abs(expected[finite]).max(initial=0) or 1
    gap, size = (
        np.linalg.norm(x[finite] / scale)
        for x in (actual - np.where(finite, expected, 0), expected)
    )
    return float(gap / (size or 1))


def _allows_rounding(model: OnnxModel) -> bool:
    return any(node.attributes.get("accuracy_level") == 4 for node in model.graph.nodes)


class Comparison:
    def __init__(
        self, path: Path, shapes: Shapes, options: Options, tolerance: float | None
    ) -> None:
        self.model = bind_inputs(read_model(path), shapes, None)
        if tolerance is None and options.precision:
            tolerance = _TOLERANCES["float16" if options.precision == "fp16" else "bfloat16"]
        elif tolerance is None and _allows_rounding(self.model):
            tolerance = _TOLERANCES["bfloat16"]  # which has 8 bits too
        self._path, self._options, self._tolerance = path, options, tolerance
        self._expected: dict[str, Any] = {}

    def use_onnxruntime(self, feed: Arrays) -> None:
        """Take every tensor's expected value from there, and not from an unoptimised build."""
        try:
            import onnxruntime
        except ImportError:
            raise Error(f"ONNX Runtime is missing. Run: {pip_command('onnxruntime')}") from None
        proto = onnx.load(self._path, format="protobuf", load_external_data=False)
        declared = {output.name for output in proto.graph.output}
        inner = [name for name in tensors_behind(self.model) if name not in declared]
        proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, inner))
        settings = onnxruntime.SessionOptions()
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings.log_severity_level = 4
        key = "session.model_external_initializers_file_folder_path"
        settings.add_session_config_entry(key, str(self._path.parent))
        try:
            session = onnxruntime.InferenceSession(
                proto.SerializeToString(), settings, ["CPUExecutionProvider"]
            )
            for value in (*session.get_inputs(), *session.get_outputs()[: len(declared)]):
                if _FOREIGN.search(value.type):
                    raise Error(f"it has no NumPy arrays for {value.name!r}, a {value.type}")
            names = [o.name for o in session.get_outputs() if not _FOREIGN.search(o.type)]
            values = session.run(names, dict(feed))
        except Exception as error:  # its exceptions have no other common base
            reason = str(error).splitlines()[0][:200].rstrip(".")
            raise Error(f"ONNX Runtime cannot run the model: {reason}.") from None
        self._expected = dict(zip(names, values, strict=True))

    def differences(self, names: Sequence[str], feed: Arrays) -> dict[str, Difference]:
        """Only these become outputs, so that what leads up to them is fused as it usually is."""
        actual = run_for(self.model, names, feed, self._options)
        if missing := [name for name in names if name not in self._expected]:
            plain = replace(self._options, machine=self._options.machine.host, precision=None)
            self._expected |= run_for(self.model, missing, feed, replace(plain, opt_level=0))
        return {name: self._difference(name, actual[name], feed) for name in names}

    def _difference(self, name: str, actual: Any, feed: Arrays) -> Difference:
        found = difference(actual, self._expected[name], self._tolerance)
        if found.is_small:
            return found
        compiled, arrays = _prepared(self.model, [name], feed, self._options)
        with warnings.catch_warnings(action="ignore"):
            executable = compiled.for_arrays(arrays)
        if self._tolerance is None and executable.program.uses_tensor_cores:
            found = difference(actual, self._expected[name], _TOLERANCES["float16"])
        if found.is_small or not executable.program.draws:
            return found
        text = "it depends on random draws, so its values cannot be compared"
        (info,), results = executable.outputs, executable.demands(arrays).outputs
        if not (info.is_plain and all(result.is_known for result in results)):
            return Difference(True, f"{text}, nor can its shape", is_random=True)
        if _outline(actual) != _outline(self._expected[name]):
            return found
        return Difference(True, f"{text}; its type and shape agree", is_random=True)

    def first_parting(self, name: str, feed: Arrays) -> str:
        """Describes a node behind the tensor whose result differs although its inputs agree."""
        found: dict[str, Difference] = {}

        def differs(tensor: str) -> bool:
            if tensor not in found:
                found.update(self.differences([tensor], feed))
            return not found[tensor].is_small

        while candidates := tensors_behind(_with_outputs(self.model, [name])):
            order = list(candidates)
            if (position := bisect_left(order, True, key=differs)) == len(order):
                break
            node = candidates[order[position]]
            name = next((n for n in node.reads if n in candidates and differs(n)), "")
            if not name:
                return (
                    f"They first part at node {node.name!r} ({node.operator}), whose inputs agree. "
                    f"Its output {order[position]!r}: {found[order[position]].text}."
                )
        return f"{name!r} differs only while the model's other outputs are computed with it."


def run_for(
    model: OnnxModel, names: Sequence[str], feed: Arrays, options: Options
) -> dict[str, Any]:
    """The values of any of the model's tensors."""
    compiled, arrays = _prepared(model, names, feed, options)
    with warnings.catch_warnings(action="ignore"):
        return compiled.run(arrays)


def _prepared(
    model: OnnxModel, names: Sequence[str], feed: Arrays, options: Options
) -> tuple[CompiledModel, list[Value]]:
    with warnings.catch_warnings(action="ignore"):
        return prepared(compile_model(_with_outputs(model, names), options), feed)


def _with_outputs(model: OnnxModel, names: Sequence[str]) -> OnnxModel:
    outputs = tuple(TensorInfo(name, (), "undefined") for name in names)
    return replace(model, graph=replace(model.graph, outputs=outputs))


def tensors_behind(model: OnnxModel) -> dict[str, OnnxNode]:
    """What the outputs need, in the order in which it is computed, with each one's node."""
    nodes = needed_nodes(model.graph)
    used = {name for node in nodes for name in node.reads} | {o.name for o in model.graph.outputs}
    return {name: node for node in nodes for name in node.outputs if name in used}
