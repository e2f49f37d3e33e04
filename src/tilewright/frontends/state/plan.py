"""Decides how each tensor of a model's state is kept, from a trial import.

All the programs of a model follow that one plan, so a stream can pass from one to another.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import mode

import numpy as np

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.frontends.ledger import NeedsSpecialising
from tilewright.frontends.model import Model, first_graph
from tilewright.frontends.onnx.model import OnnxModel
from tilewright.frontends.signature import bind_inputs
from tilewright.frontends.state.model import StatefulModel
from tilewright.frontends.state.pairs import Pairs, paired
from tilewright.graph.ir import Node
from tilewright.graph.quantisation import compute_on_codes
from tilewright.graph.updates import Update, respellings, update_of
from tilewright.locks import cached_property
from tilewright.loops import index
from tilewright.loops.expr import Size, Var
from tilewright.operators import movement
from tilewright.operators.quantisation import coded_matmul
from tilewright.runtime.program import TensorInfo
from tilewright.runtime.state import Cache, Carried, State

_SWITCH = "use_cache_branch"  # of a merged decoder: false in the first run, and then true
_MASKS = ("attention_mask", "decoder_attention_mask")
_POSITIONS = ("position_ids", "decoder_position_ids", "cache_position")


def with_state(model: Model, state: Pairs) -> StatefulModel:
    switch = _switch_of(model)
    later = _Trial(model, switch, is_first=False)
    outputs = [info.name for info in later.graph.interface.outputs]
    pairs = paired(state, [info.name for info in later.graph.interface.inputs], outputs)
    first = _Trial(model, switch, is_first=True) if switch else None
    planned = _Planner(later, first, pairs).state()
    declared = {info.name: info for info in model.graph.inputs}
    given = [info for info in model.graph.inputs if info.name not in pairs and info is not switch]
    swapped = [_swapped_input(declared[tensor.input], tensor) for tensor in planned.swapped]
    hidden = set(pairs.values())
    shown = tuple(info for info in model.graph.outputs if info.name not in hidden)
    signature = replace(model.graph, inputs=(*given, *swapped), outputs=shown)
    return StatefulModel(signature, model, planned, switch, sources=model.sources)


def _switch_of(model: Model) -> TensorInfo | None:
    inputs = model.graph.inputs if isinstance(model, OnnxModel) else ()
    switches = (i for i in inputs if (i.name, i.dtype) == (_SWITCH, "bool") and i.is_plain)
    return next(switches, None)


def _swapped_input(info: TensorInfo, tensor: Carried) -> TensorInfo:
    """An axis that starts empty has a size of its own, whatever the model calls it."""
    own = info.with_own_sizes().shape
    return replace(info, shape=tuple(s or own[axis] for axis, s in enumerate(tensor.shape)))


class _Trial:
    """The graph of a stream's first run, or of its later ones."""

    def __init__(self, model: Model, switch: TensorInfo | None, is_first: bool) -> None:
        if switch:
            flag = np.full((1,) * len(switch.shape), not is_first)
            model = bind_inputs(model, None, {switch.name: flag})
        try:
            self.graph = first_graph(model)
        except NeedsSpecialising as obstacle:
            raise Error(
                f"{obstacle} A model with state is not compiled anew for each run. Pin its sizes "
                "with shapes=, or bind such inputs with params=."
            ) from None
        self.inputs = {node.name: node for node in self.graph.inputs}

    @cached_property
    def nodes(self) -> list[Node]:
        """Those in branches and loops too."""
        nodes = list(self.graph.nodes)
        for node in nodes:
            for region in node.attributes.get("regions", ()):
                nodes += region.graph.nodes
        return nodes

    @cached_property
    def _twins(self) -> Mapping[Size, list[Size]]:
        """For each size, those that the graph takes to be equal to it."""
        twins = defaultdict(list)
        for node in self.nodes:
            if node.operator is movement.assume_shape:
                for one, other in zip(node.shape, node.inputs[0].shape, strict=True):
                    twins[one].append(other)
                    twins[other].append(one)
        return twins

    def equals(self, size: Size) -> Iterator[Size]:
        """Nearest first, from the size itself on."""
        found = [size]
        for known in found:
            yield known
            found += (twin for twin in dict.fromkeys(self._twins[known]) if twin not in found)

    @cached_property
    def extended(self) -> set[tuple[str, int]]:
        """The inputs that something is joined to, each with the axis."""
        return {
            (respellings(part, part.dtype)[-1].name, node.attributes["axis"])
            for node in self.nodes
            if node.operator is movement.concatenate
            for part in node.inputs
        }


