"""A model that keeps its caches in a stream's buffers, and writes only the new rows there.

present = concatenate(past, new)    becomes    written = append_rows(buffer, new)
                                               present = slice(written)
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from tilewright.dtypes import BOOL
from tilewright.errors import Error
from tilewright.frontends.branches import branch
from tilewright.frontends.builder import Builder
from tilewright.frontends.model import Model
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.converters.indexing import take
from tilewright.frontends.values import Value, carried, common_form, put_together, taken_apart
from tilewright.graph.ir import INPUT, Graph, Node, Streaming, constant
from tilewright.graph.rewrite import Rewriter, rewrite
from tilewright.graph.sizes import size_tensor, tensor_of_sizes
from tilewright.graph.updates import Update, update_of
from tilewright.loops import index
from tilewright.loops.expr import Shape, Size
from tilewright.operators import elementwise, movement
from tilewright.operators.attention import in_range, update_cache
from tilewright.operators.caches import append_rows, place_rows
from tilewright.operators.operator import replace_at
from tilewright.runtime.program import TensorInfo
from tilewright.runtime.state import NEW_LENGTH, STREAM_SIZES, Cache, State


@dataclass(frozen=True, eq=False)
class StatefulModel(Model):
    """Its signature has the swapped tensors, but neither the caches nor the switch."""

    original: Model
    plan: State
    switch: TensorInfo | None  # the input that tells a merged decoder's later runs from its first
    is_last_position_only: bool = False  # of each output with 3 axes, only [:, -1:, :] is computed

    @property
    def state(self) -> State:
        return self.plan

    def convert(self, build: Builder, inputs: Sequence[Any]) -> Mapping[str, Value]:
        return _Conversion(self, build, inputs).outputs()


class _Conversion:
    def __init__(self, model: StatefulModel, build: Builder, inputs: Sequence[Any]) -> None:
        self.model, self.state, self.build, self.inputs = model, model.plan, build, inputs
        self.length, capacity, entries = map(build.given_size, STREAM_SIZES)
        self.given = dict(zip((info.name for info in model.graph.inputs), inputs, strict=True))
        self.buffers, self.marks, self.saved = {}, {}, {}
        for cache in self.state.caches:
            shape = self._first_shape(cache)
            shape = replace_at(shape, cache.axis, capacity) if cache.grows else shape
            self.buffers[cache] = Node(INPUT, shape, cache.dtype, cache.input)
        for cache in self.state.journaled:
            width = index.plain(index.product(self.buffers[cache].shape[cache.axis + 1 :]))
            self.marks[cache] = Node(INPUT, (entries,), "int64", f"marks of {cache.input}")
            self.saved[cache] = Node(INPUT, (entries, width), cache.dtype, f"saved {cache.input}")
        self.constants = dict(model.graph.constants)
        self.names: list[str] = []  # of the outputs
        self.most_rows: list[Size] = [0]
        self.most_entries: list[Size] = [0]

    def outputs(self) -> dict[str, Value]:
        build = self.build
        if self.model.switch is None:
            values: Sequence[Value] = _Run(self, is_first=False).outputs()
        else:
            # As nodes, so that both sides share one copy of each weight.
            arrays = {k: v for k, v in self.constants.items() if isinstance(v, np.ndarray)}
            self.constants |= {name: constant(array, name) for name, array in arrays.items()}
            is_first = tensor_of_sizes((index.equal(self.length, 0),), (), BOOL, NEW_LENGTH)
            sides = (partial(self._side, is_first=side) for side in (True, False))
            values = branch(build, is_first, *sides)
        buffers = (*self.buffers.values(), *self.marks.values(), *self.saved.values())
        rows, entries = (
            reduce(index.maximum, dict.fromkeys(sizes))
            for sizes in (self.most_rows, self.most_entries)
        )
        build.streaming = Streaming(self.state, buffers, rows, entries)
        return dict(zip(self.names, values, strict=True))

    def _side(self, is_first: bool) -> list[Value]:
        return _Run(self, is_first).outputs()

    def shape_of(self, name: str) -> Shape:
        """Of an input, which may have been bound since the plan was made."""
        return (self.given[name] if name in self.given else self.model.graph.constants[name]).shape

    def _first_shape(self, cache: Cache) -> Shape:
        sizes = {s: self.shape_of(name)[axis] for s, (name, axis) in self.state.sources.items()}
        return tuple(size if isinstance(size, int) else sizes[size] for size in cache.shape)


class _Run:
    """One conversion of the original model. A merged decoder has one for its first run too."""

    def __init__(self, whole: _Conversion, is_first: bool) -> None:
        self._whole, self._build, self._is_first = whole, whole.build, is_first
        self._length: Size = 0 if is_first else whole.length
        self._lengths: list[Size] = []  # of the growing caches, after the run
        self._writes: list[Node] = []
        self._declared = {info.name: info for info in whole.model.original.graph.inputs}

    def outputs(self) -> list[Value]:
        whole, build = self._whole, self._build
        pasts = {cache: self._past(cache) for cache in whole.state.caches}
        values = self._written(pasts, dict(self._converted(pasts)))
        for tensor in whole.state.swapped:
            values[tensor.output] = self._fitted(values.pop(tensor.output), tensor.input)
        if whole.state.tokens and not self._lengths:  # only swapped tensors grow
            count = whole.shape_of(whole.state.tokens)[1]
            self._lengthen(count, index.plain(self._length + count))
        length, *others = self._lengths or [1]
        for other in others:
            build.require_equal(length, other, "the lengths of the caches,")
        values[NEW_LENGTH] = size_tensor(length)
        whole.names = list(values)
        return list(values.values())

    def _past(self, cache: Cache) -> Node:
        build, buffer = self._build, self._whole.buffers[cache]
        build.name = cache.input
        if cache.grows:
            buffer = take(build, buffer, cache.axis, 0, self._length)
        elif self._is_first and not cache.overwrites:
            buffer = build(movement.broadcast, build.scalar(0, cache.dtype), shape=buffer.shape)
        return cast(build, buffer, self._declared[cache.input].dtype)

    def _converted(self, pasts: Mapping[Cache, Node]) -> Mapping[str, Value]:
        whole, model = self._whole, self._whole.model
        added = {cache.input: past for cache, past in pasts.items()}
        if switch := model.switch:
            flag = np.full((1,) * len(switch.shape), not self._is_first)
            added[switch.name] = constant(flag, switch.name)
        signature = replace(
            model.graph,
            inputs=(*model.graph.inputs, *(self._declared[name] for name in added)),
            outputs=model.original.graph.outputs,
            constants=whole.constants,
        )
        original = replace(model.original, graph=signature)
        return original.convert(self._build, [*whole.inputs, *added.values()])

    def _written(self, pasts: Mapping[Cache, Node], values: dict[str, Value]) -> dict[str, Value]:
        """The outputs that are no caches, from a graph that writes those in place."""
        build, scope = self._build, self._build.scopes[-1]
        presents = {cache: _tensor(values.pop(cache.output), cache.output) for cache in pasts}
        packed = _Packed(build, {name: self._trimmed(name, x) for name, x in values.items()})
        graph = replace(scope.graph((), packed.nodes), effects=tuple(presents.values()))
        found = {cache: update_of(pasts[cache], presents[cache], graph) for cache in pasts}
        # A rewritten node keeps its serial.
        caches = {
            update.node.serial: cache
            for cache, update in found.items()
            if update and (update.axis, update.overwrites) == (cache.axis, cache.overwrites)
            if cache.grows or cache.overwrites
        }
        updated = set(caches.values())

        def write_in_place(node: Node, _: Rewriter) -> Node | None:
            cache = caches.pop(node.serial, None)
            return self._updated(cache, Update(node)) if cache else None

        graph = rewrite(graph, write_in_place, _shorten_before_widening, _renumber)
        for cache, present in zip(pasts, graph.effects, strict=True):
            if cache not in updated:
                self._take_over(cache, present)
        scope.definitions[:] = graph.definitions
        scope.effects += self._writes
        return packed.unpacked(graph)

    def _trimmed(self, name: str, value: Value) -> Value:
        is_wanted = self._whole.model.is_last_position_only and name not in self._whole.state.hidden
        if not (is_wanted and isinstance(value, Node) and value.rank == 3):
            return value
        self._build.name = name
        self._build.require(index.of(value.shape[1]) > 0, "at least one position")
        return take(self._build, value, 1, index.plain(value.shape[1] - 1), 1)

    def _updated(self, cache: Cache, update: Update) -> Node:
        """What the update's readers get."""
        build, node = self._build, update.node
        build.name = node.name
        if update.overwrites:
            written = self._placed(cache, update)
        else:
            _, first, *others = node.inputs
            rows = build.concatenate([first, *others], cache.axis) if others else first
            written = self._appended(cache, rows)
        if cache.grows:
            written = take(build, written, cache.axis, 0, node.shape[cache.axis])
        return cast(build, build.assume_shape(written, node.shape), node.dtype)

    def _take_over(self, cache: Cache, present: Node) -> None:
        """For a graph that does not show the update, as when a first run has no past to extend."""
        build, axis = self._build, cache.axis
        build.name = cache.output
        if cache.overwrites and not (cache.grows and self._is_first):
            raise Error(f"The state {cache.input!r} cannot be updated in place in every run.")
        if cache.grows:
            count = build.natural(present.shape[axis] - self._length, "number of new rows")
            self._appended(cache, take(build, present, axis, self._length, count))
        elif self._is_first:
            buffer = self._whole.buffers[cache]
            rows = build.assume_shape(present, buffer.shape)
            self._write(append_rows, buffer, rows, axis=max(buffer.rank - 2, 0), live=0)

    def _appended(self, cache: Cache, rows: Node) -> Node:
        rows, count = self._as_rows(cache, rows), rows.shape[cache.axis]
        self._lengthen(count, index.plain(self._length + count))
        buffer = self._whole.buffers[cache]
        return self._write(append_rows, buffer, rows, axis=cache.axis, live=self._length)

    def _placed(self, cache: Cache, update: Update) -> Node:
        whole, build, node = self._whole, self._build, update.node
        buffer, (_, rows, starts, *stops) = whole.buffers[cache], node.inputs
        rows, count, length = self._as_rows(cache, rows), update.count, node.shape[cache.axis]
        live = self._length if cache.grows else buffer.shape[cache.axis]
        if cache.grows:
            need = "a total length within that of its past and its new rows together"
            build.require(index.of(length) <= live + count, need)
            self._lengthen(count, length)
        else:
            build.require_equal(length, live, "the lengths of its present and its past,")
            length = live
        starts = cast(build, starts, "int64")
        if node.operator is update_cache:
            counts = build(elementwise.subtract, stops[0], starts)
        else:
            counts = build(movement.broadcast, size_tensor(count), shape=starts.shape)
            if not node.attributes["wraps"]:
                starts = build(in_range, starts, size=index.plain(length - count + 1))
        whole.most_entries.append(index.product(rows.shape[: cache.axis + 1]))
        operands = buffer, rows, starts, counts, whole.marks[cache], whole.saved[cache]
        return self._write(place_rows, *operands, axis=cache.axis, live=live, length=length)

    def _as_rows(self, cache: Cache, rows: Node) -> Node:
        shape = replace_at(self._whole.buffers[cache].shape, cache.axis, rows.shape[cache.axis])
        return self._build.assume_shape(rows, shape)

    def _lengthen(self, count: Size, length: Size) -> None:
        if self._build.comes_from_data(count):
            raise Error(f"The rows that node {self._build.name!r} adds depend on the data.")
        self._whole.most_rows.append(self._length + count)
        self._lengths.append(length)

    def _write(self, operator: Any, *operands: Node, **attributes: Any) -> Node:
        self._writes.append(self._build(operator, *operands, **attributes))
        return self._writes[-1]

    def _fitted(self, value: Value, name: str) -> Node:
        """A swapped tensor, with the sizes that its input insists on."""
        present = _tensor(value, name)
        self._build.name = name
        declared = zip(self._declared[name].shape, present.shape, strict=True)
        shape = [want if isinstance(want, int) else have for want, have in declared]
        return self._build.assume_shape(present, shape)


