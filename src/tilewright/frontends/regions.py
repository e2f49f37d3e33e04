"""Builds branches and loops. Their bodies are functions that may read any node around them."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import BOOL
from tilewright.errors import Error
from tilewright.frontends.builder import Builder, NeedsSpecialising, Scope
from tilewright.graph.control import BRANCH, LOOP, control, result
from tilewright.graph.ir import INPUT, Node, Requirement, constant
from tilewright.graph.sizes import size_values, tensor_of_sizes
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Shape, Size
from tilewright.operators import elementwise, movement

# A tensor's number, and one of its axes. A size that varies travels as one more tensor's element.
Dimension = tuple[int, int]
Body = Callable[[], Sequence[Node]]


class Iteration(NamedTuple):
    state: Sequence[Node]
    rows: Sequence[Node] = ()  # each is stacked along a new first axis
    goes_on: Node | None = None


def branch(build: Builder, condition: Node, when_true: Body, when_false: Body) -> Sequence[Node]:
    condition = _flag(build, condition)
    if (choice := build.folded(condition)) is not None:
        return when_true() if choice else when_false()
    since = constant(0).serial
    try:
        sides = _sides(build, when_true, when_false)
        (_, first), (_, second) = sides
        _require_alike(first, second, "its branches")
    except Error as error:
        # Once the condition is known, only one branch has to be converted.
        obstacle = build.obstacle(condition, f"its condition must be known, since {error}")
        raise obstacle if isinstance(obstacle, NeedsSpecialising) else error from None
    varying = sorted({*_differences(first, second), *_own_sizes(first, sides[0][0])})
    graphs = [
        scope.graph((), _numbered([*nodes, _packed(nodes, varying)])) for scope, nodes in sides
    ]
    node = control(BRANCH, [condition], graphs, since, build.name)
    shapes = _shapes(build, first, varying, result(node, len(first), (len(varying),), "int64"))
    return [result(node, n, shape, first[n].dtype) for n, shape in enumerate(shapes)]


def _sides(build: Builder, *bodies: Body) -> list[tuple[Scope, Sequence[Node]]]:
    """One branch may be invalid, and then fails the runs that take it.

    Exporters guard with a branch what suits only some sizes, so it may never be taken.
    """
    outcomes: list[tuple[Scope, Sequence[Node]] | Error] = []
    for body in bodies:
        try:
            with build.scope() as scope:
                outcomes.append((scope, body()))
        except NeedsSpecialising:
            raise
        except Error as error:
            if outcomes and isinstance(outcomes[0], Error):
                raise outcomes[0] from None
            outcomes.append(error)
    valid = next(outcome[1] for outcome in outcomes if not isinstance(outcome, Error))

    def failing(error: Error) -> tuple[Scope, Sequence[Node]]:
        failure = Requirement(arithmetic.FALSE, str(error))
        shapes = [tuple(0 if build.comes_from_data(s) else s for s in x.shape) for x in valid]
        zeros = [
            build(movement.broadcast, constant(np.zeros((), dtypes.to_numpy(x.dtype))), shape=shape)
            for x, shape in zip(valid, shapes, strict=True)
        ]
        return Scope({failure.condition: failure}), zeros

    return [failing(outcome) if isinstance(outcome, Error) else outcome for outcome in outcomes]


def loop(
    build: Builder,
    count: Node | Size | None,
    initial: Sequence[Node],
    body: Callable[..., Iteration],
    condition: Node | None = None,
) -> tuple[list[Node], list[Node]]:
    """Runs `body(iteration, *state)` at most `count` times. Gives the last state and the stacks."""
    limit = count if isinstance(count, Node | None) else tensor_of_sizes((count,), (), "int64")
    if limit is not None:
        if limit.dtype != "int64":
            raise Error(f"its trip count must be an int64, not {limit.dtype}")
        build.require_equal(limit.size, 1, "its trip count's element count")
        limit = build.reshape(limit, ())

    def may_run(iteration: Node, wanted: Node | None) -> Node:
        flag = build.scalar(True, BOOL) if wanted is None else _flag(build, wanted)
        if limit is None:
            return flag
        return build(elementwise.logical_and, flag, build(elementwise.less, iteration, limit))

    varying: list[Dimension] = []
    while True:  # until every size that the body changes is taken to vary
        since = constant(0).serial
        with build.scope() as scope:
            flag = Node(INPUT, (), BOOL, "goes on")
            iteration = Node(INPUT, (), "int64", "iteration")
            sizes = _vector(varying, "state sizes")
            shapes = _shapes(build, initial, varying, sizes)
            state = [Node(INPUT, shapes[n], x.dtype, f"state {n}") for n, x in enumerate(initial)]
            following, rows, goes_on = body(iteration, *state)
            _require_alike(state, following, "its state before and after an iteration")
            if changed := set(_differences(state, following)) - set(varying):
                varying = sorted({*varying, *changed})
                continue
            ragged = list(_own_sizes(rows, scope))
            row_sizes = _vector(ragged, "row sizes")
            for (number, axis), before in zip(ragged, build.read_sizes(row_sizes), strict=True):
                is_first = index.equal(build.read_sizes(iteration)[0], 0)
                is_same = index.equal(rows[number].shape[axis], before)
                build.require(is_first | is_same, "its stacked outputs to keep their shapes")
            counted = build(elementwise.add, iteration, 1)
            outputs = [may_run(counted, goes_on), counted, _packed(following, varying)]
            outputs += [_packed(rows, ragged), *following, *rows]
            break
    zero = build.scalar(0, "int64")
    operands = [may_run(zero, condition), zero, _packed(initial, varying)]
    operands += [tensor_of_sizes((0,) * len(ragged), row_sizes.shape, "int64"), *initial]
    graph = scope.graph([flag, iteration, sizes, row_sizes, *state], _numbered(outputs))
    node = control(LOOP, operands, [graph], since, build.name)
    _, done, last_sizes, last_row_sizes = (
        result(node, n, x.shape, x.dtype) for n, x in enumerate(operands[:4])
    )

    never_stops = all(flag is None or flag.scalar for flag in (condition, goes_on))
    planned = size_values(limit) if limit and never_stops else None
    (length,) = planned or build.read_sizes(done)
    length = index.plain(index.maximum(length, 0))
    shapes = _shapes(build, initial, varying, last_sizes)
    shapes += [(length, *shape) for shape in _shapes(build, rows, ragged, last_row_sizes)]
    results = [result(node, n, shapes[n - 4], x.dtype) for n, x in enumerate(outputs) if n >= 4]
    return results[: len(initial)], results[len(initial) :]


def _flag(build: Builder, node: Node) -> Node:
    if node.dtype != BOOL:
        raise Error(f"its condition must be a bool, not {node.dtype}")
    build.require_equal(node.size, 1, "its condition's element count")
    return build.reshape(node, ())


def _vector(dimensions: Sequence[Dimension], name: str) -> Node:
    return Node(INPUT, (len(dimensions),), "int64", name)


def _numbered(nodes: Iterable[Node]) -> dict[str, Node]:
    return {str(number): node for number, node in enumerate(nodes)}


def _require_alike(first: Sequence[Node], second: Sequence[Node], subject: str) -> None:
    if [(node.rank, node.dtype) for node in first] != [(node.rank, node.dtype) for node in second]:
        raise Error(f"{subject} must agree in their tensors' number, types and ranks")


def _differences(first: Sequence[Node], second: Sequence[Node]) -> Iterable[Dimension]:
    for number, (one, other) in enumerate(zip(first, second, strict=True)):
        yield from ((number, a) for a in range(one.rank) if one.shape[a] != other.shape[a])


def _own_sizes(nodes: Sequence[Node], scope: Scope) -> Iterable[Dimension]:
    """The dimensions that mean nothing outside the scope."""
    own = {definition.size for definition in scope.definitions}
    for number, node in enumerate(nodes):
        yield from (
            (number, a) for a, size in enumerate(node.shape) if index.of(size).variables & own
        )


def _packed(nodes: Sequence[Node], dimensions: Sequence[Dimension]) -> Node:
    sizes = tuple(nodes[number].shape[axis] for number, axis in dimensions)
    return tensor_of_sizes(sizes, (len(sizes),), "int64")


def _shapes(
    build: Builder, nodes: Sequence[Node], dimensions: Sequence[Dimension], packed: Node
) -> list[Shape]:
    """The nodes' shapes, with those dimensions read from `packed`."""
    read = dict(zip(dimensions, build.read_sizes(packed), strict=True))
    return [
        tuple(read.get((number, axis), size) for axis, size in enumerate(node.shape))
        for number, node in enumerate(nodes)
    ]
