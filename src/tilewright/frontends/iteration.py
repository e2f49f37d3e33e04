"""Builds loops. Their bodies are functions that may read any node around them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright.dtypes import BOOL
from tilewright.errors import Error
from tilewright.frontends.branches import for_each_outcome
from tilewright.frontends.builder import Builder
from tilewright.frontends.ledger import Scope
from tilewright.frontends.regions import (
    Dimension,
    as_flag,
    differences,
    numbered,
    own_sizes,
    shapes_with,
    sizes_at,
)
from tilewright.frontends.values import (
    Form,
    OneOf,
    Value,
    carried,
    choice_by,
    common_form,
    outline,
    put_together,
    resolved,
    taken_apart,
)
from tilewright.graph.control import LOOP, control, result
from tilewright.graph.ir import INPUT, Node, constant
from tilewright.graph.sizes import size_tensor, size_values, tensor_of_sizes
from tilewright.loops import index
from tilewright.loops.expr import Size
from tilewright.operators import elementwise

_STATE = "its state before and after an iteration"
_MOST_KINDS = 8  # of one value in the state


class Iteration(NamedTuple):
    state: Sequence[Value]
    rows: Sequence[Value] = ()  # each is stacked along a new first axis
    goes_on: Value = None


def loop(
    build: Builder,
    count: Node | Size | None,
    initial: Sequence[Value],
    body: Callable[..., Iteration],
    condition: Node | None = None,
) -> tuple[list[Any], list[Any]]:
    """Runs `body(iteration, *state)` at most `count` times. Gives the last state and the stacks,
    which are plain tensors wherever the body's are."""
    limit = _limit(build, count)

    def may_run(iteration: Node, wanted: Value) -> Node:
        flag = build.scalar(True, BOOL)
        if wanted is not None:
            flags = for_each_outcome(build, lambda: [as_flag(build, resolved(build, wanted))])
            flag = as_flag(build, flags[0])
        if limit is None:
            return flag
        return build(elementwise.logical_and, flag, build(elementwise.less, iteration, limit))

    starts = [carried(build, value) for value in initial]
    forms = [start.options for start in starts]
    varying: list[Dimension] = []
    while True:  # until the state has every kind, and every varying size, that the body gives it
        first = _parts(build, starts, forms)
        since = constant(0).serial
        with build.scope() as scope:
            flag, sizes = Node(INPUT, (), BOOL, "goes on"), _vector(len(varying), "state sizes")
            iteration = scope.iteration = Node(INPUT, (), "int64", "iteration")
            shapes = shapes_with(build, first, varying, sizes)
            state = [Node(INPUT, shapes[n], x.dtype, f"state {n}") for n, x in enumerate(first)]
            step = body(iteration, *_values(build, state, forms))
            ends = [carried(build, value) for value in step.state]
            wider = _widened(build, forms, ends)
            if list(map(outline, wider)) != list(map(outline, forms)):
                forms, varying = wider, []
                continue
            following = _parts(build, ends, forms)
            if changed := set(differences(state, following)) - set(varying):
                varying = sorted({*varying, *changed})
                continue
            rows = _Rows(build, scope, step.rows)
            counted = build(elementwise.add, iteration, 1)
            outputs = [may_run(counted, step.goes_on), counted, sizes_at(following, varying)]
            outputs += [rows.sizes, *following, *rows.nodes]
            break
    zero = build.scalar(0, "int64")
    operands = [may_run(zero, condition), zero, sizes_at(first, varying), rows.no_sizes, *first]
    graph = scope.graph([flag, iteration, sizes, rows.earlier_sizes, *state], numbered(outputs))
    node = control(LOOP, operands, [graph], since, build.name)
    _, done, last_sizes, row_sizes = (
        result(node, n, x.shape, x.dtype) for n, x in enumerate(operands[:4])
    )

    flags = (flag for flag in (condition, step.goes_on) if flag is not None)
    never_stops = all(isinstance(flag, Node) and flag.scalar for flag in flags)
    (length,) = (limit and never_stops and size_values(limit)) or build.read_sizes(done)
    length = index.plain(index.maximum(length, 0))
    shapes = shapes_with(build, first, varying, last_sizes)
    shapes += [(length, *shape) for shape in shapes_with(build, rows.nodes, rows.ragged, row_sizes)]
    results = [result(node, n, shapes[n - 4], x.dtype) for n, x in enumerate(outputs) if n >= 4]
    return _values(build, results, forms), rows.stacks(results[len(first) :], row_sizes)


class _Rows:
    """What an iteration adds to the stacks. Its sizes and ranks must be those of the one before."""

    def __init__(self, build: Builder, scope: Scope, rows: Sequence[Value]) -> None:
        self._build, self._values = build, [carried(build, row) for row in rows]
        options = [option for value in self._values for option in value.options]
        self.nodes = [option for option in options if isinstance(option, Node)]
        if len(self.nodes) < len(options):
            raise Error("it can stack only tensors")
        self.ragged = list(own_sizes(self.nodes, scope))
        kept = [self.nodes[number].shape[axis] for number, axis in self.ragged]
        kept += [value.choice for value in self._values if len(value.options) > 1]
        self.sizes = tensor_of_sizes(tuple(kept), (len(kept),), "int64")
        self.no_sizes = tensor_of_sizes((0,) * len(kept), (len(kept),), "int64")
        self.earlier_sizes = _vector(len(kept), "row sizes")
        for size, before in zip(kept, build.read_sizes(self.earlier_sizes), strict=True):
            assert scope.iteration is not None
            is_first = index.equal(build.read_sizes(scope.iteration)[0], 0)
            need = "its stacked outputs to keep their shapes"
            build.require(is_first | index.equal(size, before), need)

    def stacks(self, nodes: Sequence[Node], sizes: Node) -> list[Value]:
        choices, remaining = iter(self._build.read_sizes(sizes)[len(self.ragged) :]), iter(nodes)
        stacks: list[Value] = []
        for value in self._values:
            options = tuple(next(remaining) for _ in value.options)
            if len(options) == 1:
                stacks += options
            else:
                stacks.append(OneOf(choice_by(next(choices), len(options)), options))
        return stacks


def _limit(build: Builder, count: Node | Size | None) -> Node | None:
    if not isinstance(count, Node):
        return None if count is None else size_tensor(count)
    if count.dtype != "int64":
        raise Error(f"its trip count must be an int64, not {count.dtype}")
    build.require_equal(count.size, 1, "its trip count's element count")
    return build.reshape(count, ())


def _widened(build: Builder, forms: Sequence[Form], ends: Sequence[OneOf]) -> list[Form]:
    if len(ends) != len(forms):
        raise Error(f"{_STATE} must have equally many values")
    pairs = zip(forms, ends, strict=True)
    wider = [common_form(build, form + end.options, _STATE) for form, end in pairs]
    if any(len(form) > _MOST_KINDS for form in wider):
        raise Error(f"a tensor in its state takes more than {_MOST_KINDS} different ranks")
    return wider


def _parts(build: Builder, values: Sequence[OneOf], forms: Sequence[Form]) -> list[Node]:
    pairs = zip(values, forms, strict=True)
    return [node for value, form in pairs for node in taken_apart(build, value, form)]


def _values(build: Builder, nodes: Sequence[Node], forms: Sequence[Form]) -> list[Value]:
    remaining = iter(nodes)
    return [put_together(build, remaining, form) for form in forms]


def _vector(length: int, name: str) -> Node:
    return Node(INPUT, (length,), "int64", name)
