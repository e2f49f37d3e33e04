"""Lets a tensor live inside another's memory, so that joining and slicing copy nothing.

    y = concatenate(relu(a), b)    relu's kernel writes its part of y, and one more copies b there
    s = slice(y)                   has no kernel: its readers find it in y

This follows fusion and changes no group that computes, so tuning records apply either way.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, groupby

from tilewright import dtypes
from tilewright.graph.fusion import SOLITARY, Group
from tilewright.graph.ir import Node, apply
from tilewright.loops import index
from tilewright.loops.expr import Shape, Size
from tilewright.loops.memory import CACHE_LINE, CACHE_WAY_BYTES
from tilewright.operators.elementwise import cast
from tilewright.operators.movement import assume_shape, concatenate, reshape, slice_, transpose
from tilewright.operators.operator import replace_at


@dataclass(frozen=True)
class Home:
    """Where a tensor lies in the memory of `whole`. Distances count elements."""

    whole: Node
    offset: Size = 0
    pitch: int | None = None  # from each row to the next, if there are gaps between them


def share_memory(
    groups: Sequence[Group],
    owners: Mapping[Node, Node],
    outputs: Set[Node],
    may_share: Callable[[Node], bool],
) -> tuple[list[Group], dict[Node, Home]]:
    """The groups that are left to run, and the home of each tensor that lives in another.

    `owners` has the tensor behind each view. The `outputs` have memory of their own, and only
    the tensors that `may_share` accepts take part.
    """
    planner = _Planner(groups, owners, outputs, may_share)
    # A concatenation needs its own home before its parts get theirs, and a slice its source's.
    joined = [planner.joined(group) for group in reversed(groups)]
    left = [group for some in reversed(joined) for group in some if not planner.drops_slice(group)]
    return list(map(planner.with_pitches, left)), planner.homes


class _Planner:
    def __init__(
        self,
        groups: Sequence[Group],
        owners: Mapping[Node, Node],
        outputs: Set[Node],
        may_share: Callable[[Node], bool],
    ) -> None:
        self.homes: dict[Node, Home] = {}
        self._owners, self._outputs, self._may_share = owners, outputs, may_share
        self._computed = {g.result for g in groups if g.result.operator.kind not in SOLITARY}
        self._gapless = {owner for view, owner in owners.items() if _changes_rows(view, owner)}
        self._gapless |= {owners.get(node, node) for group in groups for node in _gapless_in(group)}

    def joined(self, group: Group) -> list[Group]:
        """What is left of a group once the parts of its concatenation are computed in place."""
        whole = group.result
        if whole.operator is not concatenate or not self._may_share(whole):
            return [group]
        axis = whole.attributes["axis"]
        parts = list(_with_splits_undone(whole.inputs, axis))
        homes = list(map(partial(self._inside, whole), _corners(parts, axis), parts))
        if not all(homes) or not all(map(self._may_share, parts)):
            return [group]
        copies = {}
        for part, home in zip(parts, filter(None, homes), strict=True):
            source = self._behind(part)
            if (home.pitch and _changes_rows(part, source)) or not self._moves(source, home):
                copies[apply(cast, part, name=whole.name, dtype=part.dtype)] = home
        if len(copies) == len(parts):
            return [group]
        self.homes |= copies
        return [Group(_leading_to(copy, group)) for copy in copies]

    def drops_slice(self, group: Group) -> bool:
        """Whether the group is a slice that can be read where it lies."""
        node = group.result
        if group.nodes[:-1] or not _is_box(node):
            return False
        (source,) = node.inputs
        # Other memory, such as a stream's cache or a loop's state, may be overwritten or moved.
        if self._owners.get(source, source) not in self._computed or not self._may_share(source):
            return False
        home = self._inside(source, node.attributes["starts"], node)
        return home is not None and self._moves(node, home)

    def with_pitches(self, group: Group) -> Group:
        homes = {node: self._home(node) for node in (*group.inputs, group.result)}
        return replace(group, pitches={n: home.pitch for n, home in homes.items() if home.pitch})

    def _home(self, node: Node) -> Home:
        owner = self._owners.get(node, node)
        return self.homes.get(owner, Home(owner))

    def _inside(self, whole: Node, corner: Shape, part: Node) -> Home | None:
        """None unless the part's rows are a fixed distance apart."""
        home = self._home(whole)
        pitch = home.pitch or whole.shape[-1]
        strides = index.dense_strides((*whole.shape[:-1], pitch))
        offset = index.plain(home.offset + index.total(map(index.multiply, corner, strides)))

        def fits(row: Size) -> bool:
            own = index.dense_strides((*part.shape[:-1], row))
            return all(n == 1 or a == b for n, a, b in zip(part.shape, own, strides, strict=True))

        if fits(part.shape[-1]):
            return Home(home.whole, offset)
        if isinstance(part.shape[-1], int) and isinstance(pitch, int) and fits(pitch):
            return Home(home.whole, offset, pitch)
        return None

    def _behind(self, part: Node) -> Node:
        """The earliest tensor from which views, and transposes that cancel, lead to the part."""
        node, order = part, list(range(part.rank))
        while node not in self._computed and node.inputs and self._may_share(node.inputs[0]):
            if node.operator is transpose:
                order = [node.attributes["order"][axis] for axis in order]
            elif node.operator is reshape and node is part:
                order = list(range(node.inputs[0].rank))
            elif node.operator is not assume_shape:
                break
            (node,) = node.inputs
            part = node if order == sorted(order) else part
        return part

    def _moves(self, node: Node, home: Home) -> bool:
        """Gives the tensor that home, if it may have it and gains by it."""
        is_free = node in self._computed and node not in self._outputs and node not in self.homes
        fits = self._may_share(node) and not (home.pitch and node in self._gapless)
        if moves := is_free and fits and _suits_caches(node, home):
            self.homes[node] = home
        return moves


