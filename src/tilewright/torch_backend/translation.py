"""Turns a graph of ATen operators into an ONNX model, with the parts of torch's own exporter.

The whole exporter would trace the graph twice more.
"""

from typing import Any

import onnx_ir as ir
import torch
from onnxscript import version_converter
from torch.onnx._internal.exporter import _constants, _core, _dispatching, _fx_passes, _ir_passes
from torch.onnx._internal.fx.passes import type_promotion

from tilewright.errors import Error
from tilewright.frontends.aten import calls_in, ignored_arguments
from tilewright.frontends.onnx.model import OnnxModel, read_model
from tilewright.frontends.torch import exporting, first_cause, separate_outputs
from tilewright.torch_backend.decompositions import is_random
from tilewright.torch_backend.operators import OPSET, registry

WAY_OUT = "Move that part into a function under @torch.compiler.disable, which torch then runs."


class _Promotion(type_promotion._TypePromotionInterpreter):  # type: ignore[misc]
    def run_node(self, node: torch.fx.Node) -> Any:
        """Running every node again is slow, and gives new symbols to sizes that come from data."""
        if rule := type_promotion.get_type_promotion_rule(node, self.type_promotion_table):
            self._maybe_promote_node(node, rule)
        return node.meta.get("val")


def promote_types(module: torch.fx.GraphModule) -> None:
    """Adds the casts that ATen implies and ONNX wants. Call it in Dynamo's fake mode."""
    for part in _fx_passes.remove_assertion_nodes(module).modules():
        _Promotion(part, type_promotion.TypePromotionTable()).run()


def translate(module: torch.fx.GraphModule) -> OnnxModel:
    """Its inputs are named after the graph's."""
    _refuse_unsupported(module)
    model = ir.Model(ir.Graph([], [], nodes=[], name="main"), ir_version=_constants.ONNX_IR_VERSION)
    try:
        with exporting():
            _fill(model, model.graph, module)
            _restore_names(model.graph, module)
            separate_outputs(model.graph)
            _ir_passes.add_opset_imports(model)
            version_converter.convert_version(model, OPSET)
    except Exception as error:  # the functions for operators may raise anything
        raise Error(
            f"torch could not translate this graph to ONNX. {first_cause(error)} {WAY_OUT}"
        ) from error
    return read_model(ir.to_proto(model))


def _refuse_unsupported(module: torch.fx.GraphModule) -> None:
    calls = calls_in(module)
    missing = {str(n.target) for n in calls if not _dispatching.dispatch(n, registry())[0]}
    missing |= ignored_arguments(module)
    missing |= {f"{node.target} in a branch or loop" for node in calls if is_random(node.target)}
    if missing:
        raise Error(f"These operators are not supported: {', '.join(sorted(missing))}. {WAY_OUT}")


def _fill(model: ir.Model, target: ir.Graph | ir.Function, module: torch.fx.GraphModule) -> None:
    """The sides of branches and the bodies of loops become functions."""
    functions = {}
    for name, part in module.named_children():
        body = ir.Graph([], [], nodes=[])
        title = f"{target.name}__{name}"
        function = ir.Function(_constants.LOCAL_FUNCTION_DOMAIN, title, graph=body, attributes=())
        functions[name] = model.functions[function.identifier()] = function
        _fill(model, function, part)
    _core._translate_fx_graph(
        module.graph,
        model,
        graph_like=target,
        owned_graphs=functions,
        lower="at_conversion",
        registry=registry(),
    )


def _restore_names(graph: ir.Graph, module: torch.fx.GraphModule) -> None:
    """An operator that does nothing gives its own name to its operand."""
    inputs = module.graph.find_nodes(op="placeholder")
    for value, node in zip(graph.inputs, inputs, strict=True):
        value.name = node.name
