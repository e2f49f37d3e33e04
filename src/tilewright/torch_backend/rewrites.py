"""Changes to a program's graph, so that its translation means the same and has open sizes."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilewright.errors import Error
from tilewright.torch_backend.scalars import has_natural_operands
from tilewright.torch_backend.tensors import memory_order

aten = torch.ops.aten

_RESHAPES = (aten.view.default, aten._unsafe_view.default)
# The position of the indices among the arguments.
_LOOKUPS = {aten.embedding.default: 1, aten.index_select.default: 2, aten.gather.default: 2}


def rewrite(module: GraphModule) -> None:
    """Also in the sides of branches and the bodies of loops."""
    for part in module.modules():
        _read_sizes_off_tensors(part.graph)
        for node in list(part.graph.nodes):
            with part.graph.inserting_before(node):
                if node.target in _LOOKUPS:
                    _reject_negative_indices(node)
                elif node.target is aten.as_strided.default:
                    _stride_through_memory(node)
                elif node.target is operator.floordiv:
                    _divide_downwards(node)


def append(graph: Graph, target: Callable[..., Any], *arguments: Any) -> Node:
    """A new node, with the example of its value that a traced one would have."""
    node = graph.call_function(target, arguments)
    node.meta["val"] = target(*map_arg(arguments, lambda source: source.meta["val"]))
    return node


def _read_sizes_off_tensors(graph: Graph) -> None:
    """The compiler has its own formulas for sizes, and may not see that torch's are the same."""
    axes: dict[Any, tuple[Node, int]] = {}

    def known(size: Any, otherwise: Any) -> Any:
        if isinstance(size, int) or (formula := size.node.expr).is_number:
            return int(size)
        return append(graph, aten.sym_size.int, *axes[formula]) if formula in axes else otherwise

    for node in list(graph.nodes):
        example = node.meta.get("val")
        with graph.inserting_before(node):
            if node.target in _RESHAPES:
                node.update_arg(1, list(map(known, example.shape, node.args[1])))
            elif isinstance(example, torch.SymInt) and example.node.expr in axes:
                node.replace_all_uses_with(known(example, node))
        for axis, size in enumerate(getattr(example, "shape", ())):
            if isinstance(size, torch.SymInt):
                axes.setdefault(size.node.expr, (node, axis))


def _divide_downwards(node: Node) -> None:
    """ONNX divides towards zero, which is the same if nothing is negative, or left over."""
    dividend, divisor = node.args
    if has_natural_operands(node):
        # Torch knows that sizes are 2 or more. The compiler must be told, to fold the quotient.
        node.update_arg(0, append(node.graph, torch.sym_max, dividend, 0))
    else:
        remainder = append(node.graph, operator.mod, dividend, divisor)
        node.update_arg(0, append(node.graph, operator.sub, dividend, remainder))


def _reject_negative_indices(node: Node) -> None:
    """ONNX would count them from the end, so they are moved beyond it."""
    position = _LOOKUPS[node.target]
    indices = node.args[position]
    is_negative = append(node.graph, aten.lt.Scalar, indices, 0)
    beyond = torch.iinfo(indices.meta["val"].dtype).max
    node.update_arg(
        position, append(node.graph, aten.masked_fill.Scalar, indices, is_negative, beyond)
    )


def _stride_through_memory(node: Node) -> None:
    """Its translation counts along its operand's axes, so that must be all the memory, in order."""
    base, shape, strides, *rest = node.args
    while (base.target is operator.getitem and is_view(base.args[0])) or is_view(base):
        base = base.args[0]
    example = base.meta["val"]
    offset = node.meta["val"].storage_offset() - example.storage_offset()
    if not isinstance(offset, int) and statically_known_true(offset == 0):
        offset = 0
    elif not isinstance(offset, int) and statically_known_true(example.storage_offset() == 0):
        offset = next(iter(rest), None)
    if not isinstance(offset, int | Node) or not is_non_overlapping_and_dense_or_false(example):
        raise Error("as_strided needs a tensor without gaps here. Call .contiguous() before it.")
    if order := memory_order(example):
        base = append(node.graph, aten.permute.default, base, order)
    node.args = (base, shape, strides, offset)


def is_view(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target.is_view
