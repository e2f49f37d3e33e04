"""RNN, GRU and LSTM. Each direction is a loop, and what needs no state is computed before it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.iteration import Iteration, loop
from tilewright.frontends.onnx.converters.activations import (
    Activation,
    default_parameters,
    named_activation,
)
from tilewright.frontends.onnx.converters.control import reversed_along, row_at, sequence_lengths
from tilewright.frontends.onnx.converters.indexing import concatenate, take
from tilewright.frontends.onnx.converters.products import matmul
from tilewright.frontends.onnx.converters.shapes import unsqueeze
from tilewright.frontends.onnx.registry import converts
from tilewright.graph.ir import Node
from tilewright.graph.sizes import size_tensor
from tilewright.loops.expr import Shape, Size
from tilewright.operators import movement
from tilewright.operators.elementwise import add, less, maximum, minimum, multiply, subtract, where

# From rows, the matrix of one direction and its number, to their product.
Product = Callable[[Node, Node, int], Node]
# From one step's projected input and the state, to the next state. The hidden state comes first.
Step = Callable[..., Sequence[Node]]

_REVERSALS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _activations(
    build: Builder, names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Alphas and betas go, in order, to the functions that take one."""
    supplies = iter(alphas), iter(betas)
    return [
        named_activation(build, name, *map(next, supplies, default_parameters(name)))
        for name in names
    ]


@dataclass(frozen=True)
class _Cell:
    """One direction's parameters. The last axis of each has the gates side by side."""

    build: Builder
    number: int
    hidden: Size
    recurrence: Node
    input_bias: Node
    recurrent_bias: Node
    activations: Sequence[Activation]
    clip: float | None

    @property
    def bias(self) -> Node:
        return self.build(add, self.input_bias, self.recurrent_bias)

    def gates(self, x: Node, first: int, count: int = 1) -> Node:
        return take(self.build, x, x.rank - 1, first * self.hidden, count * self.hidden)

    def activate(self, number: int, x: Node) -> Node:
        if self.clip is not None:
            x = self.build(minimum, self.build(maximum, x, -self.clip), self.clip)
        return self.activations[number](x)


def _plain_product(build: Builder) -> Product:
    return lambda rows, matrix, _: matmul(build, rows, matrix)


def _layer(
    build: Builder,
    prepare: Callable[[_Cell], tuple[Node, Step]],
    gate_count: int,
    usual_activations: Sequence[str],
    x: Node,
    weights: Node,
    recurrence: Node,
    bias: Node | None,
    lengths: Node | None,
    *initial: Node | None,
    project: Product | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Node]:
    """`prepare` gives the bias to add to the projected inputs, and the step."""
    project = project or _plain_product(build)
    if direction not in _REVERSALS or layout not in (0, 1):
        raise Error(f"direction={direction!r} with layout={layout} is unknown")
    if x.rank != 3 or recurrence.rank != 3:
        raise Error("its input and its weights need 3 axes")
    if clip is not None and clip <= 0:
        raise Error(f"clip={clip} must be positive")
    ways, each = len(_REVERSALS[direction]), len(usual_activations)
    names = activations or [*usual_activations] * ways
    # RNN's own default lists two, whatever the direction.
    if len(names) != ways * each and (each, len(names)) != (1, 2):
        raise Error(f"it needs {ways * each} activations, not {len(names)}")
    functions = _activations(build, names, activation_alpha, activation_beta)
    length, batch = x.shape[layout], x.shape[1 - layout]
    hidden = recurrence.shape[2] if hidden_size is None else hidden_size
    width = gate_count * hidden

    def shaped(node: Node | None, shape: Shape) -> Node:
        if node is None:
            return build(movement.broadcast, build.scalar(0, x.dtype), shape=shape)
        return build.assume_shape(node, shape)

    weights = shaped(weights, (ways, width, *weights.shape[-1:]))
    recurrence, bias = shaped(recurrence, (ways, width, hidden)), shaped(bias, (ways, 2 * width))
    state_shape = (batch, ways, hidden) if layout else (ways, batch, hidden)
    states = [shaped(state, state_shape) for state in initial]
    if lengths is not None:
        lengths = unsqueeze(build, sequence_lengths(build, lengths, batch, length), axes=(1,))

    results = []
    for number, is_reversed in enumerate(_REVERSALS[direction]):
        projection, feedback = (
            build.transpose(row_at(build, w, number), (1, 0)) for w in (weights, recurrence)
        )
        biases = (take(build, row_at(build, bias, number), 0, at, width) for at in (0, width))
        own = functions[number * each :][:each]
        cell = _Cell(build, number, hidden, feedback, next(biases), next(biases), own, clip)
        offset, step = prepare(cell)
        projected = build.move_axis(build(add, project(x, projection, number), offset), layout, 0)
        start = [row_at(build, state, number, layout) for state in states]
        results.append(_run(build, step, projected, start, lengths, is_reversed))
    outputs, *finals = (
        concatenate(build, *(unsqueeze(build, part, axes=(-3,)) for part in parts), axis=-3)
        for parts in zip(*results, strict=True)
    )
    return [build.move_axis(y, -2, 0) if layout else y for y in (outputs, *finals)]


