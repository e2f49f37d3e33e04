"""Constant folding and common subexpressions."""

from collections.abc import Hashable

from tilewright.errors import Error
from tilewright.graph.ir import INPUT, Graph, Node, constant, instantiate
from tilewright.graph.rewrite import Rewriter, rewrite
from tilewright.operators.operator import Kind
from tilewright.tensors.evaluate import evaluate
from tilewright.tensors.tensor import in_dependency_order, size_variables

# A result beyond both limits is cheaper to compute in each run than to store.
_MOST_GROWTH = 4
_ALWAYS_FOLDED = 1 << 18
_MOST_COMPARED = 1024


def fold_constant(node: Node, _: Rewriter | None = None) -> Node | None:
    """Evaluate a node whose inputs are constants, from its operator's own formula."""
    arrays = [source.data for source in node.inputs if source.data is not None]
    has_formula = node.operator.kind not in (Kind.SOURCE, Kind.ROUTINE, Kind.CONTROL)
    if not has_formula or len(arrays) < len(node.inputs):
        return None
    limit = max(_ALWAYS_FOLDED, _MOST_GROWTH * sum(array.size for array in arrays))
    if not all(isinstance(size, int) for size in node.shape) or node.size > limit:
        return None
    result, placeholders = instantiate(node.operator, node.inputs, node.attributes)
    if size_variables(in_dependency_order([result])):
        return None
    try:
        return constant(evaluate(result, dict(zip(placeholders, arrays, strict=True))), node.name)
    except Error as error:
        raise Error(f"Node {node.name!r}: {error}.") from None


def fold_constants(graph: Graph) -> Graph:
    return rewrite(graph, fold_constant)


def merge_common_subexpressions(graph: Graph) -> Graph:
    seen: dict[Hashable, Node] = {}

    def merge(node: Node, _: Rewriter) -> Node | None:
        key: Hashable = (node.operator, node.inputs, repr(node.attributes))
        if node.data is not None and node.data.size <= _MOST_COMPARED:
            key = (node.shape, node.dtype, node.data.tobytes())
        elif node.is_constant or node.operator is INPUT:
            return None
        return seen.setdefault(key, node)

    return rewrite(graph, merge)
