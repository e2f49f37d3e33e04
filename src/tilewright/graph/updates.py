"""Recognises the outputs that are an input with a few rows written into it."""

from dataclasses import dataclass

from tilewright import dtypes
from tilewright.graph.ir import Graph, Node
from tilewright.loops import index
from tilewright.loops.expr import Size
from tilewright.operators import elementwise, movement
from tilewright.operators.attention import update_cache
from tilewright.operators.scatter import overwrite

_CACHE_AXIS = 2  # of `update_cache`


@dataclass(frozen=True)
class Update:
    node: Node  # whose first operand is the old tensor

    @property
    def axis(self) -> int:
        return self.node.attributes.get("axis", _CACHE_AXIS)

    @property
    def overwrites(self) -> bool:
        """Whether the rows go where the data says, and not just to the end."""
        return self.node.operator is not movement.concatenate

    @property
    def count(self) -> Size:
        """The most rows that it writes."""
        parts = self.node.inputs[1:2] if self.overwrites else self.node.inputs[1:]
        return index.plain(index.total(part.shape[self.axis] for part in parts))


def update_of(past: Node, present: Node, graph: Graph) -> Update | None:
    """How `present` comes of `past`, if that can be done in place."""
    node = respellings(present, past.dtype)[-1]
    if node.operator not in (movement.concatenate, update_cache, overwrite):
        return None
    if past not in (path := respellings(node.inputs[0], past.dtype)):
        return None
    update, path = Update(node), path[: path.index(past) + 1]
    # Another reader of the old rows might come too late.
    is_shared = any(len(graph.users[step]) > 1 for step in path)
    return None if update.overwrites and is_shared else update


def respellings(node: Node, dtype: str) -> list[Node]:
    """The node, and those behind it that would be the same once stored as `dtype`."""
    # The importer computes on 16-bit floats in float32.
    types = {dtype, "float32"} if dtype in dtypes.HALVES else {dtype}
    path = [node]
    while _keeps_places(path[-1]) and path[-1].inputs[0].dtype in types:
        path.append(path[-1].inputs[0])
    return path


def _keeps_places(node: Node) -> bool:
    if node.operator is movement.reshape:
        return node.shape == node.inputs[0].shape
    return node.operator in (movement.assume_shape, elementwise.cast)
