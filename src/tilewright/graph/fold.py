"""Constant folding and common subexpressions."""

from collections.abc import Hashable
from dataclasses import replace

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.graph.ir import INPUT, Graph, Node, constant, instantiate
from tilewright.graph.rewrite import Rewriter, rewrite
from tilewright.operators.operator import Kind
from tilewright.tensors.evaluate import elements_touched, evaluate
from tilewright.tensors.tensor import in_dependency_order, size_variables

# A result beyond both limits is cheaper to compute in each run than to store.
_MOST_GROWTH = 4
_ALWAYS_FOLDED = 1 << 18
# NumPy writes out every window of a convolution, so past this a kernel does the work far better.
_MOST_REREADING = 64
# All folding together may add this much, and widen each of the model's bytes to a float64.
_SPARE_BYTES, _MOST_WIDENING = 128 << 20, 8
_MOST_COMPARED = 1024


def with_folding_room(graph: Graph) -> Graph:
    """For a whole model: the graphs inside it share that room."""
    graphs, sizes = [graph], {}
    for node in (node for inner in graphs for node in inner.nodes):
        graphs += (region.graph for region in node.attributes.get("regions", ()))
        sizes[node] = 0 if node.data is None else node.data.nbytes
    return replace(graph, folding_room=_SPARE_BYTES + _MOST_WIDENING * sum(sizes.values()))


def fold_constant(node: Node, rewriter: Rewriter | None = None) -> Node | None:
    """Evaluate a node whose inputs are constants, from its operator's own formula."""
    arrays = [source.data for source in node.inputs if source.data is not None]
    has_formula = node.operator.kind not in (Kind.SOURCE, Kind.ROUTINE, Kind.CONTROL)
    if not has_formula or len(arrays) < len(node.inputs):
        return None
    given, size = sum(array.size for array in arrays), node.size
    is_known = all(isinstance(length, int) for length in node.shape)
    if not (is_known and isinstance(size, int)) or size > max(_ALWAYS_FOLDED, _MOST_GROWTH * given):
        return None
    result, placeholders = instantiate(node.operator, node.inputs, node.attributes)
    if result.op.body is None or size_variables(in_dependency_order([result])):
        return None
    if elements_touched(result) > _MOST_REREADING * max(_ALWAYS_FOLDED, given + size):
        return None
    if rewriter and not rewriter.makes_room(size * dtypes.byte_width(node.dtype), node.inputs):
        return None
    try:
        return constant(evaluate(result, dict(zip(placeholders, arrays, strict=True))), node.name)
    except MemoryError:
        return None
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
