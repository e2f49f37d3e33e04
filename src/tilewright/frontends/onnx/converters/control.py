"""If, Loop and Scan."""

from collections.abc import Sequence

from tilewright.errors import Error
from tilewright.frontends.branches import branch, for_each_outcome
from tilewright.frontends.builder import Builder, normal_axis
from tilewright.frontends.iteration import Iteration, loop
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.converters.indexing import take
from tilewright.frontends.onnx.registry import Subgraph, converts
from tilewright.frontends.values import Plain, Value, resolved
from tilewright.graph.ir import Node
from tilewright.graph.sizes import size_tensor, size_values
from tilewright.loops import index
from tilewright.loops.expr import Size
from tilewright.operators import elementwise, movement, reductions
from tilewright.operators.operator import replace_at


@converts("If", keeps_types=True)
def _if(
    build: Builder, condition: Node, *, then_branch: Subgraph, else_branch: Subgraph
) -> Sequence[Value]:
    return branch(build, condition, then_branch, else_branch)


@converts("Loop", keeps_types=True)
def _loop(
    build: Builder,
    count: Node | None = None,
    condition: Node | None = None,
    *initial: Plain,
    body: Subgraph,
) -> list[Value]:
    def step(iteration: Node, *state: Value) -> Iteration:
        # Old exporters declare these two as vectors, and their bodies count on that.
        pairs = zip((iteration, build.scalar(True, "bool")), body.inputs, strict=False)
        counters = (build.reshape(x, (1,) * len(info.shape)) for x, info in pairs)
        if not (results := body(*counters, *state)) or (goes_on := results.pop(0)) is None:
            raise Error("its body must give a condition")
        if count is None and condition is None and isinstance(goes_on, Node) and goes_on.scalar:
            raise Error("it has neither a trip count nor a condition, so it would never end")
        # Like ONNX Runtime, this heeds the body's condition even if the node has none.
        return Iteration(results[: len(state)], results[len(state) :], goes_on)

    state, stacks = loop(build, count, initial, step, condition)
    return state + stacks


def reversed_along(build: Builder, x: Node, axis: int) -> Node:
    return take(build, x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def row_at(build: Builder, x: Node, position: Size, axis: int = 0) -> Node:
    """`x` without an axis, at a position that must exist."""
    return build.reshape(take(build, x, axis, position, 1), replace_at(x.shape, axis))


def sequence_lengths(build: Builder, lengths: Node, batch: Size, most: Size) -> Node:
    """One int64 for each sequence, which each run checks to be in range."""
    lengths = cast(build, build.assume_shape(lengths, (batch,)), "int64")
    is_long = build(elementwise.less, size_tensor(most), lengths)
    is_wrong = build(elementwise.logical_or, is_long, build(elementwise.less, lengths, 0))
    count = build(reductions.reduce, cast(build, is_wrong, "int64"), axes=(0,), reducer="sum")
    (wrong,) = size_values(count) or build.read_sizes(count)
    build.require(index.equal(wrong, 0), f"its sequence lengths to be from 0 to {build.text(most)}")
    return lengths


@converts("Scan", since=9, keeps_types=True)
def scan(
    build: Builder,
    *inputs: Node,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    if not 1 <= num_scan_inputs <= len(inputs):
        raise Error(f"num_scan_inputs={num_scan_inputs} does not fit its inputs")
    initial = inputs[:-num_scan_inputs]
    sequences: list[Node] = []
    for x, axis, is_reversed in _with_ways(
        inputs[-num_scan_inputs:], scan_input_axes, scan_input_directions
    ):
        x = reversed_along(build, x, axis) if is_reversed else x
        x = build.move_axis(x, axis, 0)
        sequences.append(build.assume_shape(x, replace_at(x.shape, 0, [*sequences, x][0].shape[0])))

    def step(iteration: Node, *state: Node) -> Iteration:
        (position,) = build.read_sizes(iteration)
        results = body(*state, *(row_at(build, x, position) for x in sequences))
        return Iteration(results[: len(state)], results[len(state) :])

    results, stacks = loop(build, sequences[0].shape[0], initial, step)

    def arranged() -> list[Node]:
        ways = _with_ways(_tensors(build, stacks), scan_output_axes, scan_output_directions)
        return [
            build.move_axis(reversed_along(build, x, 0) if is_reversed else x, 0, axis)
            for x, axis, is_reversed in ways
        ]

    return [*results, *for_each_outcome(build, arranged)]


@converts("Scan", since=8, keeps_types=True)
def _batched_scan(
    build: Builder,
    lengths: Node | None,
    *inputs: Node,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> list[Value]:
    if not 1 <= num_scan_inputs <= len(inputs):
        raise Error(f"num_scan_inputs={num_scan_inputs} does not fit its inputs")
    count = len(inputs) - num_scan_inputs
    if any(x.rank < (1 if number < count else 2) for number, x in enumerate(inputs)):
        raise Error("its inputs need a batch axis, and those that it scans a second axis")
    batch, most = inputs[-1].shape[:2]
    initial = [build.assume_shape(x, (batch, *x.shape[1:])) for x in inputs[:count]]
    sequences = [build.assume_shape(x, (batch, most, *x.shape[2:])) for x in inputs[count:]]
    lengths = lengths and sequence_lengths(build, lengths, batch, most)

    def step(iteration: Node) -> Iteration:
        (position,), length = build.read_sizes(iteration), most
        if lengths is not None:
            length = index.minimum(build.read_sizes(row_at(build, lengths, position))[0], most)
        results = scan(
            build,
            *(row_at(build, x, position) for x in initial),
            *(take(build, row_at(build, x, position), 0, 0, length) for x in sequences),
            body=body,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
        )
        rows = for_each_outcome(build, lambda: [*map(filled_up, _tensors(build, results[count:]))])
        return Iteration((), [*results[:count], *rows])

    def filled_up(x: Node) -> Node:
        padding = ((0, index.plain(most - x.shape[0])), *[(0, 0)] * (x.rank - 1))
        return build(movement.pad, x, padding=padding, fill=0)

    return loop(build, batch, (), step)[1]


def _tensors(build: Builder, stacks: Sequence[Value]) -> list[Node]:
    return [x for stack in stacks if isinstance(x := resolved(build, stack), Node)]


def _with_ways(
    nodes: Sequence[Node], axes: Sequence[int], directions: Sequence[int]
) -> list[tuple[Node, int, int]]:
    axes, directions = axes or [0] * len(nodes), directions or [0] * len(nodes)
    if not len(nodes) == len(axes) == len(directions):
        raise Error("it needs one axis and one direction for each scanned tensor")
    return [(x, normal_axis(a, x.rank), d) for x, a, d in zip(nodes, axes, directions, strict=True)]
