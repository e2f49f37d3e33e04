"""Divides a graph into the groups of nodes that become kernels.

A group has one result and at most one anchor. Elementwise work after the anchor runs on each of
its elements while that is still in a register; data movement before it becomes index arithmetic.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from enum import Enum, auto

from tilewright import dtypes
from tilewright.graph.ir import Graph, Node, instantiate
from tilewright.loops import index
from tilewright.loops.memory import CACHE_LINE
from tilewright.operators.movement import broadcast, concatenate, pad, reshape, transpose
from tilewright.operators.operator import Kind
from tilewright.operators.quantisation import BYTES
from tilewright.operators.resize import resample

# Bounds the depth of a kernel's expression, and with it the time to compile one.
MOST_FUSED_NODES = 24
# OpenCL promises room for 1,024 bytes of arguments, and a tensor takes 16 there.
MOST_OPERANDS = 32
# A node is written out once for each path that leads to it, and each reshape that merges axes nests
# the divisions in its indices once more. Either could double a kernel's size every few nodes.
_MOST_PATHS, _MOST_MERGES = 16, 2
SOLITARY = (Kind.ROUTINE, Kind.CONTROL)


@dataclass(eq=False)
class Group:
    nodes: list[Node] = field(default_factory=list)  # each after its inputs; the result is last
    anchor: Node | None = None
    # Of the inputs and the result that have gaps between their rows: elements from row to row.
    pitches: dict[Node, int] = field(default_factory=dict)

    @property
    def result(self) -> Node:
        return self.nodes[-1]

    @property
    def inputs(self) -> list[Node]:
        members = set(self.nodes)
        sources = (source for node in self.nodes for source in node.inputs)
        return list(dict.fromkeys(source for source in sources if source not in members))

    @property
    def listed_pitches(self) -> list[int | None]:
        """Of the inputs, and then of the result."""
        return list(map(self.pitches.get, [*self.inputs, self.result]))

    @property
    def is_view(self) -> bool:
        return all(node.operator.kind is Kind.VIEW for node in self.nodes)


class _Reading(Enum):
    """How a group reads one of its nodes, from the most welcoming way to the least."""

    IN_STEP = auto()  # element i, for element i of the result
    ONCE = auto()  # each element about once, in some other order
    REPEATEDLY = auto()  # so it must cost nothing to compute


# The nodes that rearrange a value on its way to the group's anchor or result.
_Path = tuple[Node, ...]


def fuse(graph: Graph, most_nodes: int = MOST_FUSED_NODES) -> list[Group]:
    """The groups, in an order in which they can run."""
    groups: list[Group] = []
    membership: dict[Node | None, Group] = {}
    readings: dict[Node, _Reading] = {}
    paths: dict[Node, set[_Path]] = {}

    def host_for(node: Node) -> Group | None:
        hosts = {membership.get(user) for user in graph.users[node]}
        if len(hosts) > 1 or (group := hosts.pop()) is None:
            return None
        if group.result.operator.kind in SOLITARY or len(group.nodes) >= most_nodes:
            return None
        users = list(filter(None, graph.users[node]))
        ways = (_reading_through(user, readings[user], node) for user in users)
        readings[node] = max(ways, key=lambda way: way.value)
        paths[node] = {_extended(path, user) for user in users for path in paths[user]}
        joins = _may_join(node, readings[node], group) and _fits(node, paths[node], group)
        return group if joins and not _would_gather(node, paths[node], group) else None

    for node in reversed(graph.nodes):
        if node.operator.kind is Kind.SOURCE:
            continue
        if (group := host_for(node)) is None:
            groups.append(group := Group())
            readings[node], paths[node] = _Reading.IN_STEP, {()}
        group.nodes.append(node)
        if node.operator.kind is Kind.ANCHOR:
            group.anchor = node
        membership[node] = group
    for group in groups:
        group.nodes.reverse()
    return groups[::-1]


def _extended(path: _Path, user: Node) -> _Path:
    if user.operator.kind is Kind.ANCHOR:  # whose own loops give the indices from here on
        return ()
    return path if user.operator.kind is Kind.ELEMENTWISE else (*path, user)


def _fits(node: Node, paths: set[_Path], group: Group) -> bool:
    """Whether the kernel stays small with this node in it."""
    merges = max(sum(map(_merges_axes, (*path, node))) for path in paths)
    operands = sum(source.scalar is None for source in Group([*group.nodes, node]).inputs)
    return len(paths) <= _MOST_PATHS and merges <= _MOST_MERGES and operands <= MOST_OPERANDS


def _would_gather(node: Node, paths: set[_Path], group: Group) -> bool:
    """Whether the group would fetch it lane by lane, so slowly that a pass of its own is better."""
    if node.operator is transpose and group.anchor and group.anchor.operator is resample:
        return node is group.anchor.inputs[0]  # whose elements are each read several times
    # Relative positions are skewed like this. Each lane would divide to find out if it is padding.
    return _lengthens_rows(node) and any(_skews(step) for path in paths for step in path)


def _skews(node: Node) -> bool:
    """Whether it cuts the same elements into rows of an unrelated length."""
    if not _merges_axes(node):
        return False
    old, new = node.inputs[0].shape[-1], node.shape[-1]
    return not (index.divides(old, new) or index.divides(new, old))


def _lengthens_rows(node: Node) -> bool:
    """By padding or joining. Rows shorter than a cache line would make a slow pass too."""
    if node.operator not in (pad, concatenate) or node.shape[-1:] == node.inputs[0].shape[-1:]:
        return False
    return index.of(node.shape[-1]).high * dtypes.byte_width(node.dtype) >= CACHE_LINE


def _merges_axes(node: Node) -> bool:
    if node.operator is not reshape:
        return False
    result, _ = instantiate(reshape, node.inputs, node.attributes)
    assert result.op.body is not None
    pairs = itertools.product(result.op.body.operands, result.op.axis)
    return any(index.stride_of(position, axis) is None for position, axis in pairs)


def _reading_through(user: Node, reading: _Reading, node: Node) -> _Reading:
    match user.operator.kind:
        case Kind.VIEW:
            return reading
        case Kind.ELEMENTWISE if node.size == user.size:
            return reading
        case Kind.MOVEMENT if reading is not _Reading.REPEATEDLY and user.operator is not broadcast:
            return _Reading.ONCE
    return _Reading.REPEATEDLY


def _may_join(node: Node, reading: _Reading, group: Group) -> bool:
    match node.operator.kind:
        case Kind.ANCHOR:
            return group.anchor is None and reading is _Reading.IN_STEP
        case Kind.VIEW | Kind.MOVEMENT:
            return True
        case kind if kind in SOLITARY:
            return False
    if group.anchor and node.dtype in BYTES and any(dtypes.is_float(x.dtype) for x in node.inputs):
        return False  # another kernel's result must cross to this one, and is smallest here
    return reading is not _Reading.REPEATEDLY or not node.inputs
