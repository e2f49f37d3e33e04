"""Sequences and optionals."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import onnx

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.frontends import sequences
from tilewright.frontends.branches import for_each_outcome
from tilewright.frontends.builder import Builder, normal_axis
from tilewright.frontends.iteration import Iteration, loop
from tilewright.frontends.onnx.converters.indexing import concatenate, take
from tilewright.frontends.onnx.converters.segments import joined_along, split_along
from tilewright.frontends.onnx.converters.shapes import squeeze, unsqueeze
from tilewright.frontends.onnx.registry import Subgraph, converts
from tilewright.frontends.onnx.tensors import dtype_name
from tilewright.frontends.sequences import Listed, Packed, cut, joined, packed
from tilewright.frontends.values import Plain, Value, resolved
from tilewright.graph.ir import Node
from tilewright.graph.sizes import size_tensor, tensor_of_sizes
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Size
from tilewright.operators import elementwise, movement

AnySequence = Listed | Packed

# Each item of a listed sequence may become a kernel, so longer ones are packed.
_MOST_LISTED = 256


@converts("Identity", keeps_types=True)
def _identity(build: Builder, x: Plain) -> list[Value]:
    return [x]


@converts("Optional", keeps_types=True)
def _optional(
    build: Builder, content: Plain = None, *, type: onnx.TypeProto | None = None
) -> list[Value]:
    return [content]


@converts("OptionalHasElement", keeps_types=True)
def _has_element(build: Builder, optional: Plain = None) -> Node:
    return build.scalar(optional is not None, dtypes.BOOL)


@converts("OptionalGetElement", keeps_types=True)
def _get_element(build: Builder, optional: Plain) -> list[Value]:
    if optional is None:
        raise Error("its optional is empty")
    return [optional]


@converts("SequenceEmpty", keeps_types=True)
def _empty(build: Builder, *, dtype: int = 1) -> list[Value]:
    return [Listed(dtypes.canonical(dtype_name(dtype)), ())]


@converts("SequenceConstruct", keeps_types=True)
def _construct(build: Builder, *items: Node) -> list[Value]:
    return [_listed(items[0].dtype, items)]


def _listed(dtype: str, items: Sequence[Node]) -> Listed:
    if other := next((item.dtype for item in items if item.dtype != dtype), None):
        raise Error(f"a sequence of {dtype} cannot hold {other}")
    return Listed(dtype, tuple(items))


@converts("SequenceLength", keeps_types=True)
def _length(build: Builder, sequence: AnySequence) -> Node:
    return tensor_of_sizes((sequence.length,), (), "int64", build.name)


def _position(build: Builder, given: Node, length: Size, stop: Size) -> Size:
    """From 0 to before `stop`. A negative one counts from the end."""
    (position,) = build.values(build.reshape(given, ()), "position")
    is_inside = index.less(-length - 1, position) & index.less(position, stop)
    need = f"the position {build.text(position)} to be in range for {build.text(length)} tensors"
    build.require(is_inside, need)
    forward = arithmetic.select(index.less(position, 0), position + length, position)
    return build.natural(forward, "position")


@converts("SequenceAt", keeps_types=True)
def _at(build: Builder, sequence: AnySequence, position: Node) -> Sequence[Value]:
    return [_item(build, sequence, _position(build, position, sequence.length, sequence.length))]


def _item(build: Builder, sequence: AnySequence, position: Size) -> Value:
    if isinstance(sequence, Listed) and isinstance(position, int):
        return sequence.items[position]
    whole = packed(build, sequence)
    shape = sequences.item_shape(build, whole, position)
    return for_each_outcome(build, lambda: [sequences.item(build, whole, position, shape())])[0]


@converts("SequenceInsert", keeps_types=True)
def _insert(
    build: Builder, sequence: AnySequence, item: Node, position: Node | None = None
) -> list[Value]:
    length = sequence.length
    at = length if position is None else _position(build, position, length, length + 1)
    return [_spliced(build, sequence, at, at, [item])]


@converts("SequenceErase", keeps_types=True)
def _erase(build: Builder, sequence: AnySequence, position: Node | None = None) -> list[Value]:
    at = _position(build, position or build.scalar(-1, "int64"), sequence.length, sequence.length)
    return [_spliced(build, sequence, at, at + 1, [])]


def _spliced(
    build: Builder, sequence: AnySequence, start: Size, stop: Size, items: Sequence[Node]
) -> AnySequence:
    """With `items` in place of those from `start` to before `stop`."""
    new = _listed(sequence.dtype, items)
    if isinstance(sequence, Listed) and isinstance(start, int) and isinstance(stop, int):
        return replace(sequence, items=sequence.items[:start] + new.items + sequence.items[stop:])
    old = packed(build, sequence)
    before, after = cut(build, old, 0, start), cut(build, old, stop, old.length)
    return joined(build, [before, packed(build, new), after])


@converts("SequenceMap", keeps_types=True)
def _map(
    build: Builder, first: AnySequence, *others: Node | AnySequence, body: Subgraph
) -> Sequence[Value]:
    for other in others:
        if not isinstance(other, Node):
            build.require_equal(other.length, first.length, "the lengths")

    def step(iteration: Node, *results: AnySequence) -> Iteration:
        (position,) = build.read_sizes(iteration)
        items = body(*(x if isinstance(x, Node) else _item(build, x, position) for x in inputs))
        return Iteration([_appended(build, *pair) for pair in zip(results, items, strict=True)])

    inputs = [x if isinstance(x, Node) else packed(build, x) for x in (first, *others)]
    empty = [Listed(dtypes.canonical(info.dtype), ()) for info in body.outputs]
    return loop(build, first.length, empty, step)[0]


def _appended(build: Builder, sequence: AnySequence, value: Value) -> Value:
    def append() -> list[Value]:
        if not isinstance(item := resolved(build, value), Node):
            raise Error("its body must give tensors")
        return _insert(build, sequence, item)

    return for_each_outcome(build, append)[0]


@converts("SplitToSequence", keeps_types=True)
def _split(
    build: Builder, x: Node, split: Node | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Value]:
    axis, keeps_axis = normal_axis(axis, x.rank), True
    size = x.shape[axis]
    if split is not None and split.rank:
        count, lengths = split.size, build.reshape(split, (split.size,))
        is_filled = split.operator is movement.broadcast
        common = split.inputs[0].scalar if is_filled else None
    else:
        (step,) = (1,) if split is None else build.values(split, "split")
        build.require(index.less(0, step), "parts of a positive size")
        count = build.natural(index.ceil_divide(size, step), "number of parts")
        lengths, common = _even_lengths(build, size, step, count), 1 if step == 1 else None
        # ONNX ignores keepdims beside a split. PyTorch's unbind needs what ONNX Runtime does.
        keeps_axis = bool(keepdims) or not build.decide(index.equal(step, 1))
    if not isinstance(count, int) or count > _MOST_LISTED:
        return [split_along(build, x, axis, lengths, common, keeps_axis)]
    sizes = [build.natural(length, "part") for length in build.values(lengths, "split")]
    build.require_equal(index.plain(index.total(sizes)), size, "the parts' sum and the size,")
    starts = accumulate(sizes, initial=0)
    items = [take(build, x, axis, start, own) for start, own in zip(starts, sizes, strict=False)]
    items = items if keeps_axis else [squeeze(build, item, axes=[axis]) for item in items]
    return [Listed(x.dtype, tuple(items))]


def _even_lengths(build: Builder, size: Size, step: Size, count: Size) -> Node:
    """The last part takes what is left."""
    whole, most = (size_tensor(value) for value in (size, step))
    starts = build(elementwise.multiply, build(movement.positions, size=count, dtype="int64"), most)
    return build(elementwise.minimum, build(elementwise.subtract, whole, starts), most)


@converts("ConcatFromSequence", keeps_types=True)
def _concatenate(
    build: Builder, sequence: AnySequence, *, axis: int, new_axis: int = 0
) -> Sequence[Value]:
    build.require(index.less(0, sequence.length), "a sequence that is not empty")
    if isinstance(sequence, Listed):
        items = [unsqueeze(build, x, axes=(axis,)) if new_axis else x for x in sequence.items]
        return [concatenate(build, *items, axis=axis)]
    shape = sequences.item_shape(build, sequence, 0)
    return for_each_outcome(
        build, lambda: [joined_along(build, sequence, shape(), axis, bool(new_axis))]
    )
