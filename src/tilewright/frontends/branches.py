"""Builds branches. Their sides are functions that may read any node around them."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from tilewright.dtypes import BOOL
from tilewright.errors import Error
from tilewright.frontends.builder import MOST_RANK, Builder, is_choice
from tilewright.frontends.ledger import NeedsSpecialising, Scope, Undecided
from tilewright.frontends.regions import (
    as_flag,
    differences,
    numbered,
    own_sizes,
    shapes_with,
    sizes_at,
)
from tilewright.frontends.values import Value, carried, common_form, put_together, taken_apart
from tilewright.graph.control import BRANCH, control, result
from tilewright.graph.ir import Node, Requirement, constant
from tilewright.graph.sizes import size_values, tensor_of_sizes
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Expr, Size

Body = Callable[[], Sequence[Value]]

# Each operand whose rank varies multiplies the conversions of one node.
_MOST_CONVERSIONS = 256


class _Side(NamedTuple):
    scope: Scope
    values: Sequence[Value]


def for_each_outcome(build: Builder, body: Body) -> Sequence[Value]:
    """`body()`, under a branch for each condition that it needs decided."""
    conversions = iter(range(_MOST_CONVERSIONS))

    def attempt() -> Sequence[Value]:
        try:
            return body()
        except Undecided as undecided:
            if next(conversions, None) is None:
                raise NeedsSpecialising(str(undecided), sizes=undecided.sizes) from None
            flag = tensor_of_sizes((undecided.condition,), (), BOOL, build.name)
        return branch(build, flag, attempt, attempt)

    return attempt()


def branch(build: Builder, condition: Node, when_true: Body, when_false: Body) -> Sequence[Value]:
    """One side may be invalid, and then fails the runs that take it.

    Exporters guard with a branch what suits only some sizes, so it may never be taken.
    """
    flag = as_flag(build, condition)
    if (choice := build.folded(flag)) is not None:
        return when_true() if choice else when_false()
    premises: Sequence[Expr] = arithmetic.TRUE, arithmetic.TRUE
    if size_values(flag):
        premises = build.truth(flag), arithmetic.logical_not(build.truth(flag))
        for premise, body in zip(premises, (when_true, when_false), strict=True):
            if build.holds(premise):
                return body()
    since = constant(0).serial
    first, second = _side(build, when_true, premises[0]), _side(build, when_false, premises[1])
    if isinstance(first, Error):
        if isinstance(second, Error):
            raise first
        return _alone(build, second, arithmetic.logical_not(build.truth(flag)), first)
    if isinstance(second, Error):
        return _alone(build, first, build.truth(flag), second)
    return _joined(build, flag, (first, second), since)


def _side(build: Builder, body: Body, premise: Expr) -> _Side | Error:
    try:
        with build.scope(premise) as scope:
            return _Side(scope, body())
    except NeedsSpecialising:
        raise
    except Error as error:
        return error


def _alone(build: Builder, side: _Side, is_taken: Expr, failure: Error) -> Sequence[Value]:
    """The only valid side needs no branch around it."""
    build.scopes[-1].requirements[is_taken] = Requirement(is_taken, str(failure))
    build.scopes[-1].absorb(side.scope)
    return side.values


def _joined(build: Builder, flag: Node, sides: Sequence[_Side], since: int) -> list[Value]:
    if len({len(side.values) for side in sides}) > 1:
        raise Error("its branches must give equally many results")
    values = [[carried(build, value) for value in side.values] for side in sides]
    forms = [
        common_form(build, one.options + other.options, "its branches")
        for one, other in zip(*values, strict=True)
    ]
    first, second = (
        [x for value, form in zip(own, forms, strict=True) for x in taken_apart(build, value, form)]
        for own in values
    )
    nodes = iter(_chosen(build, flag, [side.scope for side in sides], first, second, since))
    return [put_together(build, nodes, form) for form in forms]


def _chosen(
    build: Builder,
    flag: Node,
    scopes: Sequence[Scope],
    first: Sequence[Node],
    second: Sequence[Node],
    since: int,
) -> list[Node]:
    """Each tensor of the side that runs. What can stay a formula of sizes does."""
    condition = cache(lambda: build.truth(flag))

    def either(one: Size, other: Size) -> Size:
        return one if one == other else arithmetic.select(condition(), one, other)

    def as_sizes(one: Node, other: Node) -> Node | None:
        left, right = _numbers(one, scopes[0]), _numbers(other, scopes[1])
        if left is None or right is None or one.shape != other.shape:
            return None
        return tensor_of_sizes(tuple(map(either, left, right)), one.shape, one.dtype, build.name)

    formulas = list(map(as_sizes, first, second))
    first, second = (
        [x for x, formula in zip(nodes, formulas, strict=True) if not formula]
        for nodes in (first, second)
    )
    # The length of a shape is a rank, which later nodes can use only as a choice among constants.
    ranks = {
        number: either(one.size, other.size)
        for number, (one, other) in enumerate(zip(first, second, strict=True))
        if _is_like_a_shape(one) and _is_like_a_shape(other)
    }
    found = {*differences(first, second), *own_sizes(first, scopes[0])}
    varying = sorted(dimension for dimension in found if dimension[0] not in ranks)
    graphs = [
        scope.graph((), numbered([*nodes, sizes_at(nodes, varying)]))
        for scope, nodes in zip(scopes, (first, second), strict=True)
    ]
    node = control(BRANCH, [flag], graphs, since, build.name)
    if any(graph.effects for graph in graphs):
        build.scopes[-1].effects.append(node)
    shapes = shapes_with(build, first, varying, result(node, len(first), (len(varying),), "int64"))
    results = (
        result(node, n, (ranks[n],) if n in ranks else shape, first[n].dtype)
        for n, shape in enumerate(shapes)
    )
    return [formula or next(results) for formula in formulas]


def _numbers(node: Node, scope: Scope) -> list[Size] | None:
    """The elements of a small tensor of sizes, if they mean something outside the scope."""
    if (values := size_values(node)) is None or any(map(scope.owns, values)):
        return None
    if node.dtype != BOOL:
        return list(values)
    return [index.plain(arithmetic.select(value, 1, 0)) for value in values]


def _is_like_a_shape(node: Node) -> bool:
    return (
        node.rank == 1
        and node.dtype == "int64"
        and is_choice(node.size)
        and index.of(node.size).high <= MOST_RANK
    )