class _Packed:
    """Values of any kind as tensors, so that a graph can have them as its outputs."""

    def __init__(self, build: Builder, values: Mapping[str, Value]) -> None:
        self._build, self._forms, parts = build, {}, []
        for name, value in values.items():
            options = carried(build, value)
            self._forms[name] = common_form(build, options.options, f"the values of {name!r}")
            parts += taken_apart(build, options, self._forms[name])
        self.nodes = {str(number): part for number, part in enumerate(parts)}

    def unpacked(self, graph: Graph) -> dict[str, Value]:
        nodes = iter(graph.outputs.values())
        return {name: put_together(self._build, nodes, form) for name, form in self._forms.items()}


def _tensor(value: Value, name: str) -> Node:
    if not isinstance(value, Node):
        raise Error(f"The state {name!r} must be a tensor of one rank in every run.")
    return value


def _shorten_before_widening(node: Node, rewriter: Rewriter) -> Node | None:
    """slice(cast(slice(x))) -> cast(slice(x)), if both slices are of the first rows."""
    if not _is_prefix(node):
        return None
    (source,) = node.inputs
    source = source.inputs[0] if source.operator is elementwise.cast else source
    if not _is_prefix(source):
        return None
    rows = rewriter.apply(movement.slice_, *source.inputs, **node.attributes)
    if rows.dtype == node.dtype:
        return rows
    return rewriter.apply(elementwise.cast, rows, dtype=node.dtype)


def _renumber(node: Node, _: Rewriter) -> Node | None:
    """A branch that is closed around these nodes takes their order from their serials."""
    if all(source.serial < node.serial for source in node.inputs):
        return None
    return Node(node.operator, node.shape, node.dtype, node.name, node.inputs, node.attributes)


def _is_prefix(node: Node) -> bool:
    if node.operator is not movement.slice_:
        return False
    return set(node.attributes["starts"]) <= {0} and set(node.attributes["steps"]) <= {1}