class _Planner:
    def __init__(self, later: _Trial, first: _Trial | None, pairs: Mapping[str, str]) -> None:
        self._later, self._first, self._pairs = later, first, pairs
        interface = later.graph.interface
        self._infos = {info.name: info for info in interface.inputs}
        self._given = [i for i in interface.inputs if i.is_plain and i.name not in pairs]
        self._sources: dict[str, tuple[str, int]] = {}
        for info in self._given:
            for axis, size in enumerate(info.shape):
                if isinstance(size, str):
                    self._sources.setdefault(size, (info.name, axis))
        self._results = {info.name: info for info in interface.outputs}
        for name, output in pairs.items():
            _check_pair(self._infos[name], self._results[output], self._is_kept(name))

    def state(self) -> State:
        updates = {name: update for name in self._pairs if (update := self._update(name))}
        growing = [update for name, update in updates.items() if self._grows(name, update)]
        # A stream has one length. Any cache that grows at another pace is swapped.
        pace = mode(update.count for update in growing) if growing else None
        tensors = [self._planned(name, updates.get(name), pace) for name in self._pairs]
        used = {size for tensor in tensors for size in tensor.shape}
        state = State(
            swapped=tuple(tensor for tensor in tensors if not isinstance(tensor, Cache)),
            caches=tuple(tensor for tensor in tensors if isinstance(tensor, Cache)),
            sources={size: source for size, source in self._sources.items() if size in used},
        )
        paces = [pace] if pace is not None else list(self._gains(state.swapped))
        return self._with_supplies(state, self._later.graph.labelled(tuple(paces)))

    def _gains(self, swapped: Iterable[Carried]) -> Iterator[Size]:
        """By how much a run lengthens each axis that starts empty."""
        for tensor in swapped:
            past, present = (
                self._later.inputs[tensor.input],
                self._later.graph.outputs[tensor.output],
            )
            sizes = zip(tensor.shape, past.shape, present.shape, strict=True)
            yield from (
                index.subtract(after, before) for first, before, after in sizes if not first
            )

    def _update(self, name: str) -> Update | None:
        graph = self._later.graph
        past, present = self._later.inputs[name], graph.outputs[self._pairs[name]]
        update = update_of(past, present, graph) if past in graph.users else None
        known = {*graph.sizes, *graph.derived}
        return update if update and index.of(update.count).variables <= known else None

    def _grows(self, name: str, update: Update) -> bool:
        size = self._later.inputs[name].shape[update.axis]
        return isinstance(size, Var) and update.node.shape[update.axis] != size

    def _is_kept(self, name: str) -> bool:
        """Whether later runs give it back as it is, or give a dummy with an empty batch."""
        result = self._results[self._pairs[name]]
        if self._first is None or not (result.is_plain and result.shape):
            return False
        present = self._later.graph.outputs[result.name]
        is_passed_on = self._later.inputs.get(name) in respellings(present, present.dtype)
        return is_passed_on or present.size == 0

    def _planned(self, name: str, update: Update | None, pace: Size | None) -> Carried:
        output, dtype = self._pairs[name], self._infos[name].dtype
        if self._first and self._is_kept(name):
            sizes = self._first.graph.outputs[output].shape
            known = [self._known(self._first, size) for size in sizes]
            if None in known:
                raise Error(
                    f"The shape of {output!r} does not follow from the inputs' sizes. Pin those "
                    "with shapes=, or --input-shapes."
                )
            return Cache(name, output, dtype, tuple(size or 0 for size in known))
        if update and self._grows(name, update):
            shape = self._first_shape(name, update.axis)
            if update.count == pace:
                dtype = "float16" if dtype == "float32" and self._is_quantised else dtype
                return Cache(name, output, dtype, shape, update.axis, True, update.overwrites)
            return Carried(name, output, dtype, shape)
        shape = self._first_shape(name, None)
        if update and update.overwrites:
            return Cache(name, output, dtype, shape, update.axis, overwrites=True)
        return Carried(name, output, dtype, shape)

    @cached_property
    def _is_quantised(self) -> bool:
        return any(n.operator is coded_matmul for n in compute_on_codes(self._later.graph).nodes)

    def _first_shape(self, name: str, growing: int | None) -> tuple[int | str, ...]:
        axes = range(self._later.inputs[name].rank)
        return tuple(0 if axis == growing else self._first_size(name, axis) for axis in axes)

    def _first_size(self, name: str, axis: int) -> int | str:
        trial = self._later
        before = trial.inputs[name].shape[axis]
        after = trial.graph.outputs[self._pairs[name]].shape[axis]
        if isinstance(before, int):
            return before
        if (name, axis) in trial.extended:
            return 0
        for size in (before, after):
            if (known := self._known(trial, size)) is not None:
                return known
        if after in trial.equals(before):
            raise Error(
                f"Nothing tells the size of axis {axis} of the state {self._infos[name]}. Pin it "
                "with shapes=, or --input-shapes."
            )
        return 0

    def _known(self, trial: _Trial, size: Size) -> int | str | None:
        """The number, or the size of one of a run's inputs, that it equals."""
        labels = (trial.graph.labelled((twin,))[0] for twin in trial.equals(size))
        return next((s for s in labels if isinstance(s, int) or s in self._sources), None)

    def _with_supplies(self, state: State, paces: Sequence[int | str]) -> State:
        others = [info for info in self._given if info.name not in _MASKS + _POSITIONS]
        tokens = next((info for info in others if info.shape[1:] and info.shape[1] in paces), None)
        if tokens is None:
            return state
        # A mask that is as long as another input is an encoder's.
        taken = {size for info in others if info is not tokens for size in info.shape}
        masks = (
            info.name
            for info in self._given
            if info.name in _MASKS and len(info.shape) == 2
            if isinstance(info.shape[1], str) and info.shape[1] not in taken
        )
        positions = (
            info.name
            for info in self._given
            if info.name in _POSITIONS
            and len(info.shape) in (1, 2)
            and dtypes.is_integer(info.dtype)
        )
        return replace(state, tokens=tokens.name, masks=tuple(masks), positions=tuple(positions))


def _check_pair(past: TensorInfo, present: TensorInfo, is_kept: bool) -> None:
    if not (past.is_plain and present.is_plain):
        raise Error(f"State must be tensors, unlike {past} with {present}. Pass that by hand.")
    sizes = zip(past.shape, present.shape, strict=False)
    is_off = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
    is_off = is_off or len(past.shape) != len(present.shape)
    if past.dtype != present.dtype or (is_off and not is_kept):
        raise Error(
            f"The input {past} cannot take the output {present}. Pair it with one of its type and "
            "shape, or export the model with the sizes that change left open."
        )