def _run(
    build: Builder,
    step: Step,
    inputs: Node,
    initial: Sequence[Node],
    lengths: Node | None,
    is_reversed: bool,
) -> list[Node]:
    """Every step's hidden state, and then the last state."""

    def body(iteration: Node, *state: Node) -> Iteration:
        (done,) = build.read_sizes(iteration)
        time = inputs.shape[0] - 1 - done if is_reversed else done
        following = step(row_at(build, inputs, time), *state)
        if lengths is None:
            return Iteration(following, following[:1])
        is_live = build(less, size_tensor(time), lengths)
        kept = [build(where, is_live, *pair) for pair in zip(following, state, strict=True)]
        return Iteration(kept, [build(where, is_live, kept[0], 0)])

    finals, (outputs,) = loop(build, inputs.shape[0], initial, body)
    if lengths is not None:  # as in ONNX Runtime, an empty sequence ends in zeros
        finals = [build(where, build(less, 0, lengths), state, 0) for state in finals]
    return [reversed_along(build, outputs, 0) if is_reversed else outputs, *finals]


@converts("RNN")
def _rnn(
    build: Builder,
    x: Node,
    weights: Node,
    recurrence: Node,
    bias: Node | None = None,
    lengths: Node | None = None,
    initial: Node | None = None,
    **attributes: Any,
) -> list[Node]:
    def step(cell: _Cell, projected: Node, hidden: Node) -> list[Node]:
        return [cell.activate(0, build(add, matmul(build, hidden, cell.recurrence), projected))]

    def prepare(cell: _Cell) -> tuple[Node, Step]:
        return cell.bias, partial(step, cell)

    inputs = x, weights, recurrence, bias, lengths, initial
    return _layer(build, prepare, 1, ["Tanh"], *inputs, **attributes)


@converts("GRU")
def _gru(
    build: Builder,
    x: Node,
    weights: Node,
    recurrence: Node,
    bias: Node | None = None,
    lengths: Node | None = None,
    initial: Node | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Node]:
    def blend(update: Node, hidden: Node, candidate: Node) -> list[Node]:
        fresh = build(multiply, build(subtract, 1, update), candidate)
        return [build(add, fresh, build(multiply, update, hidden))]

    def reset_last(cell: _Cell) -> tuple[Node, Step]:
        def step(projected: Node, hidden: Node) -> list[Node]:
            fed = build(add, matmul(build, hidden, cell.recurrence), cell.recurrent_bias)
            update, reset = (
                cell.activate(0, build(add, cell.gates(fed, n), cell.gates(projected, n)))
                for n in range(2)
            )
            total = build(add, build(multiply, reset, cell.gates(fed, 2)), cell.gates(projected, 2))
            return blend(update, hidden, cell.activate(1, total))

        return cell.input_bias, step

    def reset_first(cell: _Cell) -> tuple[Node, Step]:
        for_gates, for_candidate = cell.gates(cell.recurrence, 0, 2), cell.gates(cell.recurrence, 2)

        def step(projected: Node, hidden: Node) -> list[Node]:
            total = build(add, matmul(build, hidden, for_gates), cell.gates(projected, 0, 2))
            gates = cell.activate(0, total)
            fed = matmul(build, build(multiply, cell.gates(gates, 1), hidden), for_candidate)
            candidate = cell.activate(1, build(add, fed, cell.gates(projected, 2)))
            return blend(cell.gates(gates, 0), hidden, candidate)

        return cell.bias, step

    inputs = x, weights, recurrence, bias, lengths, initial
    prepare = reset_last if linear_before_reset else reset_first
    return _layer(build, prepare, 3, ["Sigmoid", "Tanh"], *inputs, **attributes)


@converts("LSTM")
def lstm(
    build: Builder,
    x: Node,
    weights: Node,
    recurrence: Node,
    bias: Node | None = None,
    lengths: Node | None = None,
    initial_hidden: Node | None = None,
    initial_memory: Node | None = None,
    peepholes: Node | None = None,
    *,
    input_forget: int = 0,
    feed_back: Product | None = None,
    **attributes: Any,
) -> list[Node]:
    """A quantised layer has its own ways to `project` the input and `feed_back` the state."""
    product = feed_back or _plain_product(build)

    def step(
        cell: _Cell, peep: Node | None, projected: Node, hidden: Node, memory: Node
    ) -> list[Node]:
        totals = build(add, product(hidden, cell.recurrence, cell.number), projected)

        def gate(number: int, seen: Node) -> Node:
            total = cell.gates(totals, number)
            if peep is not None:
                total = build(add, total, build(multiply, cell.gates(peep, number), seen))
            return cell.activate(0, total)

        admit = gate(0, memory)
        keep = build(subtract, 1, admit) if input_forget else gate(2, memory)
        fresh = build(multiply, admit, cell.activate(1, cell.gates(totals, 3)))
        memory = build(add, build(multiply, keep, memory), fresh)
        # As in ONNX Runtime, only what enters a gate is clipped, and not the memory.
        return [build(multiply, gate(1, memory), cell.activations[2](memory)), memory]

    def prepare(cell: _Cell) -> tuple[Node, Step]:
        if peepholes is None:
            return cell.bias, partial(step, cell, None)
        table = build.assume_shape(peepholes, (recurrence.shape[0], 3 * cell.hidden))
        return cell.bias, partial(step, cell, row_at(build, table, cell.number))

    inputs = x, weights, recurrence, bias, lengths, initial_hidden, initial_memory
    return _layer(build, prepare, 4, ["Sigmoid", "Tanh", "Tanh"], *inputs, **attributes)
