"""From a graph that Dynamo has captured to a function that runs it.

AOTAutograd first traces the graph down to ATen operators without side effects. Around the result,
it writes changed inputs back, and unwraps tensor subclasses.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import get_static_address_type
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput, PlainAOTInput
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils import _pytree as pytree

from tilewright.errors import Error
from tilewright.frontends.torch import check_exporter
from tilewright.torch_backend.settings import Settings, read_settings

_NEEDS_GRADIENTS = (
    "This call needs gradients, and Tilewright only does inference. Make it under "
    "torch.no_grad() or torch.inference_mode()."
)


def compile_graph(
    captured: torch.fx.GraphModule,
    examples: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    try:
        check_exporter("The back end for torch.compile")
        settings = read_settings(mode, options)
        _check_tensors(captured)
        return _traced(captured, examples, settings)
    except Error as error:
        # Raised from here, Dynamo would wrap it in an error of its own, or be set to run eagerly.
        return partial(_refuse, str(error))


def _traced(
    captured: torch.fx.GraphModule, examples: Sequence[Any], settings: Settings
) -> Callable[..., Any]:
    # These need onnxscript.
    from tilewright.torch_backend.decompositions import decompositions, keeping_layers_whole
    from tilewright.torch_backend.partition import with_programs

    def for_inference(graph: torch.fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        with torch._guards.detect_fake_mode(), torch._dispatch.python.enable_python_dispatcher():
            outer = with_programs(graph, _weights(graph.graph, examples), settings)
        return make_boxed_func(outer.forward)

    backend = aot_autograd(
        fw_compiler=partial(_refuse, _NEEDS_GRADIENTS),
        inference_compiler=for_inference,
        decompositions=decompositions(),
    )
    with keeping_layers_whole():
        return backend(captured, examples)


def _weights(graph: torch.fx.Graph, examples: Sequence[Any]) -> set[torch.fx.Node]:
    """The inputs that belong to modules, and that the graph does not change."""
    results = graph.output_node().meta["desc"]
    changed = {r.mutated_input for r in results if isinstance(r, InputMutationAOTOutput)}
    origins = {node: node.meta["desc"] for node in graph.find_nodes(op="placeholder")}
    return {
        node
        for node, origin in origins.items()
        if isinstance(origin, PlainAOTInput)
        and origin not in changed
        and _is_weight(examples[origin.idx])
    }


def _is_weight(example: Any) -> bool:
    if isinstance(example, torch.nn.Parameter):
        return True
    # A buffer may be a cache. Only in a vector is every write to an inference tensor noticed.
    is_static = get_static_address_type(example) is not None
    return is_static and (example.ndim < 2 or not example.is_inference())


def _check_tensors(captured: torch.fx.GraphModule) -> None:
    for node in captured.graph.nodes:
        for value in pytree.tree_leaves(node.meta.get("example_value")):
            if not isinstance(value, torch.Tensor):
                continue
            if value.device.type != "cpu":
                raise Error(
                    f"The tensor {node.name!r} is on the device {value.device}, and this back end "
                    "runs only on the CPU. Move it there, or use tw.compile with a GPU's target."
                )
            if value.layout != torch.strided:
                raise Error(f"The tensor {node.name!r} is a {value.layout}. Make it dense.")
            # AOTAutograd would come to the same, but only after tracing the backward pass.
            if torch.is_grad_enabled() and value.grad_fn and _is_computed_result(node):
                raise Error(_NEEDS_GRADIENTS)


def _is_computed_result(node: torch.fx.Node) -> bool:
    return node.op != "placeholder" and any(user.op == "output" for user in node.users)


def _refuse(message: str, *_: Any, **__: Any) -> NoReturn:
    raise Error(message)