def _suits_caches(node: Node, home: Home) -> bool:
    """Stretches shorter than a line would waste most of each one that a kernel touches."""
    width = dtypes.byte_width(node.dtype)
    if home.pitch and home.pitch * width % CACHE_WAY_BYTES == 0:
        return False
    return index.of(node.shape[-1] if home.pitch else node.size).high * width >= CACHE_LINE


def _gapless_in(group: Group) -> list[Node]:
    """Routines and inner graphs know of no gaps, and rows of another length would have to divide
    to find them."""
    reshapes = any(n.operator is reshape and _changes_rows(n, *n.inputs) for n in group.nodes)
    if reshapes or group.result.operator.kind in SOLITARY:
        return [*group.inputs, group.result]
    return [group.result] if _changes_rows(group.result, group.anchor or group.result) else []


def _changes_rows(view: Node, source: Node) -> bool:
    return view.shape[-1:] != source.shape[-1:]


def _is_box(node: Node) -> bool:
    return node.operator is slice_ and set(node.attributes["steps"]) == {1}


def _corners(parts: Sequence[Node], axis: int) -> list[Shape]:
    """Where each part begins, if they lie side by side."""
    starts = accumulate((part.shape[axis] for part in parts[:-1]), initial=0)
    return [replace_at((0,) * parts[0].rank, axis, start) for start in starts]


def _with_splits_undone(parts: Sequence[Node], axis: int) -> Iterator[Node]:
    """Neighbours that are all the slices of one tensor, in order, are that tensor."""
    for source, neighbours in groupby(parts, lambda p: p.inputs[0] if _is_box(p) else None):
        slices = list(neighbours)
        if source is not None and len(set(slices)) > 1:
            shape = replace_at(slices[0].shape, axis, index.total(s.shape[axis] for s in slices))
            starts = [part.attributes["starts"] for part in slices]
            if shape == source.shape and starts == _corners(slices, axis):
                slices = [source]
        yield from slices


def _leading_to(copy: Node, group: Group) -> list[Node]:
    """The copy, after the moves of the group that its part comes from."""
    nodes = [copy]
    while nodes[0].inputs and nodes[0].inputs[0] in group.nodes:
        nodes.insert(0, nodes[0].inputs[0])
    return nodes
