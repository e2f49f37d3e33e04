"""Finds the nodes at which low precision, or a model's quantisation, adds the most error."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx

from tilewright.cli.comparison import Arrays, relative_error, run_for, tensors_behind
from tilewright.compiler.options import Options
from tilewright.errors import Error
from tilewright.frontends.onnx.model import OnnxModel, OnnxNode
from tilewright.runtime.arguments import Value


@dataclass(frozen=True)
class Loss:
    node: OnnxNode
    before: float  # the greatest relative error among its inputs
    after: float


def losses(original: OnnxModel, model: OnnxModel, feed: Arrays, options: Options) -> list[Loss]:
    """Greatest first. `model` runs with the options, and `original` on the CPU in its own types."""
    if original.graph.inputs != model.graph.inputs:
        raise Error("The original has other inputs. Give the model that this one was made from.")
    nodes = tensors_behind(original)
    model, counterparts = _with_counterparts(model, nodes)
    plain = replace(options, machine=options.machine.host, precision=None)
    expected = run_for(original, list(counterparts), feed, plain)
    actual = run_for(model, list(counterparts.values()), feed, options)
    errors: dict[str, float] = {}
    found = []
    for name, node in nodes.items():
        errors[name] = before = max((errors.get(read, 0) for read in node.reads), default=0)
        if name in counterparts and _are_alike(ours := actual[counterparts[name]], expected[name]):
            errors[name] = relative_error(ours, expected[name])
            found.append(Loss(node, before, errors[name]))
    growing = (loss for loss in found if loss.after > loss.before)
    return sorted(growing, key=lambda loss: loss.before - loss.after)


def _are_alike(actual: Value, expected: Value) -> bool:
    if not (isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray)):
        return False
    is_same_type = (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return is_same_type and "float" in expected.dtype.name


def _with_counterparts(
    model: OnnxModel, wanted: Mapping[str, OnnxNode]
) -> tuple[OnnxModel, dict[str, str]]:
    """What stands for each tensor, by the names that ONNX Runtime's quantisers give."""
    present = tensors_behind(model)
    known = {*present, *model.graph.constants}
    counterparts, added = {}, []
    for name in wanted:
        restored = f"{name}_DequantizeLinear_Output"
        parts = tuple(f"{name}_{part}" for part in ("quantized", "scale", "zero_point"))
        if restored in present:
            counterparts[name] = restored
        elif name in present:
            counterparts[name] = name
        elif known.issuperset(parts):
            counterparts[name] = restored
            proto = onnx.helper.make_node("DequantizeLinear", parts, [restored])
            added.append(OnnxNode(proto.op_type, name, parts, (restored,), {}, model.opset, proto))
    graph = replace(model.graph, nodes=(*model.graph.nodes, *added))
    return replace(model, graph=graph), counterparts
