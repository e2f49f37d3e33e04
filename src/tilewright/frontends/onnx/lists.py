"""Lists that decide a node's structure, where only a run tells their length or their axes.

Either has few possible outcomes, so the node is converted for each of them.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain

import numpy as np
import onnx

from tilewright.errors import Error
from tilewright.frontends.branches import for_each_outcome
from tilewright.frontends.builder import MOST_RANK, Builder, is_choice
from tilewright.frontends.ledger import NeedsSpecialising
from tilewright.frontends.onnx.converters.indexing import take
from tilewright.frontends.onnx.model import OnnxNode
from tilewright.frontends.values import Plain, Value
from tilewright.graph.ir import INPUT, Node, constant
from tilewright.graph.sizes import size_values
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Size

_MOST_AXES = 6  # of a tensor whose shape has an open length
_WITH_ORDERED_AXES = ("Slice", "Pad")


def for_each_list(
    build: Builder,
    node: OnnxNode,
    operands: Sequence[Plain],
    convert: Callable[[Sequence[Plain]], Sequence[Value]],
) -> Sequence[Value]:
    """`convert(operands)`, with lists of known lengths and with constant axes."""
    if not operands or not isinstance(x := operands[0], Node):
        return convert(operands)
    roles = _roles(node.operator, node.opset)
    fitted, open_axes = list(operands), None
    for number, (role, given) in enumerate(zip(roles, operands, strict=False)):
        if not isinstance(given, Node) or given.data is not None:
            continue
        if given.rank == 1 and not isinstance(given.size, int):
            if lengths := _possible_lengths(node, role, x.rank):
                given = fitted[number] = _with_length(build, given, lengths, role)
        if role == "indices" and node.operator in ("GatherND", "ScatterND") and given.rank:
            fitted[number] = _with_length(build, given, range(1, x.rank + 1), "coordinates")
        if role in ("axes", "axis") and _needs_a_run(build, given):
            open_axes = number, build.values(given, role), given.shape
    if open_axes is None:
        return convert(fitted)
    position, values, shape = open_axes

    def with_axes() -> Sequence[Value]:
        axes = _decided_axes(build, node.operator, values, x.rank)
        fitted[position] = constant(np.array(axes, np.int64).reshape([-1] * len(shape)))
        return convert(list(fitted))

    return for_each_outcome(build, with_axes)


@cache
def _roles(operator: str, opset: int) -> list[str]:
    """ONNX's names for the inputs."""
    is_standard = onnx.defs.has(operator, opset)
    return (
        [each.name for each in onnx.defs.get_schema(operator, opset).inputs] if is_standard else []
    )


def _possible_lengths(node: OnnxNode, role: str, rank: int) -> Sequence[int]:
    match node.operator, role:
        case ("Reshape" | "Expand", "shape") | ("ConstantOfShape", _) | ("Unsqueeze", "axes"):
            return range(max(rank, _MOST_AXES) + 1)
        case (_, "axes") | ("Slice", "starts" | "ends" | "steps"):
            return range(rank + 1)
        case "Pad", "pads":
            return range(0, 2 * rank + 1, 2) if any(node.inputs[3:]) else [2 * rank]
        case "Tile", "repeats":
            return [rank]
        case "Resize" | "Upsample", "scales" | "sizes":
            count = len(node.attributes.get("axes", range(rank)))
            return [0, count] if len(node.inputs) > 3 and all(node.inputs[2:]) else [count]
        case "Split", "split":
            return [len(node.outputs)]
    return ()


def _with_length(build: Builder, x: Node, lengths: Sequence[int], role: str) -> Node:
    """With a constant size on its last axis."""
    if isinstance(size := x.shape[-1], int):
        return x
    if is_choice(size) or not lengths:
        return take(build, x, x.rank - 1, 0, build.fixed(size, f"number of {role}"))
    known = (length for length in lengths if build.are_equal(size, length))
    decided = (length for length in lengths[:-1] if build.decide(index.equal(size, length)))
    length = next(chain(known, decided), lengths[-1])
    build.require_equal(size, length, f"the given and the needed number of {role},")
    return take(build, x, x.rank - 1, 0, length)


def _needs_a_run(build: Builder, axes: Node) -> bool:
    """Axes that the caller passes are left to specialising, which gives the best code."""
    if not isinstance(axes.size, int) or axes.size > MOST_RANK:
        return False
    if (values := size_values(axes)) is not None:
        return not all(map(is_choice, values))
    if axes.operator is INPUT and isinstance(build.obstacle(axes, ""), NeedsSpecialising):
        return False
    return build.folded(axes) is None


def _decided_axes(build: Builder, operator: str, values: Sequence[Size], rank: int) -> list[int]:
    rank += len(values) if operator == "Unsqueeze" else 0
    for value in values:
        is_inside = index.less(-rank - 1, value) & index.less(value, rank)
        build.require(is_inside, f"its axes to be in range for {rank} axes")

    def is_among(axis: int, candidates: Sequence[Size]) -> bool:
        spellings = (index.equal(value, n) for value in candidates for n in (axis, axis - rank))
        return build.decide(arithmetic.any_of(spellings))

    if len(values) < 2 or operator in _WITH_ORDERED_AXES:
        return [next((a for a in range(rank - 1) if is_among(a, [v])), rank - 1) for v in values]
    # Sets are far fewer than lists.
    axes = [axis for axis in range(rank) if is_among(axis, values)]
    if not (len(values) if operator == "Unsqueeze" else 1) <= len(axes) <= len(values):
        raise Error("its axes repeat")
    return axes
