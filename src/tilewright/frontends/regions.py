"""What branches and loops share: passing sizes that vary into and out of their graphs."""

from collections.abc import Iterable, Sequence

from tilewright.dtypes import BOOL
from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.ledger import Scope
from tilewright.graph.ir import Node
from tilewright.graph.sizes import tensor_of_sizes
from tilewright.loops.expr import Shape

# A tensor's number, and one of its axes. A size that varies travels as one more tensor's element.
Dimension = tuple[int, int]


def as_flag(build: Builder, node: object) -> Node:
    if not isinstance(node, Node) or node.dtype != BOOL:
        raise Error(f"its condition must be a bool, not {getattr(node, 'dtype', 'a sequence')}")
    build.require_equal(node.size, 1, "its condition's element count")
    return build.reshape(node, ())


def numbered(nodes: Iterable[Node]) -> dict[str, Node]:
    return {str(number): node for number, node in enumerate(nodes)}


def differences(first: Sequence[Node], second: Sequence[Node]) -> Iterable[Dimension]:
    for number, (one, other) in enumerate(zip(first, second, strict=True)):
        yield from ((number, a) for a in range(one.rank) if one.shape[a] != other.shape[a])


def own_sizes(nodes: Sequence[Node], scope: Scope) -> Iterable[Dimension]:
    """The dimensions that mean nothing outside the scope."""
    for number, node in enumerate(nodes):
        yield from ((number, axis) for axis, size in enumerate(node.shape) if scope.owns(size))


def sizes_at(nodes: Sequence[Node], dimensions: Sequence[Dimension]) -> Node:
    sizes = tuple(nodes[number].shape[axis] for number, axis in dimensions)
    return tensor_of_sizes(sizes, (len(sizes),), "int64")


def shapes_with(
    build: Builder, nodes: Sequence[Node], dimensions: Sequence[Dimension], sizes: Node
) -> list[Shape]:
    """The nodes' shapes, with those dimensions read from the start of `sizes`."""
    read = dict(zip(dimensions, build.read_sizes(sizes), strict=False))
    return [
        tuple(read.get((number, axis), size) for axis, size in enumerate(node.shape))
        for number, node in enumerate(nodes)
    ]
